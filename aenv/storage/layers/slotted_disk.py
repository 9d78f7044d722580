"""A drive that shows several COW disks, each at the start of a slot, and zeros between them."""

from contextlib import ExitStack

from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.parts import Part, zeros
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.stack import Layer
from aenv.storage.pins import Pinnable, Pins


class SlottedDisk(Pinnable):
    def __init__(self, size: int, slot_size: int) -> None:
        self.size = size
        self._slot_blocks = slot_size // BLOCK_SIZE
        self._slots: dict[int, tuple[str, CowDisk]] = {}  # With the names of their own files.
        self._pins = Pins()

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(layer for _, disk in self._slots.values() for layer in disk.layers)

    def acquire(self, exits: ExitStack) -> None:
        exits.enter_context(self._pins)

    def bind(self, slot: int, name: str, disk: CowDisk) -> None:
        """Fill a slot that has never been read, since the kernel would keep its zeros."""
        assert slot not in self._slots
        self._slots[slot] = name, self._pins.add(disk)

    def locate(self, start: int, end: int) -> tuple[str, int] | None:
        """Name the disk that has all of these blocks, if one does, and the first of them in it."""
        slot, first = divmod(start, self._slot_blocks)
        name, disk = self._slots.get(slot, ("", None))
        return (name, first) if disk and first + end - start <= disk.size // BLOCK_SIZE else None

    def parts(self, start: int, end: int, *, wait: bool = True) -> list[Part]:
        parts: list[Part] = []
        while start < end:
            slot, first = divmod(start, self._slot_blocks)
            after = min(first + end - start, self._slot_blocks)
            _, disk = self._slots.get(slot, ("", None))
            if disk and first < (limit := disk.size // BLOCK_SIZE):
                parts += disk.parts(first, after := min(after, limit), wait=wait)
            else:
                parts.append(zeros((after - first) * BLOCK_SIZE))
            start += after - first
        return parts
