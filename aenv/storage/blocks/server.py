"""The block server's process: it carries out the node's calls and serves the mount."""

import logging
import math
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path
from typing import Any

import trio

from aenv import logs
from aenv.errors import Damaged, HostError, InvalidRequest
from aenv.storage.blocks.channel import Channel
from aenv.storage.blocks.files import File, Files
from aenv.storage.blocks.filesystem import BlockFilesystem
from aenv.storage.blocks.memory_reclaimer import Reclaimer
from aenv.storage.blocks.sessions import Sessions
from aenv.storage.blocks.stalls import Stalls
from aenv.storage.blocks.trace import Trace
from aenv.storage.blocks.tuning import tune_process
from aenv.storage.layers.closer import Closer
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.differences import differing_blocks, find_nearest
from aenv.storage.layers.disk_budget import Usage, is_on_disk_of
from aenv.storage.layers.format import LayerIndex
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.frame_reader import FramePeers
from aenv.storage.layers.layer_store import LayerStore
from aenv.storage.layers.layout import DenseLayer, Layout, plan_layout
from aenv.storage.layers.page_file import PageFile
from aenv.storage.layers.runs import BLOCK_SIZE, Run
from aenv.storage.layers.slotted_disk import SlottedDisk
from aenv.storage.layers.sparse_file import SparseFile
from aenv.storage.layers.stack import Layer, Stack
from aenv.storage.layers.working_set import WorkingSet, coalesce
from aenv.storage.pins import Pins
from aenv.storage.stores.base import Store
from aenv.storage.stores.locations import open_store
from aenv.tasks import in_thread

SLOW_READ_THRESHOLD = 2.0
RUNS_PER_CHECKPOINT = 128  # How much of a prefetch is planned while guests' requests wait.

# Yields the peers, and the fields of the node's contact by which they know this process.
JoinPeers = Callable[
    [Mapping[str, Any], Store, FrameCache],
    AbstractAsyncContextManager[tuple[FramePeers, dict[str, str]]],
]

log = logging.getLogger(__name__)


