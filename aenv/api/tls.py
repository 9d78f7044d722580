"""TLS: the operator's certificate, or one from a private authority that aenv creates."""

import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import trio
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from aenv import home
from aenv.config import Config
from aenv.errors import HostError
from aenv.ids import derived_id
from aenv.storage.records import Authority
from aenv.storage.stores.base import Store
from aenv.storage.table import Table

AUTHORITY_LIFETIME = timedelta(days=3650)
# The longest that Apple's clients accept. Every start of the node issues a new one.
CERTIFICATE_LIFETIME = timedelta(days=820)
CLOCK_SKEW = timedelta(days=1)
CA_FILE, CA_BUNDLE_FILE = "ca.pem", "ca-bundle.pem"

_PEM = serialization.Encoding.PEM


async def server_context(
    config: Config, store: Store, domain: str, *, publish: bool = True
) -> ssl.SSLContext | None:
    """Set up TLS as configured. A generated certificate covers `domain` and `*.domain`.

    With `publish`, its authority is written to the home for clients.
    """
    domain = domain.split(":")[0]
    if config.tls_certificate:
        return load_context(config.tls_certificate, config.tls_key)
    if not config.tls:
        return None
    table = Table(store, Authority)
    authority = await table.update(derived_id(domain), lambda old: old or _new_authority(domain))
    with tempfile.NamedTemporaryFile() as file:  # The ssl module reads only files.
        file.write(_issue(authority, domain))
        file.flush()
        context = load_context(Path(file.name), None)
    if not publish:
        return context
    home.write_private(config.home / CA_FILE, authority.certificate)
    # SSL_CERT_FILE replaces the system's authorities, which the client's other traffic needs.
    system = ssl.get_default_verify_paths().cafile
    bundle = authority.certificate + (await trio.Path(system).read_bytes() if system else b"")
    home.write_private(config.home / CA_BUNDLE_FILE, bundle)
    return context


def load_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # HTTP/2 in Python moves a tenth of the bytes, and the SDKs do not need it.
    context.set_alpn_protocols(["http/1.1"])
    # A client that shuts its side of an upgraded connection must still get the rest.
    context.options |= getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        files = f"{certificate} and {key}" if key else str(certificate)
        raise HostError(
            f"cannot load a PEM certificate and its key from {files}: {error}"
        ) from None
    return context


def _new_authority(domain: str) -> Authority:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name(f"aenv authority {derived_id(domain)}")
    signs_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    certificate = (
        _certificate_builder(name, key, AUTHORITY_LIFETIME)
        .issuer_name(name)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_only, critical=True)
        # Whoever trusts it trusts it for this domain alone.
        .add_extension(x509.NameConstraints([x509.DNSName(domain)], None), critical=True)
        .sign(key, hashes.SHA256())
    )
    return Authority(certificate=certificate.public_bytes(_PEM), key=_key_to_pem(key))


def _issue(authority: Authority, domain: str) -> bytes:
    issuer = x509.load_pem_x509_certificate(authority.certificate)
    issuer_key = serialization.load_pem_private_key(authority.key, None)
    assert isinstance(issuer_key, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    names = x509.SubjectAlternativeName([x509.DNSName(domain), x509.DNSName(f"*.{domain}")])
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    certificate = (
        _certificate_builder(_name("aenv node"), key, CERTIFICATE_LIFETIME)
        .issuer_name(issuer.subject)
        .add_extension(names, critical=False)
        .add_extension(issuer_id, critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    return certificate.public_bytes(_PEM) + _key_to_pem(key)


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
