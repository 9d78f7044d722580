"""A set of blocks that takes a scattered write at the same cost, however many came before."""

import re
from collections.abc import Iterator

from aenv.storage.layers.runs import Run

CHUNK_BLOCKS = 256

_EMPTY, _FULL = bytes(CHUNK_BLOCKS), b"\1" * CHUNK_BLOCKS
_PRESENT = re.compile(b"\1+")


class Bitmap:
    def __init__(self) -> None:
        self._chunks: dict[int, bytearray] = {}  # A byte for each block.

    def add(self, start: int, end: int) -> int:
        """Add a range, and return how many of its blocks are new."""
        added = 0
        while start < end:
            number, skip = divmod(start, CHUNK_BLOCKS)
            count = min(end - start, CHUNK_BLOCKS - skip)
            if (chunk := self._chunks.get(number)) is None:
                chunk = self._chunks[number] = bytearray(CHUNK_BLOCKS)
            added += chunk.count(0, skip, skip + count)
            chunk[skip : skip + count] = _FULL[:count]
            start += count
        return added

    def split(self, start: int, end: int) -> Iterator[tuple[int, int, bool]]:
        """Cut a range into runs, each with whether it is in the set."""
        first, after = start // CHUNK_BLOCKS, -(-end // CHUNK_BLOCKS)
        flags = b"".join([self._chunks.get(number, _EMPTY) for number in range(first, after)])
        base = first * CHUNK_BLOCKS
        for found in _PRESENT.finditer(flags, start - base, end - base):
            if start < base + found.start():
                yield start, base + found.start(), False
            yield base + found.start(), (start := base + found.end()), True
        if start < end:
            yield start, end, False

    def __iter__(self) -> Iterator[Run]:
        """Yield its runs in order. One that crosses chunks comes in pieces."""
        for number in sorted(self._chunks):
            base = number * CHUNK_BLOCKS
            for found in _PRESENT.finditer(self._chunks[number]):
                yield base + found.start(), base + found.end()
