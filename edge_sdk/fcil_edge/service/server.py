"""Listening: on loopback in clear text, and anywhere else with TLS."""

import asyncio
import contextlib
import functools
import logging
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from fcil_edge.device import Device
from fcil_edge.service import limits, tls
from fcil_edge.service.access import Access, host_name
from fcil_edge.service.app import make_app
from fcil_edge.service.connections import HttpConnection, IdleClosingSocket
from fcil_edge.service.credentials import load_token
from fcil_proto.errors import InputError
from fcil_proto.joincode import address_of, host_and_port, is_loopback
from fcil_proto.sockets.binding import bind

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_LOOPBACK_HOSTS = frozenset(["localhost", "127.0.0.1", "::1"])
_IDLE_SECONDS = 120
_ACCEPTS = 16
"""The most connections accepted in one pass of the loop.

Those that give way take a few passes to close.
"""
_STOP_SECONDS = 2
"""aiohttp waits this long for requests to end, twice over. A container gets 10 s to stop."""


@dataclass(frozen=True)
class ServiceSettings:
    """Where and how the service listens. `hosts` are more names that it answers to."""

    listen: str = "127.0.0.1:0"
    hosts: Sequence[str] = ()
    tls_cert: Path | None = None
    tls_key: Path | None = None


@dataclass(frozen=True)
class Service:
    """A running service. `certificate` is the file for clients to trust, if it is self-signed."""

    url: str
    access: Access
    certificate: Path | None

    def page_link(self) -> str:
        """Return a new link to the camera page, which works once."""
        return self.access.page_link(self.url)


@contextlib.asynccontextmanager
async def serving(device: Device, state: Path, settings: ServiceSettings) -> AsyncIterator[Service]:
    """Serve `device`, whose folder is `state`. It is left open afterwards.

    Raises:
        InputError: The address, a host or the certificate cannot be used.
        StateError: The token's file is damaged.
    """
    with IdleClosingSocket(bind(settings.listen, "--listen")) as listener:
        bound_to, port = listener.getsockname()[:2]
        host = host_name(_LOOPBACK_OF_WILDCARD.get(bound_to, host_and_port(settings.listen)[0]))
        hosts = _LOOPBACK_HOSTS | {host, *map(host_name, settings.hosts)}
        context, certificate = _given_context(settings), None
        if context is None and not is_loopback(bound_to):
            context = tls.self_signed_context(state, hosts)
            certificate = state / tls.CERTIFICATE_FILE
        access = Access(load_token(state), hosts, has_tls=context is not None)
        runner = web.AppRunner(make_app(device, access, listener), shutdown_timeout=_STOP_SECONDS)
        await runner.setup()
        try:
            with contextlib.closing(await _listen(runner, listener, context)):
                url = f"{'https' if context else 'http'}://{address_of(host, port)}"
                yield Service(url, access, certificate)
        finally:
            await runner.cleanup()


async def _listen(
    runner: web.AppRunner, listener: IdleClosingSocket, context: ssl.SSLContext | None
) -> asyncio.Server:
    loop = asyncio.get_running_loop()
    assert runner.server is not None
    connection = functools.partial(
        HttpConnection,
        runner.server,
        loop=loop,
        access_log=_silent_logger(),
        logger=_silent_logger(),
        auto_decompress=False,
        keepalive_timeout=_IDLE_SECONDS,
        max_line_size=limits.ADDRESS_BYTES,
        max_field_size=limits.HEADER_BYTES,
    )
    server = await loop.create_server(connection, sock=listener, ssl=context, backlog=_ACCEPTS)
    listener.listen(socket.SOMAXCONN)
    return server


def _given_context(settings: ServiceSettings) -> ssl.SSLContext | None:
    if settings.tls_cert and settings.tls_key:
        return tls.server_context(settings.tls_cert, settings.tls_key)
    if settings.tls_cert or settings.tls_key:
        raise InputError("Give both --tls-cert and --tls-key, or neither.")
    return None


def _silent_logger() -> logging.Logger:
    """Return a logger that drops everything.

    aiohttp logs the lines of a malformed request, and one of them may hold the token.
    """
    logger = logging.Logger("aiohttp, silenced")
    logger.disabled = True
    return logger


def stop_signal() -> asyncio.Event:
    """Return an event that Ctrl-C or SIGTERM sets. Call it in the main thread's running loop."""
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    return stop
