"""How clients reach this node: its domain, and the variables that `aenv env` prints."""

import logging
from ipaddress import ip_address

from aenv import home
from aenv.api.credentials import OnNewKey
from aenv.api.tls import CA_BUNDLE_FILE, CA_FILE
from aenv.config import Address, Config

log = logging.getLogger(__name__)


def client_variables_writer(config: Config, bound: Address) -> OnNewKey:
    """Return a function that writes the variables to the node's home, given the API key."""
    address, variables = ip_address(bound.host), {}
    if config.tls and not config.tls_certificate:
        variables["SSL_CERT_FILE"] = str(config.home / CA_BUNDLE_FILE)
        variables["NODE_EXTRA_CA_CERTS"] = str(config.home / CA_FILE)
    if uses_tls(config):
        variables["E2B_DOMAIN"] = public_domain(config, bound)
        url = f"https://api.{public_domain(config, bound)}"
    else:
        loopback = "127.0.0.1" if address.version == 4 else "::1"
        url = f"http://{bound._replace(host=loopback) if address.is_unspecified else bound}"
        variables["E2B_SANDBOX_URL"] = url
        if not address.is_loopback:
            log.warning("listening on %s without TLS: keys cross the network in the clear", bound)
    variables["E2B_VOLUME_API_URL"] = url  # The SDKs' calls for content ignore E2B_API_URL.
    return lambda key: home.write_client_variables(
        config.home, {"E2B_API_URL": url, **variables, "E2B_API_KEY": key}
    )


def uses_tls(config: Config) -> bool:
    return bool(config.tls or config.tls_certificate)


def public_domain(config: Config, bound: Address) -> str:
    """The domain as clients must write it: with the port, unless that is the scheme's default."""
    default_port = 443 if uses_tls(config) else 80
    has_port = ":" in config.domain or bound.port == default_port
    return config.domain if has_port else f"{config.domain}:{bound.port}"
