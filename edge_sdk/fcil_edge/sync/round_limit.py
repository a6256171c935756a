"""How many rounds a view may enter, whatever the aggregator asks and across restarts."""

import hashlib
import sqlite3

import msgspec
import numpy as np

from fcil_edge.storage import records
from fcil_edge.teaching.outgoing import RoundGroup
from fcil_learning.methods.base import Arrays, Method
from fcil_proto.arrays import Array
from fcil_proto.head import Head
from fcil_proto.messages import Recipe

RECORD = "rounds"


class _LastUpdate(records.StoredRecord, frozen=True):
    """The groups of the device's last update, and hashes of its question and of later scorings.

    Group numbers only rise, so every group up to the last of these has had its turn.
    """

    groups: tuple[int, ...] = ()
    question: bytes = b""
    scorings: tuple[bytes, ...] = ()
    loss: float | None = None
    """The loss of the update's head."""


def admit(
    db: sqlite3.Connection,
    method: Method,
    head: Head,
    recipe: Recipe,
    found: list[RoundGroup],
    least: int,
) -> list[RoundGroup]:
    """Return the groups of `found` that enter this round: at least `least` views, or none.

    That is recorded in the caller's transaction, which must commit before the answer leaves. A
    question that is asked again costs nothing, since it gets the same answer.
    """
    if method.most_scorings is None:
        return _if_enough(found, least)
    last = _last_update(db)
    numbers = set(last.groups)
    again = _if_enough([group for group in found if group.number in numbers], least)
    question = _question(head, recipe, again)
    if question == last.question or question in last.scorings:
        return again
    if method.is_scoring(recipe):
        if not again or len(last.scorings) >= method.most_scorings:
            return []
        scorings = (*last.scorings, question)
        records.write(db, RECORD, msgspec.structs.replace(last, scorings=scorings))
        return again
    spent = max(numbers, default=0)
    fresh = _if_enough([group for group in found if group.number > spent], least)
    if fresh:
        update = _LastUpdate(tuple(group.number for group in fresh), _question(head, recipe, fresh))
        records.write(db, RECORD, update)
    return fresh


def with_loss_hidden(db: sqlite3.Connection, arrays: Arrays, *, is_scoring: bool) -> Arrays:
    """Return the arrays with the exact loss hidden.

    An update's loss is sent as 1, and a scoring's as 0 if it is lower than the update's, or else as
    2.

    A crafted head can make an exact loss any projection of one view.
    """
    last, loss = _last_update(db), float(arrays["loss"].values()[0])
    if last.loss is None:
        records.write(db, RECORD, msgspec.structs.replace(last, loss=loss))
    sent = 1.0
    if is_scoring:
        sent = 0.0 if last.loss is not None and loss < last.loss else 2.0
    return arrays | {"loss": Array.of(np.array([sent]))}


def _last_update(db: sqlite3.Connection) -> _LastUpdate:
    return records.load(db, RECORD, _LastUpdate) or _LastUpdate()


def _if_enough(chosen: list[RoundGroup], least: int) -> list[RoundGroup]:
    return chosen if sum(len(group.views) for group in chosen) >= least else []


def _question(head: Head, recipe: Recipe, chosen: list[RoundGroup]) -> bytes:
    """Return a hash of all that an answer depends on."""
    return hashlib.sha256(msgspec.msgpack.encode((head.model, recipe, chosen))).digest()
