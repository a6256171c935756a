"""Health, Prometheus metrics and the status page, over plain HTTP on a port of their own.

They have their own thread, so they answer however busy the devices keep the event loop.
"""

import base64
import contextlib
import hashlib
import re
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from fcil_aggregator import status
from fcil_aggregator.listener import bind
from fcil_aggregator.node import Node
from fcil_aggregator.store import access
from fcil_proto.errors import StateError
from fcil_proto.joincode import address_of, is_loopback

_STALLED_SECONDS = 15.0
_PAGE = files(__package__).joinpath("page.html").read_bytes()
_POLICY = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'" + "".join(
    f"; {tag.decode()}-src 'sha256-{base64.b64encode(hashlib.sha256(body).digest()).decode()}'"
    for tag, body in re.findall(rb"<(script|style)>(.*?)</\1>", _PAGE, re.DOTALL)
)


class Monitor(ThreadingHTTPServer):
    def __init__(self, node: Node) -> None:
        listening = bind(node.settings.monitor, "--monitor")
        super().__init__(listening.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listening
        host, port = listening.getsockname()[:2]
        self.url = "http://" + address_of(
            {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port
        )
        self.node = node
        self.registry = CollectorRegistry()
        self.registry.register(_Metrics(node))
        ProcessCollector(registry=self.registry)
        self.alive()
        self._stop, stopped = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, args=[stopped], name="fcil-monitor")
        self._thread.start()

    def alive(self) -> None:
        """The event loop has just read the store."""
        self.last_tick = time.monotonic()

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
        with contextlib.suppress(ConnectionError):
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
            if time.monotonic() - self.server.last_tick < _STALLED_SECONDS:
                return HTTPStatus.OK, "text/plain", b"ok\n"
            return HTTPStatus.SERVICE_UNAVAILABLE, "text/plain", b"stalled, or the store is down\n"
        if path == "/metrics":
            return HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(self.server.registry)
        # The page and its secret are never in clear text off this machine.
        if path == "/" and is_loopback(self.client_address[0]):
            return HTTPStatus.OK, "text/html; charset=utf-8", _PAGE
        if path == "/status.json" and is_loopback(self.client_address[0]):
            try:
                return self._status()
            except StateError:
                return HTTPStatus.SERVICE_UNAVAILABLE, "text/plain", b"the store is down\n"
        return HTTPStatus.NOT_FOUND, "text/plain", b"not found\n"

    def _status(self) -> tuple[HTTPStatus, str, bytes]:
        given = re.fullmatch("Bearer ([0-9a-f]{32})", self.headers.get("Authorization", ""))
        with self.server.node.store.database.snapshot() as db:
            if not given or not access.is_invited(db, "page", bytes.fromhex(given[1]), time.time()):
                return HTTPStatus.UNAUTHORIZED, "text/plain", b"run `aggregator page` for a link\n"
            content = {"status": status.read(db), "devices": status.devices(db, limit=200)}
        return HTTPStatus.OK, "application/json", msgspec.json.encode(content)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes and probes would drown the log."""


class _Metrics(Collector):
    def __init__(self, node: Node) -> None:
        self._node = node

    def collect(self) -> Iterator[Metric]:
        node, view = self._node, self._node.view
        classes = len(view.published.head.classes) if view.published else 0
        yield GaugeMetricFamily("fcil_devices_online", "Links to this process", len(node.sessions))
        yield GaugeMetricFamily("fcil_classes", "Classes in the head", classes)
        yield GaugeMetricFamily("fcil_task", "The task that takes contributions", view.row.task)
        yield GaugeMetricFamily("fcil_head_tasks", "Tasks that the head covers", view.notice.tasks)
        coordinates = view.row.coordinator == node.id
        yield GaugeMetricFamily("fcil_coordinator", "1 if this process has the lease", coordinates)
        yield CounterMetricFamily("fcil_round_updates", "Updates used in rounds", node.updates)
        traffic = CounterMetricFamily(
            "fcil_socket_bytes", "Bytes on device links", labels=["direction", "kind"]
        )
        for kind, count in node.meter.traffic().by_kind.items():
            traffic.add_metric(["up", kind], count.up)
            traffic.add_metric(["down", kind], count.down)
        yield traffic
