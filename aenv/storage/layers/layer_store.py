"""Moves layers between this node and the store: load, commit and merge.

Every call pins what it uses, so its caller may release a stack at any time.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import trio
from cachetools import TTLCache

from aenv.config import MIB
from aenv.errors import AenvError, Damaged, Unavailable
from aenv.storage.layers.closer import Close, close_now
from aenv.storage.layers.disk_space import DiskSpace
from aenv.storage.layers.format import (
    HEADER,
    EncodedFrame,
    LayerEncoder,
    LayerIndex,
    layer_key,
)
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.frame_reader import CACHE_SHARE, FramePeers, FrameReader
from aenv.storage.layers.index_reader import read_index
from aenv.storage.layers.merging import MERGE_ABOVE_DEPTH, choose_merge
from aenv.storage.layers.overlay import LostWrite, Overlay
from aenv.storage.layers.runs import BLOCK_SIZE, Run, RunSet
from aenv.storage.layers.sparse_file import SparseFile
from aenv.storage.layers.spool import Spool, batches
from aenv.storage.layers.stack import Layer, PackedLayer, Stack
from aenv.storage.pins import Pins
from aenv.storage.stores.base import SizedChunks, Store
from aenv.tasks import KeyedLock, gather, in_thread

MAX_SPOOL_IN_MEMORY = 8 * MIB
MAX_CONCURRENT_ENCODERS = 4
MAX_CACHED_MERGES = 1024
MERGE_TTL = 86400.0  # From its last use.

_MergeKey = tuple[str | None, ...]  # The ids of the source layers.

log = logging.getLogger(__name__)


class LayerStore:
    def __init__(
        self,
        store: Store,
        cache: FrameCache,
        scratch: Path,
        nursery: trio.Nursery,
        peers: FramePeers | None = None,
        disk_reserve: int | None = None,
        close: Close = close_now,
    ) -> None:
        self.close = close  # For the files of this node's layers.
        self.space = DiskSpace.of(scratch, cache, disk_reserve)
        self.frames = FrameReader(store, cache, nursery, peers)
        self.cache = cache
        self.stored_bytes = 0
        self._store = store
        self._scratch = scratch
        self._nursery = nursery
        self._encoders = trio.CapacityLimiter(MAX_CONCURRENT_ENCODERS)
        self._pack_locks = KeyedLock[Layer]()
        self._commit_locks = KeyedLock[Layer]()
        self._export_locks = KeyedLock[Layer]()
        self._pinned: dict[str, Layer] = {}
        self._merging: set[_MergeKey] = set()
        self._merged = TTLCache[_MergeKey, str](MAX_CACHED_MERGES, MERGE_TTL, trio.current_time)
        # The ids that a stack was committed as. A merge may replace those layers in the stack
        # before a manifest names them.
        self._committed_as: dict[Stack, set[str]] = {}

    def held(self) -> list[str]:
        """List every layer that this node may yet read or name, from before its upload begins."""
        return sorted({*self._pinned, *self._merged.values(), *chain(*self._committed_as.values())})

    async def load(
        self,
        size: int,
        layer_ids: Sequence[str],
        pins: Pins,
        indexes: Mapping[str, bytes] | None = None,
    ) -> Stack:
        """Open a stack. `indexes` are those of layers that another node has yet to upload."""
        with Pins() as loading:
            loads = (partial(self._load, id, loading, (indexes or {}).get(id)) for id in layer_ids)
            return await Stack(size).push_in_thread(pins, *await gather(loads))

    async def stored_sizes(self, layer_ids: Sequence[str]) -> dict[str, int]:
        with Pins() as pins:
            layers = await gather(partial(self._load, each, pins) for each in layer_ids)
        return {x.body.id: x.body.stored_size for x in layers if isinstance(x.body, LayerIndex)}

    async def preview(self, stack: Stack) -> tuple[list[str], dict[str, bytes]] | None:
        """Return the ids that `commit` will give if it succeeds, and the indexes not yet stored.

        Their frames are in the cache by now. None if they may not stay there until peers have
        fetched them, or if a merge may yet change the ids.
        """
        if len(stack.layers) > MERGE_ABOVE_DEPTH:
            return None
        with Pins(stack):
            packed = await gather(partial(self._pack_once, layer) for layer in stack.layers)
        if sum(x.size for x in packed if x) > self.cache.limit // CACHE_SHARE:
            return None
        named = (x.layer if x else layer for x, layer in zip(packed, stack.layers, strict=True))
        indexes = {str(x.layer.id): x.head[HEADER.size :] for x in packed if x}
        return [str(layer.id) for layer in named], indexes

    async def commit(self, stack: Stack) -> list[str]:
        """Make the stack durable, and return its layers' ids. They are held as long as it is."""
        with Pins(stack, *stack.layers):  # Another commit may merge layers out of the stack.
            await gather(partial(self._commit, layer) for layer in stack.layers if layer.id is None)
            await self._adopt_merges(stack)
            layer_ids = [layer.id for layer in stack.layers if layer.id]
            if stack not in self._committed_as:
                stack.on_release(partial(self._committed_as.pop, stack))
            self._committed_as.setdefault(stack, set()).update(layer_ids)
            return layer_ids

    async def export(self, stack: Stack, target: Store) -> list[str]:
        """Write the stack's uncommitted layers to another store, and return all its layers' ids."""

        async def export_layer(layer: Layer) -> str:
            async with self._export_locks.hold(layer):
                if isinstance(layer.body, SparseFile) and layer.exported_id is None:
                    with Pins() as pins:  # Packed anew, since a slow upload may have the spool.
                        packed = await self._pack(layer.body, layer.runs, pins)
                        await self._put(packed, target)
                    layer.exported_id = packed.layer.id
            return str(layer.id or layer.exported_id)

        with Pins(stack, *stack.layers):
            return await gather(partial(export_layer, layer) for layer in stack.layers)

    async def merge(self, layers: Sequence[Layer], pins: Pins) -> Layer:
        """Commit one layer that has the same content as `layers` together."""
        runs = RunSet(sorted(chain(*(each.runs for each in layers))))
        with Pins() as merging:
            packed = await self._pack(Stack(0).push(*layers), runs, merging)
            await self._upload(packed)
            return pins.add(packed.layer)

    def _pin(self, index: LayerIndex, pins: Pins) -> Layer:
        """Pin the one layer that stands for this id. `held` lists it until its last pin closes."""
        if layer := self._pinned.get(index.id):
            return pins.add(layer)
        layer = self._pinned[index.id] = pins.add(Layer(index))
        layer.on_release(partial(self._pinned.pop, index.id))
        return layer

    async def _load(self, layer_id: str, pins: Pins, encoded_index: bytes | None = None) -> Layer:
        if layer := self._pinned.get(layer_id):
            return pins.add(layer)
        if encoded_index is None:
            index = await read_index(self._store, layer_id)
        else:
            index = await in_thread(LayerIndex, layer_id, encoded_index)
            self.frames.expect_upload(layer_id)
        return self._pin(index, pins)

    async def _commit(self, layer: Layer) -> None:
        async with self._commit_locks.hold(layer):
            if packed := await self._pack_once(layer):
                overlay = layer.body if isinstance(layer.body, Overlay) else None
                try:
                    await self._upload(packed, overlay)
                except BaseException:
                    layer.set_packed(None)  # Another try gets another id.
                    if overlay:
                        overlay.copied = 0
                    raise
                layer.set_committed(packed.layer)

    async def _pack_once(self, layer: Layer) -> PackedLayer | None:
        """Encode a sealed layer unless that has been done. Returns None for a committed one."""
        async with self._pack_locks.hold(layer):
            if isinstance(layer.body, SparseFile) and layer.packed is None:
                with Pins() as pins:
                    layer.set_packed(await self._pack(layer.body, layer.runs, pins))
            return layer.packed

    async def _pack(self, source: SparseFile | Stack, runs: RunSet, pins: Pins) -> PackedLayer:
        encoder, size = LayerEncoder(), runs.count_blocks() * BLOCK_SIZE
        has_room = size <= MAX_SPOOL_IN_MEMORY or self.space.has_room(size)
        sealed = source if isinstance(source, SparseFile) else None
        if not (has_room or sealed):
            raise Unavailable("the node's disk has no room for it")
        spool = Spool(sealed, self._scratch if has_room else None, MAX_SPOOL_IN_MEMORY, self.close)
        with Pins(source, spool), _spool_errors():
            async with self.space.promise(size * has_room):
                for batch in batches(runs):
                    blocks = await self._read_batch(source, batch)
                    frames = (frame for block in blocks for frame in encoder.add(*block))
                    spool_frames = partial(self._spool, frames, spool)
                    await in_thread(spool_frames, limiter=self._encoders)
                index, head = await in_thread(self._finish, encoder, spool)
            return pins.add(PackedLayer(self._pin(index, pins), head, spool, index.stored_size))

    async def _upload(self, packed: PackedLayer, source: Overlay | None = None) -> None:
        await self._put(packed, self._store, source)
        self.stored_bytes += packed.size

    async def _put(self, packed: PackedLayer, store: Store, source: Overlay | None = None) -> None:
        index = packed.layer.body
        assert isinstance(index, LayerIndex)
        chunks = _count_copied(chain([packed.head], packed.spool.read(index)), source)
        is_local = self.space.holds_store or store is not self._store  # Exports go to the home.
        with _spool_errors():
            async with self.space.promise(packed.size * is_local):
                await store.put(layer_key(index.id), SizedChunks(chunks, packed.size))

    async def _read_batch(
        self, source: SparseFile | Stack, batch: list[Run]
    ) -> Iterable[tuple[int, bytes]]:
        if isinstance(source, SparseFile):  # Lazily, so that the encoder's thread does the reading.
            return ((start, source.read(start, end)) for start, end in batch)
        blocks = []
        for start, end in batch:
            blocks.append((start, await self.frames.resolve(source.parts(start, end, wait=False))))
            await trio.lowlevel.checkpoint()
        return ((start, b"".join(pieces)) for start, pieces in blocks)

    def _spool(self, frames: Iterable[EncodedFrame], spool: Spool) -> None:
        """Write frames to the spool and the cache. They are encoded as this iterates."""
        for frame in frames:
            spool.write(frame.compressed)
            self.cache.put(frame.digest, frame.compressed)

    def _finish(self, encoder: LayerEncoder, spool: Spool) -> tuple[LayerIndex, bytes]:
        self._spool(encoder.flush(), spool)
        return encoder.finish()

    async def _adopt_merges(self, stack: Stack) -> None:
        """Use a merge that has finished, or start one for a later commit to use."""
        while len(stack.layers) > MERGE_ABOVE_DEPTH:
            layers = stack.layers
            # Chosen among the lowest layers only, so that every descendant chooses the same.
            start, end = choose_merge(
                [x.runs.count_blocks() for x in layers[: MERGE_ABOVE_DEPTH + 1]]
            )
            sources = layers[start:end]
            key = tuple(layer.id for layer in sources)
            if (merged_id := self._merged.get(key)) is None:
                if key not in self._merging:
                    self._merging.add(key)
                    # Pinned here, since the stack may be released before the task first runs.
                    self._nursery.start_soon(self._run_merge, key, sources, Pins(*sources))
                return
            self._merged[key] = merged_id  # Restarts its TTL.
            with Pins() as pins:
                merged = await self._load(merged_id, pins)
                if stack.layers is layers:
                    stack.replace(start, end, merged)

    async def _run_merge(self, key: _MergeKey, sources: Sequence[Layer], pins: Pins) -> None:
        with pins:
            try:
                self._merged[key] = str((await self.merge(sources, pins)).id)
            except AenvError as error:
                log.warning("a merge of layers failed, and will be tried again: %s", error)
            finally:
                self._merging.remove(key)


def _count_copied(chunks: Iterable[bytes], source: Overlay | None) -> Iterator[bytes]:
    """Shrink an overlay's claim to room for its copy as the copy takes that room."""
    for chunk in chunks:
        yield chunk
        if source:
            source.copied += len(chunk)


@contextmanager
def _spool_errors() -> Iterator[None]:
    try:
        yield
    except LostWrite as error:
        raise Damaged(f"cannot pack a layer: {error.strerror}") from error
    except OSError as error:
        raise Unavailable(f"cannot pack a layer: {error.strerror}") from error