class Calls:
    """The calls that the node may make. They name stacks and COW disks by their files."""

    def __init__(
        self,
        files: Files,
        filesystem: BlockFilesystem,
        reclaimer: Reclaimer,
        stalls: Stalls,
        layers: LayerStore,
        scratch: Path,
        stack_mode: int,
    ) -> None:
        self._files = files
        self._filesystem = filesystem
        self._reclaimer = reclaimer
        self._stalls = stalls
        self._layers = layers
        self._scratch = scratch
        self._stack_mode = stack_mode

    async def load(self, size: int, layer_ids: list[str], indexes: dict[str, bytes]) -> str:
        with Pins() as pins:
            stack = await self._layers.load(size, layer_ids, pins, indexes)
            if len(stack.layers) == 1:
                return self._files.add_shared(stack, mode=self._stack_mode).name
            return self._add_file(stack).name

    async def layout(self, name: str) -> Layout:
        """Find or make the files of a stack's layers. The caller must hold them at once."""
        file, stack, mode = self._files.find(name), self._stack(name), self._stack_mode
        if file.layout:
            return file.layout
        if file.trace or not stack.layers:
            return Layout.of_one_file([name], stack.size)
        if len(stack.layers) == 1:
            shared = self._files.share(file)
            return Layout.of_one_file([name] if shared is file else [name, shared.name], stack.size)
        with Pins(copy := stack.push()):  # No merge changes a copy.
            upper, extents = await in_thread(plan_layout, copy)
            if self._files.find(name).layout is None:
                contents: list[Stack | DenseLayer] = [
                    Stack(stack.size).push(copy.layers[0]),
                    *upper,
                ]
                names = [self._files.add_shared(each, mode=mode).name for each in contents]
                return Layout([name, *names], extents)
        return await self.layout(name)

    async def open_pages(self, path: str, checksums: bytes) -> str:
        with Pins() as pins:
            pages = pins.add(await in_thread(PageFile, path, checksums, self._layers.close))
            stack = Stack(pages.runs.end * BLOCK_SIZE).push(Layer(pages))
            return self._add_file(stack).name

    async def waited(self, names: list[str]) -> float:
        return sum(self._files.find(name).waited for name in names)

    async def borrow(self, name: str) -> str:
        return self._files.find(name).name

    async def preview(self, name: str) -> tuple[list[str], dict[str, bytes]] | None:
        return await self._layers.preview(self._stack(name))

    async def differences(self, name: str, other: str) -> bytes:
        layers = self._stack(name).layers, self._stack(other).layers
        return (await in_thread(differing_blocks, *layers)).to_bytes()

    async def find_nearest(self, name: str, others: list[str]) -> int | None:
        layers = [self._stack(other).layers for other in others]
        return await in_thread(find_nearest, self._stack(name).layers, layers)

    async def extend(self, name: str, path: str) -> str:
        with Pins(stack := self._stack(name)) as pins:
            opening = in_thread(SparseFile.open, Path(path), self._layers.close)
            sparse_file = pins.add(await opening)
            if sparse_file.runs.end * BLOCK_SIZE > stack.size:
                raise Damaged(f"{path} is larger than the stack that it should extend")
            working_set = self._files.find(name).working_set.copy()
            for lowest in self._files.with_layers(name)[1:2]:  # Guests read that in its place.
                working_set.add(lowest.working_set.runs())
            working_set.add(sparse_file.runs)
            extended = self._add_file(await stack.push_in_thread(pins, Layer(sparse_file)))
        extended.working_set = working_set
        return extended.name

    async def working_set(self, name: str) -> list[Run]:
        file = self._files.find(name)
        return (file.trace or file.working_set).runs()

    async def trace(self, name: str) -> str:
        file = self._add_file(self._stack(name).push())
        file.trace = Trace()
        return file.name

    async def expect(self, name: str, runs: list[Run]) -> None:
        self._files.find(name).working_set.add(runs)

    async def prefetch(self, name: str, runs: list[Run]) -> list[Run]:
        """Fetch the frames under these runs, as far as possible. Returns the runs accepted."""
        file, stack, bounded = self._files.find(name), self._stack(name), WorkingSet()
        bounded.add(coalesce(runs))
        runs, frames = bounded.runs(), self._layers.frames
        if all(frames.has_cached(x.body) for x in stack.layers if isinstance(x.body, LayerIndex)):
            return runs
        with Pins(stack, *stack.layers), trio.CancelScope() as scope:
            file.prefetches.add(scope)
            try:
                under: dict[tuple[LayerIndex, int], None] = {}
                for count, run in enumerate(runs, 1):
                    under |= dict.fromkeys(stack.frames_under(*run))
                    if count % RUNS_PER_CHECKPOINT == 0:
                        await trio.lowlevel.checkpoint()
                await frames.load(index.frame(number) for index, number in under)
            finally:
                file.prefetches.remove(scope)
        return [] if scope.cancel_called else runs

    async def grow(self, name: str, size: int) -> str:
        stack = self._stack(name).push()
        _check_growth(stack.size, size)
        stack.size = size
        return self._add_file(stack).name

    async def commit(self, name: str) -> list[str]:
        try:
            return await self._layers.commit(self._stack(name))
        finally:
            self._reclaimer.wake()

    async def export(self, name: str, folder: str) -> list[str]:
        return await self._layers.export(self._stack(name), open_store(folder))

    async def attach(self, name: str, owner: int) -> str:
        disk = CowDisk(self._stack(name), self._scratch, self._layers.close)
        return self._files.add(disk, owner=owner, mode=0o600).name

    async def attach_slotted(self, size: int, slot_size: int, owner: int) -> str:
        return self._files.add(SlottedDisk(size, slot_size), owner=owner, mode=0o600).name

    async def bind(self, name: str, slot: int, disk_name: str) -> None:
        slotted = self._files.find(name).content
        assert isinstance(slotted, SlottedDisk)
        slotted.bind(slot, disk_name, self._cow_disk(disk_name))

    async def grow_bound(self, name: str, size: int) -> None:
        with Pins(disk := self._cow_disk(name)):
            async with disk.changing:
                _check_growth(disk.size, size)
                disk.grow(size)

    async def layer_sizes(self, layer_ids: list[str]) -> dict[str, int]:
        return await self._layers.stored_sizes(layer_ids)

    async def seal(self, name: str) -> str:
        with Pins(disk := self._cow_disk(name)):
            async with disk.changing:
                return self._add_file(await disk.seal_in_thread()).name

    async def fault(self, name: str) -> str | None:
        return next(filter(None, (file.fault for file in self._files.with_layers(name))), None)

    async def next_failed_page(self) -> tuple[str, int]:
        return await self._filesystem.next_failed_page()

    async def has_slow_reads(self, names: list[str]) -> bool:
        files = (file for name in names for file in self._files.with_layers(name))
        oldest = (next(iter(file.reads.values()), math.inf) for file in files)
        return min(oldest) < trio.current_time() - SLOW_READ_THRESHOLD

    async def invalidate(self, name: str) -> None:
        await self._filesystem.invalidate(name)

    async def stale_disks(self) -> list[str]:
        return await self._reclaimer.take_stale()

    async def watch_disk(self, stopped: list[str]) -> tuple[list[str], Usage]:
        """Return the COW disks whose guests must stop, as soon as that or the usage changes."""
        return list(await self._stalls.exchange(set(stopped))), self._layers.space.budget.usage

    async def hint_peers(self, peers_by_layer: dict[str, list[str]]) -> None:
        if peers := self._layers.frames.peers:
            peers.hint(peers_by_layer)

    async def held_layers(self) -> list[str]:
        return self._layers.held()

    async def statistics(self) -> dict[str, int]:
        frames = self._layers.frames
        return {
            "files": len(self._files.by_name),
            "decoded_bytes": frames.decoded_bytes,
            "cache_bytes": self._layers.cache.used,
            "cache_read_bytes": frames.cache_read_bytes,
            "hits": frames.hits,
            "wake_ms": round(self._filesystem.wake_seconds * 1000),
            "misses": frames.misses,
            "stored_bytes": self._layers.stored_bytes,
            "fetched_bytes": frames.fetched_bytes,
            "peer_bytes": frames.peer_bytes,
            "served_bytes": frames.peers.served_bytes if frames.peers else 0,
        }

    def _add_file(self, stack: Stack) -> File:
        return self._files.add(stack, owner=0, mode=self._stack_mode)

    def _stack(self, name: str) -> Stack:
        stack = self._files.find(name).content
        assert isinstance(stack, Stack)
        return stack

    def _cow_disk(self, name: str) -> CowDisk:
        disk = self._files.find(name).content
        assert isinstance(disk, CowDisk)
        return disk


