"""Decides which files one VMM maps its guest's RAM from, so that it is shared or on disk."""

import logging
import os
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

import trio

from aenv.config import MIB
from aenv.errors import AenvError, Busy, VmmError
from aenv.sandbox.disk_pressure import DiskPressure
from aenv.storage.blocks import page_cache
from aenv.storage.blocks.client import StackFile
from aenv.storage.layers.page_file import checksums_of
from aenv.storage.pins import Pins
from aenv.tasks import in_thread
from aenv.vm.drivers.base import Vm
from aenv.vm.drivers.guest_ram import ABSENT, CLEAN, PAGE, PRIVATE, GuestRam, Mapping, Run

BATCH_PAGES = 8 * MIB // PAGE  # The guest stands still while so many are compared and remapped.
BATCHES_PER_FILE = 32
BATCHES_PER_SYNC = 4  # Until then the pages are in memory twice.
# A page file of which the guest maps less than this, or than half, is rewritten with the next.
MIN_LIVE_PAGES = 16 * MIB // PAGE
MIN_WRITTEN_PAGES = 4 * MIB // PAGE  # An idle guest's kernel writes about so many again at once.
MAX_MAPPINGS = 40_000  # Linux allows a process 65,530 by default, and the VMM needs its own.

log = logging.getLogger(__name__)


class MemoryUse(NamedTuple):
    """Where one guest's memory is, in bytes."""

    private: int = 0  # In the host's RAM for it alone, with its VMM's own.
    shared: int = 0  # In the page cache, for all that map the same.
    asleep: int = 0  # Only on the host's disk.


