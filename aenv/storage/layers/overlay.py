"""The blocks that a guest has written, on a disk that may be full or failing."""

import errno
import os
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Protocol

import trio
from xxhash import xxh3_64_intdigest as checksum

from aenv.config import MIB
from aenv.storage.layers.bitmap import Bitmap
from aenv.storage.layers.closer import Close, close_now
from aenv.storage.layers.parts import Piece
from aenv.storage.layers.runs import BLOCK_SIZE, Run, RunSet
from aenv.storage.layers.sparse_file import SparseFile
from aenv.storage.pins import Pins
from aenv.tasks import in_thread

CHUNK_BLOCKS = MIB // BLOCK_SIZE
WRITE_OUT_BLOCKS = 4 * MIB // BLOCK_SIZE


class Content(Protocol):
    """Bytes that take time to get, so that a writer's thread should get them."""

    def __len__(self) -> int: ...

    def __bytes__(self) -> bytes: ...


Write = tuple[int, Piece | Content]  # The first block, and the content of whole blocks.


class LostWrite(OSError):
    """The host's disk returned other bytes than it was given."""


class Overlay(SparseFile):
    """A sparse file whose writes cannot fail: what the disk refuses is kept in memory.

    The kernel may also fail to write a page out, long after it accepted it, and then read the old
    bytes from the disk. So `sync` takes such pages back, and every read is checked.
    """

    def __init__(self, folder: Path, close: Close = close_now) -> None:
        super().__init__(-1, RunSet(), close)
        self.written = Bitmap()
        self.size = 0
        self.copied = 0  # How much its commit has put in the store so far.
        self.unsynced_size = 0  # At least what a failed sync would take back into memory.
        self.error: str | None = None  # Why the disk failed, until it takes a write again.
        self._folder = folder
        self._in_memory: dict[int, bytes] = {}  # These blocks are newer than the file's.
        # Of the file's blocks, by chunk.
        self._checksums = defaultdict[int, "array[int]"](lambda: array("Q", [0]) * CHUNK_BLOCKS)
        self._unsynced: list[Run] = []
        self._syncing = trio.Lock()
        # Held while a thread writes the file, or reads blocks that a write could be changing.
        self._using_file = trio.Lock()

    @property
    def runs(self) -> RunSet:
        return RunSet(self.written)

    @property
    def memory_size(self) -> int:
        return len(self._in_memory) * BLOCK_SIZE

    def read(self, start: int, end: int, *, wait: bool = True) -> bytes:
        if not self._in_memory:
            return self._read_file(start, end, wait)
        pieces: list[bytes] = []
        # Looked up before the file is read, since another thread may move them there.
        blocks = [(block, self._in_memory.get(block)) for block in range(start, end)]
        for is_in_file, group in groupby(blocks, lambda each: each[1] is None):
            numbers, contents = zip(*group, strict=True)
            first, after = numbers[0], numbers[-1] + 1
            pieces += [self._read_file(first, after, wait)] if is_in_file else contents
        return b"".join(pieces)

    async def read_in_thread(self, start: int, end: int, threads: trio.CapacityLimiter) -> bytes:
        with Pins(self):
            async with self._using_file:
                return await super().read_in_thread(start, end, threads)

    def write(self, start: int, content: Piece, *, to_memory: bool = False) -> None:
        """Write blocks, and wait for the host's disk in this thread."""
        writes = [(start, content)]
        self._record(writes, 0 if to_memory or self.error else self._write_file(writes))

    async def write_in_thread(
        self, writes: Sequence[Write], threads: trio.CapacityLimiter, *, to_memory: bool = False
    ) -> None:
        with Pins(self):
            async with self._using_file:
                in_file = 0
                if not (to_memory or self.error):
                    in_file = await in_thread(self._write_file, writes, limiter=threads)
                # If a sync has failed meanwhile, that may have been about these.
                self._record(writes, 0 if self.error else in_file)

    async def sync(self, *, above: int = 0, drop_pages: bool = False) -> None:
        """Have the kernel write the file out. If it cannot, keep those blocks in memory."""
        with Pins(self):  # A release or a commit may come while a thread runs.
            async with self._syncing:
                if self.unsynced_size > above:
                    await self._sync()
                if drop_pages and self._descriptor >= 0 and not self._unsynced:
                    await in_thread(self.drop_pages)

    async def write_out(self) -> bool:
        """Move some blocks from memory to the disk, and return whether it took them."""
        with Pins(self):
            async with self._syncing:
                async with self._using_file:
                    batch = list(islice(self._in_memory.items(), WRITE_OUT_BLOCKS))
                    in_file = await in_thread(self._write_file, batch)
                if in_file < len(batch) or not await self._sync():
                    return False
        for block, content in batch:
            if self._in_memory.get(block) is content:  # Or it has been written again.
                del self._in_memory[block]
        self.error = None
        return True

    def _record(self, writes: Sequence[Write], in_file: int) -> None:
        """Make writes readable. The file has the first `in_file`, and memory gets the rest."""
        for position, (start, content) in enumerate(writes):
            end = start + len(content) // BLOCK_SIZE
            if position < in_file:
                self._unsynced.append((start, end))
                self.unsynced_size += len(content)
                for block in range(start, end) if self._in_memory else ():
                    self._in_memory.pop(block, None)
            else:
                self._in_memory.update(enumerate(map(bytes, _blocks(bytes(content))), start))
            self.size += self.written.add(start, end) * BLOCK_SIZE

    async def _sync(self) -> bool:
        unsynced, self._unsynced, size = self._unsynced, [], self.unsynced_size
        try:
            if self._descriptor >= 0:
                await in_thread(os.fdatasync, self._descriptor)
        except OSError as error:
            self.error = error.strerror
            # The error may be about a write that came during the sync.
            later, self._unsynced, self.unsynced_size = self._unsynced, [], 0
            await self._take_back(chain(unsynced, later))
            return False
        self.unsynced_size -= size
        return True

    async def _take_back(self, runs: Iterable[Run]) -> None:
        """Copy blocks from the page cache, which keeps them for a while after a failed write."""
        blocks = chain.from_iterable(range(*run) for run in runs)
        while batch := list(islice(blocks, CHUNK_BLOCKS)):
            async with self._using_file:
                self._in_memory |= await in_thread(self._read_intact, batch)

    def _read_intact(self, blocks: list[int]) -> dict[int, bytes]:
        found = {}
        for block in blocks:
            with suppress(OSError):  # Whoever reads it will get the error.
                found[block] = self.read(block, block + 1)
        return found

    def _write_file(self, writes: Sequence[Write]) -> int:
        """Write until the disk fails, and return how many of the writes it took."""
        for count, (start, content) in enumerate(writes):
            try:
                self._write_blocks(start, bytes(content))
            except OSError as error:
                self.error = error.strerror
                return count
        return len(writes)

    def _write_blocks(self, start: int, content: bytes) -> None:
        if self._descriptor < 0:  # It has no name, so not even a crash leaves it behind.
            with tempfile.TemporaryFile(dir=self._folder) as file:
                self._descriptor = os.dup(file.fileno())
        offset = start * BLOCK_SIZE
        written = os.pwrite(self._descriptor, content, offset)
        while written < len(content):
            written += os.pwrite(self._descriptor, content[written:], offset + written)
        number, skip = divmod(start, CHUNK_BLOCKS)
        if len(content) == BLOCK_SIZE:
            self._checksums[number][skip] = checksum(content)
            return
        checksums = array("Q", map(checksum, _blocks(content)))
        while checksums:
            count = min(len(checksums), CHUNK_BLOCKS - skip)
            self._checksums[number][skip : skip + count] = checksums[:count]
            number, skip, checksums = number + 1, 0, checksums[count:]

    def _read_file(self, start: int, end: int, wait: bool) -> bytes:
        content = super().read(start, end, wait=wait)
        for number, block in enumerate(_blocks(content), start):
            if self._checksums[number // CHUNK_BLOCKS][number % CHUNK_BLOCKS] != checksum(block):
                raise LostWrite(errno.EIO, "the host's disk has lost a write")
        return content


def _blocks(content: bytes | memoryview) -> list[memoryview]:
    view = memoryview(content)
    return [view[offset : offset + BLOCK_SIZE] for offset in range(0, len(view), BLOCK_SIZE)]
