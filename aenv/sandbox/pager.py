"""Decides which files one VMM maps its guest's RAM from, so that it is shared or on disk."""

import logging
import os
import re
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby, pairwise
from pathlib import Path
from typing import IO, NamedTuple

import trio

from aenv.config import MIB
from aenv.errors import AenvError, Busy, Unavailable, VmmError
from aenv.sandbox.disk_pressure import DiskPressure
from aenv.storage.blocks import page_cache
from aenv.storage.blocks.client import StackFile
from aenv.storage.layers.page_file import checksums_of
from aenv.storage.layers.runs import in_parts
from aenv.storage.pins import Pinnable, Pins
from aenv.tasks import in_thread
from aenv.vm.drivers.base import Resident, Vm
from aenv.vm.drivers.guest_ram import ABSENT, CLEAN, PAGE, PRIVATE, GuestRam, Mapping, Run

FILE_PAGES = 32 * MIB // PAGE  # So many are in memory twice, until their file is synced.
BATCH_PAGES = 8 * MIB // PAGE  # The guest stands still while so many are compared and remapped.
COPY_PAGES = MIB // PAGE
# A page file of which the guest needs less than this, or than half, is rewritten with the next.
MIN_LIVE_PAGES = MIB // PAGE
MIN_WRITTEN_PAGES = 4 * MIB // PAGE  # An idle guest's kernel writes about so many again at once.
# Linux allows a process 65,530 mappings by default, and the VMM needs its own.
MAX_MAPPINGS = 40_000
MAX_EXTRA_RUNS = 4096  # Into which a guest's writes may cut those of one sleep.

_NOT_PRIVATE = re.compile(b"[^\\x%02x]+" % PRIVATE)

log = logging.getLogger(__name__)


class MemoryUse(NamedTuple):
    """Where one guest's memory is, in bytes."""

    private: int = 0  # In the host's RAM for it alone, with its VMM's own.
    shared: int = 0  # In the page cache, for all that map the same.
    asleep: int = 0  # Only on the host's disk.
    returned: int = 0  # The part of `private` that is in the page cache.


class _MappedStack(Pinnable):
    """A stack that one VMM maps, and counts it as doing so while pinned."""

    def __init__(self, file: StackFile) -> None:
        self.file = file

    def acquire(self, exits: ExitStack) -> None:
        exits.enter_context(Pins(self.file))
        self.file.mapped_by.add(self)
        exits.callback(self.file.mapped_by.remove, self)


