"""The node's hub namespace, and what it adds to the host: one link and one nftables table."""

import logging
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from ipaddress import IPv4Network
from typing import NamedTuple

import trio

from aenv.errors import HostError
from aenv.tasks import first_error
from aenv.vm.isolation.child_processes import Launcher
from aenv.vm.network import links, rules
from aenv.vm.network.resolver import Resolver

log = logging.getLogger(__name__)


class Hub(NamedTuple):
    namespace: int
    number: int  # No other node of this host has it.


@asynccontextmanager
async def open_hub(
    launcher: Launcher, permitted: Sequence[IPv4Network], denied: Sequence[IPv4Network]
) -> AsyncIterator[Hub]:
    """Create the hub. The networks are the operator's two lists."""
    if links.enable_forwarding():
        log.info("turned on net.ipv4.ip_forward, which guests need to reach other hosts")
    for chain in await trio.to_thread.run_sync(links.chains_that_drop_forwarding):
        log.warning(
            "the firewall chain `%s` drops what it does not accept: unless it accepts the links "
            "aenv*, guests reach no other host; `aenv doctor` tells whether it does",
            chain,
        )
    hub = Hub(*await trio.to_thread.run_sync(links.make_hub))
    link = links.hub_link_name(hub.number)
    try:
        with first_error():
            async with trio.open_nursery() as nursery:
                ruleset = rules.host_rules(link, permitted, denied)
                await nursery.start(_own_table, launcher, link, ruleset)
                await nursery.start(Resolver(hub.namespace).run)
                yield hub
                nursery.cancel_scope.cancel()
    finally:
        os.close(hub.namespace)


async def _own_table(
    launcher: Launcher, name: str, ruleset: str, task_status: trio.TaskStatus[None]
) -> None:
    """Keep the host's table alive through an `nft` process. Nobody else can change or flush it."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        nft = await launcher.spawn(["nft", "--interactive"], stdin=theirs.fileno())
        try:
            # It reads one command to a line.
            ours.sendall(f"{' '.join(ruleset.split())}\nlist table inet {name}\n".encode())
            await nft.wait_for_output("flags owner\n", "Error")
            if "Error" in nft.output or nft.ended.is_set():
                raise HostError(f"nftables refused aenv's table; it needs Linux 5.12: {nft.output}")
            task_status.started()
            await nft.ended.wait()
            raise HostError("the process that owned the node's firewall was killed")
        finally:
            await nft.kill()
