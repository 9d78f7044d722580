"""A writable disk: a stack under a private overlay."""

import errno
from contextlib import ExitStack
from pathlib import Path

from aenv.config import MIB
from aenv.errors import Damaged
from aenv.storage.layers.frame_reader import Part, Piece
from aenv.storage.layers.sparse_file import SparseFile
from aenv.storage.layers.stack import Layer, Stack
from aenv.storage.pins import Pinnable, Pins

# While the host's disk is full, a COW disk keeps this much of the guest's writes in memory.
MAX_OVERFLOW = 64 * MIB


class CowDisk(Pinnable):
    def __init__(self, stack: Stack, scratch: Path) -> None:
        self.size = stack.size
        self._stack = stack
        self._scratch = scratch
        self.overlay: SparseFile | None = None
        self._overflowed: int | None = None  # Bytes written to the overlay, if that is in memory.
        self._lost_write: str | None = None
        self._pins = Pins()

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._stack.layers

    def acquire(self, exits: ExitStack) -> None:
        exits.enter_context(self._pins).add(self._stack)

    def parts(self, start: int, end: int) -> list[Part]:
        if (overlay := self.overlay) is None:
            return self._stack.parts(start, end)
        parts: list[Part] = []
        for first, after, written in overlay.runs.split(start, end):
            parts += [overlay.read(first, after)] if written else self._stack.parts(first, after)
        return parts

    def write(self, start: int, content: Piece) -> None:
        try:
            self._write(start, content)
        except OSError as error:
            # The kernel reports a failed write-back once and then forgets it. We must not.
            self._lost_write = self._lost_write or error.strerror
            raise

    def seal(self) -> Stack:
        """Turn the overlay into a layer, without copying. Pin the result before the next write."""
        if self._lost_write:
            raise Damaged(f"the host lost a write to this disk: {self._lost_write}")
        if self.overlay is not None:
            self._stack = self._stack.push(Layer(self.overlay))
            self._pins.replace(self._stack)
        self.overlay = self._overflowed = None
        return self._stack

    def _write(self, start: int, content: Piece) -> None:
        if self._overflowed is None:
            try:
                self.overlay = self.overlay or self._pins.add(SparseFile.create(self._scratch))
                return self.overlay.write(start, content)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or self._lost_write:
                    raise
            self.seal()
            self._overflowed = 0
        self._overflowed += len(content)
        if self._overflowed > MAX_OVERFLOW:
            raise OSError(errno.ENOSPC, "its own disk is full")
        self.overlay = self.overlay or self._pins.add(SparseFile.create_in_memory())
        return self.overlay.write(start, content)
