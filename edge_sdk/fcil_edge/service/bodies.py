"""The memory that requests' bodies take, counted as they arrive and not by what they claim."""

import asyncio

_SMALL_BYTES = 2**20
"""The size up to which a body never waits. The limit on requests bounds the sum."""


class BodyMemory:
    """The memory that the bodies of one operation hold, until each is answered.

    Past `most` bytes, one large body goes on and the others wait unread. If all of them waited,
    none would ever end.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._held: dict[object, int] = {}
        self._going_on: object = None
        self._freed = asyncio.Event()

    async def hold(self, request: object, size: int) -> None:
        """Note that `size` bytes of a body have come, and return when more may be read."""
        self._held[request] = size
        while size > _SMALL_BYTES and sum(self._held.values()) > self._most:
            if self._going_on is None or self._going_on is request:
                self._going_on = request
                return
            await self._freed.wait()

    def free(self, request: object) -> None:
        self._held.pop(request, None)
        if self._going_on is request:
            self._going_on = None
        self._freed.set()
        self._freed.clear()
