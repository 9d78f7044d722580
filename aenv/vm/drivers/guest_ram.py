"""A guest's RAM as its VMM maps it, seen through /proc. Every method blocks."""

import mmap
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from aenv.errors import VmmError

PAGE = 4096
# What a page is. A written one is anonymous, and so private; a clean one is the page cache's.
ABSENT, PRIVATE, CLEAN = 0, 1, 2

# The last byte of a page's entry in pagemap holds these flags.
_PRESENT, _SWAPPED, _FILE = 0x80, 0x40, 0x20
_STATE_OF_FLAGS = bytes(
    (CLEAN if flags & _FILE else PRIVATE) if flags & (_PRESENT | _SWAPPED) else ABSENT
    for flags in range(256)
)
_MAPPING = re.compile(r"^(\w+)-(\w+) rw(.)p (\w+) \S+ \d+ *(.*?)(?: \(deleted\))?$", re.MULTILINE)
_SCANNED_AT_ONCE = 1 << 17
_GLIBC_ARENA = 64 << 20  # The most that one takes, and its alignment.

Run = tuple[int, int]  # The first page, and the one after the last.


class Region(NamedTuple):
    """Pages that are adjacent in the VMM too."""

    address: int
    start: int
    end: int
    access: int = mmap.PROT_READ | mmap.PROT_WRITE


class Mapping(NamedTuple):
    start: int
    end: int
    file: str  # Its name, without the folder.
    place: int  # The page of that file which is mapped at `start`.


class _Map(NamedTuple):
    low: int
    high: int
    offset: int
    path: str
    is_executable: bool


class GuestRam:
    """Pages from the number `pages` on are no RAM, but code that an emulator has translated.

    That is as large as an idle guest's own memory, and can sleep with it.
    """

    def __init__(self, pid: int, file: Path | None, region_sizes: Sequence[int]) -> None:
        """`file` is the path that the VMM sees. Without one, the RAM began as anonymous memory."""
        self.pages = sum(region_sizes) // PAGE
        # Mapped files whose pages may be in no snapshot.
        self.unsaved_files: set[str] = set()
        self._pid, self._file = pid, file
        self._bounds = list(pairwise(accumulate((x // PAGE for x in region_sizes), initial=0)))
        self._regions: list[Region] = []

    @property
    def is_numbered_as_saved(self) -> bool:
        """Whether page numbers are sure to be those of a snapshot, and no mere names."""
        return self._file is not None

    @property
    def regions(self) -> list[Region]:
        """Found at the first use, which must come before any part is mapped from another file."""
        if not self._regions:
            maps = self._maps()
            found = self._find_by_file(maps) if self._file else self._find_by_size(maps)
            if len(found) != len(self._bounds):
                raise VmmError("cannot find the guest's RAM in its VMM")
            for low, high, *_ in (x for x in maps if x.is_executable and not x.path):
                start, access = found[-1].end, found[-1].access | mmap.PROT_EXEC
                found.append(Region(low, start, start + (high - low) // PAGE, access))
            self._regions = found
        return self._regions

    def states(self, *, with_code: bool = True) -> bytearray:
        """Return ABSENT, PRIVATE or CLEAN for each page."""
        states = bytearray()
        with open(f"/proc/{self._pid}/pagemap", "rb", buffering=0) as pagemap:
            for address, start, end, _ in self.regions[: None if with_code else len(self._bounds)]:
                for done in range(0, end - start, _SCANNED_AT_ONCE):
                    size = 8 * min(_SCANNED_AT_ONCE, end - start - done)
                    entries = os.pread(pagemap.fileno(), size, 8 * (address // PAGE + done))
                    if len(entries) != size:
                        raise VmmError("the VMM ended as its pages were read")
                    states += entries[7::8].translate(_STATE_OF_FLAGS)
        return states

    def mappings(self) -> list[Mapping]:
        """List the runs that are mapped from files, in order."""
        regions, found = self.regions, []
        maps = [each for each in self._maps() if each.path]
        for address, start, end, _ in regions:
            limit = address + (end - start) * PAGE
            for at in range(bisect_right(maps, address, key=itemgetter(1)), len(maps)):
                low, high, offset, path, _ = maps[at]
                if low >= limit:
                    break
                first = max(start, start + (low - address) // PAGE)
                after = min(end, start + (high - address) // PAGE)
                place = (offset + max(0, address - low)) // PAGE
                found.append(Mapping(first, after, path.rpartition("/")[2], place))
        return found

    def read(self, runs: Iterable[Run]) -> Iterator[bytes]:
        """Yield each run's bytes. None may span two regions, and `private_runs` do not."""
        with open(f"/proc/{self._pid}/mem", "rb", buffering=0) as memory:
            for start, end in runs:
                region = next(each for each in self.regions if start < each.end)
                address, size = region.address + (start - region.start) * PAGE, (end - start) * PAGE
                if len(pages := os.pread(memory.fileno(), size, address)) != size:
                    raise VmmError("cannot read the guest's pages")
                yield pages

    def private_runs(self, states: bytearray, longest: int) -> Iterator[Run]:
        pattern = re.compile(b"\\x%02x\\x%02x{0,%d}" % (PRIVATE, PRIVATE, longest - 1))
        for _, start, end, _ in self.regions:
            yield from (run.span() for run in pattern.finditer(states, start, end))

    def _maps(self) -> list[_Map]:
        found = _MAPPING.findall(Path(f"/proc/{self._pid}/maps").read_text())
        return [
            _Map(int(low, 16), int(high, 16), int(at, 16), path, mode == "x")
            for low, high, mode, at, path in found
        ]

    def _find_by_file(self, maps: list[_Map]) -> list[Region]:
        """Any piece of a region tells where it is. The balloon may have replaced the others."""
        pieces = [(x.low, x.offset // PAGE) for x in maps if x.path == str(self._file)]
        regions = []
        for start, end in self._bounds:
            addresses = {low - (page - start) * PAGE for low, page in pieces if start <= page < end}
            regions += [Region(x, start, end) for x in addresses if len(addresses) == 1]
        return regions

    def _find_by_size(self, maps: list[_Map]) -> list[Region]:
        """The kernel shows adjacent regions as one mapping."""
        if len(whole := _addresses_of_size(maps, self.pages)) == 1:
            return [Region(whole[0] + start * PAGE, start, end) for start, end in self._bounds]
        regions = []
        for start, end in self._bounds:
            found = _addresses_of_size(maps, end - start)
            regions += [Region(low, start, end) for low in found if len(found) == 1]
        return regions


def _addresses_of_size(maps: list[_Map], pages: int) -> list[int]:
    """Find anonymous mappings of this size. An arena just above one shows as a part of it."""
    ends = ((x, x.low + pages * PAGE) for x in maps if not x.path)
    return [
        x.low
        for x, end in ends
        if end == x.high or (end % _GLIBC_ARENA == 0 and end < x.high < end + _GLIBC_ARENA)
    ]
