"""Maps each block of a stack to the layer that has it."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby

from aenv.storage.layers.runs import Run

CHUNK_BLOCKS = 256
NO_LAYER = 0


class BlockMap:
    """An immutable map from every block to a number.

    It is cut into chunks, which a map shares with those that are made from it. So an overlay costs
    what it changes, however fragmented the rest is.
    """

    def __init__(self) -> None:
        # A chunk with one owner is just that number.
        self.chunks: dict[int, int | array[int]] = {}

    def overlay(self, runs: Iterable[Run], owner: int) -> "BlockMap":
        """Give `runs`, which are sorted and do not overlap, to `owner`."""
        result = BlockMap()
        chunks = result.chunks = self.chunks.copy()
        filler = array("I", [owner])
        copied, chunk = -1, filler
        for start, end in runs:
            while start < end:
                number, skip = divmod(start, CHUNK_BLOCKS)
                count = min(end - start, CHUNK_BLOCKS - skip)
                if count == CHUNK_BLOCKS:
                    whole = (end - start) // CHUNK_BLOCKS
                    chunks.update(dict.fromkeys(range(number, number + whole), owner))
                    count *= whole
                else:
                    if number != copied:
                        old = chunks.get(number, NO_LAYER)
                        chunk = array("I", [old]) * CHUNK_BLOCKS if isinstance(old, int) else old[:]
                        copied, chunks[number] = number, chunk
                    chunk[skip : skip + count] = filler * count
                start += count
        return result

    def split(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Cut a range into runs, each with its owner. Neighbours may have the same."""
        while start < end:
            number, skip = divmod(start, CHUNK_BLOCKS)
            count = min(end - start, CHUNK_BLOCKS - skip)
            chunk = self.chunks.get(number, NO_LAYER)
            if isinstance(chunk, int):
                yield start, start + count, chunk
                start += count
                continue
            for owner, blocks in groupby(chunk[skip : skip + count]):
                after = start + len(list(blocks))
                yield start, after, owner
                start = after
