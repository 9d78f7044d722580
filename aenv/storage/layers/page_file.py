"""The pages of a sleeping guest, end to end in an unnamed file on the host's disk."""

import errno
import os
from array import array
from collections.abc import Iterator

from xxhash import xxh3_64_intdigest

from aenv.storage.layers.closer import Close
from aenv.storage.layers.runs import BLOCK_SIZE, RunSet
from aenv.storage.layers.sparse_file import SparseFile

CHECKED_BLOCKS = 8  # Under one checksum.
CHECKED_SIZE = CHECKED_BLOCKS * BLOCK_SIZE


def checksums_of(content: bytes | memoryview) -> Iterator[int]:
    view = memoryview(content)
    for start in range(0, len(view), CHECKED_SIZE):
        yield xxh3_64_intdigest(view[start : start + CHECKED_SIZE])


class PageFile(SparseFile):
    """Reads such a file, which never changes, and fails if the disk returns other bytes."""

    def __init__(self, path: str, checksums: bytes, close: Close) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        blocks = os.fstat(descriptor).st_size // BLOCK_SIZE
        super().__init__(descriptor, RunSet([(0, blocks)]), close)
        self._checksums = array("Q", checksums)

    def read(self, start: int, end: int, *, wait: bool = True) -> bytes:
        first, after = start // CHECKED_BLOCKS, -(-end // CHECKED_BLOCKS)
        low, high = first * CHECKED_BLOCKS, min(after * CHECKED_BLOCKS, self.runs.end)
        content = super().read(low, high, wait=wait)
        if array("Q", checksums_of(content)) != self._checksums[first:after]:
            raise OSError(errno.EIO, "the node's disk changed the memory of a sleeping guest")
        return content[(start - low) * BLOCK_SIZE : (end - low) * BLOCK_SIZE]
