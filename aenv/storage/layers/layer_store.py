"""Moving layers between this node and the store: load, commit and merge."""

import logging
import tempfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import trio

from aenv.config import KIB, MIB
from aenv.errors import AenvError, Damaged, Unavailable
from aenv.storage.layers.format import HEADER, MAX_INDEX_SIZE, LayerEncoder, LayerIndex, layer_key
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.frame_reader import CACHE_SHARE, READS_BEFORE_DAMAGED, FrameReader
from aenv.storage.layers.runs import BLOCK_SIZE, Run, RunSet
from aenv.storage.layers.sparse_file import SparseFile
from aenv.storage.layers.stack import Layer, Stack
from aenv.storage.stores.base import Store
from aenv.tasks import gather

FIRST_READ = 64 * KIB  # Most indexes fit, so most layers open with one request.
BATCH_BLOCKS = 4 * MIB // BLOCK_SIZE
SPOOL_IN_MEMORY = 8 * MIB
MAX_ENCODERS = 4
MERGE_ABOVE_DEPTH = 16
FEWEST_MERGED = 8
REMEMBERED_MERGES = 1024
MERGE_REMEMBERED_FOR = 86400.0

log = logging.getLogger(__name__)


class _Packed(NamedTuple):
    """A layer between its encoding and its upload. It is held, and so pinned, from here on."""

    layer: Layer
    head: bytes
    frames: IO[bytes]
    size: int


