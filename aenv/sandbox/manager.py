"""Starts, finds and stops the sandboxes of one node, and gives each its task."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

import trio

from aenv.config import Config
from aenv.errors import AenvError, Unavailable
from aenv.ids import WHOLE_NODE, Shard, is_id, new_sandbox_id
from aenv.sandbox.admission import Admission
from aenv.sandbox.egress import EgressServices
from aenv.sandbox.event_log import LogEntry
from aenv.sandbox.history_store import HistoryStore
from aenv.sandbox.hooks import HookClient
from aenv.sandbox.host import Host
from aenv.sandbox.labels import LabelChanges, relabel
from aenv.sandbox.lifecycle import Lifecycle
from aenv.sandbox.metrics import Metrics
from aenv.sandbox.parked import ParkedSandboxes
from aenv.sandbox.protocols import LayerLocator, NodeLease, NodeStateAccess, Owners, SandboxRow
from aenv.sandbox.record_index import RecordIndex
from aenv.sandbox.registry import SandboxRegistry
from aenv.sandbox.sandbox import Sandbox
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.snapshot_store import PauseChecks, SnapshotStore
from aenv.sandbox.state import SandboxState, ended_error, not_found_error, now
from aenv.sandbox.statistics import Statistics, Totals, UsageByTeam
from aenv.sandbox.volumes.store import VolumeStore
from aenv.storage.node_state import NodeStateWriter, layer_pin, node_state_name
from aenv.storage.pins import Pins
from aenv.storage.records import NodeState, SandboxRecord, SandboxSettings
from aenv.storage.stores.base import Store
from aenv.tasks import gather, time_limit

CONCURRENCY = 8  # Of work on all sandboxes, such as the pauses when the node stops.
LOOKUP_TIMEOUT = 2.0  # Then a parked sandbox is loaded as the index has it.

log = logging.getLogger(__name__)


class SandboxManager:
    def __init__(
        self,
        config: Config,
        host: Host,
        store: Store,
        lease: NodeLease,
        owners: Owners,
        locator: LayerLocator,
        index: RecordIndex | None = None,
        shard: Shard = WHOLE_NODE,
        node_state: NodeStateAccess | None = None,
    ) -> None:
        """A worker has a `shard` of the sandboxes, and the main process writes its `node_state`."""
        self.shard = shard
        # In the main process: what the workers hold.
        self.state_of_workers: Callable[[], Awaitable[NodeState]] | None = None
        self.config = config
        self.host = host
        self.node_id = lease.node_id
        self.registry = SandboxRegistry()
        self.parked = ParkedSandboxes(index or RecordIndex(), store, self.registry, self.node_id)
        self.admission = Admission(config, host, self.registry, lease)
        self.node_state = node_state or NodeStateWriter(
            store,
            lambda: node_state_name(lease.node_id, lease.incarnation),
            self._current_node_state,
            on_lapse=lease.resign,
        )
        self.snapshots = SnapshotStore(
            store, host.blocks, self.node_state.flush, locator, on_evict=host.forget
        )
        self.volumes = VolumeStore(store, self.snapshots)
        self.histories = HistoryStore(config, store)
        self.metrics = Metrics()
        self.hook_client = HookClient(config)
        self.egress = EgressServices(config, store)
        self.lease = lease
        self._owners = owners
        self._nursery: trio.Nursery

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Run the sandboxes' tasks until cancelled. The node must hold its lease."""
        async with trio.open_nursery() as self._nursery:
            await self._nursery.start(self.snapshots.run)
            self._nursery.start_soon(self.admission.run)
            self._nursery.start_soon(self.histories.run)
            self._nursery.start_soon(self.parked.expire_forever, self._expire)
            await self.node_state.flush()
            task_status.started()
            try:
                await self.node_state.run()
            finally:
                self.admission.is_open = False

    async def start(
        self,
        snapshot: Snapshot,
        settings: SandboxSettings,
        parent: str | None,
        labels: Sequence[LabelChanges],
        *,
        wait_for_room: bool = True,
    ) -> list[SandboxRecord | AenvError]:
        """Start a sandbox for each of `labels`, and give the results in that order.

        Each may fail by itself. Cancelling leaves none behind.
        """
        started: list[Sandbox] = []
        admission, team = self.admission, settings.team

        async def start_one(changes: LabelChanges) -> SandboxRecord | AenvError:
            sandbox_id = new_sandbox_id(self.node_id, self.shard)
            try:
                await self.lease.require_lease()
                async with admission.claim_quota(team, sandbox_id, snapshot.usage):
                    async with admission.turn(sandbox_id, team, wait_for_room=wait_for_room):
                        await self.lease.require_lease()
                        own = relabel(settings, changes)
                        admission.admit(sandbox_id)
                    started.append(await self._start(sandbox_id, snapshot, own, parent))
            except AenvError as error:
                return error
            return started[-1].record

        try:
            return await gather(partial(start_one, changes) for changes in labels)
        except BaseException:  # Nobody will ever learn their ids.
            for sandbox in started if self.admission.is_open else ():
                self._nursery.start_soon(self.discard, sandbox.id)
            raise

    async def _start(
        self, sandbox_id: str, snapshot: Snapshot, settings: SandboxSettings, parent: str | None
    ) -> Sandbox:
        # The id of another team's sandbox would open its public ports.
        source = snapshot.sandbox_id if snapshot.team == settings.team else None
        record = SandboxRecord(
            id=sandbox_id,
            state="running",
            owner=self.node_id,
            incarnation=self.lease.incarnation,
            epoch=0,
            settings=settings,
            cpus=snapshot.guest.cpus,
            memory=snapshot.guest.memory,
            disk_size=snapshot.disk.size,
            snapshot_id=snapshot.id,
            has_memory=snapshot.memory is not None,
            parent_sandbox_id=parent or source,
            parent_snapshot_id=snapshot.id,
            started_at=now(),
            end_at=now(),
        )
        sandbox = Sandbox(self, record, self._owners.new_claim())
        self.registry.sandboxes[sandbox.id] = sandbox
        try:
            await self._nursery.start(Lifecycle(self, sandbox).run, snapshot)
        except BaseException:
            self.registry.remove(sandbox.id)
            raise
        if parent is None:
            self.host.warm_pool.record_create(snapshot)
        return sandbox

    async def discard(self, sandbox_id: str) -> None:
        """Kill a sandbox whose id no client has learned."""
        try:
            with suppress(AenvError):
                await (await self.find(sandbox_id)).kill(discard_writes=True)
        except Exception:  # A command's error goes to its caller, and this has no request.
            log.exception("cannot discard sandbox %s", sandbox_id)

    async def find(self, sandbox_id: str) -> Sandbox:
        """Return a sandbox by its id. A paused one of another node becomes this node's."""
        self.admission.require_open()
        await self.lease.require_lease()
        registry = self.registry
        if is_id(sandbox_id) and sandbox_id not in registry:
            assert self.shard.has(sandbox_id), "another process has that sandbox"
            await self._load(sandbox_id)
        if ended := registry.ended.get(sandbox_id):
            raise ended_error(ended.record)
        if sandbox := registry.sandboxes.get(sandbox_id):
            return sandbox
        raise not_found_error(sandbox_id)

    async def _load(self, sandbox_id: str) -> None:
        cached, history = await self.parked.index.get(sandbox_id)
        if cached and self.parked.is_complete:
            try:
                with time_limit(LOOKUP_TIMEOUT, Unavailable("the store is slow")):
                    row = await self._owners.look_up(sandbox_id)
            except Unavailable:  # If it is out of date, any change of it fails at its swap.
                row = cached if await self.parked.confirm(sandbox_id, LOOKUP_TIMEOUT) else None
                if row is None and sandbox_id not in self.registry:
                    raise
        else:
            row = await self._owners.look_up(sandbox_id)
        if cached and not (row and row.record.state == "paused"):
            await self.parked.confirm(sandbox_id)
        if row and sandbox_id not in self.registry:
            if row.record.state == "ended":
                raise ended_error(row.record)
            await self.adopt(row, history)

    async def adopt(self, row: SandboxRow, history: bytes | None = None) -> None:
        """Take over and load a paused sandbox, unless its record has changed since it was read."""
        record, claim = await self._owners.take_over(row)
        if record.state == "paused" and record.id not in self.registry:
            sandbox = self.registry.sandboxes[record.id] = Sandbox(self, record, claim)
            self.parked.record_load()
            if history:
                sandbox.events.unpack(history)
            self.registry.update(sandbox)
            self._nursery.start_soon(Lifecycle(self, sandbox).run, None)

    async def confirm(self, sandbox_id: str) -> None:
        """Give a paused sandbox up if another node has taken it."""
        if sandbox := self.registry.sandboxes.get(sandbox_id):
            await sandbox.confirm()
        elif is_id(sandbox_id):
            await self.parked.refresh(sandbox_id)

    async def _expire(self, sandbox_id: str) -> None:
        """Load a parked sandbox that is past its retention, whose task then ends it."""
        if self.node_state.is_failing:
            raise Unavailable("the store takes no writes")
        try:
            sandbox = await self.find(sandbox_id)
        except Unavailable:
            raise
        except AenvError as error:
            log.debug("cannot end sandbox %s: %s", sandbox_id, error)
            await self.parked.unpark(sandbox_id)
        else:
            await sandbox.confirm()  # It waits for that, so that few are loaded at once.

    async def log_of(self, sandbox_id: str) -> list[LogEntry]:
        if ended := self.registry.ended.get(sandbox_id):
            return ended.log
        return list((await self.find(sandbox_id)).events.entries)

    async def require_store(self, sandbox_id: str) -> None:
        """Raise if the store is unavailable, so that captures do not pile up during an outage."""
        if self.node_state.is_failing:
            await self.node_state.flush()
        failed = [job.snapshot for job in self.snapshots.commit_queue if job.has_failed]
        if own := [snapshot for snapshot in failed if snapshot.sandbox_id == sandbox_id]:
            with Pins(own[-1]):
                await self.snapshots.commit(own[-1])

    def pause_checks(self, state: SandboxState) -> PauseChecks:
        claim = state.claim
        has_record = claim.may_be_stored and not claim.in_doubt
        list_as_running = partial(self.node_state.require_listed, state.record.id)
        return PauseChecks(None if has_record else list_as_running, self.lease.confirm_lease)

    async def record_pauses(self) -> None:
        """Write the records of paused sandboxes that the store may still show as running."""
        await gather([x.confirm for x in self.registry.unrecorded.values()], limit=CONCURRENCY)

    async def abandon_all(self) -> None:
        """Drop everything after the lease was revoked: other nodes have reported it as lost."""

        async def abandon(sandbox: Sandbox) -> None:
            with suppress(AenvError):
                await sandbox.abandon()

        await gather([partial(abandon, each) for each in self.registry.active()])  # All at once.
        others = self.registry.sandboxes.values()
        await gather([partial(abandon, each) for each in others], limit=CONCURRENCY)
        self.parked.invalidate()  # Peers may have adopted any of them.
        await self.host.blocks.restart()  # Its layers were not pinned meanwhile, and may be gone.

    async def statistics(self) -> Statistics:
        registry, parked = self.registry, await self.parked.index.count_parked()
        admitted = len(registry.admitted & registry.sandboxes.keys())
        running = [sandbox.record for sandbox in registry.running()]
        return Statistics(
            starting=admitted - len(running),
            running=len(running),
            paused=len(registry.sandboxes) - admitted + parked,
            queued=len(self.admission.queue),
            spare_vmms=len(self.host.warm_pool),
            stopped_vmms=len(self.host.stopped),
            commits_behind=len(self.snapshots.commit_queue),
            promised_cpus=sum(record.cpus for record in running),
            promised_memory=sum(record.memory for record in running),
            **self.host.memory.statistics()._asdict(),
            usage=UsageByTeam(dict(registry.usage.totals)),
            totals=Totals.of(self.metrics.registry) + Totals.of(self.host.memory.metrics.registry),
        )

    async def _current_node_state(self) -> NodeState:
        others = await self.state_of_workers() if self.state_of_workers else None
        own = await self.snapshots.node_state(tuple(x.record for x in self.registry.not_durable()))
        if others is None:
            return own
        return own.replace(
            pins=tuple(sorted({*own.pins, *others.pins})),
            running=others.running,
            layers=tuple(sorted({*own.layers, *map(layer_pin, others.layers)})),
        )
