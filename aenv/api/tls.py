"""The API's TLS: the operator's certificate, or one from a private authority that aenv creates."""

import ssl
from pathlib import Path

import trio

from aenv import certificates, home
from aenv.config import Config
from aenv.errors import HostError
from aenv.ids import derived_id
from aenv.storage.records import Authority
from aenv.storage.stores.base import Store
from aenv.storage.table import Table

CA_FILE, CA_BUNDLE_FILE = "ca.pem", "ca-bundle.pem"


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

    def keep_or_create(old: Authority | None) -> Authority:
        title = f"aenv authority {derived_id(domain)}"
        return old or Authority(**certificates.new_authority(title, only_for=domain))

    authority = await Table(store, Authority).update(derived_id(domain), keep_or_create)
    issuer = certificates.Issuer(authority.certificate, authority.key)
    context = issuer.server_context("aenv node", [domain, f"*.{domain}"])
    if not publish:
        return context
    home.write_private(config.home / CA_FILE, authority.certificate)
    # SSL_CERT_FILE replaces the system's authorities, which the client's other traffic needs.
    system = ssl.get_default_verify_paths().cafile
    bundle = authority.certificate + (await trio.Path(system).read_bytes() if system else b"")
    home.write_private(config.home / CA_BUNDLE_FILE, bundle)
    return context


def load_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    try:
        return certificates.server_context(certificate, key)
    except OSError as error:
        files = f"{certificate} and {key}" if key else str(certificate)
        raise HostError(
            f"cannot load a PEM certificate and its key from {files}: {error}"
        ) from None