class LayerStore:
    def __init__(self, store: Store, cache: FrameCache, scratch: Path, tasks: trio.Nursery) -> None:
        self.frames = FrameReader(store, cache, tasks)
        self.stored_bytes = 0
        self._store = store
        self.cache = cache
        self._scratch = scratch
        self._tasks = tasks
        self._encoders = trio.CapacityLimiter(MAX_ENCODERS)
        self._loaded: WeakValueDictionary[str, Layer] = WeakValueDictionary()
        self._packing: WeakKeyDictionary[Layer, trio.Lock] = WeakKeyDictionary()
        self._packed: WeakKeyDictionary[Layer, _Packed] = WeakKeyDictionary()
        self._committing: WeakKeyDictionary[Layer, trio.Lock] = WeakKeyDictionary()
        # By the ids of the layers merged. None while the merge is under way.
        self._merges: OrderedDict[tuple[str | None, ...], str | None] = OrderedDict()
        self._merged_at: dict[str, float] = {}
        # What a stack was committed as. A merge may take their place before a manifest names them.
        self._named: WeakKeyDictionary[Stack, set[str]] = WeakKeyDictionary()

    def held(self) -> list[str]:
        """Every layer that this node may yet read or name, from before its upload begins."""
        oldest = trio.current_time() - MERGE_REMEMBERED_FOR
        self._merged_at = {
            merged: at
            for merged in filter(None, self._merges.values())
            if (at := self._merged_at[merged]) > oldest
        }
        for key, merged in list(self._merges.items()):
            if merged and merged not in self._merged_at:
                del self._merges[key]
        return sorted({*self._loaded, *self._merged_at, *chain(*self._named.values())})

    async def load(
        self, size: int, layer_ids: Sequence[str], indexes: Mapping[str, bytes] | None = None
    ) -> Stack:
        """`indexes` are those of layers that another node has yet to upload."""
        loads = (partial(self._load, id, (indexes or {}).get(id)) for id in layer_ids)
        return Stack(size).push(*await gather(loads))

    async def preview(self, stack: Stack) -> tuple[list[str], dict[str, bytes]] | None:
        """The names that `commit` will give if it succeeds, and the indexes that the store lacks.

        Their frames are in the cache by now. None if they may not stay there until peers have
        fetched them, or if a merge may yet change the names.
        """
        if len(stack.layers) > MERGE_ABOVE_DEPTH:
            return None
        packed = await gather(partial(self._pack_once, layer) for layer in stack.layers)
        if sum(x.size for x in packed if x) > self.cache.limit // CACHE_SHARE:
            return None
        named = (x.layer if x else layer for x, layer in zip(packed, stack.layers, strict=True))
        indexes = {str(x.layer.id): x.head[HEADER.size :] for x in packed if x}
        return [str(layer.id) for layer in named], indexes

    async def commit(self, stack: Stack) -> list[str]:
        """Make the stack durable, and name its layers."""
        await gather(partial(self._commit, layer) for layer in stack.layers if layer.id is None)
        await self._adopt_merges(stack)
        layer_ids = [layer.id for layer in stack.layers if layer.id]
        self._named.setdefault(stack, set()).update(layer_ids)
        return layer_ids

    async def merge(self, layers: Sequence[Layer]) -> Layer:
        """One committed layer that reads as `layers` do together."""
        stack = Stack(0).push(*layers)
        runs = RunSet(sorted(chain(*(each.runs for each in layers))))
        return await self._upload(await self._pack(stack, runs))

    async def _load(self, layer_id: str, encoded_index: bytes | None = None) -> Layer:
        if layer := self._loaded.get(layer_id):
            return layer
        if encoded_index is None:
            index = await self._read_index(layer_id)
        else:
            index = await trio.to_thread.run_sync(LayerIndex, layer_id, encoded_index)
            self.frames.expect_upload(layer_id)
        return self._loaded.setdefault(layer_id, Layer(index))

    async def _read_index(self, layer_id: str) -> LayerIndex:
        for _ in range(READS_BEFORE_DAMAGED - 1):
            with suppress(Damaged):
                return await self._read_index_once(layer_id)
        return await self._read_index_once(layer_id)

    async def _read_index_once(self, layer_id: str) -> LayerIndex:
        head = await self._store.get_range(layer_key(layer_id), 0, FIRST_READ)
        if head is None:
            raise Damaged(f"layer {layer_id} is missing from the store")
        (length,) = HEADER.unpack_from(head.ljust(HEADER.size))
        end = HEADER.size + min(length, MAX_INDEX_SIZE)
        if len(head) == FIRST_READ < end:
            head += (
                await self._store.get_range(layer_key(layer_id), len(head), end - len(head)) or b""
            )
        return await trio.to_thread.run_sync(LayerIndex, layer_id, head[HEADER.size : end])

    async def _commit(self, layer: Layer) -> None:
        async with self._committing.setdefault(layer, trio.Lock()):
            if packed := await self._pack_once(layer):
                try:
                    layer.body = (await self._upload(packed)).body
                    self._loaded[str(layer.id)] = layer
                finally:
                    del self._packed[layer]  # Another try gets another name.

    async def _pack_once(self, layer: Layer) -> _Packed | None:
        """None if it is committed."""
        async with self._packing.setdefault(layer, trio.Lock()):
            if isinstance(layer.body, SparseFile) and layer not in self._packed:
                self._packed[layer] = await self._pack(layer.body, layer.runs)
            return self._packed.get(layer)

    async def _pack(self, source: SparseFile | Stack, runs: RunSet) -> _Packed:
        encoder = LayerEncoder()
        with _spooling(), ExitStack() as on_failure:
            spool = on_failure.enter_context(
                tempfile.SpooledTemporaryFile(SPOOL_IN_MEMORY, dir=str(self._scratch))
            )
            for batch in _batches(runs):
                blocks = await self._read_batch(source, batch)
                encode = partial(self._encode, encoder, blocks, spool)
                await trio.to_thread.run_sync(encode, limiter=self._encoders)
            index, head = await trio.to_thread.run_sync(self._finish, encoder, spool)
            on_failure.pop_all()
        layer = self._loaded[index.id] = Layer(index)
        return _Packed(layer, head, spool, index.stored_size)

    async def _upload(self, packed: _Packed) -> Layer:
        layer, head, frames, size = packed
        with _spooling(), frames:
            chunks = chain([head], iter(partial(frames.read, MIB), b""))
            await self._store.put(layer_key(str(layer.id)), chunks)
        self.stored_bytes += size
        return layer

    async def _read_batch(
        self, source: SparseFile | Stack, batch: list[Run]
    ) -> Iterable[tuple[int, bytes]]:
        if isinstance(source, SparseFile):  # Lazily, so that the encoder's thread does the reading.
            return ((start, source.read(start, end)) for start, end in batch)
        blocks = []
        for start, end in batch:
            blocks.append((start, b"".join(await source.read(start, end, self.frames))))
            await trio.lowlevel.checkpoint()
        return blocks

    def _encode(
        self, encoder: LayerEncoder, blocks: Iterable[tuple[int, bytes]], spool: IO[bytes]
    ) -> None:
        for start, content in blocks:
            for frame in encoder.add(start, content):
                spool.write(frame.compressed)
                self.cache.put(frame.digest, frame.compressed)

    def _finish(self, encoder: LayerEncoder, spool: IO[bytes]) -> tuple[LayerIndex, bytes]:
        for frame in encoder.flush():
            spool.write(frame.compressed)
            self.cache.put(frame.digest, frame.compressed)
        spool.seek(0)
        return encoder.finish()

    async def _adopt_merges(self, stack: Stack) -> None:
        """Use a merge that has finished, or start one for a later commit to use."""
        while len(stack.layers) > MERGE_ABOVE_DEPTH:
            layers = stack.layers
            # Chosen among the lowest layers only, so that every descendant chooses the same.
            start = _merge_start(layers[: MERGE_ABOVE_DEPTH + 1])
            run = layers[start : MERGE_ABOVE_DEPTH + 1]
            key = tuple(layer.id for layer in run)
            if key not in self._merges:
                self._merges[key] = None
                if len(self._merges) > REMEMBERED_MERGES:
                    self._merges.popitem(last=False)
                self._tasks.start_soon(self._merge_behind, key, run)
            if (merged_id := self._merges[key]) is None:
                return
            self._merged_at[merged_id] = trio.current_time()
            merged = await self._load(merged_id)
            if stack.layers is layers:
                stack.replace(start, MERGE_ABOVE_DEPTH + 1, merged)

    async def _merge_behind(self, key: tuple[str | None, ...], run: Sequence[Layer]) -> None:
        try:
            merged_id = self._merges[key] = str((await self.merge(run)).id)
            self._merged_at[merged_id] = trio.current_time()
        except AenvError as error:
            log.warning("a merge of layers failed, and will be tried again: %s", error)
            self._merges.pop(key, None)


@contextmanager
def _spooling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"cannot pack a layer: {error.strerror}") from error


def _merge_start(layers: Sequence[Layer]) -> int:
    """Merge the newest layers, and older ones only while they are no bigger than those together.

    So a block is rewritten a logarithmic number of times, and big shared layers stay shared.
    """
    sizes = [layer.runs.count_blocks() for layer in layers]
    start = len(layers) - FEWEST_MERGED
    while start > 1 and sizes[start - 1] <= sum(sizes[start:]):
        start -= 1
    return start


def _batches(runs: RunSet) -> Iterator[list[Run]]:
    batch: list[Run] = []
    room = BATCH_BLOCKS
    for start, end in runs:
        while start < end:
            count = min(room, end - start)
            batch.append((start, start + count))
            start, room = start + count, room - count
            if not room:
                yield batch
                batch, room = [], BATCH_BLOCKS
    yield batch
