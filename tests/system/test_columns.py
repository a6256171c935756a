"""The names of a table's columns, across a fleet."""

from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from fcil_aggregator.admin import backup
from fcil_aggregator.admin.operator import Operator
from fcil_aggregator.store import fleet as stored_fleet
from fcil_edge import ExtractorError, InputError, Predictor
from fcil_fleet import Fleet
from fcil_proto.errors import RefusedError

pd = pytest.importorskip("pandas")
COLUMNS = ["heat", "load", "noise"]
TURNED = COLUMNS[::-1]
LABELS = ["idle"] * 20 + ["worn"] * 20


def table(seed, columns=COLUMNS):
    rows = np.random.default_rng(seed).normal(size=(40, 3))
    return pd.DataFrame(rows + np.repeat([[9, 0, 0], [0, 0, 9]], 20, 0), columns=COLUMNS)[columns]


def labels(device, rows):
    return [best.label for best in device.predict_features(rows)]


def fleets_names(operator):
    with operator.database.snapshot() as db:
        return stored_fleet.read(db).column_names


@pytest.mark.parametrize("privacy", ["floor", "masked"])
def test_every_device_matches_columns_by_name(privacy):
    with Fleet(4, features=3, privacy=privacy) as fleet:
        for device, columns in enumerate([COLUMNS, TURNED, TURNED]):
            with fleet.task():
                fleet[device].learn_features(table(device, columns), LABELS)
        assert fleet.status().views == {"idle": 60, "worn": 60}
        fleet.restart_aggregator()
        with Predictor(fleet.device_state(3)) as predictor:
            for device in *fleet.devices, predictor:
                assert labels(device, table(9, TURNED)) == labels(device, table(9)) == LABELS
        assert labels(fleet.add_device(), table(9, TURNED)) == LABELS
        assert labels(fleet[3], table(9).to_numpy()) == LABELS
        with pytest.raises(InputError, match="lacks 'load' and also has 'Load'"):
            fleet[3].predict_features(table(9).rename(columns={"load": "Load"}))
        with pytest.raises(InputError, match="has 'noise' in the place of 'heat'"):
            fleet[1].predict_features(table(9, TURNED).to_numpy())


def test_a_table_that_was_learned_offline_in_another_order_is_not_shared():
    with Fleet(3, features=3) as fleet:
        for device, columns in (1, TURNED), (2, COLUMNS):
            fleet.cut(device)
            fleet[device].learn_features(table(device, columns), LABELS)
        with fleet.task():
            fleet[0].learn_features(table(0), LABELS)
        fleet.restore(1)
        with pytest.raises(ExtractorError, match="has 'noise' in the place of 'heat'"):
            fleet[1].sync(30)
        assert labels(fleet[1], table(9)) == LABELS
        fleet.cut(1)
        fleet.restore(2)
        with fleet.task():  # As the error says.
            fleet.add_device().learn_features(table(1, TURNED), LABELS)
        assert fleet.status().views == {"idle": 60, "worn": 60}
        assert labels(fleet[0], table(9)) == LABELS


def test_of_two_devices_that_name_the_columns_at_once_the_second_is_refused(monkeypatch):
    # Each plan has no names, as that of a device which has not yet heard the new one.
    monkeypatch.setattr(
        "fcil_aggregator.store.snapshot.replace",
        lambda plan, **changes: replace(plan, **changes | {"columns": ()}),
    )
    with Fleet(2, features=3) as fleet:
        with fleet.task():
            fleet[0].learn_features(table(0), LABELS)
        fleet[1].learn_features(table(1, TURNED), LABELS)
        with pytest.raises(RefusedError, match="another order"):
            fleet[1].sync(30)
        assert fleet.status().views == {"idle": 20, "worn": 20}


def test_private_and_held_rows_send_no_names():
    with Fleet(1, features=3) as fleet:
        with fleet.task():
            fleet[0].learn_features(table(0)[:20], "idle", private=True)
            fleet[0].learn_features(table(0)[20:23], "worn")
        assert fleets_names(fleet.operator) is None
        with fleet.task():
            fleet[0].learn_features(table(0)[23:], "worn")
        assert fleets_names(fleet.operator) == tuple(COLUMNS)


def test_names_that_no_entry_could_hold_are_refused():
    with Fleet(1, features=3) as fleet:
        with pytest.raises(InputError, match="Give shorter ones"):
            fleet[0].learn_features(table(0).add_suffix("x" * 100_000), LABELS)
        assert fleet[0].learn_features(table(0), LABELS).learned == 40


def test_the_names_are_in_a_backup(tmp_path, database_url):
    with Fleet(1, features=3, settings={"database": database_url}) as fleet:
        with fleet.task():
            fleet[0].learn_features(table(0), LABELS)
        backup.back_up(fleet.state, tmp_path / "backup")
    backup.restore(tmp_path / "backup", tmp_path / "restored")
    with closing(Operator(tmp_path / "restored")) as operator:
        assert fleets_names(operator) == tuple(COLUMNS)
