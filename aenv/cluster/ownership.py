"""A sandbox has at most one owner, because its record changes only by compare-and-swap."""

import logging
import time
from contextlib import suppress
from functools import partial

from aenv.cluster.membership import Membership
from aenv.errors import Conflict, Damaged, Unavailable
from aenv.ids import origin_node
from aenv.storage.node_state import parse_node_state_name
from aenv.storage.records import NodeState, SandboxRecord
from aenv.storage.salvage import version_of_damaged
from aenv.storage.stores.base import Store, Version
from aenv.storage.table import Row, Table
from aenv.tasks import gather

Found = Row[SandboxRecord]

log = logging.getLogger(__name__)


class OwnershipLost(Unavailable):
    """Another node has changed the record. A second try will find that node."""

    def __init__(self, sandbox_id: str, row: Found | None) -> None:
        what = f"was taken over by node {row.record.owner}" if row else "was deleted"
        super().__init__(f"sandbox {sandbox_id} {what}")
        self.sandbox_id = sandbox_id
        self.row = row


class Claim:
    """This node's hold on one record. A sandbox that never paused has none in the store yet."""

    def __init__(self, ownership: "Ownership", version: Version | None = None) -> None:
        self.version = version
        self._ownership = ownership
        # Writes that failed, and may have landed all the same.
        self._unconfirmed: list[SandboxRecord] = []

    @property
    def in_doubt(self) -> bool:
        return bool(self._unconfirmed)

    @property
    def may_be_stored(self) -> bool:
        return self.version is not None or self.in_doubt

    async def write(self, record: SandboxRecord) -> SandboxRecord:
        record = self._ownership.as_ours(record)
        self._unconfirmed = [*(each for each in self._unconfirmed if each != record), record]
        while True:
            try:
                self.version = await self._ownership.records.swap(record.id, self.version, record)
            except Conflict:
                await self.confirm(record.id, expect_change=True)
            else:
                self._unconfirmed = []
                return record

    async def confirm(self, sandbox_id: str, *, expect_change: bool = False) -> None:
        """Raises `OwnershipLost` unless the record is as this node last wrote it."""
        row = await self._ownership.records.get(sandbox_id)
        version = row.version if row else None
        if row and version != self.version and self._may_write_over(row.record):
            self.version = version
        elif version != self.version:
            raise OwnershipLost(sandbox_id, row)
        elif expect_change:
            raise Unavailable(f"the store refused a write of sandbox {sandbox_id} without cause")

    def _may_write_over(self, found: SandboxRecord) -> bool:
        """An end is final even if it seemed to fail: others may have acted on it."""
        if found not in self._unconfirmed:
            return False
        return found.state != "ended" or self._unconfirmed[-1].state == "ended"


class Ownership:
    """The records of all sandboxes, and what becomes of those whose node has died."""

    def __init__(self, store: Store, members: Membership) -> None:
        self.records = Table(store, SandboxRecord)
        self._store = store
        self._holdings = Table(store, NodeState)
        self._members = members

    def as_ours(self, record: SandboxRecord) -> SandboxRecord:
        return record.replace(owner=self._members.node_id, incarnation=self._members.incarnation)

    async def take_over(self, row: Found) -> Found:
        """A paused sandbox runs nowhere, so any node may take it, even from a living owner."""
        if row.record.state != "paused":
            raise OwnershipLost(row.record.id, row)
        if row.record.owner == self._members.node_id:
            return row
        record = self.as_ours(row.record).replace(epoch=row.record.epoch + 1)
        try:
            return Row(record, await self.records.swap(record.id, row.version, record))
        except Conflict:
            raise OwnershipLost(record.id, await self.records.get(record.id)) from None

    async def look_up(self, sandbox_id: str) -> Found | None:
        """For a sandbox that was not here. It is found running only if it has just resumed."""
        row = await self.records.get(sandbox_id)
        if row and row.record.state != "running":
            return row
        node_id = row.record.owner if row else origin_node(sandbox_id)
        # Asked first, since a node's holdings are final only once it is dead.
        if await self._members.is_alive(node_id, row.record.incarnation if row else None):
            if node_id != self._members.node_id:
                raise Unavailable(f"node {node_id}, which would know sandbox {sandbox_id}, is away")
            if row:  # Another of our own requests has resumed it meanwhile.
                return row
        for name in (
            name for name in await self.holders() if parse_node_state_name(name)[0] == node_id
        ):
            is_dead = not await self._members.is_alive(*parse_node_state_name(name))
            if is_dead and (held := (await self._held_by(name)).get(sandbox_id)):
                return await self._declare_lost(held, row)
        return await (self._declare_lost(row.record, row) if row else self.records.get(sandbox_id))

    async def holders(self) -> list[str]:
        """One name for each life of a node that is running, or has not yet been settled."""
        return await self._store.list(NodeState.folder)

    async def settle(self, name: str) -> None:
        """What ran on a dead node is lost. Saying so beats going back in time unasked."""
        held = await self._held_by(name)
        losses = []
        for row in await self.records.scan():
            record, newest = row.record, held.pop(row.record.id, row.record)
            if record.state == "running" and (
                record.owner,
                record.incarnation,
            ) == parse_node_state_name(name):
                losses.append(partial(self._declare_lost, newest, row))
        await gather(losses + [partial(self._declare_lost, each, None) for each in held.values()])

    async def forget_holder(self, name: str) -> None:
        await self._holdings.delete(name)

    async def _held_by(self, name: str) -> dict[str, SandboxRecord]:
        try:
            row = await self._holdings.get(name)
        except Damaged as error:  # Nobody is left to write them again.
            await version_of_damaged(self._store, NodeState.folder, name)  # Not just one bad read.
            log.error("%s, so what that node ran and never paused is forgotten", error)
            return {}
        return {record.id: record for record in row.record.running} if row else {}

    async def _declare_lost(self, held: SandboxRecord, row: Found | None) -> Found | None:
        """`held` is from the node's holdings, which know of later snapshots than its record."""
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


def now() -> float:
    """To the millisecond, which is all that a JavaScript client can echo back."""
    return round(time.time(), 3)