class Pager:
    """Calls that change the mapping must not overlap each other, or a capture."""

    def __init__(self, vm: Vm, ram: StackFile, pins: Pins) -> None:
        self.stack = ram  # The VMM maps its layers, wherever it maps no page file.
        self.returned_bytes = 0  # The part of its private memory that is in the page cache.
        self.asleep_bytes = 0
        self._vm = vm
        self._pins = pins
        self._stacks = [ram]  # More than one, if a move to the last has failed halfway.
        self._page_files: dict[str, StackFile] = {}
        self._own_layers: list[str] = []  # Those that no other stack had when it last slept.
        self._uncaptured: set[str] = set()
        self._waited_for_released = 0.0
        self._pin_files()

    @property
    def files(self) -> list[StackFile]:
        return [*self._stacks, *self._page_files.values()]

    @property
    def use(self) -> MemoryUse:
        (anonymous, of_files), returned = self._vm.resident, self.returned_bytes
        return MemoryUse(anonymous + returned, max(0, of_files - returned), self.asleep_bytes)

    @property
    def has_own_files(self) -> bool:
        return bool(self._page_files or self._own_layers)

    @property
    def disk_bytes(self) -> int:
        return sum(file.size for file in self._page_files.values())

    @property
    def uncaptured_bytes(self) -> int:
        """At most so much of what is on disk is in no snapshot."""
        return sum(self._page_files[name].size for name in self._uncaptured)

    async def share_layers(self) -> None:
        """Map each page of a loaded VMM from its layer's file, as all other guests do."""
        layout = await self.stack.layout()
        if len(layout.files) > 1:
            with _unshared_on_failure():
                await self._vm.remap(self._paths(layout.files), layout.extents)

    async def move_to(self, captured: StackFile) -> None:
        """Give up every private page, and map a capture. The guest must not have run since."""
        if not self._vm.ram.is_numbered_as_saved:
            return
        self._stacks.append(captured)
        self._pin_files()
        with _unshared_on_failure():
            layout = await captured.layout()
            await self._vm.remap(self._paths(layout.files), layout.extents, keep_private=False)
            self.stack, self._stacks, self._own_layers = captured, [captured], []
            await self._release(list(self._page_files))
            self.returned_bytes = self.asleep_bytes = 0

    async def page_in(self) -> None:
        """Read back what a capture will copy, so that the guest need not stand still for that."""
        for name in list(self._uncaptured):
            with suppress(OSError):  # The capture will meet any real trouble.
                path = self._page_files[name].path
                await in_thread(page_cache.load, path, abandon_on_cancel=True)

    def record_capture(self) -> None:
        self._uncaptured.clear()

    async def page_out(self, disk: DiskPressure) -> int:
        """Move the guest's own pages to disk as it runs on. Returns how many bytes that wrote."""
        batches = await in_thread(self._plan, abandon_on_cancel=True)
        written = 0
        for first in range(0, len(batches), BATCHES_PER_FILE):
            part = batches[first : first + BATCHES_PER_FILE]
            size = sum(map(_count_pages, part)) * PAGE
            with disk.room_for_sleep(size) as folder:
                await self._move_to_new_file(part, folder)
            written += size
        await self._drop_own_pages()
        return written

    async def measure(self) -> None:
        """Update `use`. This reads the VMM's page tables, which takes some milliseconds."""
        own = {*self._page_files, *self._own_layers}
        counts = await in_thread(_count_states, self._vm.ram, own) if own else (0, 0)
        self.returned_bytes, self.asleep_bytes = counts

    async def waited(self) -> float:
        """The seconds for which the guest's pages have been on their way back from disk."""
        files = list(self._page_files.values())
        return self._waited_for_released + await self.stack.client.waited(*files)

    def _plan(self) -> list[list[Run]]:
        """Choose the pages to write: private ones, and the last in use of older page files."""
        ram = self._vm.ram
        states, mappings = ram.states(), ram.mappings()
        if states.count(PRIVATE) < MIN_WRITTEN_PAGES:
            return []
        files, live = self._page_files.copy(), Counter[str]()
        for start, end, name, _ in mappings:
            live[name] += end - start - states.count(PRIVATE, start, end)
        for start, end, name, _ in mappings:
            if name in files and live[name] < max(MIN_LIVE_PAGES, files[name].size // PAGE // 2):
                states[start:end] = bytes([PRIVATE]) * (end - start)
        runs = list(ram.runs_of(states, PRIVATE, BATCH_PAGES))
        # Each run may split a mapping in three.
        if len(runs) > (room := max(0, MAX_MAPPINGS - len(mappings)) // 2):
            runs = sorted(sorted(runs, key=lambda run: run[0] - run[1])[:room])
        return list(_in_batches(runs))

    async def _move_to_new_file(self, batches: list[list[Run]], folder: Path) -> None:
        file = await in_thread(lambda: tempfile.TemporaryFile(dir=folder, buffering=0))  # noqa: SIM115
        try:
            checksums = array("Q")
            for number, batch in enumerate(batches, 1):
                must_sync = number % BATCHES_PER_SYNC == 0 or number == len(batches)
                checksums += await in_thread(_append, file, self._vm.ram, batch, must_sync)
            with Pins() as pins:
                size = sum(map(_count_pages, batches)) * PAGE
                opened = await self.stack.client.open_pages(file, size, checksums.tobytes(), pins)
                self._page_files[name := opened.path.name] = opened
                self._uncaptured.add(name)
                self._pin_files()
            await self._map_page_file(opened.path, file, batches)
        finally:
            with trio.CancelScope(shield=True):
                await in_thread(_drop_and_close, file)

    async def _map_page_file(self, path: Path, file: IO[bytes], batches: list[list[Run]]) -> None:
        """A page that the guest has written since its copy differs from that, and stays."""
        place, room = 0, MAX_MAPPINGS // 4
        for batch in batches:
            size, extents = _count_pages(batch) * PAGE, array("I")
            expected = await in_thread(os.pread, file.fileno(), size, place * PAGE)
            if len(expected) != size:
                raise Busy("the node's disk has lost a part of what was written")
            for start, end in batch:
                extents.extend((start, end, 0, place))
                place += end - start
            made = await self._vm.remap([path], extents.tobytes(), expected=expected)
            if (room := room - (made - len(batch))) < 0:
                return  # It has written all over its runs, so it is far from idle.

    async def _drop_own_pages(self) -> None:
        """Drop the clean pages that no other guest maps. The kernel keeps those that are mapped."""
        self._own_layers = await self.stack.own_layers()
        own = [*self._page_files, *self._own_layers]
        mappings = await in_thread(self._vm.ram.mappings, abandon_on_cancel=True)
        mapped = {each.file for each in mappings}
        await self._release([name for name in self._page_files if name not in mapped])
        own = [name for name in own if name in mapped]
        states = await in_thread(self._vm.ram.states, abandon_on_cancel=True)
        for name in own:
            (path,) = self._paths([name])
            if extents := _extents_with_clean_pages(mappings, states, name):
                await self._vm.remap([path], extents)
            await in_thread(page_cache.drop, path, abandon_on_cancel=True)

    async def _release(self, names: list[str]) -> None:
        if files := [self._page_files[name] for name in names]:
            self._waited_for_released += await self.stack.client.waited(*files)
        for name in names:
            del self._page_files[name]
            self._uncaptured.discard(name)
        self._pin_files()

    def _pin_files(self) -> None:
        if self._pins.is_closed:
            raise VmmError("the guest has ended")
        self._pins.replace(*self.files)
        self._vm.ram.unsaved_files = set(self._page_files)

    def _paths(self, names: Iterable[str]) -> list[Path]:
        return [self.stack.client.mount / name for name in names]


@contextmanager
def _unshared_on_failure() -> Iterator[None]:
    try:
        yield
    except AenvError as error:
        log.warning("a guest shares less of its memory than it could: %s", error)


def _count_pages(runs: list[Run]) -> int:
    return sum(end - start for start, end in runs)


def _in_batches(runs: list[Run]) -> Iterator[list[Run]]:
    """Cut runs into lists of exactly BATCH_PAGES, but for the last."""
    batch, room = list[Run](), BATCH_PAGES
    for start, end in runs:
        while start < end:
            count = min(room, end - start)
            batch.append((start, start + count))
            start, room = start + count, room - count
            if not room:
                yield batch
                batch, room = [], BATCH_PAGES
    if batch:
        yield batch


def _append(file: IO[bytes], ram: GuestRam, runs: list[Run], must_sync: bool) -> "array[int]":
    """Copy pages to the end of the file, and return their checksums."""
    rest = memoryview(content := b"".join(ram.read(runs)))
    while rest:
        rest = rest[file.write(rest) :]
    if must_sync:
        os.fdatasync(file.fileno())
    return array("Q", checksums_of(content))


def _drop_and_close(file: IO[bytes]) -> None:
    with file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _extents_with_clean_pages(mappings: list[Mapping], states: bytearray, name: str) -> bytes:
    chosen = (x for x in mappings if x.file == name and states.find(CLEAN, x.start, x.end) >= 0)
    return array(
        "I", chain.from_iterable((x.start, x.end, 0, x.file_start) for x in chosen)
    ).tobytes()


def _count_states(ram: GuestRam, files: set[str]) -> tuple[int, int]:
    """Of the bytes that are mapped from these files, count those in RAM and those not."""
    states = ram.states()
    own = b"".join(states[start:end] for start, end, name, _ in ram.mappings() if name in files)
    return own.count(CLEAN) * PAGE, own.count(ABSENT) * PAGE
