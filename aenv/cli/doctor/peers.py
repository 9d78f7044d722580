"""Checks that this host reaches both ports of each node on the store. It takes no lease."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import trio

from aenv.cli.doctor.store import may_hold
from aenv.cluster.membership import RENEW_INTERVAL
from aenv.config import Address, Config, parse_address
from aenv.errors import HostError
from aenv.p2p.wire import ALPN
from aenv.storage.records import Contact, Lease
from aenv.storage.stores.locations import open_store
from aenv.storage.table import Table
from aenv.tasks import gather

if TYPE_CHECKING:
    from aenv.p2p.transport.endpoint import Transport

# Long enough for a live node to renew its lease, which tells a firewall from a dead node.
DIAL_TIMEOUT = 2 * RENEW_INTERVAL
MAX_CONCURRENT_DIALS = 128

Dial = Callable[[], Awaitable[None]]

log = logging.getLogger(__name__)


async def check(config: Config) -> str:
    leases = await _active_leases(config.store_location)
    address = config.cluster
    with suppress(FileNotFoundError):
        own = leases.pop((config.home / "node-id").read_text().strip(), None)
        if address is None and own and own.contact:  # It was started with the flag.
            address = parse_address(own.contact.address)
    if address is None:
        if leases:
            log.warning(
                "other nodes use the store (%s); to join them, set `cluster` to this host's "
                'address, like "10.0.0.11:7000"',
                ", ".join(leases),
            )
        return "this node is in no cluster"
    contacts = {node_id: lease.contact for node_id, lease in leases.items() if lease.contact}
    for node_id in leases.keys() - contacts.keys():
        log.warning("node %s uses the store, but is in no cluster; set its `cluster`", node_id)

    unreachable = await _unreachable_addresses(address, contacts)
    later = await _active_leases(config.store_location) if unreachable else {}
    blocked = []
    for node_id, addresses in unreachable.items():
        if later.get(node_id, leases[node_id]) == leases[node_id]:
            log.warning("node %s is down; start it, or the others will give it up", node_id)
        else:
            blocked.append(f"node {node_id} is alive, but silent at {' and '.join(addresses)}")
    if blocked:
        fix = "let traffic through to those ports, and set `frames_port` to fix the TCP one"
        raise HostError("\n".join([*blocked, fix]))
    if not contacts:
        return f"peers can be met at {address.host}, and none runs yet"
    return f"{len(contacts) - len(unreachable)} of {len(contacts)} peers answered at both ports"


async def _active_leases(location: str) -> dict[str, Lease]:
    if not await may_hold(location, Lease.folder):
        return {}
    rows = await Table(open_store(location), Lease).scan()
    return {row.record.node_id: row.record for row in rows if not row.record.released}


async def _unreachable_addresses(
    own: Address, contacts: dict[str, Contact]
) -> dict[str, list[str]]:
    """Dial every peer, and return the addresses that did not answer, by node."""
    from aenv.p2p.transport.endpoint import open_transport  # A lone node never loads iroh.

    for node_id, contact in contacts.items():
        if ALPN not in contact.protocols:
            raise HostError(f"node {node_id} does not speak {ALPN}; upgrade aenv here")
    # On any free port, since a running node has its own.
    async with open_transport(own._replace(port=0)) as transport:
        dials: dict[tuple[str, str], Dial] = {}
        for node_id, contact in contacts.items():
            dials[node_id, f"UDP {contact.address}"] = partial(_handshake, transport, contact)
            if frames := contact.frames_address:
                dials[node_id, f"TCP {frames}"] = partial(_connect, frames)
        tries = (partial(_answers, dial) for dial in dials.values())
        answers = await gather(tries, limit=MAX_CONCURRENT_DIALS)
    unreachable: dict[str, list[str]] = {}
    for (node_id, address), answered in zip(dials, answers, strict=True):
        if not answered:
            unreachable.setdefault(node_id, []).append(address)
    return unreachable


async def _handshake(transport: "Transport", contact: Contact) -> None:
    """Connect over QUIC. The handshake alone proves that the lease's key holder is there."""
    (await transport.connect(contact)).close("it was only the doctor")


async def _connect(address: str) -> None:
    """Only open a TCP connection: without a lease, a block server allows no more."""
    await (await trio.open_tcp_stream(*parse_address(address))).aclose()


async def _answers(dial: Dial) -> bool:
    with trio.move_on_after(DIAL_TIMEOUT):
        with suppress(trio.BrokenResourceError, OSError):
            await dial()
            return True
        await trio.sleep_forever()  # A quick refusal must leave time for a renewal too.
    return False
