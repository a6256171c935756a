"""Heads that devices may still hold, so that they can be sent only what has changed."""

from fcil_proto.head import Head

_MOST_HEADS, _LEAST_HEADS = 64, 3
_MOST_WEIGHTS = 10_000_000


class RecentHeads:
    """A cache of recent heads, by name.

    The one that was used longest ago gives way. None stands for one that is gone.
    """

    def __init__(self) -> None:
        self._heads: dict[bytes, Head | None] = {}

    def __contains__(self, name: bytes) -> bool:
        return name in self._heads

    def get(self, name: bytes) -> Head | None:
        if name in self._heads:
            self._heads[name] = self._heads.pop(name)
        return self._heads.get(name)

    def add(self, name: bytes, head: Head | None) -> None:
        if self.get(name) is not None:
            return
        # A copy has none of the decoded arrays that its maker may have cached.
        self._heads[name] = head and Head(head.model)
        while len(self._heads) > _LEAST_HEADS and self._is_full():
            del self._heads[next(iter(self._heads))]

    def clear(self) -> None:
        self._heads.clear()

    def _is_full(self) -> bool:
        weights = sum(len(head.classes) * head.dim for head in self._heads.values() if head)
        return len(self._heads) > _MOST_HEADS or weights > _MOST_WEIGHTS
