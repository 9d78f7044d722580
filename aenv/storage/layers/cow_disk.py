"""A writable disk: a stack with a private top."""

import errno
from pathlib import Path

from aenv.config import MIB
from aenv.errors import Damaged
from aenv.storage.layers.frame_reader import FrameReader, Part, Piece
from aenv.storage.layers.sparse_file import SparseFile
from aenv.storage.layers.stack import Layer, Stack

# While the host's disk is full, a volume keeps this much of the guest's writes in memory.
MAX_OVERFLOW = 64 * MIB


class CowDisk:
    def __init__(self, stack: Stack, scratch: Path) -> None:
        self.size = stack.size
        self._stack = stack
        self._scratch = scratch
        self._top: SparseFile | None = None
        self._overflowed: int | None = None  # Bytes written to a top in memory, if it is one.
        self._lost_write: str | None = None

    def parts(self, start: int, end: int) -> list[Part]:
        if (top := self._top) is None:
            return self._stack.parts(start, end)
        parts: list[Part] = []
        for first, after, written in top.runs.split(start, end):
            parts += [top.read(first, after)] if written else self._stack.parts(first, after)
        return parts

    async def read(self, start: int, end: int, frames: FrameReader) -> list[Piece]:
        return await frames.resolve(self.parts(start, end))

    def write(self, start: int, content: Piece) -> None:
        try:
            self._write(start, content)
        except OSError as error:
            # The kernel reports a failed write-back once and then forgets it. We must not.
            self._lost_write = self._lost_write or error.strerror
            raise

    def drop_pages(self) -> None:
        """Of the top. Safe to call from any thread."""
        if (top := self._top) is not None:
            top.drop_pages()

    def seal(self) -> Stack:
        """Switch to a new top. No data is copied."""
        if self._lost_write:
            raise Damaged(f"the host lost a write to this disk: {self._lost_write}")
        if self._top is not None:
            self._stack = self._stack.push(Layer(self._top))
        self._top = self._overflowed = None
        return self._stack

    def _write(self, start: int, content: Piece) -> None:
        if self._overflowed is None:
            try:
                self._top = self._top or SparseFile.create(self._scratch)
                return self._top.write(start, content)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or self._lost_write:
                    raise
            self.seal()
            self._overflowed = 0
        self._overflowed += len(content)
        if self._overflowed > MAX_OVERFLOW:
            raise OSError(errno.ENOSPC, "its own disk is full")
        self._top = self._top or SparseFile.create_in_memory()
        return self._top.write(start, content)
