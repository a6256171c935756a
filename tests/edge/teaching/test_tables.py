"""Tables and tensors as data scientists hold them."""

import numpy as np
import pytest

from fcil_edge import Device, InputError, LearnError, Predictor

pd = pytest.importorskip("pandas")
LABELS = ["idle"] * 20 + ["worn"] * 20
ROWS = np.random.default_rng(0).normal(size=(40, 3)) + np.repeat([[9, 0, 0], [0, 0, 9]], 20, 0)
TABLE = pd.DataFrame(ROWS, columns=["heat", "load", "noise"])


@pytest.fixture
def sensor(state):
    with Device(state, space="sensor") as device:
        yield device


def labels(device, rows):
    return [best.label for best in device.predict_features(rows)]


@pytest.mark.parametrize("table", [TABLE, pd.DataFrame(ROWS)], ids=["named", "numbered"])
def test_columns_are_matched_by_name(sensor, state, table):
    with Predictor(state) as predictor:
        sensor.learn_features(table, LABELS)
        turned = table[table.columns[::-1]]
        single_rows = [row for _, row in turned.iterrows()]
        for rows in turned, single_rows, ROWS, pd.DataFrame(ROWS):
            assert labels(sensor, rows) == labels(predictor, rows) == LABELS
    assert labels(sensor, turned.iloc[0]) == ["idle"]
    assert sensor.learn_features(turned, LABELS).duplicates == 40
    sensor.close()
    with Device(state) as again:
        assert labels(again, turned) == LABELS


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (TABLE.rename(columns={"load": "Load"}), "lacks 'load' and also has 'Load'"),
        (TABLE.assign(label=LABELS), "also has 'label'"),
        (TABLE[["load", "heat", "noise", "heat"]], "repeats a name"),
        (TABLE.convert_dtypes().shift(), "row 0 has <NA> in column 'heat'"),
        (TABLE.assign(load="1,5"), "row 0 has '1,5' in column 'load'"),
    ],
)
def test_another_table_is_refused_by_name(sensor, table, cause):
    sensor.learn_features(TABLE, LABELS)
    for call in sensor.predict_features, lambda rows: sensor.learn_features(rows, "new"):
        with pytest.raises(InputError, match=cause):
            call(table)
    assert sensor.classes == ["idle", "worn"]


@pytest.mark.parametrize(
    "table",
    [TABLE.convert_dtypes(), TABLE.assign(load=ROWS[:, 1] > 0)],
    ids=["nullable", "bool"],
)
def test_columns_of_any_type_of_number(sensor, table):
    sensor.learn_features(table, LABELS)
    assert sensor.learn_features(table.astype(float).to_numpy(), LABELS).duplicates == 40


@pytest.mark.parametrize("cells", [list(ROWS), ROWS.tolist()], ids=["arrays", "lists"])
def test_a_column_of_embeddings(sensor, cells):
    sensor.learn_features(pd.Series(cells, index=range(40, 0, -1)), pd.Series(LABELS))
    assert sensor.learn_features(ROWS, LABELS).duplicates == 40


def test_tensors_as_a_model_gives_them(sensor):
    torch = pytest.importorskip("torch")
    rows = torch.tensor(ROWS, dtype=torch.bfloat16, requires_grad=True)
    sensor.learn_features(rows, torch.arange(40) // 20)
    assert labels(sensor, list(rows)) == ["0"] * 20 + ["1"] * 20


@pytest.mark.parametrize("zero", [0, np.int64(0), [0.0] * 40, np.zeros((40, 1), int), b"0"])
def test_a_whole_number_is_a_label(sensor, zero):
    sensor.learn_features(ROWS, zero)
    assert sensor.predict_features(ROWS[0], classes=[0])[0].label == "0"
    assert sensor.unlearn_class(0).changed == 40


def test_equal_rows_of_several_classes_give_one_error(sensor):
    rows = np.unpackbits(np.arange(64, dtype=np.uint8)[:, None], axis=1)[:, 2:].astype(bool)
    with pytest.raises(LearnError, match=r"Equal rows count once.* 128 of these") as raised:
        sensor.learn_features(np.tile(rows, (3, 1)), np.repeat(["a", "b", "c"], 64))
    assert (raised.value.result.learned, len(raised.value.result.failed)) == (64, 1)
    assert sensor.correct_features(rows, "b").changed == 64
