"""Snapshots as this node holds them, and their way to and from the store."""

import gc
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakSet, WeakValueDictionary

import trio
import zstandard

from aenv.errors import Unavailable
from aenv.ids import new_id
from aenv.sandbox.backlog import Backlog
from aenv.sandbox.block_server import BlockServer
from aenv.storage.blocks.client import StackFile
from aenv.storage.holdings import layer_pin
from aenv.storage.manifests import Manifests
from aenv.storage.records import (
    DriveMount,
    DriveRecord,
    GuestSettings,
    Holdings,
    Manifest,
    MemoryRecord,
    Platform,
    SandboxRecord,
)
from aenv.storage.runs import Run
from aenv.storage.store import Store
from aenv.tasks import gather

# Snapshots stay open this long after their last start, so that the next finds their pages warm.
KEPT_FOR = 600.0
MAX_KEPT = 64
TIDY_EVERY = 10.0
MAX_ANCESTORS = 1000


@dataclass(frozen=True)
class Memory:
    platform: Platform
    ram: StackFile
    tools: StackFile
    vmm_state: bytes


@dataclass(frozen=True)
class Drive:
    """A further disk. It is mounted at a cold boot."""

    mount: DriveMount
    stack: StackFile


@dataclass(eq=False, kw_only=True)
class Snapshot:
    """Usable on this node from the moment that it is sealed."""

    guest: GuestSettings
    disk: StackFile
    drives: tuple[Drive, ...] = ()
    memory: Memory | None
    parent: str | None = None
    sandbox_id: str | None = None
    id: str = field(default_factory=new_id)
    created_at: float = field(default_factory=time.time)
    committed: bool = False
    # The snapshot that this is a view of, which stays open, and so pinned, with it.
    original: "Snapshot | None" = None
    # The blocks of RAM that a restore is likely to touch. Until asked, the block server has them.
    working_set: tuple[Run, ...] | None = None

    @property
    def is_committed(self) -> bool:
        return self.original.is_committed if self.original else self.committed

    @property
    def stacks(self) -> list[StackFile]:
        of_memory = [self.memory.ram, self.memory.tools] if self.memory else []
        return [self.disk, *(drive.stack for drive in self.drives), *of_memory]

    async def prefetch(self) -> None:
        if self.memory:
            await self.memory.ram.prefetch(await self.find_working_set(), map_in=True)

    async def find_working_set(self) -> tuple[Run, ...]:
        if self.working_set is None:
            self.working_set = await self.memory.ram.working_set() if self.memory else ()
        return self.working_set


