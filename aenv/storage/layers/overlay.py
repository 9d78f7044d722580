"""The blocks that a guest has written, on a disk that may be full or failing."""

import errno
import os
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, groupby, islice
from pathlib import Path

import trio
from xxhash import xxh3_64_intdigest as checksum

from aenv.config import MIB
from aenv.storage.layers.runs import BLOCK_SIZE, Run, RunSet
from aenv.storage.layers.sparse_file import SparseFile
from aenv.storage.pins import Pins

CHUNK_BLOCKS = MIB // BLOCK_SIZE
WRITE_OUT_BLOCKS = 4 * MIB // BLOCK_SIZE


class LostWrite(OSError):
    """The host's disk returned other bytes than it was given."""


class Overlay(SparseFile):
    """A sparse file whose writes cannot fail: what the disk refuses is kept in memory.

    The kernel may also fail to write a page out, long after it accepted it, and then read the old
    bytes from the disk. So `sync` takes such pages back, and every read is checked.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(-1, RunSet())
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

    @property
    def memory_size(self) -> int:
        return len(self._in_memory) * BLOCK_SIZE

    def read(self, start: int, end: int) -> bytes:
        if not self._in_memory:
            return self._read_file(start, end)
        pieces: list[bytes] = []
        # Looked up before the file is read, since another thread may move them there.
        blocks = [(block, self._in_memory.get(block)) for block in range(start, end)]
        for is_in_file, group in groupby(blocks, lambda each: each[1] is None):
            numbers, contents = zip(*group, strict=True)
            pieces += [self._read_file(numbers[0], numbers[-1] + 1)] if is_in_file else contents
        return b"".join(pieces)

    def write(self, start: int, content: bytes | memoryview, *, to_memory: bool = False) -> None:
        end = start + len(content) // BLOCK_SIZE
        if not (to_memory or self.error) and self._write_file(start, content):
            self._unsynced.append((start, end))
            self.unsynced_size += len(content)
            for block in range(start, end) if self._in_memory else ():
                self._in_memory.pop(block, None)
        else:
            self._in_memory.update(enumerate(map(bytes, _blocks(content)), start))
        self.size += self.runs.count_missing(start, end) * BLOCK_SIZE
        self.runs.add(start, end)

    async def sync(self, *, above: int = 0, drop_pages: bool = False) -> None:
        """Have the kernel write the file out. If it cannot, keep those blocks in memory."""
        with Pins(self):  # A release or a commit may come while a thread runs.
            async with self._syncing:
                if self.unsynced_size > above:
                    await self._sync()
                if drop_pages and self._descriptor >= 0 and not self._unsynced:
                    await trio.to_thread.run_sync(self.drop_pages)

    async def write_out(self) -> bool:
        """Move some blocks from memory to the disk, and return whether it took them."""
        with Pins(self):
            async with self._syncing:
                batch = list(islice(self._in_memory.items(), WRITE_OUT_BLOCKS))
                if not (all(self._write_file(*each) for each in batch) and await self._sync()):
                    return False
        for block, content in batch:
            if self._in_memory.get(block) is content:  # Or it has been written again.
                del self._in_memory[block]
        self.error = None
        return True

    async def _sync(self) -> bool:
        unsynced, self._unsynced, size = self._unsynced, [], self.unsynced_size
        try:
            if self._descriptor >= 0:
                await trio.to_thread.run_sync(os.fdatasync, self._descriptor)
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
        for count, block in enumerate(chain.from_iterable(range(*run) for run in runs)):
            if count % CHUNK_BLOCKS == 0:
                await trio.lowlevel.checkpoint()
            try:
                self._in_memory[block] = self.read(block, block + 1)
            except OSError:
                continue  # Whoever reads it will get the error.

    def _write_file(self, start: int, content: bytes | memoryview) -> bool:
        try:
            if self._descriptor < 0:  # It has no name, so not even a crash leaves it behind.
                with tempfile.TemporaryFile(dir=self._folder) as file:
                    self._descriptor = os.dup(file.fileno())
            view, written = memoryview(content), 0
            while written < len(view):
                written += os.pwrite(self._descriptor, view[written:], start * BLOCK_SIZE + written)
        except OSError as error:
            self.error = error.strerror
            return False
        for number, block in enumerate(_blocks(view), start):
            self._checksums[number // CHUNK_BLOCKS][number % CHUNK_BLOCKS] = checksum(block)
        return True

    def _read_file(self, start: int, end: int) -> bytes:
        content = super().read(start, end)
        for number, block in enumerate(_blocks(content), start):
            if self._checksums[number // CHUNK_BLOCKS][number % CHUNK_BLOCKS] != checksum(block):
                raise LostWrite(errno.EIO, "the host's disk has lost a write")
        return content


def _blocks(content: bytes | memoryview) -> list[memoryview]:
    view = memoryview(content)
    return [view[offset : offset + BLOCK_SIZE] for offset in range(0, len(view), BLOCK_SIZE)]
