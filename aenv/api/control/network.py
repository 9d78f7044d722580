"""A sandbox's network options: as the SDKs send them, as they are kept, and as they are shown."""

import re
import ssl
from ipaddress import IPv4Address, ip_network
from typing import Annotated, NotRequired, Self

from pydantic import (
    AfterValidator,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from typing_extensions import TypedDict

from aenv.api.control.operations import Body
from aenv.api.destination import ENVD_PORT
from aenv.config import KIB, parse_address
from aenv.domains import looks_like_domain, parse_name, parse_pattern
from aenv.errors import InvalidRequest, NotFound, Unsupported
from aenv.sandbox.egress import EgressServices, policy_of
from aenv.storage.records import NetworkSettings, ProxySettings
from aenv.storage.secret_store import RANDOMIZED
from aenv.vm.network.rules import EVERYWHERE

MAX_EGRESS_ENTRIES = 4096
MAX_DNS_SERVERS = 10
MAX_RULE_DOMAINS, MAX_HEADERS_PER_DOMAIN = 256, 64
MAX_HEADER_SIZE, MAX_RULES_SIZE = 16 * KIB, 256 * KIB
MAX_PLACEHOLDERS_PER_HEADER = 16
MAX_HTTPS_PORTS = 1024
MAX_LOGIN_SIZE, MAX_AUTHORITIES_SIZE = 255, 64 * KIB

# They say where a request goes and where it ends, which only the gateway may.
_RESERVED_HEADERS = {"host", "content-length", "transfer-encoding", "connection", "upgrade"}
_RESERVED_HEADERS |= {"expect", "te", "trailer"}


def check_header_value(value: str) -> str:
    """No message repeats the value, which may be a secret."""
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
        raise ValueError("it has a line break or another control character, which no header can")
    if len(value.encode()) > MAX_HEADER_SIZE:
        raise ValueError(f"it is over its limit of {MAX_HEADER_SIZE} bytes")
    return value.strip(" \t")


def _check_rule_value(value: str) -> str:
    if "${e2b.identity." in value:
        raise Unsupported("workload identities (iam) are not supported")
    if value.count("${e2b.secrets.") > MAX_PLACEHOLDERS_PER_HEADER:
        raise ValueError(f"it has over {MAX_PLACEHOLDERS_PER_HEADER} placeholders")
    return check_header_value(value)


def _check_header_name(name: str) -> str:
    if not re.fullmatch(r"[!#$%&'*+.^_`|~0-9A-Za-z-]{1,256}", name):
        raise ValueError("that is no name of a header")
    if name.lower() in _RESERVED_HEADERS:
        raise ValueError(f"a rule cannot set {name}")
    return name


def _check_denied(entry: str, kinds: str = "an IP address or a CIDR block") -> str:
    try:
        ip_network(entry, strict=False)
    except ValueError:
        raise ValueError(f"{entry[:100]!r} is not {kinds}") from None
    if "%" in entry:
        raise ValueError(f"{entry[:100]!r} names a link of the host")
    return entry


def _check_allowed(entry: str) -> str:
    if parse_pattern(entry):
        return entry
    return _check_denied(entry, "an IP address, a CIDR block, or a domain like *.example.com")


def _check_domain(text: str) -> str:
    if parse_pattern(text) is None:
        raise ValueError("that is no domain like api.example.com or *.example.com")
    return text


def _check_ipv4(text: str) -> str:
    try:
        return str(IPv4Address(text))
    except ValueError:
        raise ValueError(f"{text[:100]!r} is not an IPv4 address") from None


def _check_name_or_ipv4(host: str) -> str:
    try:
        return parse_name(host) or _check_ipv4(host)
    except ValueError:
        raise ValueError(f"{host[:100]!r} is neither a name nor an IPv4 address") from None


def _check_proxy_address(text: str) -> str:
    address = parse_address(text)
    if not address.port:
        raise ValueError("its port cannot be 0")
    return str(address._replace(host=_check_name_or_ipv4(address.host)))


def _check_authorities(pem: str) -> str:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, TypeError, ValueError):
        raise ValueError("it needs certificates in PEM") from None
    return pem


def _check_https_port(port: int) -> int:
    if port == ENVD_PORT:
        raise ValueError(f"the node itself answers port {ENVD_PORT}")
    return port