class Pager:
    """Calls that change the mapping must not overlap each other, or a capture."""

    def __init__(self, vm: Vm, ram: StackFile, pins: Pins) -> None:
        self.stack = ram  # The VMM maps its layers, wherever it maps no page file.
        # Whether the guest itself made it. If not, new guests may want its pages.
        self.is_stack_own = False
        self.template_file: str | None = None  # That of its lowest layer, once it is restored.
        self._vm = vm
        self._measured = Resident(0, 0), 0, 0
        self._pins = pins
        self._stacks = [_MappedStack(ram)]  # More, if a move to the last has failed halfway.
        self._page_files: dict[str, StackFile] = {}
        self._own_layers: list[str] = []  # Those that no other stack had when it last slept.
        self._of_ram: set[str] = set()  # The page files that a capture would need.
        self._uncaptured: set[str] = set()  # Those of them that are newer than the last.
        self._waited_for_released = 0.0
        self._extra_runs = 0
        self._pin_files()

    @property
    def files(self) -> list[StackFile]:
        return [*(each.file for each in self._stacks), *self._page_files.values()]

    @property
    def use(self) -> MemoryUse:
        """As last measured, if what the VMM has gained since has come back from disk."""
        now, (then, returned, asleep) = self._vm.resident, self._measured
        back = min(asleep, max(0, sum(now) - sum(then)))
        returned = min(returned + back, max(0, returned + now.of_files - then.of_files))
        shared = max(0, now.of_files - returned)
        return MemoryUse(now.anonymous + returned, shared, asleep - back, returned)

    @property
    def disk_bytes(self) -> int:
        return sum(file.size for file in self._page_files.values())

    @property
    def guest_bytes(self) -> int:
        """The part of `disk_bytes` that is RAM, and not an emulator's code."""
        return sum(self._page_files[name].size for name in self._of_ram)

    @property
    def uncaptured_bytes(self) -> int:
        """At most so much of what is on disk is in no snapshot."""
        return sum(self._page_files[name].size for name in self._uncaptured)

    async def share_layers(self) -> None:
        """Map each page of a loaded VMM from its layer's file, as all other guests do."""
        layout = await self.stack.layout()
        self.template_file = layout.lowest
        if len(layout.files) > 1:
            with _unshared_on_failure():
                await self._vm.remap(self._paths(layout.files), layout.extents)

    async def move_to(self, captured: StackFile) -> None:
        """Give up every private page, and map a capture. The guest must not have run since."""
        if not self._vm.ram.is_numbered_as_saved:
            return
        self._stacks.append(_MappedStack(captured))
        self._pin_files()
        with _unshared_on_failure():
            layout = await captured.layout()
            await self._vm.remap(self._paths(layout.files), layout.extents, keep_private=False)
            self.stack, self.is_stack_own, self._own_layers = captured, True, []
            del self._stacks[:-1]
            self._pin_files()
            if self._page_files:
                await self._release_unmapped()
            await self.measure()

    async def count_uncaptured(self) -> int:
        """Return `uncaptured_bytes` less the pages that the guest has since overwritten."""
        return sum(map(_count_pages, (await self._find_uncaptured()).values())) * PAGE

    async def page_in(self) -> None:
        """Read back what a capture will copy, so that the guest need not stand still for that."""
        for name, runs in (await self._find_uncaptured()).items():
            with suppress(OSError):  # The capture will meet any real trouble.
                (path,) = self._paths([name])
                await in_thread(page_cache.load, path, runs, abandon_on_cancel=True)

    def record_capture(self) -> None:
        self._uncaptured.clear()

    async def page_out(self, disk: DiskPressure) -> int:
        """Move the guest's own pages to disk as it runs on. Returns how many bytes that wrote."""
        written = self._extra_runs = 0
        if self._page_files:  # A sleep that was cut short may have left one.
            await self._release_unmapped()
        for runs in await in_thread(self._plan, abandon_on_cancel=True):
            with disk.room_for_sleep(size := _count_pages(runs) * PAGE) as folder:
                await self._move_to_new_file(runs, folder)
            written += size
        await self._drop_own_pages()
        return written

    async def measure(self) -> None:
        """Make `use` exact. This reads the VMM's page tables, which takes some milliseconds."""
        own = {*self._page_files, *self._own_layers}
        counts = await in_thread(_count_states, self._vm.ram, own) if own else (0, 0)
        self._measured = self._vm.resident, *counts

    async def waited(self) -> float:
        """The seconds in which reads of its page files have waited for the disk."""
        files, released = list(self._page_files.values()), self._waited_for_released
        return released + (await self.stack.client.waited(*files) if files else 0)

    async def _find_uncaptured(self) -> dict[str, list[Run]]:
        if names := set(self._uncaptured):
            with suppress(AenvError, OSError):  # It has ended, which the capture will report.
                return await in_thread(_live_runs, self._vm.ram, names, abandon_on_cancel=True)
        return {}

    def _plan(self) -> list[list[Run]]:
        """Choose the pages of each new file: private ones, and the last in use of older files."""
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
        runs = list(ram.private_runs(states, FILE_PAGES))
        # Anonymous memory lies between files' mappings, and each run may split one in three.
        gaps = sum(low.end < high.start for low, high in pairwise(mappings))
        if len(runs) > (room := max(0, MAX_MAPPINGS - len(mappings) - gaps) // 2):
            runs = sorted(sorted(runs, key=lambda run: run[0] - run[1])[:room])
        kinds = groupby(runs, key=lambda run: run[0] < ram.pages)  # A capture needs only RAM.
        return [part for _, same in kinds for part in in_parts(same, FILE_PAGES)]

    async def _move_to_new_file(self, runs: list[Run], folder: Path) -> None:
        file = await in_thread(lambda: tempfile.TemporaryFile(dir=folder, buffering=0))  # noqa: SIM115
        try:
            checksums = await in_thread(_write_pages, file, self._vm.ram, runs)
            with Pins() as pins:
                size = _count_pages(runs) * PAGE
                opened = await self.stack.client.open_pages(file, size, checksums, pins)
                self._page_files[name := opened.path.name] = opened
                if runs[0][0] < self._vm.ram.pages:
                    self._of_ram.add(name)
                    self._uncaptured.add(name)
                self._pin_files()
            await self._map_page_file(opened.path, file, runs)
        finally:
            with trio.CancelScope(shield=True):
                await in_thread(_drop_and_close, file)

    async def _map_page_file(self, path: Path, file: IO[bytes], runs: list[Run]) -> None:
        """A page that the guest has written since its copy differs from that, and stays."""
        place = 0
        for batch in in_parts(runs, BATCH_PAGES):
            size, extents = _count_pages(batch) * PAGE, array("I")
            expected = await in_thread(os.pread, file.fileno(), size, place * PAGE)
            if len(expected) != size:
                raise Unavailable("the node's disk has lost a part of what was written")
            for start, end in batch:
                extents.extend((start, end, 0, place))
                place += end - start
            made = await self._vm.remap([path], extents.tobytes(), expected=expected)
            self._extra_runs += max(0, made - len(batch))
            if self._extra_runs > MAX_EXTRA_RUNS:
                raise Busy("it is writing all over its memory")

    async def _drop_own_pages(self) -> None:
        """Drop the clean pages that no other guest maps. The kernel keeps those that are mapped."""
        mappings = await self._release_unmapped()
        is_alone = self.is_stack_own and len(self.stack.mapped_by) == 1
        self._own_layers = await self.stack.own_layers() if is_alone else []
        own = [*self._page_files, *self._own_layers]
        states = await in_thread(self._vm.ram.states, abandon_on_cancel=True)
        if extents := _extents_with_clean_pages(mappings, states, set(own)):
            await self._vm.remap([], extents)
        for path in self._paths(own):
            await in_thread(page_cache.drop, path, abandon_on_cancel=True)

    async def _release_unmapped(self) -> list[Mapping]:
        """Even under private pages a file is needed: the balloon makes them its pages again."""
        mappings = await in_thread(self._vm.ram.mappings, abandon_on_cancel=True)
        if unmapped := self._page_files.keys() - {each.file for each in mappings}:
            files = (self._page_files[name] for name in unmapped)
            self._waited_for_released += await self.stack.client.waited(*files)
            self._page_files = {k: v for k, v in self._page_files.items() if k not in unmapped}
            self._of_ram -= unmapped
            self._uncaptured -= unmapped
            self._pin_files()
        return mappings

    def _pin_files(self) -> None:
        if self._pins.is_closed:
            raise VmmError("the guest has ended")
        self._pins.replace(*self._stacks, *self._page_files.values())
        self._vm.ram.unsaved_files = set(self._page_files)

    def _paths(self, names: Iterable[str]) -> list[Path]:
        return [self.stack.client.mount / name for name in names]


@contextmanager
def _unshared_on_failure() -> Iterator[None]:
    try:
        yield
    except (AenvError, OSError) as error:
        log.warning("a guest shares less of its memory than it could: %s", error)


def _count_pages(runs: list[Run]) -> int:
    return sum(end - start for start, end in runs)


def _write_pages(file: IO[bytes], ram: GuestRam, runs: list[Run]) -> bytes:
    """Copy pages to the disk, and return their checksums."""
    checksums = array("Q")
    for part in in_parts(runs, COPY_PAGES):
        rest = memoryview(content := b"".join(ram.read(part)))
        checksums.extend(checksums_of(content))
        while rest:
            rest = rest[file.write(rest) :]
    os.fdatasync(file.fileno())
    return checksums.tobytes()


def _drop_and_close(file: IO[bytes]) -> None:
    with file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _extents_with_clean_pages(mappings: list[Mapping], states: bytearray, files: set[str]) -> bytes:
    extents = array("I")
    for start, end, name, _ in mappings:
        if name in files and states.find(CLEAN, start, end) >= 0:
            extents.extend((start, end, 0, start))
    return extents.tobytes()


def _live_runs(ram: GuestRam, files: set[str]) -> dict[str, list[Run]]:
    """For each of these files, list its own pages that are mapped and not overwritten."""
    states, found = ram.states(with_code=False), defaultdict[str, list[Run]](list)
    for start, end, name, place in ram.mappings():
        for run in _NOT_PRIVATE.finditer(states, start, end) if name in files else ():
            found[name].append((place + run.start() - start, place + run.end() - start))
    return found


def _count_states(ram: GuestRam, files: set[str]) -> tuple[int, int]:
    """Of the bytes that are mapped from these files, count those in RAM and those not."""
    states = ram.states()
    own = b"".join(states[x.start : x.end] for x in ram.mappings() if x.file in files)
    return own.count(CLEAN) * PAGE, own.count(ABSENT) * PAGE
