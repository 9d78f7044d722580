"""Layers, and stacks of them read through one merged index."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from aenv.storage.layers.block_map import NO_LAYER, BlockMap
from aenv.storage.layers.format import LayerIndex
from aenv.storage.layers.parts import Part, file_part, zeros
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.sparse_file import SparseFile
from aenv.storage.layers.spool import Spool
from aenv.storage.pins import Pinnable, Pins
from aenv.tasks import in_thread

MAX_INLINE_RUNS = 1024  # So many take about a millisecond to push.


@dataclass(eq=False)
class PackedLayer(Pinnable):
    """A layer that is encoded and not yet uploaded. It owns the spool of its frames."""

    layer: "Layer"  # As it will be in the store.
    head: bytes
    spool: Spool
    size: int

    def acquire(self, exits: ExitStack) -> None:
        exits.enter_context(Pins(self.spool, self.layer))


class Layer(Pinnable):
    """An immutable set of blocks: a sparse file while sealed, and frames once committed."""

    def __init__(self, body: SparseFile | LayerIndex) -> None:
        self.body = body
        self.runs = body.runs
        self.packed: PackedLayer | None = None
        self.exported_id: str | None = None
        self.identity = object()  # The same for a sealed layer and the stored one made from it.
        self._pins = Pins()

    @property
    def id(self) -> str | None:
        return self.body.id if isinstance(self.body, LayerIndex) else None

    def acquire(self, exits: ExitStack) -> None:
        assert not self._pins.is_closed, "this layer was released"
        exits.enter_context(self._pins)
        if isinstance(self.body, SparseFile):
            self._pins.add(self.body)

    def parts(self, start: int, end: int, *, wait: bool) -> list[Part]:
        """Plan a read of blocks that it has."""
        if not isinstance(body := self.body, LayerIndex):
            return [file_part(body, start, end, wait)]
        found = body.locate(start, end)
        return [zeros(high) if x is None else (body, x, low, high) for x, low, high in found]

    def set_packed(self, packed: PackedLayer | None) -> None:
        """Take ownership of this sealed layer's encoded form, or with None discard it."""
        assert isinstance(self.body, SparseFile)
        self.packed = packed
        if packed:
            packed.layer.identity = self.identity
        self._pins.replace(self.body, *filter(None, [packed]))

    def set_committed(self, stored: "Layer") -> None:
        """Read from `stored` from now on, and release the sparse file and the spool."""
        self.body, self.packed = stored.body, None
        self._pins.replace(stored)


class Stack(Pinnable):
    """An ordered list of layers, which it pins. A merge may replace some, with the same content."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.layers: tuple[Layer, ...] = ()
        # Layers are numbered as they are pushed. A merged layer takes the numbers of its sources.
        self._block_map = BlockMap()
        self._last_numbers: tuple[int, ...] = (NO_LAYER,)
        self._pins = Pins()

    def acquire(self, exits: ExitStack) -> None:
        exits.enter_context(self._pins).replace(*self.layers)

    def push(self, *layers: Layer) -> "Stack":
        """Return a new stack, not yet pinned, that has `layers` on top of these."""
        stack, block_map, last = Stack(self.size), self._block_map, self._last_numbers[-1]
        numbers = range(last + 1, last + 1 + len(layers))
        for number, layer in zip(numbers, layers, strict=True):
            block_map = block_map.overlay(layer.runs, number)
        stack.layers, stack._block_map = self.layers + layers, block_map
        stack._last_numbers = (*self._last_numbers, *numbers)
        return stack

    async def push_in_thread(self, pins: Pins, *layers: Layer) -> "Stack":
        """Like `push`, but pin the result, and keep fragmented layers off the event loop."""
        if sum(layer.runs.count_runs() for layer in layers) <= MAX_INLINE_RUNS:
            return pins.add(self.push(*layers))
        with Pins(copy := self.push()):  # No merge changes a copy.
            return pins.add(await in_thread(copy.push, *layers))

    def replace(self, start: int, end: int, merged: Layer) -> None:
        """Put `merged` in the place of `layers[start:end]`. The stack must be pinned."""
        self.layers = (*self.layers[:start], merged, *self.layers[end:])
        self._last_numbers = self._last_numbers[: start + 1] + self._last_numbers[end:]
        self._pins.replace(*self.layers)

    def parts(self, start: int, end: int, *, wait: bool = True) -> list[Part]:
        """Plan a read. Without `wait`, what must come from the host's disk is left for later."""
        parts: list[Part] = []
        for first, after, layer in self.split(start, end):
            if layer is None:
                parts.append(zeros((after - first) * BLOCK_SIZE))
            else:
                parts += layer.parts(first, after, wait=wait)
        return parts

    def frames_under(self, start: int, end: int) -> Iterator[tuple[LayerIndex, int]]:
        for first, after, layer in self.split(start, end):
            if layer and isinstance(index := layer.body, LayerIndex):
                for number, _, _ in index.locate(first, after):
                    if number is not None:
                        yield index, number

    def split(self, start: int, end: int) -> list[tuple[int, int, Layer | None]]:
        """Cut a range into runs, each with the layer that has it."""
        runs: list[tuple[int, int, Layer | None]] = []
        for first, after, number in self._block_map.split(start, end):
            position = bisect_left(self._last_numbers, number)
            layer = self.layers[position - 1] if position else None
            if runs and runs[-1][2] is layer:
                first = runs.pop()[0]
            runs.append((first, after, layer))
        return runs
