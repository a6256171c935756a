"""Doing many devices' requests in the statements of one: a statement costs more than a row."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Generic, TypeVar, TypeVarTuple

import sqlalchemy as sa

from fcil_proto.errors import RefusedError

_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")
_PAIRS_A_STATEMENT = 500


class Batched(Generic[_T, *_Ts]):
    """A job that is called as any other, and of which `AsyncStore` makes waiting calls together.

    It does so at the place of the first, so a call may overtake waiting jobs of other kinds.

    Args:
        together: Takes each call's arguments, and gives each one's result or refusal.
    """

    def __init__(
        self,
        together: Callable[[sa.Connection, Sequence[tuple[*_Ts]]], Sequence[_T | RefusedError]],
    ) -> None:
        self.together = together
        self.__doc__ = together.__doc__

    def __call__(self, db: sa.Connection, *arguments: *_Ts) -> _T:
        (result,) = self.together(db, [arguments])
        if isinstance(result, RefusedError):
            raise result
        return result


def rows_with(
    db: sa.Connection,
    key: tuple[sa.Column[Any], sa.Column[Any]],
    pairs: Iterable[tuple[str, bytes]],
    *others: sa.Column[Any],
) -> Iterator[Sequence[Any]]:
    """Return the columns `key` and `others` of the rows whose `key` is among `pairs`.

    Both databases answer this join from the index, which neither does well for a list of pairs
    after IN. It is text because SQLAlchemy compiles VALUES anew each time.
    """
    first, second = key
    columns = ", ".join(column.name for column in (*key, *others))
    mark, remaining = "(?, ?)" if db.dialect.paramstyle == "qmark" else "(%s, %s)", iter(pairs)
    while some := list(islice(remaining, _PAIRS_A_STATEMENT)):
        yield from db.exec_driver_sql(
            f"SELECT {columns} FROM (VALUES {', '.join([mark] * len(some))}) AS wanted "
            f"CROSS JOIN {first.table.name} "
            f"WHERE {first.name} = wanted.column1 AND {second.name} = wanted.column2",
            tuple(chain.from_iterable(some)),
        )
