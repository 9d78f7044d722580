"""The reverse index of a disk: from blocks to their inodes, and from inodes to their directories.

An index lacks nothing, but may say things that are no longer so. So that of a changed disk is that
of the disk before, and one more segment.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from mmap import mmap

from aenv.errors import TooLarge
from aenv.storage.layers.runs import RunSet

MAX_RECORDS = 16_000_000  # A file takes two, and one more for each CHUNK_BLOCKS of its size.
# No record crosses a multiple of this, so a search need not look back further.
CHUNK_BLOCKS = 256

# Records sort as their bytes do. Of blocks: the first, their number, and their inode. Of a name:
# _NAME and its inode, its directory's inode, and the leaf of that directory.
_RECORD = struct.Struct(">QII")
_NAME = 1 << 63

Segment = bytes | mmap


class SegmentWriter:
    def __init__(self) -> None:
        self._records: list[bytes] = []

    def add_name(self, inode: int, directory: int, leaf: int) -> None:
        self._records.append(_RECORD.pack(_NAME | inode, directory, leaf))

    def add_blocks(self, inode: int, start: int, count: int) -> None:
        while count:
            part = min(count, CHUNK_BLOCKS - start % CHUNK_BLOCKS)
            self._records.append(_RECORD.pack(start, part, inode))
            start, count = start + part, count - part
        if len(self._records) > MAX_RECORDS:
            raise TooLarge(f"the base has over {MAX_RECORDS:,} names and runs of blocks")

    def finish(self) -> bytes:
        self._records.sort()
        return b"".join(self._records)


class Index:
    def __init__(self, segments: Sequence[Segment] = ()) -> None:
        self._segments = segments

    def owners(self, blocks: RunSet) -> Iterator[int]:
        """Yield the inodes that may have one of these blocks."""
        chunks = RunSet((start - start % CHUNK_BLOCKS, end) for start, end in blocks)
        for low, high in chunks:
            for start, count, inode in self._between(low, high):
                if blocks.count_missing(start, start + count) < count:
                    yield inode

    def places(self, inode: int) -> Iterable[tuple[int, int]]:
        """List the directories that may name an inode, each with the leaf that would."""
        key = _NAME | inode
        return [(directory, leaf) for _, directory, leaf in self._between(key, key + 1)]

    def _between(self, low: int, high: int) -> Iterator[tuple[int, int, int]]:
        for segment in self._segments:
            yield from _RECORD.iter_unpack(segment[_find(segment, low) : _find(segment, high)])


def _find(segment: Segment, key: int) -> int:
    """Return the offset of the first record from this key on."""
    offsets = range(0, len(segment), _RECORD.size)
    return _RECORD.size * bisect_left(offsets, key.to_bytes(8), key=lambda x: segment[x : x + 8])
