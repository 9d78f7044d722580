"""Creates namespaces, links and rules. Every call blocks, so run them in a worker thread."""

import errno
import json
import os
import re
import secrets
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address
from itertools import product
from pathlib import Path

from aenv.config import KIB
from aenv.errors import HostError
from aenv.vm import linux
from aenv.vm.isolation.spawning import wait_for_starts
from aenv.vm.network import netlink, nftables, rules
from aenv.vm.network.nics import LINKS, PREFIX_LENGTH, WORKLOAD, Nic

# The two ends of every slot's uplink.
_HUB_MAC, _SLOT_MAC = "02:ae:00:00:02:01", "02:ae:00:00:02:02"
# A burst must hold the largest packet that offloading makes.
_QDISC_HANDLE, _BURST, _MAX_LATENCY = 0x1_0000, 128 * KIB, "100ms"
_SETTINGS, _COUNTERS = Path("/proc/sys/net/ipv4"), Path("/proc/thread-self/net")
_TRACKED_COUNT = Path("/proc/sys/net/netfilter/nf_conntrack_count")
_FORWARDING = _SETTINGS / "ip_forward"


def make_hub() -> tuple[int, int]:
    """Create the hub, and return its namespace and the number of the host's link to it."""
    with _new_namespace() as hub, _explained():
        number = _claim_hub_link(hub)
        near, far = rules.HUB_LINKS[2 * number], rules.HUB_LINKS[2 * number + 1]
        netlink.send(_bring_up(hub_link_name(number), near))
        with linux.inside("net", hub):
            links = *_bring_up("lo", rules.RESOLVER, prefix=32), *_bring_up(rules.UPLINK, far)
            netlink.send([*links, netlink.add_default_route(near)])
            nftables.load(rules.hub_rules())
        return hub, number


def hub_link_name(number: int) -> str:
    return f"aenv{number}"


class SlotLinks:
    """A namespace with a guest's taps, and an uplink to the hub that has addresses by `number`."""

    def __init__(self, hub: int, number: int, owner: int, rate: int | None) -> None:
        """`owner` may open the taps, and `rate` is in bytes a second."""
        self.number = number
        self._hub = hub
        self._rate = rate
        self._name = f"slot{secrets.token_hex(5)}"  # Of the hub's end.
        self._packets = 0  # Until the last wipe.
        with _new_namespace() as self.namespace, _explained():
            with linux.inside("net", hub):
                netlink.send([netlink.add_veth(self._name, rules.UPLINK, self.namespace)])
                self._hub_index = socket.if_nametoindex(self._name)
                netlink.send([netlink.bring_up(self._hub_index, _HUB_MAC), *self._hub_side()])
            with linux.inside("net", self.namespace):
                self._index = socket.if_nametoindex(rules.UPLINK)
                requests = [netlink.bring_up(self._index, _SLOT_MAC), *self._slot_side()]
                _make_taps(owner)
                for link in LINKS:
                    requests += _tap_requests(link)
                netlink.send(requests)
                self._shape("add")
                nftables.load(rules.slot_rules(rules.Egress()))

    def load_rules(self, egress: rules.Egress) -> None:
        with linux.inside("net", self.namespace):
            nftables.load(rules.slot_rules(egress))

    def wipe(self, number: int, owner: int, egress: rules.Egress, has_sent: bool) -> bool:
        """Make it as new once its VMM is reaped, or return False if something would remain.

        If its guest has used the network it moves to `number`, out of reach of late replies.
        """
        wait_for_starts()
        with linux.inside("net", self.namespace):
            if not _is_vacant():
                return False
            _make_taps(owner)
            linux.write_file(_SETTINGS / "route/flush", b"1")  # What ICMP has taught it.
            # A connection to a gateway that was never completed shows only as a tracked one.
            is_used = has_sent or (egress.diversion and int(linux.read_file(_TRACKED_COUNT)))
            if (packets := _count_packets()) == self._packets and not is_used:
                return True
            self._packets, self.number = packets, number
            netlink.send([netlink.delete_address(self._index), *self._slot_side()])
            netlink.flush_connections()
            self._shape("del", "add")  # They may hold packets.
            nftables.load(rules.slot_rules(egress))  # Their limits have counted.
        with linux.inside("net", self._hub):
            netlink.send([netlink.delete_address(self._hub_index), *self._hub_side()])
            # Those of the former address stay. They keep its outside ports from other guests.
            netlink.flush_connections_from(self._addresses[1])
        return True

    @property
    def _addresses(self) -> tuple[IPv4Address, IPv4Address]:
        """The hub's end of the uplink, and the slot's."""
        return rules.SLOT_LINKS[2 * self.number], rules.SLOT_LINKS[2 * self.number + 1]

    def _hub_side(self) -> list[netlink.Request]:
        near, far = self._addresses
        index = self._hub_index
        return [netlink.add_address(index, near, 31), netlink.add_neighbour(index, far, _SLOT_MAC)]

    def _slot_side(self) -> list[netlink.Request]:
        near, far = self._addresses
        return [
            netlink.add_address(self._index, far, 31),
            netlink.add_neighbour(self._index, near, _HUB_MAC),
            netlink.add_default_route(near),
        ]

    def _shape(self, *commands: str) -> None:
        if self._rate is None:
            return
        from pyroute2 import IPRoute, NetlinkError  # Slow to load, and most nodes set no rate.

        shape = {"rate": self._rate, "burst": _BURST, "latency": _MAX_LATENCY}
        try:
            with IPRoute(groups=0) as route:
                for command, name in product(commands, (rules.UPLINK, WORKLOAD.tap)):
                    route.tc(command, "tbf", socket.if_nametoindex(name), _QDISC_HANDLE, **shape)
        except NetlinkError as error:
            raise HostError(f"cannot limit a link; try `modprobe sch_tbf`: {error}") from error


