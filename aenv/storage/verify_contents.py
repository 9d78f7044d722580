"""Reads layers and uploads from end to end, a piece at a time, and checks their hashes."""

import hashlib
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress

import trio

from aenv.config import MIB
from aenv.errors import Damaged
from aenv.storage.gc.expiry import UPLOADS
from aenv.storage.layers.format import HEADER, MAX_INDEX_SIZE, Frame, LayerIndex, layer_key
from aenv.storage.layers.index_reader import FIRST_READ_SIZE
from aenv.storage.stores.base import MAX_READ_TRIES, Store

PIECE_SIZE = 4 * MIB
BLOB_PREFIX = "sha256-"


class Vanished(Exception):
    """The object was deleted after it was listed."""


class ContentChecks:
    """Each check returns the number of bytes that it has verified, or raises."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._large_index = trio.Lock()

    async def check_layer(self, layer_id: str) -> int:
        async with AsyncExitStack() as exits:
            index = await self._open_layer(layer_id, exits)
            await self._check_frames(index)
            return index.stored_size

    async def check_upload(self, name: str) -> int:
        """Check an image's blob against its name. A build's archive has no hash to check."""
        if not name.startswith(BLOB_PREFIX):
            return 0
        key = f"{UPLOADS}/{name}"
        for _ in range(MAX_READ_TRIES):
            digest, size = hashlib.sha256(), 0
            while piece := await self._read(key, size, PIECE_SIZE):
                await trio.to_thread.run_sync(digest.update, piece)
                size += len(piece)
            if name.partition(".")[0] == BLOB_PREFIX + digest.hexdigest():  # Then its team.
                return size
        raise Damaged(f"{key} is damaged: it fails its hash")

    async def _open_layer(self, layer_id: str, exits: AsyncExitStack) -> LayerIndex:
        for _ in range(MAX_READ_TRIES - 1):
            with suppress(Damaged):
                return await self._read_index(layer_id, exits)
            await exits.aclose()
        return await self._read_index(layer_id, exits)

    async def _read_index(self, layer_id: str, exits: AsyncExitStack) -> LayerIndex:
        """Read an index. A large one takes a lock, held by `exits`, to bound memory to one."""
        key = layer_key(layer_id)
        head = await self._read(key, 0, FIRST_READ_SIZE)
        (length,) = HEADER.unpack_from(head.ljust(HEADER.size))
        if (end := HEADER.size + length) > len(head):
            if length > MAX_INDEX_SIZE or not await self._read(key, end - 1, 1):
                raise Damaged(f"layer {layer_id} is damaged: its index has an impossible length")
            if length > PIECE_SIZE:
                await exits.enter_async_context(self._large_index)
            head = await self._read(key, 0, end)
        return await trio.to_thread.run_sync(LayerIndex, layer_id, head[HEADER.size : end])

    async def _check_frames(self, index: LayerIndex) -> None:
        bad_count, first_bad = 0, 0
        for span in _spans(index):
            bad = span
            for _ in range(MAX_READ_TRIES):
                if bad:
                    bad = await self._find_bad(bad)
            if bad and not bad_count:
                first_bad = bad[0].offset
            bad_count += len(bad)
        if bad_count:
            raise Damaged(
                f"layer {index.id} is damaged in {bad_count} of its {index.frame_count} frames, "
                f"from byte {first_bad}"
            )

    async def _find_bad(self, frames: list[Frame]) -> list[Frame]:
        start, end = frames[0].offset, frames[-1].offset + frames[-1].length
        content = await self._read(layer_key(frames[0].layer_id), start, end - start)

        def is_bad(frame: Frame) -> bool:
            at = frame.offset - start
            return not frame.matches(content[at : at + frame.length])

        return await trio.to_thread.run_sync(list, filter(is_bad, frames))

    async def _read(self, key: str, offset: int, length: int) -> bytes:
        if (content := await self._store.get_range(key, offset, length)) is None:
            raise Vanished
        return content


def _spans(index: LayerIndex) -> Iterator[list[Frame]]:
    span: list[Frame] = []
    for frame in map(index.frame, range(index.frame_count)):
        if span and frame.offset + frame.length - span[0].offset > PIECE_SIZE:
            yield span
            span = []
        span.append(frame)
    yield span
