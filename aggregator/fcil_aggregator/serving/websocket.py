"""Accepting websockets on the listening socket."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import AsyncIterator

from websockets.exceptions import ConnectionClosed

from fcil_aggregator.serving.connection import Endpoint, ServerConnection
from fcil_aggregator.serving.encryption import Encryption
from fcil_aggregator.serving.failed_openings import FailedOpenings
from fcil_aggregator.serving.link import ServerLink
from fcil_aggregator.serving.listener import AdmittingSocket
from fcil_aggregator.serving.session import GREETING_SECONDS, DeviceSession
from fcil_aggregator.serving.sessions import Sessions
from fcil_aggregator.serving.tls import TlsIdentity
from fcil_aggregator.tasks import BackgroundTasks, log
from fcil_proto import limits


@contextlib.asynccontextmanager
async def accepting(
    listener: AdmittingSocket, identity: TlsIdentity, sessions: Sessions
) -> AsyncIterator[None]:
    def page(path: str) -> str | None:
        return identity.trusted.decode() if path.endswith("/ca.pem") else None

    def begin(connection: ServerConnection) -> None:
        accepted = listener.connections[connection.transport.get_extra_info("socket").fileno()]
        has_tls = encryption is not None
        link = ServerLink(connection, accepted, limits.HELLO_BYTES, has_own_tls=has_tls)
        handlers.spawn(attend(connection, sessions.begin(link)))

    def resume(connection: ServerConnection, session: DeviceSession) -> None:
        """Attend to a link again, once its turn has come.

        A request waits its turn as bytes, which take far less memory than its task would.
        """
        if turn := session.turn():
            turn.add_done_callback(functools.partial(go_on, connection, session))
        else:
            go_on(connection, session)

    def go_on(connection: ServerConnection, session: DeviceSession, _turn: object = None) -> None:
        if server.is_serving():
            handlers.spawn(attend(connection, session))

    async def attend(connection: ServerConnection, session: DeviceSession) -> None:
        """Handle a link's messages until it is idle or ends.

        A link that is idle has no task, since thousands of suspended ones take memory.
        """
        try:
            if not session.sender.device:
                await session.greet()
            while session.is_open:
                if connection.is_idle and not session.is_training:
                    connection.call_on_news(functools.partial(resume, connection, session))
                    return
                await session.handle_next()
        except (ConnectionClosed, TimeoutError):
            pass
        except Exception:
            log.exception("A device's link failed.")
        sessions.end(session)
        await connection.close()

    loop, handlers = asyncio.get_running_loop(), BackgroundTasks()
    failures = FailedOpenings()
    encryption = Encryption(identity.context, failures.note_tls_error) if identity.context else None
    endpoint = Endpoint(encryption, page, begin, GREETING_SECONDS, failures)
    server = await loop.create_server(lambda: ServerConnection(endpoint), sock=listener)
    listener.listen(socket.SOMAXCONN)
    try:
        yield
    finally:
        # The server closes last, since a connection that was just accepted still needs it.
        loop.remove_reader(listener)
        # Devices send again whatever was not acknowledged, so nothing is gained by waiting.
        while listener.connections:
            for accepted in list(listener.connections.values()):
                accepted.cut()
            await asyncio.sleep(0.005)
        server.close()
        await handlers.wait()
