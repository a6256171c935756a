"""The aggregator's link to the helper."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from fcil_aggregator.pooling.contact import HelperState
from fcil_proto.errors import FcilError
from fcil_proto.joincode import FLEET_HOSTNAME
from fcil_proto.masking.codes import PairingCode
from fcil_proto.masking.requests import (
    WEBSOCKET_OPTIONS,
    AskRules,
    BatchCopy,
    Copies,
    Declined,
    HelperAnswer,
    HelperRequest,
    Inspect,
    Keep,
    Recall,
    Rules,
    Unapproved,
    Unmask,
    Verdict,
    Verdicts,
    bearer,
)
from fcil_proto.messages import Seal
from fcil_proto.sockets.trust import client_context

_Answer = TypeVar("_Answer", Rules, Verdicts, Copies)
_CONNECT_SECONDS = 5.0
_ANSWER_SECONDS = 30.0
_decoder: msgspec.msgpack.Decoder[HelperAnswer] = msgspec.msgpack.Decoder(HelperAnswer)


class HelperError(FcilError):
    """The helper cannot be reached, or has not answered as it should. Nothing is lost."""

    def __init__(self, message: str, state: HelperState = HelperState.FAILING) -> None:
        super().__init__(message)
        self.state = state


class HelperLink:
    """An open connection to the helper, with a method for each request."""

    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    async def rules(
        self, epsilon: float | None, fleet: bytes = b"", spaces: tuple[str, ...] = ()
    ) -> Rules:
        return await self._ask(AskRules(epsilon, fleet, spaces), Rules)

    async def inspect(self, seals: Sequence[Seal]) -> Declined:
        (verdict,) = await self._verdicts(Inspect(tuple(seals)), [seals])
        if not isinstance(verdict, Declined):
            raise HelperError("The helper sent masks that it was not asked for.")
        return verdict

    async def unmask(self, batches: Sequence[Sequence[Seal]]) -> tuple[Verdict, ...]:
        return await self._verdicts(Unmask(tuple(map(tuple, batches))), batches)

    async def keep(self, copies: Sequence[BatchCopy]) -> int:
        """Have the helper keep `copies`, and return the number of its newest copy."""
        return (await self._ask(Keep(tuple(copies)), Copies)).last

    async def recall(self, after: int) -> Copies:
        answer = await self._ask(Recall(after), Copies)
        if answer.last <= after:
            raise HelperError("The helper did not send the copies that it said it has.")
        return answer

    async def _verdicts(
        self, request: Inspect | Unmask, batches: Sequence[Sequence[Seal]]
    ) -> tuple[Verdict, ...]:
        verdicts = (await self._ask(request, Verdicts)).batches
        if len(verdicts) != len(batches):
            raise HelperError("The helper did not answer for each batch.")
        for seals, verdict in zip(batches, verdicts, strict=True):
            if isinstance(verdict, Declined):
                positions = [*verdict.invalid, *(taken.position for taken in verdict.taken)]
                if max(positions, default=0) >= len(seals):
                    raise HelperError("The helper named a piece that it was not asked about.")
        return verdicts

    async def _ask(self, request: HelperRequest, kind: type[_Answer]) -> _Answer:
        async with asyncio.timeout(_ANSWER_SECONDS):
            await self._connection.send(msgspec.msgpack.encode(request))
            answer = _decoder.decode(await self._connection.recv(decode=False))
        if isinstance(answer, Unapproved):
            raise HelperError(
                "The helper serves another fleet, ε or extractor. Its operator can see this "
                "fleet's with `aggregator helper terms`, which says how to approve them.",
                HelperState.UNAPPROVED,
            )
        if isinstance(answer, Declined):
            raise HelperError(
                f"The helper did not answer: {answer.reason} (it must be no older than this fcil)."
            )
        if not isinstance(answer, kind):
            raise HelperError("The helper did not answer. It sent something else.")
        return answer


@contextlib.asynccontextmanager
async def linked(code: PairingCode) -> AsyncIterator[HelperLink]:
    """Connect to the helper for the length of the block.

    A failure of the link, here or in the block, is raised as HelperError.
    """
    try:
        async with connect(
            code.url,
            ssl=client_context(ssl.DER_cert_to_PEM_cert(code.authority).encode()),
            server_hostname=FLEET_HOSTNAME,
            additional_headers={"Authorization": bearer(code.secret)},
            user_agent_header=None,
            proxy=None,
            open_timeout=_CONNECT_SECONDS,
            **WEBSOCKET_OPTIONS,
        ) as connection:
            yield HelperLink(connection)
    except InvalidStatus as error:
        raise HelperError(
            f"The helper at {code.url} refused this aggregator (HTTP "
            f"{error.response.status_code}). Get a new code from `aggregator helper pair`.",
            HelperState.UNPAIRED,
        ) from None
    except (OSError, EOFError, WebSocketException, msgspec.DecodeError) as error:
        why = str(error) or "no answer"
        message = f"The helper at {code.url} cannot be reached ({why})."
        raise HelperError(message, HelperState.UNREACHABLE) from None
