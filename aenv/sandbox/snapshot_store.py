"""Loads and commits snapshots, and tracks those that this node has open."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trio

from aenv.config import MIB
from aenv.errors import NotFound, Unavailable
from aenv.sandbox.block_server import Blocks
from aenv.sandbox.commit_queue import CommitQueue
from aenv.sandbox.protocols import LayerLocator
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.manifests import Manifests
from aenv.storage.node_state import layer_pin
from aenv.storage.pins import Pins
from aenv.storage.records import Manifest, NodeState, SandboxRecord, Value, VolumeMount
from aenv.storage.stores.base import Store
from aenv.tasks import KeyedLock, beside, first_error, gather

# Snapshots stay open this long after their last start, so that the next finds their pages warm.
KEEP_FOR = 600.0
MAX_KEPT = 64
EXPIRY_INTERVAL = 10.0
MAX_CLAIMS = 64  # Of one snapshot at once.
MAX_ANCESTORS = 1000
MAX_PREVIEW_INDEXES = 16 * MIB


class Preview(Value):
    """A snapshot that is still uploading, from which another node can begin to restore."""

    manifest: Manifest
    indexes: dict[str, bytes]  # Of the layers that the store lacks.


class PauseChecks(NamedTuple):
    """What lets the swap of a pause's record prove that its pins held, in place of `confirm`.

    The order is the proof, which docs/internals/storage.md gives.
    """

    list_as_running: Callable[[], Awaitable[None]] | None  # None if the store knows already.
    confirm_lease: Callable[[], Awaitable[None]]


class SnapshotStore:
    def __init__(
        self,
        store: Store,
        blocks: Blocks,
        write_pins: Callable[[], Awaitable[None]],
        locator: LayerLocator | None = None,
        on_evict: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.commit_queue = CommitQueue()
        # Asks the node's other processes for a snapshot that the store cannot give.
        self.find_uncommitted: Callable[[str, Pins], Awaitable[Snapshot | None]] | None = None
        self._manifests = Manifests(store)
        self._blocks = blocks
        self._write_pins = write_pins
        self._locator = locator
        self._on_evict = on_evict
        self._open: dict[str, Snapshot] = {}
        self._pinned: set[Snapshot] = set()  # Several may have one id.
        self._locks = KeyedLock[str]()
        self._claims = KeyedLock[str](lambda: trio.Semaphore(MAX_CLAIMS))
        self.exported_layers: set[str] = set()
        self._kept: dict[str, tuple[Pins, float]] = {}  # With their deadlines, oldest first.

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(self.commit_queue.run)
            task_status.started()
            while True:
                await trio.sleep(EXPIRY_INTERVAL)
                for snapshot_id, (_, deadline) in list(self._kept.items()):
                    if deadline <= trio.current_time():
                        self._unkeep(snapshot_id)

    def pinned_ids(self) -> set[str]:
        return {*(each.id for each in self._pinned), *self._locks.in_use, *self._claims.in_use}

    async def node_state(self, running: tuple[SandboxRecord, ...]) -> NodeState:
        """List every snapshot and layer that this node has pinned, or is about to."""
        snapshot_ids = self.pinned_ids()
        # Layers second, since they are opened under a snapshot's pin and may outlast it.
        layers = map(layer_pin, sorted({*await self._blocks.held_layers(), *self.exported_layers}))
        return NodeState(pins=tuple(sorted(snapshot_ids)), running=running, layers=tuple(layers))

    async def load(self, snapshot_id: str, pins: Pins) -> Snapshot:
        load = partial(self.open_once, snapshot_id, partial(self._read, snapshot_id, pins), pins)
        try:
            return await load()
        except (NotFound, Unavailable) as error:
            if self.find_uncommitted is None:
                raise
            if snapshot := await self.find_uncommitted(snapshot_id, pins):
                return snapshot
            if isinstance(error, Unavailable):
                raise
        return await load()  # Another process may have committed and closed it meanwhile.

    async def open_once(
        self, snapshot_id: str, open_new: Callable[[], Awaitable[Snapshot]], pins: Pins
    ) -> Snapshot:
        """Return the snapshot if it is open, and else what `open_new` gives."""
        if snapshot := self.find_open(snapshot_id):
            return pins.add(snapshot)
        async with self._locks.hold(snapshot_id):
            if snapshot := self.find_open(snapshot_id):
                return pins.add(snapshot)
            self._register(snapshot := pins.add(await open_new()))
            return snapshot

    async def _read(self, snapshot_id: str, pins: Pins) -> Snapshot:
        await self._write_pins()  # Before the first read, or a collector could come between.
        snapshot = await self._open_stacks(await self._manifests.claim(snapshot_id), {}, pins)
        snapshot.committed = True
        return snapshot

    @asynccontextmanager
    async def claimed(self, snapshot_id: str) -> AsyncIterator[None]:
        """Pin a committed snapshot without opening it, so that the body can refer to it."""
        async with self._claims.hold(snapshot_id):
            await self._write_pins()
            await self._manifests.claim(snapshot_id)
            yield
            await self._write_pins()  # As in `confirm`.

    async def commit(self, snapshot: Snapshot) -> None:
        """Make a pinned snapshot durable. The manifest goes last, so that it is always whole."""
        self._register(snapshot)
        async with self._locks.hold(snapshot.id):
            if snapshot.committed:
                return
            stacks = await gather(stack.commit for stack in snapshot.stacks)
            if snapshot.is_borrowed and await self._manifests.get(snapshot.id):
                await self._write_pins()
                await self._manifests.claim(snapshot.id)
            else:
                await self._manifests.put(snapshot.id, await snapshot.manifest(stacks))
            await self.confirm(snapshot)
            snapshot.committed = True

    async def commit_for_pause(self, snapshot: Snapshot, checks: PauseChecks) -> None:
        """Like `commit`, but the snapshot is known to be whole only once its record is swapped."""
        self._register(snapshot)
        async with self._locks.hold(snapshot.id):
            commits = [stack.commit for stack in snapshot.stacks]
            async with beside(checks.list_as_running):
                stacks = await gather(commits)
            async with beside(checks.confirm_lease):
                await self._manifests.put(snapshot.id, await snapshot.manifest(stacks))
            _require_not_lost(snapshot)
            snapshot.committed = True

    async def export(self, snapshot: Snapshot, folder: Path) -> Manifest:
        """Write a snapshot's uncommitted layers to a directory store, and return its manifest."""
        stacks = await gather(partial(stack.export, folder) for stack in snapshot.stacks)
        manifest = await snapshot.manifest(stacks)
        self.exported_layers |= manifest.layer_ids  # A merge may take some out of the stacks.
        return manifest

    async def confirm(self, snapshot: Snapshot) -> None:
        """Raise unless the snapshot's pins have held until now. Call it after referring to one.

        They lapse when the node's lease is revoked, which the node may be the last to learn.
        """
        await self._write_pins()
        _require_not_lost(snapshot)

    def commit_in_background(
        self, snapshot: Snapshot, then: Callable[[], None], should_retry: Callable[[], bool]
    ) -> None:
        """Queue a commit. If it fails, its layers go with the next commit that stands on them."""

        async def commit() -> None:
            await self.commit(snapshot)
            then()

        self._register(snapshot)
        self.commit_queue.add(f"snapshot {snapshot.id}", snapshot, commit, should_retry)

    async def preview(self, snapshot: Snapshot) -> Preview | None:
        """Describe a snapshot once peers can fetch its frames. None if they must await a commit."""
        if snapshot.committed or snapshot.original:
            return None
        self._register(snapshot)
        stacks = [x for x in await gather(stack.preview for stack in snapshot.stacks) if x]
        indexes = {layer: index for _, of_stack in stacks for layer, index in of_stack.items()}
        is_too_large = sum(map(len, indexes.values())) > MAX_PREVIEW_INDEXES
        if is_too_large or len(stacks) < len(snapshot.stacks):
            return None
        manifest = await snapshot.manifest([record for record, _ in stacks])
        return Preview(manifest=manifest, indexes=indexes)

    @asynccontextmanager
    async def load_early(
        self, preview: Preview, commit: Callable[[], Awaitable[None]], pins: Pins
    ) -> AsyncIterator[Snapshot]:
        """Open another node's snapshot during its `commit`. If that fails, the body is cancelled.

        Nothing may refer to the snapshot until it is `uploaded`, and only then can others open it.
        """
        manifest, opened, uploaded = preview.manifest, trio.Event(), trio.Event()

        async def await_upload() -> None:
            await commit()
            await opened.wait()
            if (await self._manifests.claim(manifest.id)).stacks != manifest.stacks:
                raise Unavailable(f"snapshot {manifest.id} was committed only at another try")
            snapshot.committed = True
            self._register(snapshot)
            uploaded.set()

        async with self._locks.hold(manifest.id):
            if (found := self.find_open(manifest.id)) is None:
                with first_error():
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(await_upload)
                        await self._write_pins()
                        snapshot = await self._open_stacks(manifest, preview.indexes, pins)
                        snapshot.uploaded = uploaded
                        opened.set()
                        yield snapshot
                        nursery.cancel_scope.cancel()
                return
            pins.add(found)
        yield found

    @property
    def has_room(self) -> bool:
        """Whether one more snapshot can be kept without dropping another."""
        return len(self._kept) < MAX_KEPT

    def keep(self, snapshot: Snapshot) -> None:
        """Keep a snapshot open for a while, since it is likely to be started again."""
        pins = Pins(snapshot)
        self._unkeep(snapshot.id)
        self._kept[snapshot.id] = pins, trio.current_time() + KEEP_FOR
        if len(self._kept) > MAX_KEPT:
            self._unkeep(next(iter(self._kept)))

    def evict(self, snapshot_ids: list[str]) -> None:
        """Drop the pins that only keep these snapshots warm."""
        for snapshot_id in snapshot_ids:
            self._unkeep(snapshot_id)
            self._on_evict(snapshot_id)

    async def descends_from(self, snapshot_id: str, ancestor_id: str) -> bool:
        """Search a snapshot's ancestors, as far back as the store still has them."""
        current: str | None = snapshot_id
        for _ in range(MAX_ANCESTORS):
            if current is None or current == ancestor_id:
                break
            row = None if current in self._open else await self._manifests.get(current)
            found = row.record if row else self._open.get(current)
            current = found.parent if found else None
        return current == ancestor_id

    async def mounts_of(self, snapshot_id: str) -> list[VolumeMount]:
        """List a snapshot's volumes, without opening it."""
        if snapshot := self.find_open(snapshot_id):
            return [view.mount for view in snapshot.volumes]
        if row := await self._manifests.get(snapshot_id):
            return [view.mount for view in row.record.volumes]
        with Pins() as pins, suppress(NotFound):  # Another process has yet to commit it.
            return [view.mount for view in (await self.load(snapshot_id, pins)).volumes]
        return []

    def _unkeep(self, snapshot_id: str) -> None:
        if snapshot_id in self._kept:
            self._kept.pop(snapshot_id)[0].close()

    def _register(self, snapshot: Snapshot) -> None:
        """List it in the node's state, and let `load` find it, for as long as it is pinned."""
        if snapshot not in self._pinned:
            snapshot.on_release(partial(self._unregister, snapshot))
        self._pinned.add(snapshot)
        self._open[snapshot.id] = snapshot

    def _unregister(self, snapshot: Snapshot) -> None:
        self._pinned.remove(snapshot)
        if self._open.get(snapshot.id) is snapshot:
            del self._open[snapshot.id]

    def find_open(self, snapshot_id: str) -> Snapshot | None:
        snapshot = self._open.get(snapshot_id)
        return snapshot if snapshot and not snapshot.lost.is_set() else None

    async def _open_stacks(
        self, manifest: Manifest, indexes: Mapping[str, bytes], pins: Pins
    ) -> Snapshot:
        blocks = await self._blocks.client()
        if self._locator and (hints := self._locator.locate_layers(manifest)):
            await blocks.hint_peers(hints)
        stacks = await gather(partial(blocks.load, x, pins, indexes) for x in manifest.stacks)
        return pins.add(Snapshot.from_manifest(manifest, stacks))


def _require_not_lost(snapshot: Snapshot) -> None:
    if snapshot.lost.is_set():
        raise Unavailable("the block server ended")
