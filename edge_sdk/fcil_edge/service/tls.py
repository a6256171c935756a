"""The certificate that the service shows: the operator's, or one that it signs itself."""

import contextlib
import datetime
import ipaddress
import ssl
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fcil_proto.errors import InputError
from fcil_proto.files import write_atomically

CERTIFICATE_FILE = "service-cert.pem"
_KEY_FILE = "service-key.pem"
_PEM = serialization.Encoding.PEM
# Clients pin it, so it never expires, and it is valid on a machine whose clock was never set.
_VALID_FROM = datetime.datetime.fromtimestamp(0, datetime.UTC)
_VALID_UNTIL = datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC)


def server_context(certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InputError(
            f"Cannot use {certificate} with {key}: {error}. "
            "--tls-cert is a PEM certificate chain, and --tls-key is its unencrypted key."
        ) from None
    return context


def self_signed_context(state: Path, hosts: Iterable[str]) -> ssl.SSLContext:
    """Return a TLS context with a self-signed certificate.

    The certificate is kept, and is replaced only if it is damaged or lacks one of `hosts`.
    """
    certificate, key = state / CERTIFICATE_FILE, state / _KEY_FILE
    names = [_general_name(host) for host in sorted(hosts)]
    with contextlib.suppress(OSError, ValueError, x509.ExtensionNotFound):
        kept = x509.load_pem_x509_certificate(certificate.read_bytes())
        covered = kept.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        if set(names) <= set(covered):
            return server_context(certificate, key)
    new_key = ec.generate_private_key(ec.SECP256R1())
    encoding = _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    write_atomically(key, new_key.private_bytes(*encoding), private=True)
    write_atomically(certificate, _self_signed(new_key, names).public_bytes(_PEM))
    return server_context(certificate, key)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _self_signed(
    key: ec.EllipticCurvePrivateKey, names: list[x509.GeneralName]
) -> x509.Certificate:
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fcil device")])
    return (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        # It is no authority, so whoever trusts it trusts this device for these names alone.
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
