"""Private certificate authorities, and the servers' certificates that they issue. All is PEM."""

import os
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY_LIFETIME = timedelta(days=3650)
CERTIFICATE_LIFETIME = timedelta(days=820)  # The longest that Apple's clients accept.
CLOCK_SKEW = timedelta(days=1)

_PEM = serialization.Encoding.PEM


def new_authority(title: str, only_for: str | None = None) -> dict[str, bytes]:
    """Return a `certificate` and its `key`. It may be valid only for a domain and those below."""
    key, name = ec.generate_private_key(ec.SECP256R1()), _name(title)
    signs_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    builder = (
        _certificate_builder(name, key, AUTHORITY_LIFETIME)
        .issuer_name(name)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_only, critical=True)
    )
    if only_for:
        constraints = x509.NameConstraints([x509.DNSName(only_for)], None)
        builder = builder.add_extension(constraints, critical=True)
    certificate = builder.sign(key, hashes.SHA256())
    return {"certificate": certificate.public_bytes(_PEM), "key": _key_to_pem(key)}


class Issuer:
    def __init__(self, certificate: bytes, key: bytes) -> None:
        self._subject = x509.load_pem_x509_certificate(certificate).subject
        loaded = serialization.load_pem_private_key(key, None)
        assert isinstance(loaded, ec.EllipticCurvePrivateKey)
        self._key = loaded

    def server_context(self, title: str, names: Sequence[str]) -> ssl.SSLContext:
        """Set up a server's TLS with a new certificate for these names."""
        with open(os.memfd_create("certificate"), "wb", 0) as file:  # `ssl` reads only files.
            file.write(self._issue(title, names))
            return server_context(Path(f"/proc/self/fd/{file.fileno()}"), None)

    def _issue(self, title: str, names: Sequence[str]) -> bytes:
        key = ec.generate_private_key(ec.SECP256R1())
        issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = (
            _certificate_builder(_name(title), key, CERTIFICATE_LIFETIME)
            .issuer_name(self._subject)
            .add_extension(x509.SubjectAlternativeName(map(x509.DNSName, names)), critical=False)
            .add_extension(issuer_id, critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return certificate.public_bytes(_PEM) + _key_to_pem(key)


def server_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # HTTP/2 in Python moves a tenth of the bytes, and the SDKs do not need it.
    context.set_alpn_protocols(["http/1.1"])
    # A client that shuts its side of an upgraded connection must still get the rest.
    context.options |= getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)
    context.load_cert_chain(certificate, key, password="")
    return context


def _certificate_builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, lifetime: timedelta
) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - CLOCK_SKEW
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + lifetime)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, text)])


def _key_to_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