Allowed = Annotated[str, AfterValidator(_check_allowed)]
Denied = Annotated[str, AfterValidator(_check_denied)]
Domain = Annotated[str, AfterValidator(_check_domain)]
DnsServer = Annotated[str, AfterValidator(_check_ipv4)]
HeaderName = Annotated[str, AfterValidator(_check_header_name)]
HeaderValue = Annotated[str, AfterValidator(_check_rule_value)]
HttpsPort = Annotated[int, Field(ge=1, le=65535), AfterValidator(_check_https_port)]
Authorities = Annotated[
    str, Field(max_length=MAX_AUTHORITIES_SIZE), AfterValidator(_check_authorities)
]


class Transform(Body):
    headers: dict[HeaderName, HeaderValue] | None = None


class Rule(Body):
    transform: Transform | None = None


class ProxyTls(Body):
    enabled: bool
    serverName: Annotated[str, AfterValidator(_check_name_or_ipv4)] | None = None
    caCert: Authorities | None = Field(None, description="In place of the host's authorities.")

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if not self.enabled and (self.serverName or self.caCert):
            raise ValueError("serverName and caCert need enabled")
        return self


class EgressProxy(Body):
    address: Annotated[str, Field(max_length=300), AfterValidator(_check_proxy_address)]
    username: str | None = None
    password: SecretStr | None = None
    tls: ProxyTls | None = None

    @model_validator(mode="after")
    def _check_login(self) -> Self:
        if self._password and not self.username:
            raise ValueError("a password needs a username")
        if max(len(self._password), len((self.username or "").encode())) > MAX_LOGIN_SIZE:
            raise ValueError(f"a username and a password have at most {MAX_LOGIN_SIZE} bytes")
        return self

    @property
    def _password(self) -> bytes:
        return self.password.get_secret_value().encode() if self.password else b""

    async def settings(self, services: EgressServices) -> ProxySettings:
        host, tls = parse_address(self.address).host, self.tls or ProxyTls(enabled=False)
        if not looks_like_domain(host) and not services.permits(IPv4Address(host)):
            raise InvalidRequest(
                f"invalid egressProxy: guests may not reach {host}; see guests_may_reach"
            )
        return ProxySettings(
            address=self.address,
            username=self.username or None,
            password=await services.encrypt_password(self._password) if self._password else None,
            tls=tls.enabled,
            server_name=tls.serverName,
            authorities=tls.caCert,
        )


class Egress(Body):
    allowOut: list[Allowed] | None = Field(None, max_length=MAX_EGRESS_ENTRIES)
    denyOut: list[Denied] | None = Field(None, max_length=MAX_EGRESS_ENTRIES)
    dnsServers: list[DnsServer] | None = Field(None, max_length=MAX_DNS_SERVERS)
    egressProxy: EgressProxy | None = None
    rules: dict[Domain, list[Rule]] | None = Field(None, max_length=MAX_RULE_DOMAINS)

    @field_validator(
        "dnsServers", "egressProxy", "rules", "httpsPorts", mode="before", check_fields=False
    )
    @classmethod
    def _ignore_empty(cls, value: object, info: ValidationInfo) -> object:
        """An empty value of any type is as none. Only an empty list of name servers says more."""
        return value if value or (info.field_name, value) == ("dnsServers", []) else None

    async def applied_to(
        self, old: NetworkSettings, allow_internet: bool | None, services: EgressServices
    ) -> NetworkSettings:
        """Replace the egress settings, after checking them as a whole."""
        new = old.replace(
            allow_internet=allow_internet,
            allow_out=tuple(self.allowOut or ()),
            deny_out=tuple(self.denyOut or ()),
            dns_servers=None if self.dnsServers is None else tuple(self.dnsServers),
            rules=await self._header_rules(services),
            proxy=await self.egressProxy.settings(services) if self.egressProxy else None,
        )
        has_domains = any(map(looks_like_domain, new.allow_out))
        if has_domains and EVERYWHERE not in policy_of(new).deny:
            raise InvalidRequest(
                f"allowOut has a domain, so denyOut needs {EVERYWHERE} (ALL_TRAFFIC): "
                "allowOut only makes exceptions to what is denied"
            )
        return new

    async def _header_rules(
        self, services: EgressServices
    ) -> dict[str, tuple[dict[str, str], ...]]:
        kept, size = dict[str, tuple[dict[str, str], ...]](), 0
        for given, rules in (self.rules or {}).items():
            if (domain := parse_pattern(given) or "") in kept:
                raise InvalidRequest(f"invalid rules: {domain} is there twice")
            kept[domain] = tuple((x.transform and x.transform.headers) or {} for x in rules)
            headers = [header for each in kept[domain] for header in each.items()]
            size += sum(len(name) + len(value) for name, value in headers)
            if max(len(rules), len(headers)) > MAX_HEADERS_PER_DOMAIN or size > MAX_RULES_SIZE:
                raise InvalidRequest(
                    f"invalid rules: a domain has at most {MAX_HEADERS_PER_DOMAIN} headers, "
                    f"and all have at most {MAX_RULES_SIZE} characters"
                )
            for name, value in headers:
                try:
                    await services.fill_in_secrets(value)
                except NotFound as error:
                    raise InvalidRequest(f"invalid rules: {name} for {domain}: {error}") from None
        return kept


