"""The fleet's certificate authority, and the certificate that the aggregator shows."""

import datetime
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fcil_aggregator.settings import Settings
from fcil_proto.errors import InputError
from fcil_proto.files import write_atomically
from fcil_proto.joincode import FLEET_HOSTNAME, host_and_port, is_loopback

RENEW_SECONDS = 24 * 3600
_PEM = serialization.Encoding.PEM
# A device with no battery-backed clock may wake up in 1970.
_VALID_FROM = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def new_authority() -> bytes:
    """A key and its self-signed certificate, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    return _issue(key, "fcil fleet", key, None, days=100 * 365)


class Identity:
    """How the aggregator proves itself, and what a join code needs in order to check that."""

    def __init__(self, settings: Settings, state: Path, authority: bytes) -> None:
        if (settings.tls_cert is None) != (settings.tls_key is None):
            raise InputError("Set both `tls_cert` and `tls_key`, or neither.")
        if not settings.tls and not is_loopback(host_and_port(settings.listen)[0]):
            raise InputError(
                "`tls = false` is for a reverse proxy on this machine, so it needs a loopback "
                f"address, not {settings.listen}."
            )
        self._settings, self._state, self._authority = settings, state, authority
        self.context: ssl.SSLContext | None = None
        self.trusted = Path(settings.tls_ca).read_bytes() if settings.tls_ca else b""
        """The certificate that devices pin, or empty if they use the system's authorities."""
        self.hostname = ""
        if settings.tls:
            if settings.tls_cert is None:
                self.trusted = x509.load_pem_x509_certificate(authority).public_bytes(_PEM)
                self.hostname = FLEET_HOSTNAME
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.context.minimum_version = ssl.TLSVersion.TLSv1_3
            self.context.num_tickets = 0
            self.renew()

    def renew(self) -> None:
        """Issue a fresh certificate, or read the operator's files again."""
        if self.context is None:
            return
        certificate, key_file = self._settings.tls_cert, self._settings.tls_key
        if certificate is None:
            signer = serialization.load_pem_private_key(self._authority, None)
            assert isinstance(signer, ec.EllipticCurvePrivateKey)
            issuer = x509.load_pem_x509_certificate(self._authority).subject
            key = ec.generate_private_key(ec.SECP256R1())
            certificate = str(self._state / "server.pem")
            pem = _issue(key, FLEET_HOSTNAME, signer, issuer, days=365)
            write_atomically(Path(certificate), pem, private=True)
        try:
            self.context.load_cert_chain(certificate, key_file, password="")
        except OSError as error:
            raise InputError(
                f"Cannot use {certificate} with {key_file}: {error}. "
                "Give a PEM certificate chain and its unencrypted key."
            ) from None


def _issue(
    key: ec.EllipticCurvePrivateKey,
    name: str,
    signer: ec.EllipticCurvePrivateKey,
    issuer: x509.Name | None,
    days: int,
) -> bytes:
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    signs = issuer is None
    usage = x509.KeyUsage(not signs, False, False, False, False, signs, signs, False, False)
    builder = (
        x509.CertificateBuilder(issuer or subject, subject, key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(datetime.datetime.now(datetime.UTC) + datetime.timedelta(days))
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
