"""Looks up a sandbox for a caller without a credential, which may reach only a public one.

It adopts and wakes nothing. It asks one peer and reads one record, or if the store is away asks
each peer once.
"""

from functools import partial

import trio

from aenv.cluster.forwarding import Forwarder
from aenv.cluster.peers import Peers
from aenv.errors import Unavailable
from aenv.ids import is_id, origin_node
from aenv.p2p.mesh import AbortableStream
from aenv.sandbox.manager import SandboxManager
from aenv.storage.records import SandboxRecord
from aenv.storage.stores.base import Store
from aenv.storage.table import Table
from aenv.tasks import KeyedLock, time_limit

# So that such callers take few of the store's threads, and few places in a sandbox's queue.
MAX_CONCURRENT_READS, MAX_CONCURRENT_OFFERS = 4, 8
LOOKUP_TIMEOUT = 3.0


class AnonymousLookup:
    def __init__(
        self, manager: SandboxManager, store: Store, peers: Peers, forwarder: Forwarder | None
    ) -> None:
        self._manager = manager
        self._records = Table(store, SandboxRecord)
        self._peers = peers
        self._forwarder = forwarder
        self._reads = trio.CapacityLimiter(MAX_CONCURRENT_READS)
        self._polls = trio.CapacityLimiter(MAX_CONCURRENT_READS)
        self._offers = KeyedLock[str](partial(trio.Semaphore, MAX_CONCURRENT_OFFERS))

    async def find(self, sandbox_id: str) -> SandboxRecord | AbortableStream | None:
        """Return the sandbox's record, or a stream to a node that has it. None if it is gone."""
        if not is_id(sandbox_id):
            return None
        registry = self._manager.registry
        if self._forwarder and sandbox_id not in registry:
            async with self._offers.hold(sandbox_id):
                stream = await self._forwarder.to_owner(sandbox_id, reuse=True, look_up=False)
            if stream is not None:
                return stream
        if sandbox_id in registry.sandboxes:
            await self._manager.lease.require_lease()
        if sandbox := registry.sandboxes.get(sandbox_id):
            return sandbox.record
        return None if sandbox_id in registry.ended else await self._from_store(sandbox_id)

    async def _from_store(self, sandbox_id: str) -> SandboxRecord | AbortableStream | None:
        try:
            with time_limit(LOOKUP_TIMEOUT, Unavailable("the store is slow, or busy")):
                async with self._reads:
                    row = await self._records.get(sandbox_id)
        except Unavailable:  # A running sandbox does not need the store, so nor should its traffic.
            if stream := await self._from_peers(sandbox_id):
                return stream
            raise
        if row:
            return None if row.record.state == "ended" else row.record
        origin = origin_node(sandbox_id)  # Only it knows a sandbox that never paused.
        if origin in self._peers.in_store and all(x.node_id != origin for x in self._peers.heard()):
            raise Unavailable(f"node {origin}, which would know sandbox {sandbox_id}, is away")
        return None

    async def _from_peers(self, sandbox_id: str) -> AbortableStream | None:
        if self._forwarder:
            with trio.move_on_after(2 * LOOKUP_TIMEOUT):
                async with self._polls:
                    holder = await self._peers.find_holder(sandbox_id, LOOKUP_TIMEOUT)
                if holder:
                    return await self._forwarder.to_node(holder)
        return None
