"""The node's side of one block server."""

import itertools
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import trio
from cachetools import TTLCache

from aenv import errors
from aenv.errors import AenvError, Unavailable
from aenv.storage.blocks import CALLS_THAT_GIVE_A_FILE, page_cache
from aenv.storage.blocks.channel import Channel
from aenv.storage.layers.disk_budget import Usage
from aenv.storage.layers.layout import Layout
from aenv.storage.layers.runs import Run
from aenv.storage.layers.working_set import clamp, coalesce
from aenv.storage.pins import Pinnable, Pins
from aenv.storage.records import StackRecord
from aenv.tasks import in_thread

# By then the cache or the kernel may have dropped some of it, or the store be available again.
PREFETCH_INTERVAL = 60.0
MAX_FILLED_FILES = 4096
MAX_FILL_THREADS = 2  # Threads that fill the kernel's page cache.


class BlockClient:
    def __init__(
        self,
        channel: Channel,
        mount: Path,
        on_stalls: Callable[[], Awaitable[None]] | None = trio.lowlevel.checkpoint,
    ) -> None:
        """One process of a node watches the disk for all, and tells the others with `on_stalls`."""
        self._on_stalls = on_stalls
        self.mount = mount
        self.ended = trio.Event()
        self.disk_usage = Usage()
        self.stalled: set[str] = set()  # The COW disks whose writers must wait for room.
        self.on_stall: dict[str, Callable[[], None]] = {}  # Called as each joins or leaves those.
        # By user id. Called with a file's name when that user cannot read a page of it.
        self.on_failed_page: dict[int, Callable[[str], None]] = {}
        self._channel = channel
        self._numbers = itertools.count()
        self._pending: dict[int, tuple[str, trio.MemorySendChannel[tuple[str | None, Any]]]] = {}
        self._by_record: dict[StackRecord, StackFile] = {}
        self._shared: dict[Path, StackFile] = {}
        self._shared_pins = Pins()
        self._fill_threads = trio.CapacityLimiter(MAX_FILL_THREADS)
        self._filled = TTLCache[str, None](MAX_FILLED_FILES, PREFETCH_INTERVAL, trio.current_time)
        self._nursery: trio.Nursery

    async def run(
        self,
        replies: AsyncIterator[list[Any]],
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Deliver replies to their callers until the server ends."""
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._watch_failed_pages)
            if self._on_stalls:
                self._nursery.start_soon(self._drop_stale_pages)
                self._nursery.start_soon(self._watch_disk, self._on_stalls)
            task_status.started()
            try:
                async for number, error, result in replies:
                    method, caller = self._pending.pop(number)
                    try:
                        caller.send_nowait((error, result))
                    except trio.BrokenResourceError:  # The caller was cancelled.
                        self._discard_reply(method, error, result)
            finally:
                self.ended.set()
                for _, caller in self._pending.values():
                    caller.close()
                self._nursery.cancel_scope.cancel()

    async def load(
        self, record: StackRecord, pins: Pins, indexes: Mapping[str, bytes] | None = None
    ) -> "StackFile":
        """Open a committed stack. Equal stacks are one file, so that they share one page cache."""
        if stack := self._by_record.get(record):
            return pins.add(stack)
        name = await self.call("load", record.size, record.layers, indexes or {})
        with Pins(stack := StackFile(self, name, record.size)):
            return pins.add(self.share(stack, record))

    async def borrow(
        self, name: str, size: int, record: StackRecord | None, pins: Pins
    ) -> "StackFile":
        """Open a stack that another process of the node holds."""
        if record and (stack := self._by_record.get(record)):
            return pins.add(stack)
        with Pins(stack := StackFile(self, await self.call("borrow", name), size)):
            return pins.add(self.share(stack, record) if record else stack)

    def share(self, stack: "StackFile", record: StackRecord) -> "StackFile":
        """Let `load` find a committed stack. Returns an equal one if that was first."""
        stack.record = record
        if record not in self._by_record:
            stack.on_release(partial(self._by_record.pop, record))
        return self._by_record.setdefault(record, stack)

    async def import_image(self, path: Path, pins: Pins) -> "StackFile":
        record = StackRecord(size=(await trio.Path(path).stat()).st_size, layers=())
        with Pins() as base_pins:
            return await (await self.load(record, base_pins)).extend(path, pins)

    async def open_pages(
        self, file: IO[bytes], size: int, checksums: bytes, pins: Pins
    ) -> "StackFile":
        """Serve an unnamed file that will not change, as `PageFile` describes."""
        path = f"/proc/{os.readlink('/proc/self')}/fd/{file.fileno()}"  # noqa: PTH115
        with trio.CancelScope(shield=True):  # Or that number could name another file by then.
            name = await self.call("open_pages", path, checksums)
        return pins.add(StackFile(self, name, size))

    async def waited(self, *files: "StackFile") -> float:
        """The seconds in which reads of these files have waited for the disk or the store."""
        return float(await self.call("waited", [file.path.name for file in files]))

    async def hint_peers(self, peers_by_layer: Mapping[str, Sequence[str]]) -> None:
        """Tell the server which nodes to ask for the frames of each layer, best first."""
        await self.call("hint_peers", peers_by_layer)

    async def share_image(self, path: Path) -> "StackFile":
        """Open an image file that never changes. It is imported, and so stored, only once."""
        if path not in self._shared:
            with Pins() as pins:
                stack = await self.import_image(path, pins)
                self._shared_pins.add(self._shared.setdefault(path, stack))
        return self._shared[path]

    async def held_layers(self) -> list[str]:
        """List the layers that the server has open, is uploading, or remembers as merges."""
        return list(await self.call("held_layers"))

    @asynccontextmanager
    async def attach_slotted(
        self, size: int, slot_size: int, owner: int
    ) -> AsyncIterator["SlottedFile"]:
        """Create an empty `SlottedDisk`, which only the user id `owner` may open."""
        file = SlottedFile(self, await self.call("attach_slotted", size, slot_size, owner), size)
        try:
            yield file
        finally:
            await file.detach()

    async def has_slow_reads(self, *files: "StackFile | WritableFile") -> bool:
        """Whether a read of one of them has been waiting for seconds."""
        return bool(await self.call("has_slow_reads", [file.path.name for file in files]))

    async def statistics(self) -> dict[str, int]:
        return dict(await self.call("statistics"))

    async def call(self, method: str, *args: object) -> Any:
        if not self.ended.is_set():
            sender, receiver = trio.open_memory_channel[tuple[str | None, Any]](1)
            number = next(self._numbers)
            self._pending[number] = method, sender
            with receiver, suppress(trio.EndOfChannel):
                try:
                    await self._channel.send(number, method, args)
                except trio.Cancelled:  # Nothing was sent.
                    del self._pending[number]
                    raise
                try:
                    error, result = await receiver.receive()
                except trio.Cancelled:
                    with suppress(trio.WouldBlock, trio.EndOfChannel):  # It may have just come.
                        self._discard_reply(method, *receiver.receive_nowait())
                    raise
                if error is not None:
                    raise getattr(errors, error)(result)
                return result
        raise Unavailable("the block server ended")

    async def release(self, name: str) -> None:
        with suppress(Unavailable):
            await self.call("release", name)

    def prefetch_soon(self, name: str, runs: list[Run], map_in: Layout | None) -> None:
        if not self.ended.is_set():
            self._nursery.start_soon(self._prefetch, name, runs, map_in)

    async def _prefetch(self, name: str, runs: list[Run], map_in: Layout | None) -> None:
        """Prefetch by name, without a pin, so that the file can be released meanwhile."""
        with suppress(AenvError, OSError):  # It is a hint, and a reader will meet any real trouble.
            runs = await self.call("prefetch", name, runs)
            if map_in and runs:
                # A restore then loads only the layers that no other has loaded lately.
                wanted = {x for x in map_in.files if x == name or x not in self._filled}
                self._filled.update(dict.fromkeys(wanted))
                fill = partial(self._fill, map_in, runs, wanted)
                await in_thread(fill, abandon_on_cancel=True, limiter=self._fill_threads)

    def _fill(self, layout: Layout, runs: list[Run], wanted: set[str]) -> None:
        for name, found in layout.locate(runs).items():
            if name in wanted:
                page_cache.fill(self.mount / name, coalesce(found))

    async def _drop_stale_pages(self) -> None:
        """Drop the page cache of COW disks, which only repeats what their guests cache."""
        with suppress(Unavailable):
            while True:
                names = await self.call("stale_disks")
                await in_thread(self._drop_pages, names, abandon_on_cancel=True)

    def _drop_pages(self, names: list[str]) -> None:
        for name in names:
            with suppress(OSError):  # It was released.
                page_cache.drop(self.mount / name)

    async def _watch_failed_pages(self) -> None:
        """A failure between two calls is missed, but a reader that is stuck fails again."""
        with suppress(Unavailable):
            while True:
                name, user = await self.call("next_failed_page")
                if callback := self.on_failed_page.get(user):
                    callback(name)

    async def _watch_disk(self, on_stalls: Callable[[], Awaitable[None]]) -> None:
        """Report stalls. Each call tells the server that the last answer has been acted on."""
        with suppress(Unavailable):
            while True:
                before = self.stalled
                stalled, usage = await self.call("watch_disk", list(before))
                self.set_disk_state(set(stalled), Usage(*usage))
                if self.stalled != before:
                    await on_stalls()

    def set_disk_state(self, stalled: set[str], usage: Usage) -> None:
        before, self.stalled, self.disk_usage = self.stalled, stalled, usage
        for name in stalled ^ before:
            if callback := self.on_stall.get(name):
                callback()

    def _discard_reply(self, method: str, error: str | None, result: Any) -> None:
        if method in CALLS_THAT_GIVE_A_FILE and error is None:
            self.release_soon(result)

    def release_soon(self, name: str) -> None:
        if not self.ended.is_set():
            self._nursery.start_soon(self.release, name)


class _File:
    def __init__(self, client: BlockClient, name: str, size: int) -> None:
        self.client = client
        self.path = client.mount / name
        self.size = size

    async def fault(self) -> str | None:
        """Why a read of this file failed, if one did."""
        fault: str | None = await self.client.call("fault", self.path.name)
        return fault

    async def working_set(self) -> tuple[Run, ...]:
        """The first blocks that were prefetched for this file or read from it, in that order."""
        runs = await self.client.call("working_set", self.path.name)
        return tuple((start, end) for start, end in runs)


class StackFile(_File, Pinnable):
    """A stack as a read-only file. The block server keeps it, and its layers, while pinned."""

    def __init__(self, client: BlockClient, name: str, size: int) -> None:
        super().__init__(client, name, size)
        self.record: StackRecord | None = None  # Set once it is committed.
        self._prefetched: tuple[Sequence[Run], bool] = (), False
        self._prefetched_at = -math.inf
        self._is_new = True
        self.mapped_by: set[object] = set()  # One for each of this process's VMMs that maps it.
        self._layout: Layout | None = None
        self._laying_out = trio.Lock()

    def acquire(self, exits: ExitStack) -> None:
        assert self._is_new, "this stack was released"
        self._is_new = False
        exits.callback(self.client.release_soon, self.path.name)

    async def layout(self) -> Layout:
        """Say where its blocks are in files of one layer each, which last as long as it does."""
        if self._layout is None:
            async with self._laying_out:  # All the children of a fork ask at once.
                self._layout = self._layout or Layout(
                    *await self.client.call("layout", self.path.name)
                )
        return self._layout

    def is_mapped_through(self, name: str) -> bool:
        """Whether a VMM that maps it may read its pages from that file."""
        return name in (self._layout.files if self._layout else [self.path.name])

    async def own_layers(self) -> list[str]:
        """Name the files of its layout that no other process or open stack has."""
        return list(await self.client.call("own_layers", self.path.name))

    async def prefetch(self, runs: Sequence[Run], *, map_in: bool) -> None:
        """Start to bring these blocks into the cache, and with `map_in` into its layout's pages."""
        now = trio.current_time()
        if (runs, map_in) == self._prefetched and now < self._prefetched_at + PREFETCH_INTERVAL:
            return
        if usable := clamp(runs, self.size):
            # Noted first, since all the children of a fork ask at once.
            self._prefetched, self._prefetched_at = (runs, map_in), now
            try:
                await self.client.call("expect", self.path.name, usable)
                if map_in:
                    await self.layout()
            finally:
                self.client.prefetch_soon(self.path.name, usable, self._layout if map_in else None)

    async def drop_unused_template_pages(self) -> None:
        """Leave of its lowest layer's pages only those that are mapped, or that a restore wants."""
        lowest, (wanted, _) = (await self.layout()).lowest, self._prefetched
        kept = sorted(coalesce(clamp(wanted, self.size)))
        await in_thread(
            page_cache.drop_all_but, self.client.mount / lowest, kept, abandon_on_cancel=True
        )

    def skip_prefetch(self, runs: Sequence[Run]) -> None:
        """Note that another process has just begun to bring these into the file's pages."""
        self._prefetched, self._prefetched_at = (runs, True), trio.current_time()

    async def extend(self, sparse_file: Path, pins: Pins) -> "StackFile":
        """Make a stack with the file as one more sealed layer, whose blocks join its working set.

        The file may be unlinked, but never changed.
        """
        name = await self.client.call("extend", self.path.name, str(sparse_file))
        return pins.add(StackFile(self.client, name, self.size))

    async def grow(self, size: int, pins: Pins) -> "StackFile":
        """Make a larger stack with the same content, and zeros after it."""
        name = await self.client.call("grow", self.path.name, size)
        return pins.add(StackFile(self.client, name, size))

    async def trace(self, pins: Pins) -> "StackFile":
        """Make a copy whose working set is what is touched, without the kernel's read-ahead.

        It is read a page at a time, so it suits only a guest that runs to record that.
        """
        name = await self.client.call("trace", self.path.name)
        return pins.add(StackFile(self.client, name, self.size))

    async def differences(self, other: "StackFile") -> bytes:
        """Say which blocks may differ between the two, as the bytes of a `RunSet`."""
        return bytes(await self.client.call("differences", self.path.name, other.path.name))

    async def find_nearest(self, others: Sequence["StackFile"]) -> int | None:
        """Return the position of the one that differs least. None if none shares a layer."""
        names = [other.path.name for other in others]
        position: int | None = await self.client.call("find_nearest", self.path.name, names)
        return position

    async def preview(self) -> tuple[StackRecord, dict[str, bytes]] | None:
        """Return what `commit` will give, if that is known, and the indexes not yet stored."""
        if self.record is not None:
            return self.record, {}
        if (found := await self.client.call("preview", self.path.name)) is None:
            return None
        layers, indexes = found
        return StackRecord(size=self.size, layers=layers), indexes

    async def commit(self) -> StackRecord:
        if self.record is not None:
            return self.record
        record = StackRecord(
            size=self.size, layers=await self.client.call("commit", self.path.name, self.size)
        )
        self.client.share(self, record)
        return record

    async def layer_sizes(self) -> dict[str, int]:
        """Commit it, and give the bytes that each of its layers takes in the store."""
        return dict(await self.client.call("layer_sizes", (await self.commit()).layers))

    async def export(self, folder: Path) -> StackRecord:
        """Like `commit`, but put the layers that the store lacks in a directory store."""
        if self.record is not None:
            return self.record
        layers = await self.client.call("export", self.path.name, str(folder))
        return StackRecord(size=self.size, layers=layers)

    @asynccontextmanager
    async def attach(self, owner: int) -> AsyncIterator["CowDiskFile"]:
        """Create a COW disk on this stack, which only the user id `owner` may open."""
        name = await self.client.call("attach", self.path.name, owner)
        disk = CowDiskFile(self.client, name, self.size)
        try:
            yield disk
        finally:
            await disk.detach()


class WritableFile(_File):
    _detached = False

    async def flush(self) -> None:
        """Move written pages from the kernel to the overlay."""
        try:
            await in_thread(page_cache.flush, self.path, abandon_on_cancel=True)
        except OSError as error:
            raise Unavailable(f"cannot flush a disk: {error.strerror}") from error

    async def detach(self) -> None:
        """Drop the overlay, and fail every read and write from now on."""
        if not self._detached:
            self._detached = True
            self.client.on_stall.pop(self.path.name, None)
            with trio.CancelScope(shield=True):
                await self.client.release(self.path.name)


class CowDiskFile(WritableFile):
    @property
    def is_stalled(self) -> bool:
        """Whether the host has no room for its writes. They succeed, so the writer must stop."""
        return self.path.name in self.client.stalled

    def watch_stalls(self, callback: Callable[[], None]) -> None:
        """Call this whenever `is_stalled` changes. It must stop the writer before it returns."""
        self.client.on_stall[self.path.name] = callback

    async def seal(self, pins: Pins) -> StackFile:
        """Seal the overlay, and return the disk's content as a stack. The guest must be paused."""
        await self.flush()
        name = await self.client.call("seal", self.path.name)
        return pins.add(StackFile(self.client, name, self.size))

    async def grow(self, size: int) -> None:
        """Add zeros at its end. Only a `SlottedFile` shows them, since a file's size is fixed."""
        with trio.CancelScope(shield=True):  # Or a seal could get the wrong size.
            await self.client.call("grow_bound", self.path.name, size)
            self.size = size


class SlottedFile(WritableFile):
    """Several COW disks as one file. Flush this before sealing one of them."""

    async def bind(self, slot: int, disk: CowDiskFile) -> None:
        await self.client.call("bind", self.path.name, slot, disk.path.name)
