"""The helper's websocket server. Only the aggregator that it is paired with may use it."""

import asyncio
import contextlib
import hmac
import logging
import shlex
import signal
import socket
from collections.abc import AsyncIterator
from http import HTTPStatus
from pathlib import Path

import msgspec
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from fcil_aggregator.helper.store import HelperStore
from fcil_aggregator.helper.unmasking import BatchRules, Unmasker
from fcil_aggregator.serving import tls
from fcil_aggregator.settings import Settings
from fcil_aggregator.tasks import BackgroundTasks, log
from fcil_proto.errors import FcilError
from fcil_proto.joincode import address_of, host_and_port, is_loopback
from fcil_proto.masking.requests import WEBSOCKET_OPTIONS, Declined, HelperRequest, bearer
from fcil_proto.sockets.binding import bind

_RENEWAL_CHECK_SECONDS = 60.0
_decoder: msgspec.msgpack.Decoder[HelperRequest] = msgspec.msgpack.Decoder(HelperRequest)


@contextlib.asynccontextmanager
async def helping(
    state: Path, listen: str, rules: BatchRules, *, approves_all: bool = False
) -> AsyncIterator[str]:
    """Serve the helper in `state` for the length of the block, and give its HOST:PORT."""
    with (
        bind(listen, "--listen") as listener,
        contextlib.closing(HelperStore(state, create=True)) as store,
    ):
        host, port = host_and_port(listen)[0], listener.getsockname()[1]
        public = socket.gethostname() if host in ("0.0.0.0", "::") else host
        store.note_url(f"wss://{address_of(public, port)}")
        identity, tasks = tls.TlsIdentity(Settings(), state, store.authority), BackgroundTasks()
        unmasker = Unmasker(store, rules, approves_all=approves_all)
        expected = bearer(store.secret).encode()

        def admit(connection: ServerConnection, request: Request) -> Response | None:
            given = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
            if hmac.compare_digest(given, expected):
                return None
            return connection.respond(HTTPStatus.UNAUTHORIZED, "This is an fcil helper.\n")

        async def handle(connection: ServerConnection) -> None:
            with contextlib.suppress(ConnectionClosed):
                while True:
                    request = await connection.recv(decode=False)
                    await connection.send(await asyncio.to_thread(_answer, unmasker, request))

        async with serve(
            handle,
            sock=listener,
            ssl=identity.context,
            process_request=admit,
            server_header=None,
            **WEBSOCKET_OPTIONS,
        ):
            tasks.every(_RENEWAL_CHECK_SECONDS, identity.renew_if_due)
            try:
                yield address_of(host, port)
            finally:
                tasks.cancel()
                await tasks.wait()


def _answer(unmasker: Unmasker, request: bytes) -> bytes:
    try:
        return msgspec.msgpack.encode(unmasker.answer(_decoder.decode(request)))
    except (msgspec.DecodeError, FcilError) as error:
        log.error("A request failed: %s", error)
        return msgspec.msgpack.encode(Declined(str(error)))


def run(state: Path, listen: str, rules: BatchRules) -> None:
    """Run the helper as this process, until it is told to stop."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    asyncio.run(_run(state, listen, rules))


async def _run(state: Path, listen: str, rules: BatchRules) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    async with helping(state, listen, rules) as address:
        where = f"--state {shlex.quote(str(state))}"
        lines = [
            f"Helping on {address}.",
            f"A batch needs at least {rules.views} views, from {rules.devices} devices.",
            f"  A code for the fleet's operator:  aggregator helper pair {where}",
            f"  A code for one device:            aggregator helper invite {where}",
            f"  The fleet that it serves:         aggregator helper terms {where}",
        ]
        if is_loopback(host_and_port(address)[0]):
            lines.append("Only this machine can reach it. For others, add --listen 0.0.0.0:8767.")
        print("\n".join(lines), flush=True)
        await stop.wait()
    log.info("Stopped.")
