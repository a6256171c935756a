"""The space of plain vectors that a state folder is for, if it is for one."""

from msgspec.structs import replace

from fcil_edge.storage import classes
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching.tables import Columns
from fcil_proto.errors import ExtractorError, InputError
from fcil_proto.messages import ExtractorFile
from fcil_proto.vectors import vector_name


def use_space(store: DeviceStore, space: str) -> None:
    """Raises InputError if the folder holds features of another."""
    if space == store.fleet.space:
        return
    with store.changing_predictions():
        if _has_learned(store):
            raise InputError(
                f"{store.folder} holds {_described(store.fleet.space)}, not {_described(space)}. "
                "Two embeddings cannot mix, so use another state folder."
            )
        store.save_fleet(replace(store.fleet, space=space, vector_length=None, vector_columns=None))


def join_fleet(store: DeviceStore, file: ExtractorFile) -> None:
    """Take up the fleet's length. Raises ExtractorError unless both have the same plain vectors."""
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
    with store.transaction():
        columns = store.fleet.vector_columns if length == file.dim else None
        store.save_fleet(replace(store.fleet, vector_length=file.dim, vector_columns=columns))


def settle_shape(store: DeviceStore, length: int, columns: Columns | None) -> None:
    """Have the first rows set the vectors' length, and the first table their columns' names."""
    with store.transaction():
        fleet = store.fleet
        settled = replace(
            fleet,
            vector_length=fleet.vector_length or length,
            vector_columns=fleet.vector_columns or columns,
        )
        if settled.vector_length != length or columns not in (None, settled.vector_columns):
            raise InputError("Another thread has just taught vectors with other columns.")
        if settled != fleet:
            with store.changing_predictions():
                store.save_fleet(settled)


def _has_learned(store: DeviceStore) -> bool:
    with store.transaction() as db:
        return bool(store.head or classes.has_images(db))


def _described(space: str | None) -> str:
    name = vector_name(space)
    return f"plain vectors of the space {name!r}" if name else "images"
