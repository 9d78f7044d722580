"""How clients reach this node: its domain, its certificate, and what `aenv env` prints."""

import logging
import ssl
from ipaddress import ip_address

import trio

from aenv import home
from aenv.api import tls
from aenv.api.credentials import OnNewKey
from aenv.config import Address, Config
from aenv.storage.stores.base import Store

log = logging.getLogger(__name__)


async def announce(
    config: Config, bound: Address, store: Store
) -> tuple[ssl.SSLContext | None, OnNewKey]:
    """Set up TLS. Also returns a function that writes what `aenv env` prints, given the key."""
    context, variables = None, {}
    if config.tls_certificate:
        context = tls.given_context(config.tls_certificate, config.tls_key)
    elif config.tls:
        context, authority = await tls.minted_context(
            store, public_domain(config, bound).split(":")[0]
        )
        home.write_private(config.home / "ca.pem", authority)
        # SSL_CERT_FILE replaces the usual authorities, which the client's other traffic needs.
        usual = ssl.get_default_verify_paths().cafile
        bundle = authority + (await trio.Path(usual).read_bytes() if usual else b"")
        home.write_private(config.home / "ca-bundle.pem", bundle)
        variables["SSL_CERT_FILE"] = str(config.home / "ca-bundle.pem")
        variables["NODE_EXTRA_CA_CERTS"] = str(config.home / "ca.pem")

    address = ip_address(bound.host)
    if context:
        variables["E2B_DOMAIN"] = public_domain(config, bound)
        url = f"https://api.{public_domain(config, bound)}"
    else:
        loopback = "127.0.0.1" if address.version == 4 else "::1"
        url = f"http://{bound._replace(host=loopback) if address.is_unspecified else bound}"
        variables["E2B_SANDBOX_URL"] = url
        if not address.is_loopback:
            log.warning("listening on %s without TLS: keys cross the network in the clear", bound)

    def write_variables(api_key: str) -> None:
        everything = {"E2B_API_URL": url, **variables, "E2B_API_KEY": api_key}
        home.write_client_variables(config.home, everything)

    return context, write_variables


def public_domain(config: Config, bound: Address) -> str:
    """As clients must write it, so with the port unless that goes without saying."""
    usual_port = 443 if config.tls or config.tls_certificate else 80
    has_port = ":" in config.domain or bound.port == usual_port
    return config.domain if has_port else f"{config.domain}:{bound.port}"
