"""Counts of the bytes that cross a socket, TLS and framing included."""

from collections import Counter, defaultdict

import msgspec

_TASKS_KEPT = 200


class Bytes(msgspec.Struct, gc=False):
    """Bytes from the device's side: `up` to the aggregator, `down` from it."""

    up: int = 0
    down: int = 0

    @property
    def total(self) -> int:
        return self.up + self.down

    def __add__(self, other: "Bytes") -> "Bytes":
        return Bytes(self.up + other.up, self.down + other.down)

    def __sub__(self, other: "Bytes") -> "Bytes":
        return Bytes(self.up - other.up, self.down - other.down)

    def add(self, up: bool, count: int) -> None:
        if up:
            self.up += count
        else:
            self.down += count


class Traffic(msgspec.Struct):
    """Socket bytes in all, by message kind and by task, and how many messages of each kind.

    The kind `link` is what no message accounts for: handshakes, heartbeats and cut transfers.
    """

    total: Bytes
    by_kind: dict[str, Bytes]
    by_task: dict[int, Bytes]
    messages: dict[str, int]


class Meter:
    """The running counts of the bytes and messages on one side of a link."""

    def __init__(self) -> None:
        self._task = 0
        self.total = Bytes()
        self.overhead = Bytes()
        """The bytes that are known to belong to no message.

        Unlike the kind `link`, they never fall.
        """
        self._by_kind: defaultdict[str, Bytes] = defaultdict(Bytes)
        self._by_task: defaultdict[int, Bytes] = defaultdict(Bytes)
        self._messages: Counter[str] = Counter()

    def begin_task(self, task: int) -> None:
        """Count bytes towards `task` from now on."""
        self._task = task
        while len(self._by_task) > _TASKS_KEPT:
            del self._by_task[min(self._by_task)]

    def count_bytes(self, up: bool, count: int) -> None:
        self.total.add(up, count)
        self._by_task[self._task].add(up, count)

    def count_message(self, up: bool, kind: str, count: int) -> None:
        self._by_kind[kind].add(up, count)
        self._messages[kind] += 1

    def traffic(self) -> Traffic:
        """Return a copy of the counts. Any thread may call this."""
        kinds = {kind: count + Bytes() for kind, count in self._by_kind.copy().items()}
        tasks = {task: count + Bytes() for task, count in self._by_task.copy().items()}
        total = self.total + Bytes()
        rest = total - sum(kinds.values(), Bytes())
        kinds["link"] = Bytes(max(rest.up, 0), max(rest.down, 0))
        return Traffic(total, kinds, tasks, dict(self._messages))


def wire_size(payload: int, *, up: bool, tls: bool) -> int:
    """Return the socket bytes of one websocket message (RFC 6455 and RFC 8446, sections 5.2)."""
    frame = payload + (2 if payload < 126 else 4 if payload < 65536 else 10) + 4 * up
    return frame + 22 * -(-frame // 16384) * tls
