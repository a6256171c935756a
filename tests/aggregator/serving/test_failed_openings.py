"""What a balancer may send, on a real socket."""

import contextlib
import socket
import ssl

import pytest

from fcil_fleet import Fleet
from fcil_proto.joincode import JoinCode, host_and_port


def tls_1_2_hello():
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="localhost").do_handshake()
    return sent.read()


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"PROXY TCP4 127.0.0.1 127.0.0.1 1 2\r\n", "PROXY protocol"),
        (b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0", "PROXY protocol"),
        (tls_1_2_hello(), "no TLS 1.3"),
        (b"GET /healthz HTTP/1.1\r\n\r\n", "plain HTTP"),
    ],
    ids=["PROXY 1", "PROXY 2", "TLS 1.2", "HTTP"],
)
def test_the_cause_is_logged_once(start, cause, caplog):
    with Fleet(0) as fleet:
        address = host_and_port(JoinCode.parse(fleet.operator.invite()).url)
        socket.create_connection(address, 30).close()
        for _ in range(3):
            with socket.create_connection(address, 30) as link:
                link.sendall(start)
                link.makefile("rb").read()
    assert [cause in record.getMessage() for record in caplog.records] == [True]
