"""Health, Prometheus metrics and the status page, over plain HTTP on a port of their own.

They have their own thread, so they answer however busy the devices keep the event loop.
"""

import contextlib
import re
import selectors
import socket
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector
from prometheus_client.exposition import generate_latest

from fcil_aggregator.admin.status import FleetStatus
from fcil_aggregator.console.metrics import Metrics, Vitals
from fcil_aggregator.console.overview import OverviewReader
from fcil_aggregator.store import access
from fcil_aggregator.store.database import Database
from fcil_proto.errors import InputError, StateError
from fcil_proto.joincode import address_of, host_and_port, is_loopback
from fcil_proto.sockets.binding import bind

_STALLED_SECONDS = 15.0
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def _read_page() -> dict[str, tuple[str, bytes]]:
    """Return the media type and content of each of the page's files, by its path in a URL."""
    found = {}
    for file in files(__package__).joinpath("page").iterdir():
        if media_type := _MEDIA_TYPES.get(Path(file.name).suffix):
            path = "/" + file.name.removesuffix("index.html")
            found[path] = f"{media_type}; charset=utf-8", file.read_bytes()
    return found


_PAGE_FILES = _read_page()


def _bind_as_before(address: str, port_file: Path) -> socket.socket:
    """Bind the monitor's socket.

    Where any port will do, take the last one if it is free, so that an open page recovers.
    """
    host, port = host_and_port(address)
    with contextlib.suppress(OSError, ValueError, InputError):
        return bind(address_of(host, port or int(port_file.read_text())), "--monitor")
    listening = bind(address, "--monitor")
    with contextlib.suppress(OSError):
        port_file.touch(0o600)
        port_file.write_text(str(listening.getsockname()[1]))
    return listening


class Monitor(ThreadingHTTPServer):
    def __init__(
        self, address: str, state: Path, database: Database, vitals: Callable[[], Vitals]
    ) -> None:
        listening = _bind_as_before(address, state / "monitor-port")
        super().__init__(listening.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listening
        host, port = listening.getsockname()[:2]
        self.url = "http://" + address_of(
            {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port
        )
        self.database, self.vitals, self.reader = database, vitals, OverviewReader(state)
        self.registry = CollectorRegistry()
        self.registry.register(Metrics(vitals, self._status))
        ProcessCollector(registry=self.registry)
        self._stop, stopped = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, args=[stopped], name="fcil-monitor")
        self._thread.start()

    def _status(self) -> FleetStatus:
        with self.database.snapshot() as db:
            return self.reader.status(db)

    def _serve(self, stopped: socket.socket) -> None:
        # `serve_forever` would notice a stop only at its next poll.
        with stopped, selectors.DefaultSelector() as selector:
            selector.register(stopped, selectors.EVENT_READ)
            selector.register(self, selectors.EVENT_READ)
            while all(key.fileobj is self for key, _ in selector.select()):
                self.handle_request()

    def server_close(self) -> None:
        self._stop.close()
        self._thread.join()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Monitor
    timeout = 10

    def do_GET(self) -> None:
        with contextlib.suppress(ConnectionError, TimeoutError):
            code, kind, body = self._route()
            self.send_response_only(code)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Security-Policy", _POLICY)
            self.send_header("X-Content-Type-Options", "nosniff")
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(body)

    def _route(self) -> tuple[HTTPStatus, str, bytes]:
        path = self.path.partition("?")[0]
        if path == "/healthz":
            if self.server.vitals().seconds_since_tick < _STALLED_SECONDS:
                return HTTPStatus.OK, "text/plain", b"ok\n"
            return HTTPStatus.SERVICE_UNAVAILABLE, "text/plain", b"stalled, or the store is down\n"
        if path == "/metrics":
            return HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(self.server.registry)
        # The page and its secret are never in clear text off this machine.
        if path in _PAGE_FILES and is_loopback(self.client_address[0]):
            return HTTPStatus.OK, *_PAGE_FILES[path]
        if path == "/status.json" and is_loopback(self.client_address[0]):
            try:
                return self._status()
            except StateError:
                return HTTPStatus.SERVICE_UNAVAILABLE, "text/plain", b"the store is down\n"
        return HTTPStatus.NOT_FOUND, "text/plain", b"not found\n"

    def _status(self) -> tuple[HTTPStatus, str, bytes]:
        given = re.fullmatch("Bearer ([0-9a-f]{32})", self.headers.get("Authorization", ""))
        with self.server.database.snapshot() as db:
            expires = access.expiry(db, "page", bytes.fromhex(given[1])) if given else None
            if expires is None or expires <= time.time():
                return HTTPStatus.UNAUTHORIZED, "text/plain", b"run `aggregator page` for a link\n"
            content = self.server.reader.overview(db, expires)
        return HTTPStatus.OK, "application/json", msgspec.json.encode(content)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since scrapes and probes would drown the log."""