def chains_that_drop_forwarding() -> list[str]:
    """List chains that drop forwarded packets, like Docker's and ufw's. We cannot overrule them."""
    listing = subprocess.run(["nft", "--json", "list", "chains"], capture_output=True).stdout
    chains = (each.get("chain", {}) for each in json.loads(listing or "{}").get("nftables", ()))
    return [
        f"{chain['family']} {chain['table']} {chain['name']}"
        for chain in chains
        if (chain.get("hook"), chain.get("policy")) == ("forward", "drop")
        and chain["family"] in ("ip", "inet")
    ]


def enable_forwarding() -> bool:
    """Turn on IP forwarding in this thread's namespace, and return whether it was off."""
    was_off = _FORWARDING.read_text().strip() == "0"
    if was_off:
        _FORWARDING.write_text("1")
    return was_off


@contextmanager
def _new_namespace() -> Iterator[int]:
    """Create a network namespace. The caller keeps its descriptor, unless the body fails."""
    with linux.inside("net"):
        enable_forwarding()
        linux.write_file(_SETTINGS / "tcp_no_metrics_save", b"1")  # They would outlast a guest.
        if (no_ipv6 := Path("/proc/sys/net/ipv6/conf/default/disable_ipv6")).exists():
            no_ipv6.write_text("1")
        namespace = linux.open_namespace("net")
    try:
        yield namespace
    except BaseException:
        os.close(namespace)
        raise


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        raise HostError(f"cannot make a network link; try `modprobe veth`: {error}") from error


def _claim_hub_link(hub: int) -> int:
    """Create the first free `aenvN` link. Names are unique, so a host's nodes share no address."""
    for number in range(rules.HUB_LINKS.num_addresses // 2):
        with suppress(FileExistsError):
            netlink.send([netlink.add_veth(hub_link_name(number), rules.UPLINK, hub)])
            return number
    raise HostError("too many nodes run on this host")


def _bring_up(name: str, address: IPv4Address, prefix: int = 31) -> list[netlink.Request]:
    index = socket.if_nametoindex(name)
    return [netlink.bring_up(index), netlink.add_address(index, address, prefix)]


def _make_taps(owner: int) -> None:
    for link in LINKS:
        linux.make_tap(link.tap, owner)
    wait_for_starts()  # A tap can be open only once.


def _tap_requests(link: Nic) -> list[netlink.Request]:
    index = socket.if_nametoindex(link.tap)
    return [
        netlink.bring_up(index, link.host_mac),
        netlink.add_address(index, IPv4Address(link.host_address), PREFIX_LENGTH),
        netlink.add_neighbour(index, IPv4Address(link.guest_address), link.guest_mac),
    ]


def _is_vacant() -> bool:
    """Whether no socket still sends to the last guest, and none of its fragments or ARP is kept."""
    is_in_use = re.search(rb"inuse [1-9]", linux.read_file(_COUNTERS / "sockstat"))
    neighbours = linux.read_file(_COUNTERS / "arp").count(b"\n") - 1
    return not is_in_use and neighbours == len(LINKS) + 1


def _count_packets() -> int:
    """Count the packets that were not for the namespace itself, as the agent's all are."""
    names, values, _ = linux.read_file(_COUNTERS / "snmp").split(b"\n", 2)
    counts = dict(zip(names.split(), values.split(), strict=True))
    return int(counts[b"InReceives"]) - int(counts[b"InDelivers"])
