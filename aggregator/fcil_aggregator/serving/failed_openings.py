"""Saying why connections fail before they open, where a proxy or a balancer is the likely cause."""

from fcil_aggregator.tasks import log

_PROXY_HEADERS = (b"PROXY ", b"\r\n\r\n\0\r\nQUIT\n")  # Versions 1 and 2 of HAProxy's protocol.
_WARNING_OF_TLS_ERROR = {
    "UNSUPPORTED_PROTOCOL": (
        "A client offered no TLS 1.3, and was turned away. If that is a balancer's health check, "
        "have it only open a TCP connection, or get /healthz from the `monitor` address."
    ),
    "HTTP_REQUEST": (
        "A client sent plain HTTP to the TLS port, and was turned away. A health check can get "
        "/healthz from the `monitor` address. A proxy that ends TLS needs `tls = false`."
    ),
}


class FailedOpenings:
    """A log of connections that failed to open.

    It logs each cause once, since health checks come every few seconds.
    """

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def check_start(self, data: bytes) -> None:
        """Take the first bytes of a connection."""
        if data.startswith(_PROXY_HEADERS):
            self._warn(
                "A connection began with a PROXY protocol header, which the aggregator does not "
                "read, and was turned away. Turn that off in the balancer."
            )

    def note_tls_error(self, reason: str) -> None:
        """Take OpenSSL's name for an error."""
        if warning := _WARNING_OF_TLS_ERROR.get(reason):
            self._warn(warning)

    def _warn(self, warning: str) -> None:
        if warning not in self._logged:
            self._logged.add(warning)
            log.warning("%s", warning)
