"""The fleet's certificate authority, and the certificate that the aggregator shows."""

import contextlib
import datetime
import ssl
import time
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fcil_aggregator.settings import Settings
from fcil_aggregator.store.database import damaged
from fcil_aggregator.tasks import log
from fcil_proto.errors import InputError
from fcil_proto.files import write_atomically
from fcil_proto.joincode import FLEET_HOSTNAME, host_and_port, is_loopback
from fcil_proto.sockets.trust import client_context

_RENEW_SECONDS = 24 * 3600
_PEM = serialization.Encoding.PEM
# A machine with no battery-backed clock may wake up in 1970.
_VALID_FROM = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_FOR_EVER = datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC)
_NOT_YET_VALID = 9  # OpenSSL's X509_V_ERR_CERT_NOT_YET_VALID.


def new_authority() -> bytes:
    """Return a key and its self-signed certificate, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    return _issue(key, "fcil fleet", key, None, _FOR_EVER)


def check_settings(settings: Settings) -> None:
    if (settings.tls_cert is None) != (settings.tls_key is None):
        raise InputError("Set both `tls_cert` and `tls_key`, or neither.")
    if not settings.tls and not is_loopback(host_and_port(settings.listen)[0]):
        raise InputError(
            "`tls = false` is for a reverse proxy on this machine, so it needs a loopback "
            f"address, not {settings.listen}."
        )


class _Renewable(ssl.SSLContext):
    """A TLS context that hands each connection to the newest context.

    Loading a bad pair into one ruins it.
    """

    current: ssl.SSLContext

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.current.wrap_bio(*arguments, **options)


class TlsIdentity:
    """How the aggregator proves itself, and what a join code needs in order to check that."""

    def __init__(self, settings: Settings, state: Path, authority: bytes) -> None:
        self._settings, self._state, self._authority = settings, state, authority
        self.context: _Renewable | None = None
        self.trusted = _certificates(Path(settings.tls_ca)) if settings.tls_ca else b""
        """The certificates that devices pin, or empty if they use the system's authorities."""
        self.hostname = ""
        if settings.tls:
            self.context = _Renewable(ssl.PROTOCOL_TLS_SERVER)
            self._loaded_for = self._circumstances()
            self.context.current = self._load()

    async def renew_if_due(self) -> None:
        """Load the certificate again daily, and if the clock jumps or the operator's files change.

        A failure is logged.
        """
        if self.context is None or self._loaded_for == (now := self._circumstances()):
            return
        self._loaded_for = now
        try:
            self.context.current = self._load()
        except (InputError, OSError) as error:
            log.warning("The last good certificate stays in use. %s", error)

    def _circumstances(self) -> list[object]:
        found: list[object] = [time.time() // _RENEW_SECONDS]
        for file in filter(None, (self._settings.tls_cert, self._settings.tls_key)):
            with contextlib.suppress(OSError):
                found.append(Path(file).read_bytes())
        return found

    def _load(self) -> ssl.SSLContext:
        certificate, key = self._settings.tls_cert or self._issue_own(), self._settings.tls_key
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0
        try:
            context.load_cert_chain(certificate, key, password="")
            if self._settings.tls_cert and self.trusted:
                _shake_hands(context, self.trusted)
        except ssl.SSLCertVerificationError as error:
            if error.verify_code != _NOT_YET_VALID:  # That is this machine's clock.
                raise InputError(
                    f"Devices would refuse {certificate}: {error.verify_message}. It must be in "
                    "date, and lead to a certificate in `tls_ca`."
                ) from None
        except OSError as error:
            raise InputError(
                f"Cannot use {certificate} with {key}: {error}. "
                "Give a PEM certificate chain and its unencrypted key."
            ) from None
        return context

    def _issue_own(self) -> str:
        try:
            signer = serialization.load_pem_private_key(self._authority, None)
            issuer = x509.load_pem_x509_certificate(self._authority)
        except ValueError as error:
            raise damaged("the fleet's authority cannot be read") from error
        assert isinstance(signer, ec.EllipticCurvePrivateKey)
        self.trusted, self.hostname = issuer.public_bytes(_PEM), FLEET_HOSTNAME
        key, file = ec.generate_private_key(ec.SECP256R1()), self._state / "server.pem"
        until = datetime.datetime.fromtimestamp(time.time(), datetime.UTC) + datetime.timedelta(365)
        pem = _issue(key, FLEET_HOSTNAME, signer, issuer.subject, until)
        write_atomically(file, pem, private=True)
        return str(file)


def _certificates(file: Path) -> bytes:
    """Return the certificates in a PEM file, and nothing else that it may hold, such as a key."""
    try:
        content = file.read_bytes()
        parsed = b"".join(c.public_bytes(_PEM) for c in x509.load_pem_x509_certificates(content))
    except (OSError, ValueError) as error:
        raise InputError(f"`tls_ca` must be a PEM file of certificates. {file}: {error}") from None
    # Join codes pin these bytes, so a file that differs only in its spacing is left as it is.
    return content if b"".join(content.split()) == b"".join(parsed.split()) else parsed


def _shake_hands(server_context: ssl.SSLContext, trusted: bytes) -> None:
    """Verify the certificate as a device will, but for its name, which each join code gives."""
    context = client_context(trusted)
    context.check_hostname = False
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = context.wrap_bio(down, up), server_context.wrap_bio(up, down, server_side=True)
    for side in client, server, client, server, client:
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()


def _issue(
    key: ec.EllipticCurvePrivateKey,
    name: str,
    signer: ec.EllipticCurvePrivateKey,
    issuer: x509.Name | None,
    until: datetime.datetime,
) -> bytes:
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    signs = issuer is None
    usage = x509.KeyUsage(not signs, False, False, False, False, signs, signs, False, False)
    builder = (
        x509.CertificateBuilder(issuer or subject, subject, key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(until)
        .add_extension(x509.BasicConstraints(signs, None), critical=True)
        .add_extension(usage, critical=True)
        # Python 3.13 verifies strictly, which requires both key identifiers.
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
    )
    if not signs:
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), False)
        builder = builder.add_extension(
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False
        )
    private = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private + builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)
