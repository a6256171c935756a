"""Reading labelled vectors from an .npz file. Nothing in it is unpickled."""

import difflib
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcil_proto import limits
from fcil_proto.arrays import Floats
from fcil_proto.errors import InputError
from fcil_proto.names import clean_name

_REQUIRED = ("train_x", "train_y", "test_x", "test_y")
_DEVICES = "train_device"
_DEVICE_NAMES = (_DEVICES, "device", "train_site", "site")
_MISSPELT = 0.85
"""The likeness of names that differ by a letter or two."""
_DAMAGE = ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error


class LabelledRows(NamedTuple):
    """Rows [N, D], and the class and, if it is known, the device of each."""

    rows: Floats
    labels: list[str]
    sites: list[str] | None = None
    notes: tuple[str, ...] = ()
    """A sentence for each array of the file that is not used."""


def read_vectors(file: Path) -> tuple[LabelledRows, LabelledRows]:
    """Read the training and the test rows.

    Raises InputError, which names the array that is wrong.
    """
    try:
        arrays, unused = _arrays(file)
        train, test = (_labelled(arrays, split) for split in ("train", "test"))
        if train.rows.shape[1] != test.rows.shape[1]:
            raise InputError(
                f"train_x has {train.rows.shape[1]} columns, but test_x has {test.rows.shape[1]}."
            )
        if _DEVICES in arrays:
            train = train._replace(sites=_names(arrays, _DEVICES, len(train.rows)))
        else:
            _refuse_misspelt_devices(unused)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    read = ", ".join((*_REQUIRED, _DEVICES))
    notes = tuple(f"The array {name!r} is not used. Only {read} are read." for name in unused)
    return train._replace(notes=notes), test


def _refuse_misspelt_devices(unused: list[str]) -> None:
    """Refuse an unused array whose name looks like that of the devices.

    Without its devices, the data would be split at random and give other results.
    """
    for name in unused:
        if difflib.get_close_matches(name.lower(), _DEVICE_NAMES, cutoff=_MISSPELT):
            raise InputError(
                f"It has an array {name!r}, but no {_DEVICES}. If that is each training row's "
                f"device, save it as {_DEVICES}. If not, leave it out."
            )


def _arrays(file: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the arrays that are used, and the names of the others."""
    try:
        archive = zipfile.ZipFile(file)
    except _DAMAGE:
        raise InputError("It is not a whole .npz file. Write one with numpy.savez.") from None
    with archive:
        present = [member.removesuffix(".npy") for member in archive.namelist()]
        if missing := [name for name in _REQUIRED if name not in present]:
            raise InputError(
                f"It lacks {', '.join(missing)}. It needs {', '.join(_REQUIRED)}, and has "
                f"{', '.join(present) or 'nothing'}."
            )
        used = {name: _array(archive, name) for name in (*_REQUIRED, _DEVICES) if name in present}
        return used, [name for name in present if name not in used]


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    try:
        with archive.open(f"{name}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)
    except (*_DAMAGE, KeyError, MemoryError) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{name} holds Python objects, which are never unpickled. Save it as numbers or "
                "as text, with astype(float) or astype(str)."
            ) from None
        raise InputError(f"{name} cannot be read ({error}). Save the file again.") from None


def _labelled(arrays: dict[str, np.ndarray], split: str) -> LabelledRows:
    name = f"{split}_x"
    rows = arrays[name]
    if rows.dtype.kind not in "fiub" or rows.ndim != 2 or not rows.size:
        raise InputError(
            f"{name} must be numbers of shape (rows, features), with at least one of each, not "
            f"{rows.dtype} {rows.shape}."
        )
    if rows.shape[1] > limits.FEATURES:
        raise InputError(
            f"{name} has {rows.shape[1]} columns, and a fleet takes up to {limits.FEATURES}."
        )
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(rows, np.float32)
    if not (is_usable := np.abs(values) <= limits.MAGNITUDE).all():
        row, column = np.argwhere(~is_usable)[0]
        raise InputError(
            f"{name}[{row}, {column}] is {rows[row, column]}. Values must be finite, and at most "
            f"{limits.MAGNITUDE:g} in size."
        )
    return LabelledRows(values, _names(arrays, f"{split}_y", len(rows)))


def _names(arrays: dict[str, np.ndarray], name: str, count: int) -> list[str]:
    """Return an array's values as names. Whole numbers become text."""
    values = arrays[name]
    if values.shape not in ((count,), (count, 1)):
        raise InputError(
            f"{name} must have one value for each of the {count} rows, not the shape "
            f"{values.shape}."
        )
    try:
        return [clean_name(value) for value in values.ravel().tolist()]
    except InputError as error:
        raise InputError(f"{name} holds a bad name. {error}") from None