class Snapshots:
    def __init__(
        self, store: Store, blocks: BlockServer, write_pins: Callable[[], Awaitable[None]]
    ) -> None:
        self._manifests = Manifests(store)
        # A cluster tells the block server here which peers hold the layers.
        self.before_load: Callable[[Manifest], Awaitable[None]] = _do_nothing
        self.on_let_go: Callable[[str], None] = lambda _: None
        self.backlog = Backlog()
        self._blocks = blocks
        self._write_pins = write_pins
        self._open: WeakValueDictionary[str, Snapshot] = WeakValueDictionary()
        self._pinned: WeakSet[Snapshot] = WeakSet()  # Several may have one id.
        self._busy: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        self._kept: OrderedDict[str, tuple[Snapshot, float]] = OrderedDict()
        self._of_sandboxes: set[str] = set()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(self.backlog.run)
            task_status.started()
            suspected: dict[str, float] = {}  # When to look for a cycle that holds each.
            while True:
                await trio.sleep(TIDY_EVERY)
                now = trio.current_time()
                self._kept = OrderedDict(each for each in self._kept.items() if each[1][1] > now)
                strays = {each.id for each in self._pinned} - self._kept.keys() - self._of_sandboxes
                suspected = {each: suspected.get(each, now + TIDY_EVERY / 2) for each in strays}
                if any(due < now for due in suspected.values()):
                    _break_cycles()
                    suspected = dict.fromkeys(suspected, now + KEPT_FOR)

    async def holdings(self, running: tuple[SandboxRecord, ...]) -> Holdings:
        """Every snapshot and layer that anything on this node holds, or is about to."""
        self._of_sandboxes = {x for s in running for x in (s.snapshot_id, s.parent_snapshot_id)}
        pins = {*(snapshot.id for snapshot in self._pinned), *self._busy}
        # Layers second, since they are opened under a snapshot's pin and may outlast it.
        layers = map(layer_pin, await self._blocks.held_layers())
        return Holdings(pins=tuple(sorted(pins)), running=running, layers=tuple(layers))

    async def load(self, snapshot_id: str) -> Snapshot:
        if snapshot := self._find_open(snapshot_id):
            return snapshot
        async with self._lock(snapshot_id):
            if snapshot := self._find_open(snapshot_id):
                return snapshot
            await self._write_pins()  # Before the first read, or a collector could come between.
            snapshot = await self._assemble(await self._manifests.claim(snapshot_id))
            self._hold(snapshot)
            return snapshot

    @property
    def can_keep_more(self) -> bool:
        return len(self._kept) < MAX_KEPT

    def keep(self, snapshot: Snapshot) -> None:
        self._kept[snapshot.id] = snapshot, trio.current_time() + KEPT_FOR
        self._kept.move_to_end(snapshot.id)
        if len(self._kept) > MAX_KEPT:
            self._kept.popitem(last=False)

    def let_go(self, snapshot_id: str) -> None:
        self._kept.pop(snapshot_id, None)
        self.on_let_go(snapshot_id)

    def release(self, snapshot_ids: Collection[str]) -> None:
        """For a collector: unpin those of them that nothing here really uses."""
        for snapshot_id in snapshot_ids:
            self.let_go(snapshot_id)
        if not {snapshot.id for snapshot in self._pinned}.isdisjoint(snapshot_ids):
            _break_cycles()

    async def commit(self, snapshot: Snapshot) -> None:
        """Layers first and the manifest last, so that a manifest is always whole."""
        self._hold(snapshot)
        async with self._lock(snapshot.id):
            if not snapshot.committed:
                await self._manifests.put(snapshot.id, await _commit_stacks(snapshot))
                await self.confirm(snapshot)
                snapshot.committed = True

    async def confirm(self, snapshot: Snapshot) -> None:
        """After a write that refers to it: raise unless its pins have held until now.

        They lapse when the node is given up for dead, which it may be the last to learn.
        """
        await self._write_pins()
        if snapshot.disk.client.ended.is_set():
            raise Unavailable("the block server ended")

    def commit_behind(
        self, snapshot: Snapshot, then: Callable[[], None], insist: Callable[[], bool]
    ) -> None:
        """If this fails, its layers stay sealed and go with the next commit that stands on them."""

        async def commit() -> None:
            await self.commit(snapshot)
            then()

        self._hold(snapshot)
        ended = snapshot.disk.client.ended
        self.backlog.add(f"snapshot {snapshot.id}", commit, lambda: insist() and not ended.is_set())

    async def descends_from(self, snapshot_id: str, ancestor_id: str) -> bool:
        """As far back as the store still remembers."""
        current: str | None = snapshot_id
        for _ in range(MAX_ANCESTORS):
            if current is None or current == ancestor_id:
                break
            row = None if current in self._open else await self._manifests.get(current)
            found = row.record if row else self._open.get(current)
            current = found.parent if found else None
        return current == ancestor_id

    def _hold(self, snapshot: Snapshot) -> None:
        self._open[snapshot.id] = snapshot
        self._pinned.add(snapshot)

    def _lock(self, snapshot_id: str) -> trio.Lock:
        return self._busy.setdefault(snapshot_id, trio.Lock())

    def _find_open(self, snapshot_id: str) -> Snapshot | None:
        snapshot = self._open.get(snapshot_id)
        return snapshot if snapshot and not snapshot.disk.client.ended.is_set() else None

    async def _assemble(self, manifest: Manifest) -> Snapshot:
        blocks, saved = await self._blocks.client(), manifest.memory
        await self.before_load(manifest)
        records = manifest.stacks
        loaded = await gather(partial(blocks.load, record) for record in records)
        stacks = dict(zip(records, loaded, strict=True))
        memory = None
        if saved:
            state = zstandard.decompress(saved.vmm_state)
            memory = Memory(saved.platform, stacks[saved.ram], stacks[saved.tools], state)
        return Snapshot(
            id=manifest.id,
            created_at=manifest.created_at,
            parent=manifest.parent,
            sandbox_id=manifest.sandbox_id,
            guest=manifest.guest,
            disk=stacks[manifest.disk],
            drives=tuple(Drive(drive.mount, stacks[drive.stack]) for drive in manifest.drives),
            memory=memory,
            committed=True,
            working_set=saved.working_set if saved else (),
        )


def _break_cycles() -> None:
    """A traceback can leave an ended machine in a cycle, which an idle Python never looks for."""
    gc.collect()


async def _do_nothing(_: Manifest) -> None:
    await trio.lowlevel.checkpoint()


async def _commit_stacks(snapshot: Snapshot) -> Manifest:
    memory, saved = snapshot.memory, None
    committed = await gather(stack.commit for stack in snapshot.stacks)
    records = dict(zip(snapshot.stacks, committed, strict=True))
    if memory:
        saved = MemoryRecord(
            platform=memory.platform,
            ram=records[memory.ram],
            tools=records[memory.tools],
            vmm_state=zstandard.compress(memory.vmm_state, level=1),
            working_set=await snapshot.find_working_set(),
        )
    return Manifest(
        id=snapshot.id,
        created_at=snapshot.created_at,
        parent=snapshot.parent,
        sandbox_id=snapshot.sandbox_id,
        guest=snapshot.guest,
        disk=records[snapshot.disk],
        drives=tuple(DriveRecord(mount=x.mount, stack=records[x.stack]) for x in snapshot.drives),
        memory=saved,
    )
