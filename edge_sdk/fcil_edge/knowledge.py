"""Keeping the classifier in step with what is on the device's disk."""

import threading
from collections.abc import Sequence

import numpy as np

from fcil_edge.classifier import Classifier, Local
from fcil_edge.state import DeviceState, Feature
from fcil_proto.arrays import Floats
from fcil_proto.head import Head, transform
from fcil_proto.messages import Transform
from fcil_proto.names import name_key

_PAGE = 512


class Knowledge:
    """Changes take `lock`. Readers take `classifier()`, which waits for nothing."""

    def __init__(self, state: DeviceState) -> None:
        self._state = state
        self.lock = threading.RLock()
        self.head = state.head()
        self.reload()

    def classifier(self) -> Classifier:
        # Built at first use, so a device that only learns never unpacks a head. Two threads may
        # both build one; either will do.
        parts, built = self._current
        if not built:
            built.append(Classifier(*parts))
        return built[0]

    def set_head(self, head: Head) -> None:
        with self.lock:
            self._state.set_head(head)
            self.head = head
            self.reload()

    def add(self, features: Sequence[Feature]) -> list[Feature]:
        """Store the features of new images, and return those."""
        with self.lock:
            added = self._state.add(features)
            self._count(added)
            self._publish()
        return added

    def reload(self) -> None:
        """Work out the local classes again: those learned here that the head lacks."""
        with self.lock:
            state, head, plan = self._state, self.head, self._state.memory.plan
            self._space = state.memory.space or ""
            source = head or plan
            self._transform: Transform = source.transform if source else "sqrt-l2"
            self._local: dict[str, Local] = {}
            self._in_head = {name_key(name) for name in head.names} if head else set()
            if head:  # A class that the operator has renamed or merged keeps its id.
                self._in_head |= {key for key, n in state.class_ids().items() if n in head.rows}
            for pile in state.piles():
                after = b""
                while self.lacks(pile.key) and (page := state.unshared(pile, _PAGE, after)):
                    self._count(page)
                    after = page[-1].hash
            for seq in state.outstanding(head.model.notice.tasks if head else 0):
                message = state.contribution(seq)
                for groups in message.classes if message.space == self._space else ():
                    total = np.array(groups.counts, np.float32) @ groups.means.values()
                    self._add(name_key(groups.name), groups.name, total, sum(groups.counts))
            self._publish()

    def lacks(self, key: str) -> bool:
        return key not in self._in_head

    def _count(self, features: Sequence[Feature]) -> None:
        by_class: dict[str, list[Feature]] = {}
        for item in features:
            if item.space == self._space and self.lacks(item.key):
                by_class.setdefault(item.key, []).append(item)
        for key, items in by_class.items():
            vectors = transform(np.array([item.vector for item in items]), self._transform)
            self._add(key, items[0].name, vectors.sum(axis=0), len(items))

    def _add(self, key: str, name: str, total: Floats, count: int) -> None:
        if self.lacks(key):
            old = self._local.get(key) or Local(name, np.zeros_like(total), 0)
            self._local[key] = Local(old.name, old.total + total, old.count + count)

    def _publish(self) -> None:
        head = self.head if self.head and self.head.space == self._space else None
        parts = self._space, self._transform, head, list(self._local.values())
        built: list[Classifier] = []
        self._current = parts, built
