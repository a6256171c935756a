"""The space of plain vectors that a state folder is for, if it is for one."""

import msgspec
import numpy as np
from msgspec.structs import replace

from fcil_edge.storage import classes
from fcil_edge.storage.records import FleetRecord
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import arguments
from fcil_edge.teaching.tables import Columns, Rows, Table, difference
from fcil_proto import limits
from fcil_proto.arrays import Floats
from fcil_proto.errors import ExtractorError, InputError, ProtocolError
from fcil_proto.messages import ExtractorFile
from fcil_proto.vectors import vector_name


def use_space(store: DeviceStore, space: str) -> None:
    """Make the folder one for `space`. Raises InputError if it holds features of another."""
    if space == store.fleet.space:
        return
    with store.changing_predictions():
        if _has_learned(store):
            raise InputError(
                f"{store.folder} holds {_described(store.fleet.space)}, not {_described(space)}. "
                "Two embeddings cannot mix, so use another state folder."
            )
        store.save_fleet(replace(_without_shape(store.fleet), space=space))


def join_fleet(store: DeviceStore, file: ExtractorFile, columns: Columns | None) -> None:
    """Take up the fleet's length and names. Raises ExtractorError if the device's are others."""
    own, length = store.fleet.space, store.fleet.vector_length
    if own != file.space:
        name = vector_name(file.space)
        remedy = f"If its features are of that embedding, give it space={name!r}"
        raise ExtractorError(
            f"This device is for {_described(own)}, but its fleet is for {_described(file.space)}, "
            f"so it shares nothing. {remedy if name else 'Leave `space` out'}, with a new state "
            "folder if it has learned anything."
        )
    if length != file.dim and _has_learned(store):
        raise ExtractorError(
            f"This device has learned vectors of {length} values, but its fleet's have {file.dim}, "
            "so it shares nothing. Check the embedding, and use a new state folder."
        )
    if columns and len(columns) != file.dim:
        raise ProtocolError("The aggregator's names of columns do not fit its vectors.")
    with store.transaction():
        fleet = (
            store.fleet if store.fleet.vector_length == file.dim else _without_shape(store.fleet)
        )
        known = fleet.vector_columns
        if columns and known and known != columns:
            raise ExtractorError(
                "This device learned a table before it had heard its fleet's columns, and that "
                f"table {difference(known, columns)}, so it shares nothing. Join with a new state "
                "folder, call sync, and teach it again: columns are then matched by name."
            )
        _save(store, replace(fleet, vector_length=file.dim, vector_columns=columns or known))


def read_rows(fleet: FleetRecord, given: object, length: int | None) -> Rows:
    """Check an app's vectors, and put them in the stored order. Raises InputError."""
    rows = arguments.vectors(given, length, fleet.vector_columns)
    first, known = fleet.first_table_columns, fleet.vector_columns
    if rows.given_columns is None and first and known and first != known:
        raise InputError(
            "These rows have no names, so they may be in the fleet's order or in that of this "
            f"device's first table, which {difference(first, known)}. Give a table with names."
        )
    return rows


def settle_shape(store: DeviceStore, rows: Rows) -> Floats:
    """Have the first rows set the vectors' length, and the first table their columns' names.

    Returns the rows in the stored order, which the fleet may have set since they were read.
    """
    length = rows.values.shape[1]
    if len(msgspec.msgpack.encode(rows.columns)) > limits.COLUMN_NAME_BYTES:
        raise InputError(
            f"The columns' names take over {limits.COLUMN_NAME_BYTES:,} bytes. Give shorter ones."
        )
    with store.transaction():
        fleet = store.fleet
        if fleet.vector_length not in (None, length):
            raise InputError(f"Vectors must have {fleet.vector_length} values, not {length}.")
        values = Table(rows.values, rows.columns).ordered_as(fleet.vector_columns)
        settled = replace(
            fleet,
            vector_length=length,
            vector_columns=fleet.vector_columns or rows.columns,
            first_table_columns=fleet.first_table_columns or rows.given_columns,
        )
        _save(store, settled)
    return np.ascontiguousarray(values)


def _without_shape(fleet: FleetRecord) -> FleetRecord:
    return replace(fleet, vector_length=None, vector_columns=None, first_table_columns=None)


def _save(store: DeviceStore, fleet: FleetRecord) -> None:
    if fleet != store.fleet:
        with store.changing_predictions():
            store.save_fleet(fleet)


def _has_learned(store: DeviceStore) -> bool:
    with store.transaction() as db:
        return bool(store.head or classes.has_images(db))


def _described(space: str | None) -> str:
    name = vector_name(space)
    return f"plain vectors of the space {name!r}" if name else "images"
