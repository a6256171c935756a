"""Answering the aggregator's rounds."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from fcil_edge.storage import groups
from fcil_edge.storage.queries import pages
from fcil_edge.storage.store import DeviceStore
from fcil_edge.sync import round_limit
from fcil_edge.sync.events import AnswerRound
from fcil_edge.teaching import outgoing
from fcil_edge.teaching.outgoing import FeaturesGoneError, RoundGroup
from fcil_learning.heads.scaling import Scaling, standardised
from fcil_learning.methods import method_named
from fcil_learning.methods.base import Arrays, Examples, Method
from fcil_proto.arrays import Array, Floats
from fcil_proto.errors import InputError
from fcil_proto.head import Head
from fcil_proto.messages import Plan, Train, TrainNetwork, Update
from fcil_proto.vectors import vector_name

_log = logging.getLogger("fcil_edge")
_PAGE = 64
_VALUES_READ_ONCE = 2**18
"""The most values that stay in memory for a round. More are read again for each pass."""


@runtime_checkable
class NetworkTrainer(Protocol):
    """A trainer of a whole network on the device's images.

    `fcil_backbone.federated.Trainer` is one.
    """

    def train(
        self,
        arrays: dict[str, np.ndarray],
        recipe: Mapping[str, str],
        *,
        round: int,
        rounds: int,
        seed: int,
    ) -> dict[str, np.ndarray] | None:
        """Return the trained arrays, or None to sit the round out."""


class RoundAnswerer:
    """A device's part in rounds.

    With `on_heads` false, it sits out all but those of its `trainer`.
    """

    def __init__(
        self, store: DeviceStore, floor: int, *, on_heads: bool, trainer: NetworkTrainer | None
    ) -> None:
        self._store, self._floor, self._on_heads, self._trainer = store, floor, on_heads, trainer
        self._methods: dict[str, Method | None] = {}
        self.cpu_seconds = 0.0

    def is_willing(self, plan: Plan) -> bool:
        method = self._method(plan)
        if method is None or not plan.spaces:
            return False
        found = outgoing.round_groups(self._store, plan.spaces[0])
        return sum(len(views) for _, views in found) >= method.least_views(self._floor)

    def answer(self, asked: AnswerRound) -> Update:
        """Return the update for a round. This may take long, and any thread may call it."""
        started, request = time.thread_time(), asked.request
        try:
            if isinstance(request, TrainNetwork):
                return Update(request.token, self._train_network(request))
            assert asked.head is not None
            return Update(request.token, self._train_head(request, asked.head, asked.plan))
        except FeaturesGoneError:
            return Update(request.token)
        finally:
            self.cpu_seconds += time.thread_time() - started

    def _method(self, plan: Plan) -> Method | None:
        if not (self._on_heads and plan.rounds):
            return None
        if plan.method not in self._methods:
            try:
                self._methods[plan.method] = method_named(plan.method)
            except InputError as error:
                _log.warning("This device shares its groups, but sits rounds out. %s", error)
                self._methods[plan.method] = None
        return self._methods[plan.method]

    def _train_head(self, request: Train, head: Head, plan: Plan) -> Arrays:
        method = self._method(plan)
        if method is None or not _reads_features_as_shared(head, plan):
            return {}
        least = method.least_views(self._floor)
        with self._store.transaction() as db:
            found = self._groups_in(head)
            chosen = round_limit.admit(db, method, head, request.recipe, found, least)
        if not chosen:
            return {}
        chosen = _fair_sample(
            chosen, max(method.example_values // head.dim, 2 * least), self._floor
        )
        sizes = np.array([len(group.views) for group in chosen])
        labels = np.repeat([group.row for group in chosen], sizes)
        views: Iterable[Floats] = _SharedViews(self._store, head, chosen)
        if len(labels) * head.dim <= _VALUES_READ_ONCE:
            views = list(views)
        examples = Examples(views, labels, sizes)
        arrays = method.answer(request.recipe, head, examples, self._floor)
        with self._store.transaction() as db:
            if not all(g.has_features for g in groups.numbered(db, [g.number for g in chosen])):
                raise FeaturesGoneError
            if method.most_scorings is None or not arrays:
                return arrays
            is_scoring = method.is_scoring(request.recipe)
            return round_limit.with_loss_hidden(db, arrays, is_scoring=is_scoring)

    def _groups_in(self, head: Head) -> list[RoundGroup]:
        """Return the groups that the fleet has in an open task, in the order of the head's rows."""
        key_of = self._store.current_key
        rows = {key_of(name): row for row, name in enumerate(head.names)}
        return sorted(
            RoundGroup(rows[key], group.number, views)
            for group, views in outgoing.round_groups(self._store, head.space)
            if (key := key_of(group.wanted or "")) in rows
        )

    def _train_network(self, request: TrainNetwork) -> Arrays:
        if self._trainer is None:
            return {}
        arrays = {name: array.values().copy() for name, array in request.arrays.items()}
        trained = self._trainer.train(
            arrays, request.recipe, round=request.round, rounds=request.rounds, seed=request.seed
        )
        return {name: Array.of(values) for name, values in (trained or {}).items()}


def _reads_features_as_shared(head: Head, plan: Plan) -> bool:
    """Return whether the head reads features as they were shared.

    Another transform, or a scaling that clips, could blank all views but one.
    """
    may_scale = vector_name(head.space) is not None
    return head.transform == plan.transform and (may_scale or head.model.scaling is None)


def _fair_sample(found: list[RoundGroup], most: int, floor: int) -> list[RoundGroup]:
    """Return about `most` views, evenly spaced.

    A large group is cut into parts of at least `floor`.
    """
    views = sum(len(group.views) for group in found)
    if views <= most:
        return found
    parts = []
    for group in found:
        count = max(1, len(group.views) // floor)
        parts += [group._replace(views=group.views[start::count]) for start in range(count)]
    count = math.ceil(len(parts) * most / views)
    return [parts[index * len(parts) // count] for index in range(count)]


class _SharedViews:
    """The views of a round.

    Each pass reads them from disk a page at a time, to take little memory.
    """

    def __init__(self, store: DeviceStore, head: Head, chosen: list[RoundGroup]) -> None:
        self._store, self._head, self._scaling = store, head, Scaling.of(head)
        self._views = [view for group in chosen for view in group.views]

    def __iter__(self) -> Iterator[Floats]:
        for page in pages(self._views, _PAGE):
            with self._store.transaction() as db:
                means = list(outgoing.view_means(db, self._head.space, self._head.transform, page))
            yield from (standardised(rows, self._scaling) for rows in means)