def _check_growth(size: int, wanted: int) -> None:
    if wanted < size or wanted % BLOCK_SIZE:
        raise InvalidRequest(f"a disk of {size} bytes cannot become one of {wanted}")


async def serve(channel: Channel, join_peers: JoinPeers | None) -> None:
    messages = channel.messages()
    (settings,) = await anext(messages)
    logs.configure(*settings["log"])
    home = Path(settings["home"])
    scratch = home / "scratch"
    scratch.mkdir(mode=0o700, exist_ok=True)
    cache = FrameCache(home / "cache", settings["cache_size"])
    store = open_store(settings["store"])
    async with AsyncExitStack() as exits:
        peers, contact_fields = None, dict[str, str]()
        if join_peers is not None:
            try:
                joining = join_peers(settings["cluster"], store, cache)
                peers, contact_fields = await exits.enter_async_context(joining)
            except HostError as error:
                await channel.send(str(error), {})
                return
        nursery = await exits.enter_async_context(trio.open_nursery())
        closer, reserve = Closer(), settings["disk_reserve"]
        layers = LayerStore(store, cache, scratch, nursery, peers, reserve, closer.close_soon)
        layers.space.holds_store = is_on_disk_of(home, settings["store"])
        files = Files()
        reclaimer = Reclaimer(files, layers.frames)
        stalls, device = Stalls(files, layers.space), settings["device"]
        filesystem = BlockFilesystem(device, files, layers.frames, reclaimer, stalls, nursery)
        calls = Calls(files, filesystem, reclaimer, stalls, layers, scratch, settings["stack_mode"])
        nursery.start_soon(closer.run)
        nursery.start_soon(layers.space.run)
        nursery.start_soon(filesystem.serve)
        nursery.start_soon(reclaimer.run)
        await channel.send(None, contact_fields)
        sessions = Sessions(calls, files)
        for descriptor in settings["listeners"]:
            listener = trio.SocketListener(trio.socket.socket(fileno=descriptor))
            nursery.start_soon(trio.serve_listeners, sessions.serve_worker, [listener])
        await sessions.serve(channel, messages)
        nursery.cancel_scope.cancel()


def main(join_peers: JoinPeers | None = None) -> None:
    tune_process()
    node = trio.socket.from_stdlib_socket(socket.socket(fileno=sys.stdin.fileno()))
    trio.run(serve, Channel(trio.SocketStream(node)), join_peers)


if __name__ == "__main__":
    main()
