"""The sandboxes of one node: starting them, finding them, and inheriting them from the dead."""

import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import trio

from aenv.cluster.membership import Membership
from aenv.cluster.ownership import Claim, Found, Ownership, OwnershipLost, now
from aenv.config import Config
from aenv.errors import AenvError, Busy, NewerFormat, NotFound, Unavailable
from aenv.ids import is_id, new_id, new_sandbox_id
from aenv.sandbox.event_log import LogEntry
from aenv.sandbox.hooks import HookClient
from aenv.sandbox.host import Host
from aenv.sandbox.lifecycle import ended_error
from aenv.sandbox.metrics import Metrics
from aenv.sandbox.registry import SandboxRegistry
from aenv.sandbox.sandbox import Sandbox
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.snapshot_store import SnapshotStore
from aenv.sandbox.surroundings import Surroundings
from aenv.storage.node_state import NodeStateWriter, node_state_name, parse_node_state_name
from aenv.storage.records import NodeState, SandboxRecord, SandboxSettings
from aenv.storage.stores.base import Store
from aenv.tasks import gather

SWEEP_EVERY = 5.0
AT_ONCE = 8  # Pauses at a stop, and takeovers from a dead node.

log = logging.getLogger(__name__)


class SandboxManager:
    def __init__(self, config: Config, members: Membership, host: Host, store: Store) -> None:
        self.node_id = members.node_id
        self.members = members
        self.host = host
        self.capacity = config.max_sandboxes
        self.registry = SandboxRegistry()
        self.ownership = Ownership(store, members)
        self._holdings = NodeStateWriter(
            store, self._holder_name, self._current_holdings, on_lapse=members.resign
        )
        self.snapshots = SnapshotStore(store, host.blocks, self._holdings.flush)
        self.snapshots.on_let_go = host.warm_pool.forget
        self.is_open = self.closing = self.draining = False
        # The nodes that may hold sandboxes, as of the last look.
        self.other_holders: set[str] = set()
        # A cluster replaces these two.
        self.is_heir_of: Callable[[str], bool] = lambda _: True
        self.on_takeover: Callable[[SandboxRecord], None] = lambda _: None
        self.metrics = Metrics()
        self._around = Surroundings(
            config, host, self.snapshots, self.metrics, HookClient(config), self._admit
        )
        self._readmitted: set[str] = set()
        self._tasks: trio.Nursery
        members.on_revoked = self._abandon_all

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """The node must hold its lease."""
        async with trio.open_nursery() as self._tasks:
            await self._tasks.start(self.snapshots.run)
            await self._holdings.flush()
            self._tasks.start_soon(self._holdings.run)
            await self._settle_the_dead(lambda node_id: node_id == self.node_id)
            await self._inherit(self.is_heir_of)
            self.is_open = True
            task_status.started()
            try:
                await self._keep_sweeping()
            finally:
                self.is_open = False

    @property
    def incarnation(self) -> str:
        return self.members.incarnation

    async def is_alive(self, node_id: str, incarnation: str) -> bool:
        return await self.members.is_alive(node_id, incarnation)

    def check_room(self, name: str | None = None) -> None:
        self._check_open()
        if self.closing:
            raise Unavailable("the node is stopping")
        if self.members.is_rejoining:
            raise Unavailable("the node was given up for dead, and has yet to join again")
        if self.draining and name not in self._readmitted:
            raise Busy("the node is drained")
        if len(self.registry.admitted) >= self.capacity:
            raise Busy(f"the node already runs {self.capacity} sandboxes (max_sandboxes)")
        if shortage := self.host.memory_pressure.shortage(len(self.registry.starting)):
            raise Busy(shortage)

    @asynccontextmanager
    async def room(self) -> AsyncIterator[None]:
        """For a machine that is no sandbox, and counts as one."""
        self._admit(name := new_id())
        try:
            yield
        finally:
            self.registry.drop(name)

    @contextmanager
    def readmitting(self, sandbox_id: str) -> Iterator[None]:
        """A drained node still takes back a sandbox that it could not move."""
        self._readmitted.add(sandbox_id)
        try:
            yield
        finally:
            self._readmitted.discard(sandbox_id)

    async def start(
        self, snapshot: Snapshot, settings: SandboxSettings, parent: str | None, count: int
    ) -> list[SandboxRecord | AenvError]:
        """Each succeeds or fails by itself. Cancelling this leaves none behind."""
        started: list[Sandbox] = []

        async def start_one() -> SandboxRecord | AenvError:
            try:
                started.append(await self._start(snapshot, settings, parent))
            except AenvError as error:
                return error
            return started[-1].record

        try:
            return await gather([start_one] * count)
        except BaseException:  # Nobody will ever learn their ids.
            for sandbox in started if self.is_open else ():
                self._tasks.start_soon(self.discard, sandbox.id)
            raise

    async def discard(self, sandbox_id: str) -> None:
        try:
            with suppress(AenvError):
                await (await self.find(sandbox_id)).kill()
        except Exception:  # An order fails in its giver, and this one has no request around it.
            log.exception("cannot discard sandbox %s", sandbox_id)

    async def find(self, sandbox_id: str) -> Sandbox:
        """A paused sandbox of another node becomes this node's."""
        self._check_open()
        registry = self.registry
        if is_id(sandbox_id) and not self.knows(sandbox_id):
            row = await self.ownership.look_up(sandbox_id)
            if row and row.record.state == "ended" and not self.knows(sandbox_id):
                raise ended_error(row.record)
            if row and not self.knows(sandbox_id):
                await self.adopt(row)
        if ending := registry.endings.get(sandbox_id):
            raise ended_error(ending.record)
        if sandbox := registry.sandboxes.get(sandbox_id):
            return sandbox
        raise NotFound(f"sandbox {sandbox_id!r} was not found")

    async def adopt(self, row: Found) -> None:
        """Take over a paused sandbox, unless its record has changed since it was read."""
        try:
            record, version = await self.ownership.take_over(row)
        except OwnershipLost as overtaken:
            if overtaken.row is None or overtaken.row.record.owner != self.node_id:
                raise
            record, version = overtaken.row  # Another of our own requests was first.
        if record.state == "paused" and not self.knows(record.id):
            sandbox = Sandbox(
                self._around, record, Claim(self.ownership, version), self.registry.note_change
            )
            self.registry.sandboxes[record.id] = sandbox
            self.registry.note_change(sandbox)
            self._tasks.start_soon(sandbox.run, None)
            self.on_takeover(row.record)

    def knows(self, sandbox_id: str) -> bool:
        return sandbox_id in self.registry.sandboxes or sandbox_id in self.registry.endings

    async def log_of(self, sandbox_id: str) -> list[LogEntry]:
        if ending := self.registry.endings.get(sandbox_id):
            return ending.log
        return list((await self.find(sandbox_id)).events.entries)

    async def pause_all(self) -> list[str]:
        """And start nothing more. Returns the ids of those that could not be paused."""
        self.closing = True

        async def pause(sandbox: Sandbox) -> None:
            try:
                await sandbox.pause()
            except AenvError as error:
                if sandbox.record.state == "running":
                    log.error("cannot pause sandbox %s: %s", sandbox.id, error)
            except Exception:  # The others must still be paused.
                log.exception("cannot pause sandbox %s", sandbox.id)

        await gather([partial(pause, each) for each in self.with_machines()], at_once=AT_ONCE)
        await self.snapshots.commit_queue.finish()
        await self._record_pauses()
        with suppress(Unavailable):
            await self._holdings.flush()
        return [sandbox.id for sandbox in self.registry.at_stake()]

    def with_machines(self) -> list[Sandbox]:
        """Those that run, then those that are starting, which may be waiting for an upload."""
        registry = self.registry
        names = sorted(registry.admitted, key=lambda name: (name in registry.starting, name))
        return list(filter(None, map(registry.sandboxes.get, names)))

    async def _start(
        self, snapshot: Snapshot, settings: SandboxSettings, parent: str | None
    ) -> Sandbox:
        record = SandboxRecord(
            id=new_sandbox_id(self.node_id),
            state="running",
            owner=self.node_id,
            incarnation=self.incarnation,
            epoch=0,
            settings=settings,
            cpus=snapshot.guest.cpus,
            memory=snapshot.guest.memory,
            disk_size=snapshot.disk.size,
            snapshot_id=snapshot.id,
            has_memory=snapshot.memory is not None,
            parent_sandbox_id=parent or snapshot.sandbox_id,
            parent_snapshot_id=snapshot.id,
            started_at=now(),
            end_at=now(),
        )
        self._admit(record.id)
        sandbox = Sandbox(self._around, record, Claim(self.ownership), self.registry.note_change)
        self.registry.sandboxes[sandbox.id] = sandbox
        try:
            await self._tasks.start(sandbox.run, snapshot)
        except BaseException:
            self.registry.drop(sandbox.id)
            raise
        if parent is None:
            self.host.warm_pool.note_create(snapshot)
        return sandbox

    def _check_open(self) -> None:
        """Peers can call a node before it has settled its own past, and as its tasks end."""
        if not self.is_open:
            raise Unavailable("the node is starting or stopping")

    def _admit(self, name: str) -> None:
        self.check_room(name)
        self.registry.admitted.add(name)
        self.registry.starting.add(name)

    def _holder_name(self) -> str:
        return node_state_name(self.node_id, self.incarnation)

    async def _current_holdings(self) -> NodeState:
        return await self.snapshots.holdings(
            tuple(each.record for each in self.registry.at_stake())
        )

    async def _keep_sweeping(self) -> None:
        while True:
            try:
                await self._record_pauses()
                await self._settle_the_dead(self.is_heir_of)
                await self._forget_old_endings()
            except AenvError as error:
                log.debug("a sweep failed, and will be tried again: %s", error)
            except Exception:  # One record's trouble must not end the node.
                log.exception("a sweep failed, and will be tried again")
            await trio.sleep(SWEEP_EVERY)

    async def _record_pauses(self) -> None:
        await gather([each.confirm for each in self.registry.unrecorded.values()], at_once=AT_ONCE)

    async def _settle_the_dead(self, is_ours_to_settle: Callable[[str], bool]) -> None:
        names = [name for name in await self.ownership.holders() if name != self._holder_name()]
        self.other_holders = {parse_node_state_name(name)[0] for name in names} - {self.node_id}
        for name in names:
            node_id, incarnation = parse_node_state_name(name)
            ours = node_id == self.node_id or is_ours_to_settle(node_id)
            with suppress(NewerFormat):  # Left to a node that can read it.
                if ours and not await self.members.is_alive(node_id, incarnation):
                    await self.ownership.settle(name)
                    await self._inherit(node_id.__eq__)
                    await self.ownership.forget_holder(name)
                    self.other_holders.discard(node_id)

    async def _inherit(self, from_node: Callable[[str], bool]) -> None:
        """Take in the paused and ended sandboxes of our own past, and of nodes that are gone."""
        rows = sorted(await self.ownership.records.scan(), key=lambda row: row.record.end_at)
        others = {row.record.owner for row in rows if from_node(row.record.owner)} - {self.node_id}
        gone = {self.node_id}
        for node_id in sorted(others):
            with suppress(NewerFormat):
                if not await self.members.lease_of(node_id):
                    gone.add(node_id)

        async def take_in(row: Found) -> None:
            if row.record.state == "ended":
                self.registry.remember(row.record, [], stored=True)
            elif row.record.state == "paused":
                with suppress(OwnershipLost):
                    await self.adopt(row)

        ours = (row for row in rows if row.record.owner in gone and not self.knows(row.record.id))
        await gather([partial(take_in, row) for row in ours], at_once=AT_ONCE)

    async def _abandon_all(self) -> None:
        """The others have reported what runs here as lost, and may have taken what is paused."""
        await gather([each.abandon for each in self.registry.sandboxes.values()], at_once=AT_ONCE)
        await self.host.blocks.restart()  # Its layers were not pinned meanwhile, and may be gone.

    async def _forget_old_endings(self) -> None:
        while ending := self.registry.overdue_ending():
            if ending.stored:
                await self.ownership.records.delete(ending.record.id)
            self.registry.endings.pop(ending.record.id, None)
