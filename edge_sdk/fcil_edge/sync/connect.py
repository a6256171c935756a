"""Opening a link to the aggregator, which proves who it is before any secret is sent."""

import asyncio
import functools
import random
import ssl
from http import HTTPStatus
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus
from websockets.http11 import Response

from fcil_edge.sync.dialling import dial
from fcil_proto import limits
from fcil_proto.errors import RefusedError
from fcil_proto.joincode import JoinCode, fingerprint, host_and_port, to_url
from fcil_proto.meter import Meter
from fcil_proto.sockets.link import WEBSOCKET_OPTIONS, Link
from fcil_proto.sockets.metered import MeteredSocket
from fcil_proto.sockets.trust import client_context

HANDSHAKE_SECONDS = 60.0
_DATE_ERRORS = (9, 10)  # OpenSSL's X509_V_ERR_CERT_NOT_YET_VALID and X509_V_ERR_CERT_HAS_EXPIRED.
_CLOCK = "Check this device's clock. If that is right, the operator must renew the certificate."
_NEW_CODE = (
    "Check the address. If the operator has changed the certificate or its authority, give this "
    "device a new join code from `aggregator invite`. It keeps what it has learned."
)
_NOT_UPGRADED = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.UPGRADE_REQUIRED,
    HTTPStatus.HTTP_VERSION_NOT_SUPPORTED,
)


def backoff(failures: int, longest: float = 30.0) -> float:
    """Return the seconds until the next try.

    Each wait is random, so a fleet never returns in step.
    """
    return random.SystemRandom().uniform(0.5, 1) * min(longest, 0.1 * 2.0 ** min(failures, 20))


class ProxyError(ConnectionError):
    """Something answered over HTTP in the aggregator's place. It is worth trying again."""


async def fetch_authority(code: JoinCode, meter: Meter) -> bytes:
    """Return the certificate whose fingerprint is in the code. The request holds nothing secret."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    try:
        connection, _ = await _open(f"{code.url.rstrip('/')}/ca.pem", context, meter)
        connection.transport.abort()
    except InvalidStatus as reply:
        if reply.response.status_code != HTTPStatus.OK:
            raise _status_error(code, reply.response) from None
        if fingerprint(pem := bytes(reply.response.body)) == code.authority:
            return pem
    raise _impostor(code, "its certificate authority is not the one in the join code", _NEW_CODE)


async def open_link(code: JoinCode, authority: bytes, meter: Meter) -> Link:
    """Open a link, trusting `authority` alone or, if it is empty, the system's authorities."""
    context = _context(authority, checks_host=not code.hostname)
    try:
        connection, metered = await _open(code.url, context, meter)
    except ssl.SSLCertVerificationError as error:
        remedy = _CLOCK if error.verify_code in _DATE_ERRORS else _NEW_CODE
        raise _impostor(code, error.verify_message, remedy) from None
    except InvalidStatus as reply:
        raise _status_error(code, reply.response) from None
    # TLS names the address's host, which balancers route by. So a fixed name is checked here.
    certificate = connection.transport.get_extra_info("peercert") or {}
    if code.hostname and ("DNS", code.hostname) not in certificate.get("subjectAltName", ()):
        connection.transport.abort()
        raise _impostor(code, f"its certificate is not for {code.hostname}", _NEW_CODE)
    return Link(connection, metered, limits.MESSAGE_BYTES)


@functools.lru_cache(maxsize=4)
def _context(authority: bytes, *, checks_host: bool) -> ssl.SSLContext:
    try:
        context = client_context(authority)
    except (ssl.SSLError, ValueError):
        reason = "The fleet's authority is not a PEM certificate. Its operator must mend `tls_ca`."
        raise RefusedError("certificate", reason) from None
    context.check_hostname = checks_host
    return context


async def _open(
    url: str, context: ssl.SSLContext, meter: Meter
) -> tuple[ClientConnection, MeteredSocket]:
    host, port = host_and_port(to_url(url))
    secure = urlsplit(url).scheme == "wss"
    metered = MeteredSocket(await dial(host, port), meter, on_device=True)
    try:
        # Given a socket, websockets uses no proxy and follows no redirect.
        connection = await connect(
            url,
            sock=metered,
            ssl=context if secure else None,
            server_hostname=host if secure else None,
            open_timeout=HANDSHAKE_SECONDS,
            user_agent_header=None,
            **WEBSOCKET_OPTIONS,
        )
    except BaseException:
        # The transport, if one was made, lets go of the socket in the loop's next pass.
        asyncio.get_running_loop().call_soon(metered.close)
        raise
    return connection, metered


def _status_error(code: JoinCode, response: Response) -> Exception:
    """Explain an answer over HTTP that opened no websocket."""
    status = response.status_code
    if status == HTTPStatus.BAD_REQUEST and b"subprotocol" in response.body:
        reason = f"{code.url} does not speak this version of the protocol. Upgrade fcil."
        return RefusedError("version", reason)
    if status in _NOT_UPGRADED:
        return RefusedError(
            "proxy",
            f"A proxy at {code.url} does not pass websockets on (HTTP {status}). It must use "
            "HTTP/1.1, and pass on the Upgrade and Connection headers, as the nginx settings in "
            "docs/guides/deploy.md do.",
        )
    return ProxyError(
        f"a proxy answered HTTP {status} in the aggregator's place; its log tells whether the "
        "aggregator is down, the path is wrong, or it has run out of connections"
    )


def _impostor(code: JoinCode, why: str, remedy: str) -> RefusedError:
    return RefusedError(
        "certificate",
        f"The server at {code.url} is not this fleet's aggregator ({why}), so it was told "
        f"nothing. {remedy}",
    )
