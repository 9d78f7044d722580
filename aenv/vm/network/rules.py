"""The nftables rules of a slot, the hub and the host. Only parsed addresses ever enter them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, collapse_addresses

from aenv.vm.network.nics import AGENT, WORKLOAD

UPLINK = "uplink"
# Reserved addresses, so that none of ours hides a real destination.
RESOLVER = IPv4Address("240.0.0.1")
SLOT_LINKS = IPv4Network("240.1.0.0/16")
HUB_LINKS = IPv4Network("169.254.128.0/23")
# From inside a slot, these lead to the slot itself, its guest or the hub, past the host's rules.
INTERNAL = [IPv4Network(x) for x in ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/23", "224.0.0.0/3")]
GATEWAY_PORT, GATEWAY_DNS_PORT = 3128, 1053

# All guests share the node's resolver, so one must not be able to flood it.
MAX_DNS_QUERIES_PER_SECOND = 200
# They share the host's table of connections too, where even a closed one stays for two minutes.
MAX_CONNECTIONS = 4096
CONNECTIONS_PER_SECOND = 250
# A hook gives this mark to the connections that it handles itself.
HOOKS_MARK = 1

EVERYWHERE = IPv4Network("0.0.0.0/0")
NOT_PUBLIC = [
    IPv4Network(network)
    for network in (
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "224.0.0.0/3",
        # These look public, but lead into a cloud. Other clouds keep theirs in the ranges above.
        "168.63.129.16/32",  # Azure's host agent.
        "34.118.224.0/20",  # GKE's default range for Services.
        "161.26.0.0/16",  # IBM Cloud's infrastructure services.
        "166.8.0.0/14",  # IBM Cloud's private service endpoints.
    )
]

# Refuse rather than drop, so that a blocked program fails at once.
_REFUSE = (
    "chain refuse { meta l4proto tcp reject with tcp reset; reject with icmpx admin-prohibited; }"
)
_LIMIT_NEW = (
    f"ct state new limit rate over {CONNECTIONS_PER_SECOND}/second "
    f"burst {MAX_CONNECTIONS} packets drop"
)
_REPLIES = "ct state established,related accept"
# The host may have translated the address that the guest named, as kube-proxy and Docker do.
_AS_NAMED = "ct original ip daddr"
# Guests assume an MTU of 1500, and many clouds and VPNs have less.
_CLAMP_MSS = "tcp flags syn tcp option maxseg size set rt mtu"


@dataclass(frozen=True)
class Diversion:
    """Which of a guest's traffic goes to its gateway."""

    of_allowed: bool  # TCP to the addresses that are allowed.
    of_denied: bool
    of_dns: bool
    dns_servers: tuple[IPv4Address, ...]  # Besides the node's.
    is_only_way: bool  # If so, nothing but DNS leaves directly, not even an older connection.


@dataclass(frozen=True)
class Egress:
    """What one sandbox may reach, within what the host permits. Allow overrides deny."""

    allow: tuple[IPv4Network, ...] = ()
    deny: tuple[IPv4Network, ...] = ()
    diversion: Diversion | None = None

    @property
    def may_resolve(self) -> bool:
        """Whether DNS works. Queries can leak data, so denying everything blocks it by default."""
        name_server = IPv4Address(WORKLOAD.host_address)
        cut_off = EVERYWHERE in collapse_addresses(self.deny)
        return not cut_off or any(name_server in network for network in self.allow)


def slot_rules(egress: Egress) -> str:
    """Return a slot's rules. They replace only aenv's table, since a hook may have added others."""
    guest = f'iifname "{WORKLOAD.tap}" ip saddr {WORKLOAD.guest_address}'
    is_cut_off = egress.diversion and egress.diversion.is_only_way
    return f"""
        add table inet aenv
        delete table inet aenv
        table inet aenv {{
            {_REFUSE}
            chain untracked_in {{ type filter hook prerouting priority raw;
                iifname "{AGENT.tap}" notrack; }}
            chain untracked_out {{ type filter hook output priority raw;
                oifname "{AGENT.tap}" notrack; }}
            chain resolve {{ type nat hook prerouting priority dstnat;
                {_diverting(guest, egress)}
                {guest} ip daddr {WORKLOAD.host_address} meta l4proto {{ tcp, udp }} \
                    th dport 53 dnat ip to {RESOLVER}; }}
            chain inbound {{ type filter hook input priority filter; policy drop;
                iifname "{AGENT.tap}" accept; ct mark {HOOKS_MARK} accept;
                {guest} ct status dnat {_REPLIES};
                {_admitting(guest) if egress.diversion else ""}
                {guest} goto refuse;
                iifname "lo" accept; iifname != "{WORKLOAD.tap}" {_REPLIES}; }}
            chain outbound {{
                ct state invalid drop;
                ip daddr {RESOLVER} limit rate over {MAX_DNS_QUERIES_PER_SECOND}/second \
                    burst {MAX_DNS_QUERIES_PER_SECOND} packets drop;
                ip daddr {RESOLVER} {"accept" if egress.may_resolve else "goto refuse"};
                {_LIMIT_NEW};
                ct state new ct count over {MAX_CONNECTIONS} goto refuse;
                {_accepting_own_dns(egress)}
                {"goto refuse;" if is_cut_off else ""}
                {_to(egress.allow, "accept")}
                {_to(egress.deny, "goto refuse")}
                accept; }}
            chain through {{ type filter hook forward priority filter; policy drop;
                ct mark {HOOKS_MARK} accept;
                {guest} oifname "{UPLINK}" goto outbound;
                {guest} goto refuse;
                iifname "{UPLINK}" {_REPLIES}; }}
            chain translate {{ type nat hook postrouting priority srcnat;
                oifname "{UPLINK}" masquerade; }}
        }}
    """


