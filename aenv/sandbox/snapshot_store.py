"""The snapshots that this node has open, and their way to and from the store."""

import gc
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from functools import partial
from weakref import WeakSet, WeakValueDictionary

import trio

from aenv.config import MIB
from aenv.errors import Unavailable
from aenv.sandbox.block_server import BlockServer
from aenv.sandbox.commit_queue import CommitQueue
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.manifests import Manifests
from aenv.storage.node_state import layer_pin
from aenv.storage.records import (
    Manifest,
    NodeState,
    SandboxRecord,
    Value,
)
from aenv.storage.stores.base import Store
from aenv.tasks import first_error, gather

# Snapshots stay open this long after their last start, so that the next finds their pages warm.
KEPT_FOR = 600.0
MAX_KEPT = 64
TIDY_EVERY = 10.0
MAX_ANCESTORS = 1000
MAX_PREVIEW_INDEXES = 16 * MIB


class Preview(Value):
    """A snapshot on its way to the store, from which another node can begin to start sandboxes."""

    manifest: Manifest
    indexes: dict[str, bytes]  # Of the layers that the store lacks.


class SnapshotStore:
    def __init__(
        self, store: Store, blocks: BlockServer, write_pins: Callable[[], Awaitable[None]]
    ) -> None:
        self._manifests = Manifests(store)
        # A cluster tells the block server here which peers hold the layers.
        self.before_load: Callable[[Manifest], Awaitable[None]] = _do_nothing
        self.on_let_go: Callable[[str], None] = lambda _: None
        self.commit_queue = CommitQueue()
        self._blocks = blocks
        self._write_pins = write_pins
        self._open: WeakValueDictionary[str, Snapshot] = WeakValueDictionary()
        self._pinned: WeakSet[Snapshot] = WeakSet()  # Several may have one id.
        self._busy: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        self._kept: OrderedDict[str, tuple[Snapshot, float]] = OrderedDict()
        self._of_sandboxes: set[str] = set()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(self.commit_queue.run)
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

    async def holdings(self, running: tuple[SandboxRecord, ...]) -> NodeState:
        """Every snapshot and layer that anything on this node holds, or is about to."""
        self._of_sandboxes = {x for s in running for x in (s.snapshot_id, s.parent_snapshot_id)}
        pins = {*(snapshot.id for snapshot in self._pinned), *self._busy}
        # Layers second, since they are opened under a snapshot's pin and may outlast it.
        layers = map(layer_pin, await self._blocks.held_layers())
        return NodeState(pins=tuple(sorted(pins)), running=running, layers=tuple(layers))

    async def load(self, snapshot_id: str) -> Snapshot:
        if snapshot := self._find_open(snapshot_id):
            return snapshot
        async with self._lock(snapshot_id):
            if snapshot := self._find_open(snapshot_id):
                return snapshot
            await self._write_pins()  # Before the first read, or a collector could come between.
            snapshot = await self._assemble(await self._manifests.claim(snapshot_id), {})
            snapshot.committed = True
            self._hold(snapshot)
            return snapshot

    async def preview(self, snapshot: Snapshot) -> Preview | None:
        """Returns once peers can fetch its frames. None where only a commit will do."""
        if snapshot.committed or snapshot.original:
            return None
        self._hold(snapshot)
        stacks = [x for x in await gather(stack.preview for stack in snapshot.stacks) if x]
        indexes = {layer: index for _, of_stack in stacks for layer, index in of_stack.items()}
        is_too_large = sum(map(len, indexes.values())) > MAX_PREVIEW_INDEXES
        if is_too_large or len(stacks) < len(snapshot.stacks):
            return None
        manifest = await snapshot.manifest([record for record, _ in stacks])
        return Preview(manifest=manifest, indexes=indexes)

    @asynccontextmanager
    async def load_early(
        self, preview: Preview, commit: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[Snapshot]:
        """The body runs while `commit` does, and is cancelled if that fails.

        Nothing may refer to the snapshot before its `arrival`, and only then can others open it.
        """
        manifest, opened = preview.manifest, trio.Event()

        async def arrive() -> None:
            await commit()
            await opened.wait()
            if (await self._manifests.claim(manifest.id)).stacks != manifest.stacks:
                raise Unavailable(f"snapshot {manifest.id} was committed only at another try")
            snapshot.committed = True
            self._hold(snapshot)
            arrival.set()

        async with self._lock(manifest.id):
            if (found := self._find_open(manifest.id)) is None:
                with first_error():
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(arrive)
                        await self._write_pins()
                        snapshot = await self._assemble(manifest, preview.indexes)
                        arrival = snapshot.arrival = trio.Event()
                        opened.set()
                        yield snapshot
                        nursery.cancel_scope.cancel()
                return
        yield found

    @property
    def can_keep_more(self) -> bool:
        return len(self._kept) < MAX_KEPT

    def keep(self, snapshot: Snapshot) -> None:
        self._kept[snapshot.id] = snapshot, trio.current_time() + KEPT_FOR
        self._kept.move_to_end(snapshot.id)
        if len(self._kept) > MAX_KEPT:
            self._kept.popitem(last=False)

    def evict(self, snapshot_id: str) -> None:
        self._kept.pop(snapshot_id, None)
        self.on_let_go(snapshot_id)

    def release(self, snapshot_ids: Collection[str]) -> None:
        """For a collector: unpin those of them that nothing here really uses."""
        for snapshot_id in snapshot_ids:
            self.evict(snapshot_id)
        if not {snapshot.id for snapshot in self._pinned}.isdisjoint(snapshot_ids):
            _break_cycles()

    async def commit(self, snapshot: Snapshot) -> None:
        """Layers first and the manifest last, so that a manifest is always whole."""
        self._hold(snapshot)
        async with self._lock(snapshot.id):
            if not snapshot.committed:
                stacks = await gather(stack.commit for stack in snapshot.stacks)
                await self._manifests.put(snapshot.id, await snapshot.manifest(stacks))
                await self.confirm(snapshot)
                snapshot.committed = True

    async def confirm(self, snapshot: Snapshot) -> None:
        """After a write that refers to it: raise unless its pins have held until now.

        They lapse when the node is given up for dead, which it may be the last to learn.
        """
        await self._write_pins()
        if snapshot.disk.client.ended.is_set():
            raise Unavailable("the block server ended")

    def commit_in_background(
        self, snapshot: Snapshot, then: Callable[[], None], insist: Callable[[], bool]
    ) -> None:
        """If this fails, its layers stay sealed and go with the next commit that stands on them."""

        async def commit() -> None:
            await self.commit(snapshot)
            then()

        self._hold(snapshot)
        ended = snapshot.disk.client.ended
        self.commit_queue.add(
            f"snapshot {snapshot.id}", commit, lambda: insist() and not ended.is_set()
        )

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

    async def _assemble(self, manifest: Manifest, indexes: Mapping[str, bytes]) -> Snapshot:
        blocks = await self._blocks.client()
        await self.before_load(manifest)
        stacks = await gather(partial(blocks.load, record, indexes) for record in manifest.stacks)
        return Snapshot.from_manifest(manifest, stacks)


def _break_cycles() -> None:
    """A traceback can leave an ended machine in a cycle, which an idle Python never looks for."""
    gc.collect()


async def _do_nothing(_: Manifest) -> None:
    await trio.lowlevel.checkpoint()
