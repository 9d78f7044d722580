"""Blocks at their own offsets in a sparse file: an overlay, or a layer not yet committed."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import trio

from aenv.storage.layers.closer import Close, close_now
from aenv.storage.layers.runs import BLOCK_SIZE, Run, RunSet
from aenv.storage.pins import Pinnable, Pins
from aenv.tasks import in_thread


class SparseFile(Pinnable):
    """Owns a descriptor, which closes with the last pin. So pin a new one at once.

    Whoever hands it to a worker thread keeps a pin until that thread has returned.
    """

    def __init__(self, descriptor: int, runs: RunSet, close: Close = close_now) -> None:
        self._descriptor = descriptor
        self._close_file = close
        self._is_on_tmpfs = _is_on_tmpfs(descriptor)
        self._is_closed = False
        self._runs = runs

    @property
    def runs(self) -> RunSet:
        return self._runs

    @classmethod
    def open(cls, path: Path, close: Close = close_now) -> "SparseFile":
        """Open an existing file for reading. Its blocks are those that are not holes."""
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return cls(descriptor, RunSet(_data_runs(descriptor)), close)
        except BaseException:
            os.close(descriptor)
            raise

    def acquire(self, exits: ExitStack) -> None:
        assert not self._is_closed, "this file was closed"
        exits.callback(self._close)

    def read(self, start: int, end: int, *, wait: bool = True) -> bytes:
        """Read blocks. Without `wait`, raise `OSError` rather than wait for the host's disk."""
        length, offset = (end - start) * BLOCK_SIZE, start * BLOCK_SIZE
        if wait or self._is_on_tmpfs:
            content = os.pread(self._descriptor, length, offset)
        else:
            buffer = memoryview(bytearray(length))
            content = bytes(buffer[: os.preadv(self._descriptor, [buffer], offset, os.RWF_NOWAIT)])
        if len(content) != length:
            raise OSError(errno.EIO, "a file of blocks was cut short")
        return content

    async def read_in_thread(self, start: int, end: int, threads: trio.CapacityLimiter) -> bytes:
        with Pins(self):
            return await in_thread(self.read, start, end, limiter=threads)

    def drop_pages(self) -> None:
        """Drop clean pages from the page cache, and start to write out the dirty ones."""
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _close(self) -> None:
        # A stray read then fails, and cannot reach the next file that gets this number.
        descriptor, self._descriptor = self._descriptor, -1
        self._is_closed = True
        if descriptor >= 0:
            self._close_file(partial(os.close, descriptor))


def _is_on_tmpfs(descriptor: int) -> bool:
    """Such a file is in memory, and refuses RWF_NOWAIT. No other kind has seals."""
    if descriptor < 0:
        return False
    try:
        fcntl.fcntl(descriptor, fcntl.F_GET_SEALS)
    except OSError:
        return False
    return True


def _data_runs(descriptor: int) -> Iterator[Run]:
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start // BLOCK_SIZE, -(-end // BLOCK_SIZE)
