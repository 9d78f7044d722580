"""Gives each sandbox at most one owner, by changing its record only by compare-and-swap."""

import logging
import math
from collections.abc import Collection
from contextlib import suppress
from functools import partial

import trio

from aenv.cluster.membership import Membership
from aenv.cluster.peers import Peers
from aenv.errors import AenvError, Conflict, Damaged, Unavailable
from aenv.ids import Shard, origin_node
from aenv.retry import retry
from aenv.sandbox.protocols import OwnershipLost, SandboxRow
from aenv.sandbox.state import now
from aenv.storage.node_state import parse_node_state_name
from aenv.storage.records import NodeState, SandboxRecord
from aenv.storage.stores.base import Store, Version
from aenv.storage.table import MAX_CONCURRENT_READS, Row, Table
from aenv.tasks import gather

log = logging.getLogger(__name__)


class Claim:
    """This node's hold on one record. A sandbox that never paused has none in the store yet."""

    def __init__(
        self, records: Table[SandboxRecord], members: Membership, version: Version | None = None
    ) -> None:
        self.version = version
        self._records = records
        self._members = members
        # Writes that failed, and may have landed all the same.
        self._unconfirmed: list[SandboxRecord] = []

    @property
    def in_doubt(self) -> bool:
        return bool(self._unconfirmed)

    @property
    def may_be_stored(self) -> bool:
        return self.version is not None or self.in_doubt

    async def write(self, record: SandboxRecord) -> SandboxRecord:
        record = _owned_by(self._members, record)
        self._unconfirmed = [*(each for each in self._unconfirmed if each != record), record]
        while True:
            try:
                self.version = await self._records.swap(record.id, self.version, record)
            except Conflict:
                await self.confirm(record.id, expect_change=True)
            else:
                self._unconfirmed = []
                return record

    async def confirm(self, sandbox_id: str, *, expect_change: bool = False) -> None:
        """Raise `OwnershipLost` unless the record is as this node last wrote it."""
        row = await self._records.get(sandbox_id)
        version = row.version if row else None
        if row and version != self.version and self._may_write_over(row.record):
            self.version = version
        elif version != self.version:
            raise OwnershipLost(sandbox_id, row)
        elif expect_change:
            raise Unavailable(f"the store refused a write of sandbox {sandbox_id} without cause")

    def _may_write_over(self, found: SandboxRecord) -> bool:
        """Say whether it is our own write. An end is final, since others may have acted on it."""
        if found not in self._unconfirmed:
            return False
        return found.state != "ended" or self._unconfirmed[-1].state == "ended"


class Ownership:
    """The records of all sandboxes, and what becomes of those whose node has died."""

    def __init__(
        self, store: Store, members: Membership, peers: Peers, nursery: trio.Nursery
    ) -> None:
        self.records = Table(store, SandboxRecord)
        self.node_states = Table(store, NodeState)
        self.store = store
        self._members = members
        self._peers = peers
        self._nursery = nursery
        self._notifying: set[tuple[str, str]] = set()

    def new_claim(self, version: Version | None = None) -> Claim:
        return Claim(self.records, self._members, version)

    async def take_over(self, row: SandboxRow) -> tuple[SandboxRecord, Claim]:
        """Become the owner of a paused sandbox. Any node may, even while its owner lives."""
        record, us = row.record, self._members.node_id
        if record.owner == us:
            return record, self.new_claim(row.version)
        if record.state != "paused":
            raise OwnershipLost(record.id, row)
        ours = _owned_by(self._members, record).replace(epoch=record.epoch + 1)
        try:
            version = await self.records.swap(record.id, row.version, ours)
        except Conflict:
            found = await self.records.get(record.id)
            if found is None or found.record.owner != us:
                raise OwnershipLost(record.id, found) from None
            ours, version = found  # Another of our own requests was first.
        if self._peers.mesh and (record.owner, record.id) not in self._notifying:
            self._notifying.add((record.owner, record.id))
            self._nursery.start_soon(self._notify_former_owner, record.owner, record.id)
        return ours, self.new_claim(version)

    async def _notify_former_owner(self, node_id: str, sandbox_id: str) -> None:
        """Tell it of a takeover, or it would go on listing the sandbox as paused."""

        async def notify() -> None:
            if await self._members.lease_of(node_id):
                await self._peers.call(node_id, "taken", sandbox_id=sandbox_id)

        await retry(notify, math.inf, lambda error: isinstance(error, AenvError))
        self._notifying.remove((node_id, sandbox_id))

    async def look_up(self, sandbox_id: str) -> SandboxRow | None:
        """Find a sandbox that was not on this node. It is running only if it has just resumed."""
        row = await self.records.get(sandbox_id)
        if row and row.record.state != "running":
            return row
        node_id = row.record.owner if row else origin_node(sandbox_id)
        # Asked first, since a node's state is final only once it is dead.
        if await self._members.is_alive(node_id, row.record.incarnation if row else None):
            if node_id != self._members.node_id:
                raise Unavailable(f"node {node_id}, which would know sandbox {sandbox_id}, is away")
            if row:  # Another of our own requests has resumed it meanwhile.
                return row
        for name in await self._members.list_node_states():
            owner, incarnation = parse_node_state_name(name)
            is_dead = owner == node_id and not await self._members.is_alive(owner, incarnation)
            if is_dead and (held := (await self._running_on(name)).get(sandbox_id)):
                return await self._declare_lost(held, row)
        return await (self._declare_lost(row.record, row) if row else self.records.get(sandbox_id))

    async def declare_all_lost(
        self, name: str, recorded: Collection[str], shard: Shard
    ) -> list[SandboxRow]:
        """Record a dead node's running sandboxes as lost. None may silently go back in time.

        `recorded` are those whose records, as read since its death, say that they run there.
        """
        held, dead = await self._running_on(name), parse_node_state_name(name)

        async def declare(sandbox_id: str) -> SandboxRow | None:
            if (row := await self.records.get_readable(sandbox_id)) is None:
                return (
                    await self._declare_lost(held[sandbox_id], None) if sandbox_id in held else None
                )
            record = row.record
            if record.state == "running" and (record.owner, record.incarnation) == dead:
                return await self._declare_lost(held.get(sandbox_id, record), row)
            return row

        calls = (partial(declare, each) for each in sorted({*held, *recorded}) if shard.has(each))
        return list(filter(None, await gather(calls, limit=MAX_CONCURRENT_READS)))

    async def _running_on(self, name: str) -> dict[str, SandboxRecord]:
        try:
            row = await self.node_states.get(name)
        except Damaged as error:  # Nobody is left to write them again.
            await self.node_states.version_of_damaged(name)  # Not just one bad read.
            log.error("%s, so what that node ran and never paused is forgotten", error)
            return {}
        return {record.id: record for record in row.record.running} if row else {}

    async def _declare_lost(self, held: SandboxRecord, row: SandboxRow | None) -> SandboxRow | None:
        """Record one loss. `held` is from the node's state, which may name a later snapshot."""
        record = row.record if row and row.record.epoch > held.epoch else held
        detail = f"its last snapshot is {record.snapshot_id}"
        lost = record.replace(
            state="ended", end_at=now(), end_reason="node_lost", end_detail=detail
        )
        with suppress(Conflict):
            version = await self.records.swap(lost.id, row.version if row else None, lost)
            log.warning("sandbox %s was lost with node %s; %s", lost.id, lost.owner, detail)
            return Row(lost, version)
        return await self.records.get(lost.id)


def _owned_by(members: Membership, record: SandboxRecord) -> SandboxRecord:
    return record.replace(owner=members.node_id, incarnation=members.incarnation)
