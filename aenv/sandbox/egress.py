"""Turns a sandbox's network settings into its slot's rules and, if they need one, a gateway."""

import ssl
from collections.abc import Callable
from ipaddress import IPv4Address, IPv4Network, ip_network
from typing import TYPE_CHECKING

import trio
from cachetools import LRUCache, TTLCache

from aenv import certificates
from aenv.config import Config, parse_address
from aenv.domains import looks_like_domain, parse_pattern
from aenv.errors import HostError
from aenv.storage.encryption import Encryption
from aenv.storage.records import Authority, NetworkSettings, ProxySettings
from aenv.storage.secret_store import RANDOMIZED, SecretStore
from aenv.storage.stores.base import Store
from aenv.storage.table import Table
from aenv.tasks import in_thread
from aenv.teams import TeamScoped
from aenv.vm.network import rules
from aenv.vm.network.gateway.policy import Header, Policy, Proxy
from aenv.vm.network.slots import Slot

if TYPE_CHECKING:
    from aenv.vm.network.gateway.gateway import Gateway

OFFLINE = NetworkSettings(allow_internet=False)
AUTHORITY_NAME = "egress"
MAX_CERTIFICATES, CERTIFICATE_KEPT_FOR = 256, 86400.0
MAX_CLIENT_CONTEXTS = 64


def policy_of(network: NetworkSettings) -> Policy:
    deny = _ipv4_networks(network.deny_out)
    deny += (rules.EVERYWHERE,) * (network.allow_internet is False)
    names = list(filter(looks_like_domain, network.allow_out))
    servers = network.dns_servers if names else None
    addresses = (x for x in network.allow_out if not looks_like_domain(x))
    return Policy(
        allow=_ipv4_networks(tuple(addresses)) if deny else (),
        deny=deny,
        domains=frozenset(filter(None, map(parse_pattern, names))),
        headers={domain: _headers(each) for domain, each in network.rules.items()},
        dns_servers=None if servers is None else tuple(map(IPv4Address, servers)),
        proxy=_proxy(network.proxy) if network.proxy else None,
    )


def _ipv4_networks(entries: tuple[str, ...]) -> tuple[IPv4Network, ...]:
    networks = (ip_network(entry, strict=False) for entry in entries)
    return tuple(each for each in networks if isinstance(each, IPv4Network))  # IPv6 has no way out.


def _headers(of_rules: tuple[dict[str, str], ...]) -> tuple[Header, ...]:
    """Join a domain's rules. Of two headers with one name, the later wins."""
    pairs = (pair for headers in of_rules for pair in headers.items())
    return tuple({k.lower(): Header(k, v, RANDOMIZED in v) for k, v in pairs}.values())


def _proxy(proxy: ProxySettings) -> Proxy:
    address = parse_address(proxy.address)
    tls_name = (proxy.server_name or address.host) if proxy.tls else None
    return Proxy(address, proxy.username, proxy.password, tls_name, proxy.authorities)


class _Certificates:
    """Both sides of the TLS that a process's gateways speak."""

    def __init__(self, config: Config, store: Store) -> None:
        self._ca_file = config.egress_ca_file
        self._authorities = Table(store, Authority)
        self._authority: tuple[bytes, certificates.Issuer] | None = None
        self._servers: TTLCache[tuple[str, str], ssl.SSLContext] = TTLCache(
            MAX_CERTIFICATES, CERTIFICATE_KEPT_FOR
        )
        self._clients = LRUCache[str | None, ssl.SSLContext](MAX_CLIENT_CONTEXTS)
        self._loading = trio.Lock()

    async def authority(self) -> tuple[bytes, certificates.Issuer]:
        """The whole cluster has one, since a snapshot that trusts it may run on any node."""

        def keep_or_create(old: Authority | None) -> Authority:
            return old or Authority(**certificates.new_authority("aenv egress authority"))

        if self._authority is None:
            found = await self._authorities.update(AUTHORITY_NAME, keep_or_create)
            self._authority = found.certificate, certificates.Issuer(found.certificate, found.key)
        return self._authority

    async def server_context(self, team: str, name: str) -> ssl.SSLContext:
        _, issuer = await self.authority()
        if (context := self._servers.get((team, name))) is None:
            context = self._servers[team, name] = issuer.server_context("aenv egress", [name])
        return context

    async def client_context(self, authorities: str | None) -> ssl.SSLContext:
        async with self._loading:
            if (context := self._clients.get(authorities)) is None:
                context = await in_thread(self._new_client_context, authorities)
                self._clients[authorities] = context
            return context

    def _new_client_context(self, authorities: str | None) -> ssl.SSLContext:
        context = ssl.create_default_context(cadata=authorities)
        try:
            if self._ca_file and authorities is None:
                context.load_verify_locations(self._ca_file)
        except OSError as error:
            raise HostError(f"the node cannot load its egress_ca_file: {error}") from None
        return context


class EgressServices(TeamScoped):
    """What the gateways of a team's sandboxes need from their node."""

    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._encryption = Encryption(config, store)
        self._certificates = _Certificates(config, store)
        self.client_context = self._certificates.client_context
        self.secrets = SecretStore(store, self._encryption)

    def permits(self, address: IPv4Address) -> bool:
        config = self._config
        return rules.may_reach(address, config.guests_may_reach, config.guests_may_not_reach)

    async def authority(self) -> bytes:
        return (await self._certificates.authority())[0]

    async def server_context(self, name: str) -> ssl.SSLContext:
        return await self._certificates.server_context(self.team, name)

    async def fill_in_secrets(self, text: str) -> str:
        return await self.secrets.fill_in(text)

    async def encrypt_password(self, password: bytes) -> bytes:
        return await self._encryption.encrypt(password, self._password_purpose)

    async def decrypt_password(self, encrypted: bytes) -> bytes:
        return await self._encryption.decrypt(encrypted, self._password_purpose)

    @property
    def _password_purpose(self) -> str:
        return f"the proxy password of team {self.team}"


class MachineEgress:
    """One machine's way out. Its gateway, once it has one, lasts as long as the machine."""

    def __init__(
        self, services: EgressServices | None, nursery: trio.Nursery, warn: Callable[[str], None]
    ) -> None:
        self.authority: bytes | None = None  # That the guest must trust, if it has header rules.
        self._services = services
        self._nursery = nursery
        self._warn = warn
        self._gateway: Gateway | None = None

    async def apply(self, slot: Slot, network: NetworkSettings) -> None:
        policy = policy_of(network)
        if policy.needs_gateway:
            assert self._services is not None
            if policy.headers:
                self.authority = await self._services.authority()
            if self._gateway is None:
                from aenv.vm.network.gateway.gateway import Gateway  # Its DNS is slow to load.

                self._gateway = Gateway(slot, self._services, self._warn)
                self._nursery.start_soon(self._gateway.run)
        if self._gateway:  # First, or it would judge newly diverted connections by the old policy.
            self._gateway.set_policy(policy)
        await slot.set_egress(policy.firewall)

    def close(self) -> None:
        if self._gateway:
            self._gateway.close()
