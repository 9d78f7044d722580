"""Holds a layer's frames between their encoding and their upload."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO

from aenv.config import KIB, MIB
from aenv.storage.layers.closer import Close, close_now
from aenv.storage.layers.format import LayerEncoder, LayerIndex
from aenv.storage.layers.runs import BLOCK_SIZE, Run, RunSet, in_parts
from aenv.storage.layers.sparse_file import SparseFile
from aenv.storage.pins import Pinnable, Pins

BATCH_BLOCKS = 4 * MIB // BLOCK_SIZE
# The encoder holds the interpreter's lock while it copies one read, and page faults wait for that.
READ_BLOCKS = 256 * KIB // BLOCK_SIZE


class Spool(Pinnable):
    """A temporary file, which may be missing or damaged: frames are then encoded a second time.

    So the commit of a sealed layer needs nothing of the home's disk. A merge has no `source`.
    """

    def __init__(
        self, source: SparseFile | None, folder: Path | None, max_in_memory: int, close: Close
    ) -> None:
        self._close = close
        self._source = source
        self._file: IO[bytes] | None = None
        if folder:
            self._file = tempfile.SpooledTemporaryFile(max_in_memory, dir=str(folder))  # noqa: SIM115

    def acquire(self, exits: ExitStack) -> None:
        exits.enter_context(Pins(*filter(None, [self._source])))
        exits.callback(self._discard_file, self._close)

    def write(self, compressed: bytes) -> None:
        try:
            if self._file is not None:
                self._file.write(compressed)
        except OSError:
            self._discard_file(close_now)

    def read(self, index: LayerIndex) -> Iterator[bytes]:
        """Yield the frames in order, each checked against the index."""
        count = 0
        with suppress(OSError):
            for compressed in self._read_file(index):
                count += 1
                yield compressed
        if count < index.frame_count:
            for number, compressed in islice(enumerate(self._encode()), count, None):
                if not index.frame(number).matches(compressed):
                    raise OSError(errno.EIO, "its blocks have changed")
                yield compressed

    def _read_file(self, index: LayerIndex) -> Iterator[bytes]:
        if (file := self._file) is not None:
            file.seek(0)
            for frame in map(index.frame, range(index.frame_count)):
                if not frame.matches(compressed := file.read(frame.length)):
                    return
                yield compressed

    def _encode(self) -> Iterator[bytes]:
        if (source := self._source) is None:
            raise OSError(errno.EIO, "the node's disk did not keep its frames")
        encoder = LayerEncoder()
        for start, end in chain.from_iterable(batches(source.runs)):
            yield from (frame.compressed for frame in encoder.add(start, source.read(start, end)))
        yield from (frame.compressed for frame in encoder.flush())

    def _discard_file(self, close: Close) -> None:
        file, self._file = self._file, None
        if file is not None:
            close(file.close)


def batches(runs: RunSet) -> Iterator[list[Run]]:
    """Cut runs into groups that are small enough to read at once."""
    return in_parts(runs, BATCH_BLOCKS, READ_BLOCKS)
