"""A TCP connection to the aggregator, straight or through the proxy that the environment names."""

import asyncio
import base64
import http.client
import socket
import urllib.request
from urllib.parse import unquote, urlsplit

from fcil_edge.sync.threads import in_thread
from fcil_proto.errors import InputError
from fcil_proto.joincode import address_of, is_loopback

_TCP_SECONDS = 15.0


def proxy_for(host: str, port: int) -> str | None:
    """Return `HTTPS_PROXY`, unless `NO_PROXY` names the host or the host is this machine."""
    # `NO_PROXY` may have an IPv6 address with or without brackets.
    if is_loopback(host) or any(map(urllib.request.proxy_bypass, [address_of(host, port), host])):
        return None
    return urllib.request.getproxies().get("https")


async def dial(host: str, port: int) -> socket.socket:
    """Open a TCP connection to the host.

    Raises OSError if it cannot be reached, and InputError if the proxy's address is wrong.
    """
    if proxy := proxy_for(host, port):
        return await in_thread(lambda: _tunnel(proxy, host, port), "fcil-proxy")
    failure = OSError(f"{host} has no address")
    for family, kind, protocol, _, address in await _addresses(host, port):
        plain = socket.socket(family, kind, protocol)
        try:
            plain.setblocking(False)
            async with asyncio.timeout(_TCP_SECONDS):
                await asyncio.get_running_loop().sock_connect(plain, address)
        except BaseException as error:
            plain.close()
            if not isinstance(error, OSError):
                raise
            failure = error
        else:
            return plain
    raise failure


async def _addresses(host: str, port: int) -> list[tuple[int, int, int, str, tuple[object, ...]]]:
    def look_up(flags: int = 0) -> list[tuple[int, int, int, str, tuple[object, ...]]]:
        try:
            return list(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags))
        except UnicodeError:
            raise InputError(f"{host!r} is not a host's name. Check the address.") from None

    try:
        return look_up(socket.AI_NUMERICHOST)
    except socket.gaierror:
        return await in_thread(look_up, "fcil-dns")


def _tunnel(proxy: str, host: str, port: int) -> socket.socket:
    # No message repeats the proxy's URL, which may hold a password.
    try:
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError("another scheme")
        connection = http.client.HTTPConnection(parts.hostname, parts.port, _TCP_SECONDS)
    except (ValueError, http.client.InvalidURL):
        raise InputError("HTTPS_PROXY must be http://HOST:PORT, with any USER:PASSWORD@.") from None
    headers = {"Host": address_of(host, port)}
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Proxy-Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    # Early releases of Python 3.11 and 3.12 put no brackets round an IPv6 address themselves.
    connection.set_tunnel(f"[{host}]" if ":" in host else host, port, headers)
    try:
        connection.connect()
    except (OSError, http.client.HTTPException) as error:
        connection.close()
        raise OSError(f"the proxy at {parts.hostname} gave no tunnel: {error}") from None
    tunnel: socket.socket = connection.sock
    return tunnel
