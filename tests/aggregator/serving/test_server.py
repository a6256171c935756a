"""`aggregator serve` as an operator meets it: its file, its sockets and its endpoints."""

import asyncio
import http.client
import signal
import socket
import time
from contextlib import closing

import pytest

from fcil_aggregator.admin import status
from fcil_aggregator.admin.operator import Operator
from fcil_aggregator.serving.listener import AdmittingSocket
from fcil_aggregator.settings import read_values
from fcil_edge import Device, ExtractorError, InputError, StateError
from fcil_fleet.testing.child_process import AggregatorProcess
from fcil_fleet.testing.in_process import InProcessAggregator
from fcil_fleet.testing.tiny import tiny_extractor
from fcil_proto.codec import encode
from fcil_proto.meter import Meter
from fcil_proto.sockets.binding import bind
from raw_device import RawDevice, contribution, made_up_groups
from support import eventually


def get(url, path):
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_health_metrics_and_a_clean_stop(tmp_path, tiny_file):
    with AggregatorProcess(tmp_path / "state", extractor=tiny_file) as server:
        with closing(Operator(server.state)) as operator:
            code = operator.invite()
        with Device(tmp_path / "device", code) as device:
            device.sync()
            assert get(server.monitor, "/healthz") == (200, "ok\n")
            assert "fcil_devices_online 1.0" in get(server.monitor, "/metrics")[1]
            assert get(server.monitor, "/status.json")[0] == 401
            server.process.send_signal(signal.SIGTERM)
            server.process.communicate(timeout=30)
        assert server.process.returncode == 0
        assert server.log.read_text().endswith("Stopped.\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("task_quorom = 0.5", "'task_quorom' is not a setting. Did you mean 'task_quorum'"),
        ("task_quorum = 7", "task_quorum"),
        ('method = "sgd"', "Choose from fclpf-warm"),
        ("listen = 127.0.0.1:80", "not TOML"),
        ('public = ""', "public is empty"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, content, message):
    (tmp_path / "fleet.toml").write_text(content)
    with pytest.raises(InputError, match=message):
        read_values(tmp_path / "fleet.toml")


def test_settings_as_notepad_saves_them(tmp_path):
    (tmp_path / "fleet.toml").write_bytes(b'\xef\xbb\xbfextractor = "x.onnx"\r\nheartbeat = 5\r\n')
    values = read_values(tmp_path / "fleet.toml")
    assert values == {"extractor": str(tmp_path / "x.onnx"), "heartbeat": 5}


def test_a_fleet_keeps_its_method_and_its_extractor(tmp_path, tiny_file):
    InProcessAggregator(tmp_path / "state", {"extractor": str(tiny_file)}).close()
    (tmp_path / "other.onnx").write_bytes(tiny_extractor(seed=1))
    with pytest.raises(StateError, match="cannot change"):
        InProcessAggregator(tmp_path / "state", {"method": "fedavg"})
    with pytest.raises(ExtractorError, match="aggregator upgrade"):
        InProcessAggregator(tmp_path / "state", {"extractor": str(tmp_path / "other.onnx")})


def test_listening_on_every_ipv6_address_takes_ipv4_too():
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    with bind("[::]:0", "--listen") as listening:
        assert listening.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY) == 0


def test_links_past_the_systems_limit_are_turned_away_and_logged(caplog):
    with AdmittingSocket("127.0.0.1:0", Meter(), max_strangers=9, max_links=1) as listener:
        address = listener.getsockname()
        with (
            socket.create_connection(address),
            socket.create_connection(address),
            listener.accept()[0],
        ):
            with pytest.raises(ConnectionAbortedError):
                listener.accept()
            assert "can hold 1 links" in caplog.text


@pytest.mark.fcil_fleet(0)
def test_no_counter_falls_though_it_is_read_during_an_upload(fcil_fleet):
    url = fcil_fleet.operator.page().partition("/#")[0]

    def counters():
        lines = get(url, "/metrics")[1].splitlines()
        pairs = (line.split() for line in lines if line.startswith("fcil_socket_bytes_total"))
        return {name: float(value) for name, value in pairs}

    async def run():
        async with RawDevice(fcil_fleet.operator.invite()).connected() as raw:
            data = encode(contribution(raw.space, made_up_groups("cat", 200)))

            async def halves():
                yield data[:9000]
                await asyncio.sleep(0.2)
                readings.append(counters())
                yield data[9000:]

            await raw.link.connection.send(halves())
            await raw.receive()
            readings.append(counters())

    readings = []
    asyncio.run(run())
    during, after = readings
    assert after['fcil_socket_bytes_total{direction="up",kind="contribute"}'] > 9000
    assert all(after[name] >= value for name, value in during.items())


@pytest.mark.fcil_fleet(1, settings={"heartbeat": 0.3})
def test_a_device_is_last_seen_at_its_last_message(fcil_fleet):
    fcil_fleet.cut(0, silently=True)
    time.sleep(0.1)
    cut_at = time.time()
    eventually(lambda: fcil_fleet.status().online == 0)
    with fcil_fleet.operator.database.snapshot() as db:
        assert status.devices(db)[0].seen < cut_at + 0.45
