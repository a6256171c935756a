"""Each device's share of the aggregator's time and of its downloads."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fcil_proto.messages import Message, Translate

_BURST_SECONDS = 40
"""A device may use this many seconds' worth of `request_rate` at once."""
_REQUEST_UNIT = 16 * 1024
"""The bytes for which a long request counts as one more request."""
_TRANSLATE_REQUESTS = 256
_TURN_SECONDS = 2.0


class RateLimiter:
    """A limit on each device's requests.

    What a device has used is remembered across its links. The caller supplies the time.
    """

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._paid_until: dict[str, float] = {}

    def delay(self, device: str, message: Message, size: int, now: float) -> float:
        """Return how long the device waits before this message of `size` bytes is dealt with."""
        requests = _TRANSLATE_REQUESTS if isinstance(message, Translate) else 1
        requests += size // _REQUEST_UNIT
        earliest = now - _BURST_SECONDS
        paid_until = max(self._paid_until.get(device, earliest), earliest) + requests / self._rate
        self._paid_until[device] = paid_until
        return paid_until - now

    def deny_burst(self, device: str, now: float) -> None:
        """Allow a new clone no burst. Otherwise a device could clone itself to start afresh."""
        self._paid_until[device] = now

    def forget_rested(self, now: float) -> None:
        earliest = now - _BURST_SECONDS
        self._paid_until = {key: end for key, end in self._paid_until.items() if end > earliest}


class DownloadTurns:
    """A bound on the downloads that begin at once.

    A slow one soon gives up its turn, and goes on.
    """

    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        await self._free.acquire()
        with contextlib.ExitStack() as release_once:
            release_once.callback(self._free.release)
            timer = asyncio.get_running_loop().call_later(_TURN_SECONDS, release_once.close)
            release_once.callback(timer.cancel)
            yield
