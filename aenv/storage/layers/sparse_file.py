"""Blocks that lie at their own offsets in a sparse file: a top, or a layer not yet committed."""

import errno
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from aenv.storage.layers.runs import BLOCK_SIZE, Run, RunSet


class SparseFile:
    """Owns its descriptor, which closes when the last reader lets go."""

    def __init__(self, descriptor: int, runs: RunSet) -> None:
        self._descriptor = descriptor
        self.runs = runs
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls, folder: Path) -> "SparseFile":
        """The file has no name, so not even a crash leaves it behind."""
        with tempfile.TemporaryFile(dir=folder) as file:
            return cls(os.dup(file.fileno()), RunSet())

    @classmethod
    def create_in_memory(cls) -> "SparseFile":
        return cls(os.memfd_create("top"), RunSet())

    @classmethod
    def open(cls, path: Path) -> "SparseFile":
        """Holds the blocks of the file that are not holes."""
        file = cls(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), RunSet())
        file.runs = RunSet(_data_runs(file._descriptor))
        return file

    def read(self, start: int, end: int) -> bytes:
        length = (end - start) * BLOCK_SIZE
        content = os.pread(self._descriptor, length, start * BLOCK_SIZE)
        if len(content) != length:
            raise OSError(errno.EIO, "a file of blocks was cut short")
        return content

    def write(self, start: int, content: bytes | memoryview) -> None:
        written = os.pwrite(self._descriptor, content, start * BLOCK_SIZE)
        while written < len(content):
            rest = memoryview(content)[written:]
            written += os.pwrite(self._descriptor, rest, start * BLOCK_SIZE + written)
        self.runs.add(start, start + len(content) // BLOCK_SIZE)

    def drop_pages(self) -> None:
        """Drop the clean ones from the page cache, and start to write out the others."""
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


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
