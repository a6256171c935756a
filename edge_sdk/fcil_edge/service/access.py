"""Who may call the service: the checks of `Host`, `Origin` and the token."""

import hmac
import ipaddress
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from fcil_edge.service.credentials import TOKEN_FILE
from fcil_edge.service.failures import RequestError
from fcil_proto.errors import InputError
from fcil_proto.joincode import is_loopback

_LINK_SECONDS = 3600
_MOST_LINKS = 100
_NAME = r"[a-z0-9_.-]{1,253}"
_HOST_HEADER = re.compile(rf"(?:(?P<name>{_NAME})|\[(?P<ipv6>[0-9a-f:.]+)\])(?::[0-9]{{1,5}})?")


def is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def host_name(text: str) -> str:
    """Return a name or an IP address that an operator gave, as it is compared with `Host`."""
    host = text.lower().removeprefix("[").removesuffix("]")
    if not is_ip_address(host) and not re.fullmatch(_NAME, host):
        raise InputError(
            f"{text!r} is not a host. Give a name in ASCII or an IP address, with no port."
        )
    return host


@dataclass(frozen=True)
class Access:
    """The checks on a caller.

    `hosts` are the names that the service answers to, besides loopback.
    """

    token: str = field(repr=False)
    hosts: frozenset[str]
    has_tls: bool
    _codes: dict[str, float] = field(default_factory=dict, repr=False)
    """When the code of each unused page link expires. Until then it serves as the token does."""

    def check_host(self, headers: Mapping[str, str]) -> None:
        """Refuse another site's pages, even if its name has been pointed at this machine.

        The port is not compared, since a tunnel or a container may map it to another.
        """
        authority = headers.get("Host", "").lower()
        found = _HOST_HEADER.fullmatch(authority)
        if not found or not self._answers_to(found["name"] or found["ipv6"]):
            raise RequestError(
                "bad_host",
                f"This service does not answer to the host {authority[:100]!r}. If that is its "
                "name, start it with --allow-host NAME.",
            )

    def check_origin(self, headers: Mapping[str, str]) -> None:
        """Refuse other sites' pages. Only a browser sets `Sec-Fetch-Site`, and no page can."""
        origin, authority = headers.get("Origin"), headers.get("Host", "").lower()
        if origin is None or headers.get("Sec-Fetch-Site") == "same-origin":
            return
        # Without TLS of its own, it may be behind a proxy that has.
        schemes = ["https"] if self.has_tls else ["http", "https"]
        if origin not in [f"{scheme}://{authority}" for scheme in schemes]:
            raise RequestError(
                "bad_origin",
                f"The page is at {origin[:100]}, but its request names the host {authority}. Pages "
                "from other sites may not call this service. A proxy must pass `Host` on "
                "unchanged: in nginx, `proxy_set_header Host $http_host`.",
            )

    def _answers_to(self, host: str) -> bool:
        # Only a name can be pointed here by someone else, so any address of this machine will do.
        return host in self.hosts or is_loopback(host) or (self.has_tls and is_ip_address(host))

    def page_link(self, url: str) -> str:
        """Return a link to the camera page, with a code that the page spends at once.

        The link has no token, since a browser keeps its addresses.
        """
        if len(self._codes) == _MOST_LINKS:
            del self._codes[next(iter(self._codes))]
        code = secrets.token_hex(24)
        self._codes[code] = time.monotonic() + _LINK_SECONDS
        return f"{url}/#{code}"

    def spend_code(self, headers: Mapping[str, str]) -> None:
        self.check_token(headers)  # Another request may have spent it since this one was let in.
        self._codes.pop(_bearer_token(headers), None)

    def check_token(self, headers: Mapping[str, str]) -> None:
        given, now = _bearer_token(headers), time.monotonic()
        valid = [self.token, *(code for code, end in self._codes.items() if now < end)]
        if not (given.isascii() and any(hmac.compare_digest(given, own) for own in valid)):
            raise RequestError(
                "bad_token",
                "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`, "
                f"with what the file {TOKEN_FILE} in the device's state folder holds.",
            )


def _bearer_token(headers: Mapping[str, str]) -> str:
    scheme, _, given = headers.get("Authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else ""
