"""How a device verifies the aggregator's certificate."""

import ssl


def client_context(authority: bytes) -> ssl.SSLContext:
    """Return a TLS context that trusts only the PEM `authority`.

    If that is empty, it trusts the system's authorities.
    """
    context = ssl.create_default_context(cadata=authority.decode("ascii", "ignore") or None)
    # Python's own flags differ between versions. An intermediate may be pinned, and an authority
    # need not have the extensions that plain `openssl req -x509` leaves out.
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
