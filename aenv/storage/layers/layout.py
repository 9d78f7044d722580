"""Where each block of a stack is found among files that hold one layer each.

A VMM that maps its RAM so shares a layer's pages with every guest whose stack has that layer.
"""

import heapq
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import accumulate
from typing import NamedTuple

from aenv.storage.layers.parts import Part
from aenv.storage.layers.runs import BLOCK_SIZE, Run
from aenv.storage.layers.stack import Layer, Stack
from aenv.storage.pins import Pinnable, Pins

# Each costs a restore one mmap. Past this, the shortest are read from the stack's own file.
MAX_EXTENTS = 4096
WHOLE_STACK = 0  # The number of that file. Those of the layers follow, from the lowest.


class DenseLayer(Pinnable):
    """A layer's blocks, end to end. So the kernel's read-ahead loads no holes."""

    def __init__(self, layer: Layer) -> None:
        self.layers = (layer,)
        self._starts = [start for start, _ in layer.runs]
        self._places = list(accumulate((end - start for start, end in layer.runs), initial=0))
        self.size = self._places[-1] * BLOCK_SIZE

    def acquire(self, exits: ExitStack) -> None:
        exits.enter_context(Pins(*self.layers))

    def place_of(self, block: int) -> int:
        number = bisect_right(self._starts, block) - 1
        return self._places[number] + block - self._starts[number]

    def parts(self, start: int, end: int, *, wait: bool = True) -> list[Part]:
        parts: list[Part] = []
        number = bisect_right(self._places, start) - 1
        while start < end:
            shift = self._starts[number] - self._places[number]
            after = min(end, self._places[number + 1])
            parts += self.layers[0].parts(start + shift, after + shift, wait=wait)
            start, number = after, number + 1
        return parts


class Layout(NamedTuple):
    files: list[str]
    # Four 32-bit numbers each, in order: a run's start and end, its file, and its start there.
    extents: bytes

    @classmethod
    def of_one_file(cls, files: list[str], size: int) -> "Layout":
        """Lay a stack out with all its blocks in the last of the files."""
        return cls(files, array("I", [0, size // BLOCK_SIZE, len(files) - 1, 0]).tobytes())

    @property
    def lowest(self) -> str:
        return self.files[:2][-1]

    def locate(self, runs: Iterable[Run]) -> dict[str, list[Run]]:
        """Translate runs of the stack into runs of the files."""
        numbers = memoryview(self.extents).cast("I")
        starts, found = numbers[::4], dict[str, list[Run]]()
        for start, end in runs:
            at = 4 * (bisect_right(starts, start) - 1)
            while start < end:
                first, after, file, place = numbers[at : at + 4]
                after = min(after, end)
                in_file = place + start - first, place + after - first
                found.setdefault(self.files[file], []).append(in_file)
                start, at = after, at + 4
        return found


def plan_layout(stack: Stack) -> tuple[list[DenseLayer], bytes]:
    """Return the contents of the upper layers' files, and the extents.

    The lowest layer keeps its holes, so its file is that of the template which it came from.
    """
    upper = [DenseLayer(layer) for layer in stack.layers[1:]]
    numbers = {dense.layers[0]: number for number, dense in enumerate(upper, 2)}
    owned = stack.split(0, stack.size // BLOCK_SIZE)
    runs = list(_joined((start, end, numbers.get(x, 1) if x else 1) for start, end, x in owned))
    if len(runs) > MAX_EXTENTS:
        longest = set(heapq.nlargest(MAX_EXTENTS // 2 - 1, runs, key=lambda x: x[1] - x[0]))
        runs = list(_joined(x if x in longest else (x[0], x[1], WHOLE_STACK) for x in runs))
    extents = array("I")
    for start, end, file in runs:
        extents.extend((start, end, file, upper[file - 2].place_of(start) if file > 1 else start))
    return upper, extents.tobytes()


def _joined(runs: Iterable[tuple[int, int, int]]) -> Iterator[tuple[int, int, int]]:
    first = after = 0
    current = None
    for start, end, file in runs:
        if file != current:
            if current is not None:
                yield first, after, current
            first, current = start, file
        after = end
    if current is not None:
        yield first, after, current
