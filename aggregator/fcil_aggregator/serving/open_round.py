"""A round while it waits for the devices that are linked to this process.

It has one task and one timer, however many devices it asks.
"""

import asyncio
import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass

from fcil_aggregator.coordination.rounds import OnAnswer
from fcil_aggregator.serving.protocol import RoundRequest
from fcil_aggregator.serving.session import DeviceSession
from fcil_learning.methods.base import Arrays
from fcil_proto.sockets.link import PROGRESS_BYTES

_LOOK_SECONDS = 1.0


@dataclass(slots=True)
class _Asked:
    """A device that has yet to answer, with its upload count and last progress at the last look."""

    session: DeviceSession
    bytes_up: int
    progressed_at: float


class OpenRound:
    """A round that waits for its devices.

    A device that shows no progress for `deadline` seconds is taken to give no update.
    """

    def __init__(self, request: RoundRequest, deadline: float, on_answer: OnAnswer) -> None:
        self._request, self._deadline, self._on_answer = request, deadline, on_answer
        self._asked: dict[str, _Asked] = {}
        self._all_answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self, sessions: Mapping[str, DeviceSession]) -> None:
        """Ask these devices, and return once `on_answer` has been called for each."""
        now = time.monotonic()
        try:
            for device, session in sessions.items():
                self._asked[device] = _Asked(session, session.link.socket.bytes.up, now)
                session.begin_round(self._request, functools.partial(self._answered, device))
            while self._asked:
                await asyncio.wait([self._all_answered], timeout=min(_LOOK_SECONDS, self._deadline))
                self._give_up_on_stalled()
        finally:
            for asked in self._asked.values():
                asked.session.give_up_round(self._request.token)

    def _answered(self, device: str, arrays: Arrays) -> None:
        del self._asked[device]
        self._on_answer(device, arrays)
        if not self._asked:
            self._all_answered.set_result(None)

    def _give_up_on_stalled(self) -> None:
        now = time.monotonic()
        for device, asked in list(self._asked.items()):
            bytes_up = asked.session.link.socket.bytes.up
            if bytes_up - asked.bytes_up >= PROGRESS_BYTES:
                asked.progressed_at = now
            asked.bytes_up = bytes_up
            if now - asked.progressed_at >= self._deadline:
                asked.session.give_up_round(self._request.token)
                self._answered(device, {})
