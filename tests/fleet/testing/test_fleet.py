import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from fcil_edge import InputError
from fcil_fleet import Fleet
from fcil_fleet.testing.links import LinkProfile
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_proto.meter import Bytes
from support import eventually


def test_the_plugin_imports_nothing_heavy():
    script = "import sys, fcil_fleet.testing.plugin; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_users_test_runs_with_no_torch_under_xdist(pytester):
    pytester.makepyfile("""
        import sys, pytest

        @pytest.mark.parametrize("label", ["cat", "dog"])
        @pytest.mark.fcil_fleet(devices=10)
        def test_it(fcil_fleet, label):
            fcil_fleet.teach(0, label)
            assert fcil_fleet[9].predict(fcil_fleet.image(label)).label == label
            assert "torch" not in sys.modules
    """)
    pytester.runpytest_subprocess("-n", "2", "--strict-markers").assert_outcomes(passed=2)


def test_a_fleet_is_repeatable_and_leaves_nothing_behind():
    def run():
        with Fleet(3) as fleet:
            with fleet.task():
                fleet.teach(0, "cat", "dog", count=20)
                fleet.teach(1, "owl", "cat", count=20)
            fleet.restart_aggregator()
            fleet.sync()
            return fleet.folder, fleet[2].head.weights

    (_, first), threads, files = run(), threading.active_count(), psutil.Process().num_fds()
    folder, second = run()
    assert np.array_equal(first, second)
    assert not folder.exists()
    assert threading.active_count() <= threads
    assert psutil.Process().num_fds() <= files


def test_both_sides_count_the_bytes_that_a_relay_counts(fcil_fleet):
    fcil_fleet.add_device(extractor=None)
    fcil_fleet.teach(0, "cat", "dog", count=200)
    for device, wire in zip(fcil_fleet.devices, fcil_fleet.wires, strict=True):
        traffic = device.traffic
        assert (traffic.total.up, traffic.total.down) == pytest.approx(
            (wire.bytes.up, wire.bytes.down), rel=0.02
        )
        assert (
            sum(traffic.by_kind.values(), Bytes())
            == sum(traffic.by_task.values(), Bytes())
            == traffic.total
        )
    relayed = sum((wire.bytes for wire in fcil_fleet.wires), Bytes())

    def agrees():
        status = fcil_fleet.status()
        return (status.bytes_in, status.bytes_out) == pytest.approx(
            (relayed.up, relayed.down), rel=0.02
        )

    eventually(agrees)
    assert (
        fcil_fleet.status().bytes_by_kind["contribute"]
        == fcil_fleet[0].traffic.by_kind["contribute"]
    )


@pytest.mark.fcil_fleet(
    1, link="rate=40,latency=0.05", settings={"heartbeat": 0.4, "round_deadline": 1}
)
def test_a_transfer_that_outlasts_the_heartbeat_is_not_dropped(fcil_fleet):
    fcil_fleet[0].learn(fcil_fleet.images("cat", 700), "cat")
    assert fcil_fleet[0].sync().shared == 700
    assert fcil_fleet[0].traffic.messages["hello"] == 1


def test_link_profiles():
    assert LinkProfile.parse("NB-IoT") == LinkProfile.parse("rate=20, latency=2")
    # 2,500 bytes a second: 1 s up, 2 s down and 2 trips of 2 s, on a link that is up half the time.
    assert LinkProfile.parse("rate=20,latency=2,outage=30").seconds(2500, 5000, 2) == 14
    for text in "rate=0", "rate=x", "speed=1", "latency=1", "rate=1,outage=60":
        with pytest.raises(InputError):
            LinkProfile.parse(text)


def test_upgrade_takes_a_path_as_text(tmp_path):
    (tmp_path / "new.onnx").write_bytes(tiny_extractor(features=32, seed=1))
    with Fleet(1) as fleet:
        fleet.upgrade(str(tmp_path / "new.onnx"))
        assert fleet.status().upgrade is not None
