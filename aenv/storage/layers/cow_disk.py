"""A writable disk: a stack under a private overlay."""

from contextlib import ExitStack
from pathlib import Path

import trio

from aenv.storage.layers.closer import Close, close_now
from aenv.storage.layers.overlay import Overlay
from aenv.storage.layers.parts import Part, Piece, file_part
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.stack import MAX_INLINE_RUNS, Layer, Stack
from aenv.storage.pins import Pinnable, Pins
from aenv.tasks import in_thread


class CowDisk(Pinnable):
    def __init__(self, stack: Stack, scratch: Path, close: Close = close_now) -> None:
        self.changing = trio.Lock()  # Held during a write in a thread, which a seal must not cut.
        self.size = stack.size
        self._stack = stack
        self._scratch = scratch
        self._close = close
        self.overlay: Overlay | None = None
        self._pins = Pins()

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._stack.layers

    @property
    def uncommitted(self) -> list[Overlay]:
        """Its overlay, and the earlier ones that are sealed and still on this node."""
        bodies = (*(layer.body for layer in self.layers), self.overlay)
        return [body for body in bodies if isinstance(body, Overlay)]

    def acquire(self, exits: ExitStack) -> None:
        exits.enter_context(self._pins).add(self._stack)

    def parts(self, start: int, end: int, *, wait: bool = True) -> list[Part]:
        if (overlay := self.overlay) is None:
            return self._stack.parts(start, end, wait=wait)
        parts: list[Part] = []
        for first, after, written in overlay.written.split(start, end):
            if written:
                parts.append(file_part(overlay, first, after, wait))
            else:
                parts += self._stack.parts(first, after, wait=wait)
        return parts

    def open_overlay(self) -> Overlay:
        """Return the overlay that takes writes. The first one after a seal gets a new one."""
        self.overlay = self.overlay or self._pins.add(Overlay(self._scratch, self._close))
        return self.overlay

    def write(self, start: int, content: Piece, *, to_memory: bool = False) -> Overlay:
        """Write blocks, which blocks but cannot fail, and return the overlay that has them."""
        (overlay := self.open_overlay()).write(start, content, to_memory=to_memory)
        return overlay

    def grow(self, size: int) -> None:
        """Add zeros at the end. Hold `changing` meanwhile."""
        self._stack = self._stack.push()
        self.size = self._stack.size = size
        self._pins.replace(self._stack, *filter(None, [self.overlay]))

    def seal(self) -> Stack:
        """Turn the overlay into a layer, without copying. Pin the result before the next write."""
        if self.overlay is not None:
            self._stack = self._stack.push(Layer(self.overlay))
            self._pins.replace(self._stack)
        self.overlay = None
        return self._stack

    async def seal_in_thread(self) -> Stack:
        """Like `seal`, but keep a large overlay off the event loop. Hold `changing` meanwhile."""
        if (overlay := self.overlay) is not None:
            with Pins() as pins:
                is_small = overlay.size <= MAX_INLINE_RUNS * BLOCK_SIZE
                layer = Layer(overlay) if is_small else await in_thread(Layer, overlay)
                self._stack, self.overlay = await self._stack.push_in_thread(pins, layer), None
                self._pins.replace(self._stack)
        return self._stack
