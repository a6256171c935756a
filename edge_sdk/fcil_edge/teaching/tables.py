"""Rows of numbers as apps hold them: arrays, lists, tensors and tables with named columns."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fcil_proto.arrays import Floats
from fcil_proto.errors import InputError

Columns: TypeAlias = tuple[str, ...]
_NUMBER = (float, int, np.floating, np.integer, np.bool_, Decimal)
_SHOWN_NAMES = 5


class Table(NamedTuple):
    """A table of values.

    `values` has at least two dimensions. `columns` is None if they have no names.
    """

    values: NDArray[Any]
    columns: Columns | None

    def ordered_as(self, known: Columns | None) -> NDArray[Any]:
        """Match columns by name if both sides have names. Raises InputError if these differ."""
        if known is None or self.columns is None or self.columns == known:
            return self.values
        place = {name: index for index, name in enumerate(self.columns)}
        if len(place) == len(self.columns) == len(known) and place.keys() == set(known):
            return self.values[:, [place[name] for name in known]]
        raise InputError(
            f"This device's vectors have the columns {listed(known)}, and this table "
            f"{difference(self.columns, known)}. Give those columns."
        )

    def first_non_number(self) -> str | None:
        """Describe the first cell that holds something else, if the cells are Python objects."""
        if self.values.ndim == 2 and self.values.dtype == object:
            for (row, column), value in np.ndenumerate(self.values):
                if not isinstance(value, _NUMBER):
                    name = repr(self.columns[column]) if self.columns else column
                    return f"row {row} has {repr(value)[:40]} in column {name}"
        return None


class Rows(NamedTuple):
    """Checked `values` [N, D] in the order of `columns`, from a table that had `given_columns`."""

    values: Floats
    columns: Columns | None
    given_columns: Columns | None


def difference(columns: Columns, known: Columns) -> str:
    """Say how `columns` differ from `known`, in words that follow "this table"."""
    have, want = set(columns), set(known)
    missing, extra = [name for name in known if name not in have], sorted(have - want)
    faults = [
        f"{fault} {listed(names)}"
        for fault, names in (("lacks", missing), ("also has", extra))
        if names
    ]
    if faults or len(have) < len(columns) or len(want) < len(known):
        return " and ".join(faults) or "repeats a name"
    own, other = next(pair for pair in zip(columns, known, strict=True) if pair[0] != pair[1])
    return f"has {own!r} in the place of {other!r}"


def read_table(given: Any) -> Table:
    """Read one row or many. Columns that are numbered from 0 are put in that order."""
    if isinstance(given, list | tuple) and given and hasattr(given[0], "ndim") and given[0].ndim:
        rows = [read_table(row) for row in given]  # Each may be a tensor, or have names.
        if all(row.ndim == 1 for row in given):
            columns = rows[0].columns
            return Table(np.concatenate([row.ordered_as(columns) for row in rows]), columns)
    values = _as_array(given)
    if values.dtype == object and values.ndim == 1 and values.size and np.ndim(values[0]):
        return read_table(list(values))  # A column whose cells are embeddings.
    names = _column_names(given, values.ndim)
    values = np.atleast_2d(values)
    if not names:
        return Table(values, None)
    if set(names) == set(range(len(names))):
        return Table(values[:, np.argsort(names)], None)
    return Table(values, tuple(map(str, names)))


def _column_names(given: Any, dimensions: int) -> list[Any]:
    if dimensions == 1 and hasattr(given, "keys"):  # One row, as a pandas Series.
        return list(given.keys())
    if hasattr(type(given), "column_names"):  # In an Arrow table, `columns` is the data.
        return list(given.column_names)
    return list(getattr(given, "columns", ()))


def _as_array(given: Any) -> NDArray[Any]:
    if hasattr(type(given), "detach"):  # NumPy takes no torch tensor in bfloat16 or on a GPU.
        given = given.detach().cpu()
        given = given.float() if given.is_floating_point() else given
    array = np.asarray(given)
    if array.dtype == object:  # Tables of mixed or nullable columns come as Python's numbers.
        is_numeric = all(isinstance(value, _NUMBER) for value in array.flat)
        return array.astype(np.float64) if is_numeric else array
    if array.dtype.kind not in "fiub" and np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32)  # JAX's bfloat16, and its like.
    return array


def listed(names: Sequence[str]) -> str:
    """Quote the first few names for a message, and count the rest."""
    more = len(names) - _SHOWN_NAMES
    return ", ".join(map(repr, names[:_SHOWN_NAMES])) + (f" and {more} more" if more > 0 else "")
