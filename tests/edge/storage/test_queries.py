import contextlib
import sqlite3

import pytest

from fcil_edge.storage.queries import insert_rows, rows_among


@pytest.mark.parametrize("count", [0, 1, 3, 16, 17, 600])
def test_any_number_of_rows_goes_in_and_comes_back_once(count):
    rows = [(number, str(number)) for number in range(count)]
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, name TEXT)")
        insert_rows(db, "INSERT INTO t VALUES {}", iter(rows))
        query = "SELECT * FROM t WHERE name != ? AND id IN ({})"
        assert rows_among(db, query, range(count), "0") == rows[1:]
