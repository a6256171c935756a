"""Whom a device trusts, and how it gets there. Every server here is on loopback."""

import asyncio
import base64
import contextlib
import logging
import re
import selectors
import shutil
import socket
import socketserver
import subprocess
import threading

import pytest
from msgspec.structs import replace

from device_support import images
from fcil_edge import Device, InputError, RefusedError, SyncTimeoutError
from fcil_edge.sync import client
from fcil_edge.sync.connect import open_link
from fcil_edge.sync.dialling import proxy_for
from fcil_fleet import Fleet
from fcil_proto.files import raise_descriptor_limit
from fcil_proto.joincode import JoinCode, host_and_port
from fcil_proto.meter import Meter
from nginx_support import free_address, nginx
from support import eventually, guide_blocks

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
BEYOND_THE_PROXY = "aggregator.invalid:8765"


@pytest.fixture(autouse=True)
def no_proxy_settings(monkeypatch):
    for name in "https_proxy", "no_proxy", "all_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def certificate(folder, name, issuer=None, *, signs=False):
    """As plain `openssl req -x509` makes it, with none of the extensions that strictness wants."""
    key, file = folder / f"{name}.key", folder / f"{name}.pem"
    arguments = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    arguments += ["-nodes", "-subj", f"/CN={name}", "-keyout", key, "-out", file]
    if issuer:
        arguments += ["-CA", issuer, "-CAkey", issuer.with_suffix(".key")]
    if not signs:
        arguments += ["-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    subprocess.run(arguments, check=True, capture_output=True)
    return file


@needs_openssl
@pytest.mark.parametrize("pinned", ["root", "intermediate", "commented"])
def test_an_operators_own_authority_is_trusted_on_every_python(tmp_path, pinned):
    root = certificate(tmp_path, "root", signs=True)
    authority = (
        certificate(tmp_path, "second", root, signs=True) if pinned == "intermediate" else root
    )
    leaf = certificate(tmp_path, "server", authority)
    if pinned == "commented":
        authority.write_bytes("# Főtanúsítvány\n".encode() + authority.read_bytes())
    files = {"tls_cert": leaf, "tls_key": leaf.with_suffix(".key"), "tls_ca": authority}
    with Fleet(1, settings={key: str(file) for key, file in files.items()}) as fleet:
        fleet.teach(0, "cat")
        assert fleet[0].counts.shared == 10


def test_another_aggregator_at_the_address_is_told_nothing(sent, fcil_fleet):
    with Fleet(0) as other:
        address = JoinCode.parse(other.operator.invite()).url
        fcil_fleet[0].close()
        sent.clear()
        with pytest.raises(RefusedError, match="not this fleet's aggregator"):
            fcil_fleet.restart_device(0, address=address).sync()
    assert sent == []


class Tunnel(socketserver.StreamRequestHandler):
    """An HTTP proxy that leads to the server's `target`, whatever it is asked for."""

    rbufsize = 0

    def handle(self):
        self.server.requests.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
        if self.server.target is None:
            self.wfile.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            return
        with (
            socket.create_connection(self.server.target) as far,
            selectors.DefaultSelector() as both,
        ):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            self.server.hellos.append(self.request.recv(65536, socket.MSG_PEEK))
            both.register(far, selectors.EVENT_READ, self.request)
            both.register(self.request, selectors.EVENT_READ, far)
            with contextlib.suppress(OSError):
                while data := (ready := both.select()[0][0]).fileobj.recv(65536):
                    ready.data.sendall(data)


@pytest.fixture
def proxy(fcil_fleet, monkeypatch):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.requests, server.target = [], host_and_port(fcil_fleet.wires[0].address)
        server.hellos = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        port = server.server_address[1]
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@127.0.0.1:{port}")
        yield server
        server.shutdown()


def test_a_device_whose_only_way_out_is_a_proxy_joins_and_syncs(fcil_fleet, proxy, state):
    with Device(state, fcil_fleet.operator.invite(BEYOND_THE_PROXY)) as device:
        device.learn(images("cat", 5), "cat")
        assert device.sync().shared == 5
        assert device.traffic.total.down > fcil_fleet.extractor_file.stat().st_size
    assert len(proxy.requests) == 2
    for request in proxy.requests:
        assert request.startswith(f"CONNECT {BEYOND_THE_PROXY} ")
        assert base64.b64encode(b"me:p@ss").decode() in request


def test_a_proxys_refusal_is_named_without_its_password(fcil_fleet, proxy, state, monkeypatch):
    proxy.target = None
    with Device(state, fcil_fleet.operator.invite(BEYOND_THE_PROXY)) as device:
        eventually(lambda: len(proxy.requests) > 1)
        with pytest.raises(SyncTimeoutError, match=r"proxy.*407") as raised:
            device.sync(0.01)
        assert "p%40ss" not in str(raised.value)
        monkeypatch.setenv("HTTPS_PROXY", "socks5://127.0.0.1:1")
        with pytest.raises(InputError, match="HTTPS_PROXY must be"):
            device.sync()


def test_no_proxy_is_obeyed_and_loopback_is_never_proxied(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", ".inside.invalid")
    assert proxy_for("fleet.outside.invalid", 443) == "http://127.0.0.1:3128"
    for host in "fleet.inside.invalid", "localhost", "127.0.0.1", "::1":
        assert proxy_for(host, 443) is None


def test_an_ipv6_address_has_brackets_for_the_proxy(fcil_fleet, proxy, state, monkeypatch):
    address = "[2001:db8::1]:8765"  # Reserved for examples. The proxy leads to loopback anyway.
    with Device(state, fcil_fleet.operator.invite(address)) as device:
        device.sync()
    assert proxy.requests[0].startswith(f"CONNECT {address} ")
    for spelling in "2001:db8::1", "[2001:db8::1]", address:
        monkeypatch.setenv("NO_PROXY", spelling)
        assert proxy_for("2001:db8::1", 8765) is None


def test_tls_names_the_addresss_host_for_a_balancer(fcil_fleet, proxy, state):
    with Device(state, fcil_fleet.operator.invite(BEYOND_THE_PROXY)) as device:
        device.sync()
    assert [b"aggregator.invalid" in hello for hello in proxy.hellos] == [True, True]


def test_the_name_in_the_code_is_still_required(sent, fcil_fleet, state):
    code = replace(JoinCode.parse(fcil_fleet.operator.invite()), hostname="other.fcil")
    for device in fcil_fleet.devices:
        device.close()
    sent.clear()
    with Device(state, code.text()) as device, pytest.raises(RefusedError, match=r"other\.fcil"):
        device.sync()
    assert sent == []


@contextlib.contextmanager
def fleet_behind_a_proxy(folder):
    """Yields it, and a function that runs nginx with the guide's file after any replacements."""
    authority, address = certificate(folder, "root", signs=True), free_address()
    certificate(folder, "server", authority)
    settings = {"tls": False, "tls_ca": str(authority), "address": f"wss://{address}"}
    with Fleet(0, settings=settings) as fleet:

        def start(pattern="^$", replacement=""):
            config = re.sub(pattern, replacement, guide_blocks("guides/deploy.md", "nginx"))
            config = config.replace("127.0.0.1:8765", fleet._host.aggregator.address)
            return nginx(folder, config, address)

        yield fleet, start


@needs_openssl
def test_the_docs_nginx_file_carries_a_device_beside_300_other_links(tmp_path, state):
    async def open_links(code, stack):
        for _ in range(300):
            link = await open_link(code, (tmp_path / "root.pem").read_bytes(), Meter())
            stack.callback(link.abort)

    async def run(code):
        with contextlib.ExitStack() as stack:
            await open_links(JoinCode.parse(code), stack)
            with Device(state, code) as device:
                device.learn(images("cat", 5), "cat", timeout=30)
                assert device.sync().classes == 1

    raise_descriptor_limit()
    with fleet_behind_a_proxy(tmp_path) as (fleet, start), start():
        asyncio.run(run(fleet.operator.invite()))


@needs_openssl
@pytest.mark.parametrize(
    "fault",
    [
        ("proxy_(http_version|set_header) .*", ""),
        ("proxy_set_header .*", ""),
        ("proxy_pass .*", "return 400;"),
    ],
    ids=["no websocket lines", "no headers", "400"],
)
def test_a_proxy_that_passes_no_websocket_is_named(tmp_path, state, fault):
    with (
        fleet_behind_a_proxy(tmp_path) as (fleet, start),
        Device(state, fleet.operator.invite(), background=False) as device,
    ):
        with start(*fault), pytest.raises(RefusedError, match=r"A proxy at .* Upgrade"):
            device.sync(10)
        with start():
            assert device.sync().classes == 0


@needs_openssl
def test_a_proxys_own_error_is_logged_once_and_tried_again(tmp_path, state, caplog):
    caplog.set_level(logging.DEBUG, "fcil_edge")
    with (
        fleet_behind_a_proxy(tmp_path) as (fleet, start),
        Device(state, fleet.operator.invite()) as device,
    ):
        with start("proxy_pass .*", "return 500;"):
            eventually(lambda: caplog.text.count("HTTP 500") > 2)
        with start():
            assert device.sync().classes == 0
    (warning,) = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert "a proxy answered HTTP 500" in warning


@needs_openssl
def test_a_changed_authority_asks_for_a_new_code_which_works(tmp_path):
    def make_certificates():
        authority = certificate(tmp_path, "root", signs=True)
        leaf = certificate(tmp_path, "server", authority)
        return {"tls_cert": leaf, "tls_key": leaf.with_suffix(".key"), "tls_ca": authority}

    with Fleet(1, settings={key: str(file) for key, file in make_certificates().items()}) as fleet:
        fleet.teach(0, "cat")
        make_certificates()
        fleet.restart_aggregator()
        with pytest.raises(RefusedError, match="a new join code"):
            fleet[0].sync()
        fleet[0].close()
        with Device(fleet.device_state(0), fleet.operator.invite()) as device:
            assert device.sync().shared == 10


@pytest.mark.fcil_fleet(1, settings={"heartbeat": 0.1})
def test_tries_that_fail_slowly_back_off_until_a_link_holds(fcil_fleet, monkeypatch):
    failures = []
    monkeypatch.setattr(client, "backoff", lambda count, *_: failures.append(count) or 0.01)
    monkeypatch.setattr(client, "_STABLE_SECONDS", 0)
    with monkeypatch.context() as impatient:
        impatient.setattr(client, "HANDSHAKE_SECONDS", 0.05)
        fcil_fleet.cut(0, silently=True)
        eventually(lambda: 3 in failures)
    fcil_fleet.restore(0)
    eventually(lambda: fcil_fleet[0].online)
    failures.clear()
    fcil_fleet.cut(0)
    assert eventually(lambda: failures)[0] == 0
