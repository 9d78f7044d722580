"""What a sandbox's gateway lets through, and how. No I/O."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Address, IPv4Network
from itertools import accumulate
from typing import NamedTuple

from aenv.config import Address
from aenv.domains import best_match
from aenv.errors import Forbidden
from aenv.vm.network.gateway.opening import Opening
from aenv.vm.network.rules import Diversion, Egress


class Refused(Forbidden):
    """The gateway does not make a connection, or cannot. The sandbox's log says why."""


class Header(NamedTuple):
    name: str
    value: str  # It may hold placeholders of secrets.
    only_if_sent: bool  # Whether the guest must send this very value to have it filled in.


class Proxy(NamedTuple):
    address: Address
    username: str | None = None
    password: bytes | None = None  # Encrypted.
    tls_name: str | None = None  # Of its certificate, if it speaks TLS.
    authorities: str | None = None


class Route(NamedTuple):
    """How a connection is made."""

    name: str | None  # If so, the node resolves this, and ignores the address that the guest chose.
    is_intercepted: bool
    proxy: Proxy | None


class _AddressSet:
    """Networks, for look-ups by bisection. A change of policy looks up every open connection."""

    def __init__(self, networks: Iterable[IPv4Network]) -> None:
        ranges = sorted((int(x.network_address), 1 << 32 - x.prefixlen) for x in networks)
        self._starts = [start for start, _ in ranges]
        # How far the first so many reach, since one may lie inside another.
        self._ends = [0, *accumulate((start + size for start, size in ranges), max)]

    def __contains__(self, address: IPv4Address) -> bool:
        return int(address) < self._ends[bisect_right(self._starts, int(address))]


@dataclass(frozen=True)
class Policy:
    allow: tuple[IPv4Network, ...] = ()
    deny: tuple[IPv4Network, ...] = ()
    domains: frozenset[str] = frozenset()  # Allowed, though their addresses are not.
    headers: Mapping[str, tuple[Header, ...]] = field(default_factory=dict)  # By domain.
    dns_servers: tuple[IPv4Address, ...] | None = None
    proxy: Proxy | None = None

    @property
    def needs_gateway(self) -> bool:
        return bool(self.domains or self.headers or self.proxy)

    @property
    def firewall(self) -> Egress:
        """The slot's rules. They name no domain, so that a slot can often keep those it has."""
        addresses = Egress(self.allow, self.deny)
        if not self.needs_gateway:
            return addresses
        diversion = Diversion(
            of_allowed=bool(self.headers or self.proxy),
            of_denied=bool(self.domains),
            of_dns=bool(self.domains) and not addresses.may_resolve,
            dns_servers=self.dns_servers or (),
            is_only_way=self.proxy is not None,
        )
        return Egress(self.allow, self.deny, diversion)

    def allows_name(self, name: str | None) -> bool:
        return name is not None and best_match(name, self.domains) is not None

    def allows_address(self, address: IPv4Address, name: str | None = None) -> bool:
        """An allowed name that the node resolved to it outweighs only a denial of everything."""
        if address in self._allowed or address not in self._denied:
            return True
        return address not in self._denied_despite_name and self.allows_name(name)

    def headers_for(self, name: str | None) -> tuple[Header, ...]:
        pattern = name and best_match(name, self.headers)
        return self.headers[pattern] if pattern else ()

    def route(self, address: IPv4Address, opening: Opening) -> Route | None:
        """Decide on a connection to that address which began so. None refuses it."""
        by_address = self.allows_address(address)
        if not (by_address or self.allows_name(opening.name)):
            return None
        is_intercepted = opening.protocol == "tls" and bool(self.headers_for(opening.name))
        name = opening.name if is_intercepted or not by_address else None
        return Route(name, is_intercepted, self.proxy)

    @cached_property
    def _allowed(self) -> _AddressSet:
        return _AddressSet(self.allow)

    @cached_property
    def _denied(self) -> _AddressSet:
        return _AddressSet(self.deny)

    @cached_property
    def _denied_despite_name(self) -> _AddressSet:
        return _AddressSet(network for network in self.deny if network.prefixlen)