class Network(Egress):
    allowPublicTraffic: bool | None = None
    maskRequestHost: str | None = Field(None, pattern=r"^([A-Za-z0-9._:\[\]-]|\$\{PORT\}){0,255}$")
    exposeLocalhostPorts: bool | None = None
    httpsPorts: list[HttpsPort] | None = Field(None, max_length=MAX_HTTPS_PORTS)

    async def settings(
        self, allow_internet: bool | None, services: EgressServices
    ) -> NetworkSettings:
        ingress = NetworkSettings(
            public=self.allowPublicTraffic is not False,
            mask_host=self.maskRequestHost or None,
            https_ports=tuple(self.httpsPorts or ()),
            expose_localhost=self.exposeLocalhostPorts is not False,
        )
        return await self.applied_to(ingress, allow_internet, services)


class ShownTransform(TypedDict):
    headers: dict[str, str]


class ShownRule(TypedDict):
    transform: ShownTransform


class ShownProxyTls(TypedDict):
    enabled: bool
    serverName: NotRequired[str]


class ShownProxy(TypedDict):
    address: str
    username: NotRequired[str]
    tls: NotRequired[ShownProxyTls]


class NetworkInfo(TypedDict):
    allowOut: NotRequired[list[str]]
    denyOut: NotRequired[list[str]]
    allowPublicTraffic: bool
    maskRequestHost: NotRequired[str]
    rules: NotRequired[dict[str, list[ShownRule]]]
    dnsServers: NotRequired[list[str]]
    egressProxy: NotRequired[ShownProxy]
    httpsPorts: NotRequired[list[int]]
    exposeLocalhostPorts: NotRequired[bool]


def describe(network: NetworkSettings, *, with_headers: bool) -> NetworkInfo:
    """Show all but what is a credential. A rule's header may be one, even with no placeholder."""
    info: NetworkInfo = {"allowPublicTraffic": network.public}
    if not network.expose_localhost:
        info["exposeLocalhostPorts"] = False
    if network.allow_out:
        info["allowOut"] = list(network.allow_out)
    if network.deny_out:
        info["denyOut"] = list(network.deny_out)
    if network.mask_host:
        info["maskRequestHost"] = network.mask_host
    if network.dns_servers is not None:
        info["dnsServers"] = list(network.dns_servers)
    if network.https_ports:
        info["httpsPorts"] = list(network.https_ports)
    if network.proxy:
        info["egressProxy"] = _describe_proxy(network.proxy)
    for domain, rules in network.rules.items():
        shown = (
            {k: v for k, v in x.items() if with_headers and RANDOMIZED not in v} for x in rules
        )
        info.setdefault("rules", {})[domain] = [{"transform": {"headers": x}} for x in shown]
    return info


def _describe_proxy(proxy: ProxySettings) -> ShownProxy:
    shown: ShownProxy = {"address": proxy.address}
    if proxy.username:
        shown["username"] = proxy.username
    if proxy.tls:
        shown["tls"] = {"enabled": True}
        if proxy.server_name:
            shown["tls"]["serverName"] = proxy.server_name
    return shown