def _diverting(guest: str, egress: Egress) -> str:
    """Return the rules that turn a guest's new connections to its gateway."""
    if (diversion := egress.diversion) is None:
        return ""
    here, lines = WORKLOAD.host_address, []
    if diversion.of_dns:
        servers = ", ".join(map(str, dict.fromkeys([IPv4Address(here), *diversion.dns_servers])))
        lines.append(
            f"{guest} ip daddr {{ {servers} }} meta l4proto {{ tcp, udp }} th dport 53 "
            f"dnat ip to {here}:{GATEWAY_DNS_PORT};"
        )
    elif own_dns := _accepting_own_dns(egress):
        lines.append(f"{guest} ip daddr != {here} {own_dns}")
    tcp, to_gateway = (
        f"{guest} ip daddr != {here} meta l4proto tcp",
        f"dnat ip to {here}:{GATEWAY_PORT}",
    )
    allowed, denied = (
        to_gateway if x else "accept" for x in (diversion.of_allowed, diversion.of_denied)
    )
    lines += (
        _to(egress.allow, allowed, f"{tcp} ip daddr"),
        _to(egress.deny, denied, f"{tcp} ip daddr"),
    )
    return " ".join([*lines, f"{tcp} {allowed};"])


def _accepting_own_dns(egress: Egress) -> str:
    """Return a rule that opens a sandbox's own name servers, unless its gateway filters DNS."""
    if (diversion := egress.diversion) is None or diversion.of_dns:
        return ""
    servers = map(IPv4Network, diversion.dns_servers)
    return _to(servers, "meta l4proto { tcp, udp } th dport 53 accept")


def _admitting(guest: str) -> str:
    return f"{guest} ct status dnat {_LIMIT_NEW}; {guest} ct status dnat ct state new accept;"


def may_reach(
    address: IPv4Address, permitted: Sequence[IPv4Network], denied: Sequence[IPv4Network]
) -> bool:
    """Say what `host_rules` would of an address, except that it may be one of the host's own."""
    if any(address in network for network in INTERNAL):
        return False
    yes, no = (
        max((x.prefixlen for x in each if address in x), default=-1) for each in (permitted, denied)
    )
    return yes > no if max(yes, no) >= 0 else not any(address in x for x in NOT_PUBLIC)


def hub_rules() -> str:
    return f"""
        table inet aenv {{
            {_REFUSE}
            chain through {{ type filter hook forward priority filter; policy drop;
                ct state invalid drop;
                oifname "{UPLINK}" accept;
                iifname "{UPLINK}" {_REPLIES};
                goto refuse; }}
            chain translate {{ type nat hook postrouting priority srcnat;
                oifname "{UPLINK}" masquerade; }}
        }}
    """


def host_rules(link: str, permitted: Sequence[IPv4Network], denied: Sequence[IPv4Network]) -> str:
    """Return the host's table, which is named after the link and ends with its owner process."""
    listed = _narrowest_first(permitted, denied, "ip daddr", "accept")
    as_named = _narrowest_first(permitted, denied, _AS_NAMED, "return")
    return f"""
        table inet {link} {{
            flags owner;
            {_REFUSE};
            chain as_named {{ {as_named} }};
            chain listed {{ jump as_named; {listed} }};
            chain to_host {{ jump listed; goto refuse; }};
            chain public_as_named {{ {_to(permitted, "return", _AS_NAMED)}
                {_to(NOT_PUBLIC, "goto refuse", _AS_NAMED)} }};
            chain outbound {{ jump listed; jump public_as_named;
                {_to(NOT_PUBLIC, "goto refuse")} }};
            chain inbound {{ type filter hook input priority filter;
                iifname "{link}" goto to_host; }};
            chain through {{ type filter hook forward priority filter;
                iifname "{link}" {_CLAMP_MSS};
                iifname "{link}" goto outbound;
                oifname "{link}" {_REPLIES};
                oifname "{link}" drop; }};
            chain translate {{ type nat hook postrouting priority srcnat;
                iifname "{link}" masquerade; }};
        }}
    """


def _narrowest_first(
    permitted: Sequence[IPv4Network], denied: Sequence[IPv4Network], address: str, permit: str
) -> str:
    """Return rules under which the narrowest network that matches decides, and a tie denies."""
    return "".join(
        _to((each for each in networks if each.prefixlen == length), verdict, address)
        for length in range(32, -1, -1)
        for networks, verdict in ((denied, "goto refuse"), (permitted, permit))
    )


def _to(networks: Iterable[IPv4Network], verdict: str, address: str = "ip daddr") -> str:
    listed = ", ".join(map(str, collapse_addresses(networks)))
    return f"{address} {{ {listed} }} {verdict};" if listed else ""
