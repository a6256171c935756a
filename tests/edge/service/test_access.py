import logging
import socket

import pytest

from fcil_edge import InputError, StateError
from fcil_edge.service.operations import OPERATIONS
from fcil_edge.service.tls import self_signed_context
from service_support import Client, served


def status(client, **headers):
    return client.send("GET", "/v1/status", headers=headers)


def test_every_operation_needs_the_token(client):
    for operation in OPERATIONS:
        reply = client.send(operation.method, operation.path, headers={"Authorization": None})
        assert reply.failure == (401, "bad_token")
        assert reply.headers["WWW-Authenticate"] == "Bearer"
    for wrong in "Bearer", "Bearer é", f"Bearer {client.token[:-1]}", f"Basic {client.token}":
        assert status(client, Authorization=wrong).status == 401
    assert status(client, Authorization=f"bearer {client.token}").status == 200


def test_the_page_and_health_need_no_token_and_hold_none(client):
    for path in "/", "/main.js", "/healthz", "/openapi.json":
        reply = client.send("GET", path, headers={"Authorization": None})
        assert reply.status == 200
        assert "frame-ancestors 'none'" in reply.headers["Content-Security-Policy"]
        assert client.token.encode() not in reply.body
    assert client.send("GET", "/healthz", headers={"Host": "pod.example"}).body == b"ok\n"


def test_a_wrong_method(client):
    reply = client.send("GET", "/v1/learn")
    assert (reply.failure, reply.headers["Allow"]) == ((405, "wrong_method"), "POST")


def test_hosts(alone, state):
    with served(alone, state, hosts=["Camera.example"]) as client:
        for host in "localhost:9", "127.0.0.1", "[::1]:8770", "camera.EXAMPLE:443":
            assert status(client, Host=host).status == 200
        for host in "other.example", "localhost.other.example", "other@localhost", "192.0.2.1", "[":
            assert status(client, Host=host).failure == (403, "bad_host")
        assert client.send("GET", "/", headers={"Host": "other.example"}).status == 403


def test_origins(client):
    assert status(client, Origin=client.url).status == 200
    for origin in "https://other.example", "null", "http://127.0.0.1:9", f"{client.url}.example":
        reply = status(client, Origin=origin)
        assert reply.failure == (403, "bad_origin")
        assert "Access-Control-Allow-Origin" not in reply.headers


def test_a_proxy_that_changes_the_host_is_named_unless_the_browser_vouches(client):
    changed = {"Host": "localhost", "Origin": "https://localhost:8443"}
    assert client.send("GET", "/main.js", headers=changed).status == 200
    assert "Host $http_host" in status(client, **changed).json["message"]
    for site, expected in ("same-origin", 200), ("same-site", 403), ("cross-site", 403):
        assert status(client, **changed, **{"Sec-Fetch-Site": site}).status == expected


def test_the_token_is_made_once_and_is_the_owners(alone, state):
    file = state / "service-token"
    with served(alone, state) as first:
        assert (file.read_text().strip(), file.stat().st_mode & 0o777) == (first.token, 0o600)
    file.chmod(0o644)
    with served(alone, state) as second:
        assert (second.token, file.stat().st_mode & 0o777) == (first.token, 0o600)
    file.write_text("")
    with pytest.raises(StateError, match="Delete it"), served(alone, state):
        pass
    file.unlink()
    with served(alone, state) as third:
        assert status(third, Authorization=f"Bearer {first.token}").status == 401


def test_a_malformed_request_does_not_log_the_token(client, caplog):
    caplog.set_level(logging.DEBUG)
    with socket.create_connection(client.address, 30) as link:
        link.sendall(f"GET / HTTP/1.1\r\nAuthorization Bearer {client.token}\r\n\r\n".encode())
        assert b" 400 " in link.recv(100)
    assert client.token not in caplog.text


@pytest.fixture
def off_loopback(monkeypatch):
    """The service takes its address for a public one, and the test still stays on loopback."""
    monkeypatch.setattr("fcil_edge.service.server.is_loopback", lambda host: False)


@pytest.mark.usefixtures("off_loopback")
def test_off_loopback_it_serves_only_tls(alone, state):
    with served(alone, state) as client:
        assert client.url.startswith("https://")
        assert status(client, Origin=client.url).status == 200
        assert status(client, Origin=client.url.replace("https", "http")).status == 403
        assert status(client, Host="192.0.2.1").status == 200
        assert status(client, Host="other.example").status == 403
        with pytest.raises(ConnectionError):
            status(Client(client.url, client.token))
    assert (state / "service-key.pem").stat().st_mode & 0o777 == 0o600


@pytest.mark.usefixtures("off_loopback")
def test_its_certificate_is_replaced_only_when_it_must_be(alone, state):
    def certificate(*hosts):
        with served(alone, state, hosts=hosts) as client:
            assert status(client).status == 200
            return client.certificate.read_bytes()

    first = certificate("camera.example")
    assert certificate("camera.example") == certificate() == first
    second = certificate("192.0.2.1")
    (state / "service-key.pem").write_text("damaged")
    assert len({first, second, certificate("192.0.2.1")}) == 3


def test_the_operators_certificate(alone, state, tmp_path):
    self_signed_context(tmp_path, ["127.0.0.1"])
    certificate, key = tmp_path / "service-cert.pem", tmp_path / "service-key.pem"
    with served(alone, state, tls_cert=certificate, tls_key=key) as client:
        assert status(Client(client.url, client.token, certificate)).status == 200
    for settings, cause in (
        ({"tls_cert": certificate}, "both"),
        ({"tls_cert": key, "tls_key": key}, "PEM certificate"),
        ({"hosts": ["camera.example:443"]}, "no port"),
        ({"listen": "127.0.0.1:port"}, "HOST:PORT"),
    ):
        with pytest.raises(InputError, match=cause), served(alone, state, **settings):
            pass
