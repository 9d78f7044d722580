"""Layers, and stacks of them read through one merged index."""

from bisect import bisect_left
from collections.abc import Iterator

from aenv.storage.layers.block_map import NOBODY, BlockMap
from aenv.storage.layers.format import LayerIndex
from aenv.storage.layers.frame_reader import FramePart, FrameReader, Part, Piece
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.sparse_file import SparseFile


class Layer:
    """An immutable set of blocks: a sparse file while sealed, and frames once committed."""

    def __init__(self, body: SparseFile | LayerIndex) -> None:
        self.body = body
        self.runs = body.runs

    @property
    def id(self) -> str | None:
        return self.body.id if isinstance(self.body, LayerIndex) else None

    def parts(self, start: int, end: int) -> list[Part]:
        body = self.body
        if isinstance(body, SparseFile):
            return [body.read(start, end)]
        return [
            bytes(after) if number is None else FramePart(body, number, first, after)
            for number, first, after in body.locate(start, end)
        ]


class Stack:
    """Its content never changes, though a run of its layers may give way to their merger."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.layers: tuple[Layer, ...] = ()
        # Layers are numbered as they are pushed, and a merger stands for all that it replaced.
        self._owners = BlockMap()
        self._last_numbers: tuple[int, ...] = (NOBODY,)

    def push(self, *layers: Layer) -> "Stack":
        stack, owners, last = Stack(self.size), self._owners, self._last_numbers[-1]
        numbers = range(last + 1, last + 1 + len(layers))
        for number, layer in zip(numbers, layers, strict=True):
            owners = owners.overlay(layer.runs, number)
        stack.layers, stack._owners = self.layers + layers, owners
        stack._last_numbers = (*self._last_numbers, *numbers)
        return stack

    def replace(self, start: int, end: int, merged: Layer) -> None:
        """Put `merged` in the place of `layers[start:end]`."""
        self.layers = (*self.layers[:start], merged, *self.layers[end:])
        self._last_numbers = self._last_numbers[: start + 1] + self._last_numbers[end:]

    def parts(self, start: int, end: int) -> list[Part]:
        parts: list[Part] = []
        for first, after, layer in self._split(start, end):
            parts += layer.parts(first, after) if layer else [bytes((after - first) * BLOCK_SIZE)]
        return parts

    async def read(self, start: int, end: int, frames: FrameReader) -> list[Piece]:
        return await frames.resolve(self.parts(start, end))

    def frames_under(self, start: int, end: int) -> Iterator[tuple[LayerIndex, int]]:
        for first, after, layer in self._split(start, end):
            if layer and isinstance(index := layer.body, LayerIndex):
                for number, _, _ in index.locate(first, after):
                    if number is not None:
                        yield index, number

    def _split(self, start: int, end: int) -> list[tuple[int, int, Layer | None]]:
        runs: list[tuple[int, int, Layer | None]] = []
        for first, after, number in self._owners.split(start, end):
            position = bisect_left(self._last_numbers, number)
            layer = self.layers[position - 1] if position else None
            if runs and runs[-1][2] is layer:
                first = runs.pop()[0]
            runs.append((first, after, layer))
        return runs
