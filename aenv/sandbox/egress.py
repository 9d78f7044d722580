"""From a sandbox's network settings to the rules of its slot."""

from ipaddress import IPv4Network, ip_network

from aenv.storage.records import NetworkSettings
from aenv.vm.network.rules import EVERYWHERE, Egress


def egress_of(network: NetworkSettings) -> Egress:
    deny = (EVERYWHERE,) if network.allow_internet is False else _parse(network.deny_out)
    return Egress(allow=_parse(network.allow_out) if deny else (), deny=deny)


def _parse(entries: tuple[str, ...]) -> tuple[IPv4Network, ...]:
    networks = (ip_network(entry, strict=False) for entry in entries)
    return tuple(each for each in networks if isinstance(each, IPv4Network))  # IPv6 has no way out.
