"""Finds what a stopped process has written to its private mapping of a file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_128_intdigest

from aenv.config import MIB
from aenv.errors import VmmError

PAGE = 4096
COPY_SIZE = 4 * MIB
# Every capture reads and hashes all private pages. Above this, a new process costs less.
MAX_REMEMBERED_SIZE = 32 * MIB

# The last byte of a page's entry in pagemap holds these flags. A written page is anonymous.
_PRESENT, _SWAPPED, _FILE = 0x80, 0x40, 0x20
_IS_PRIVATE = bytes(
    bool(flags & (_PRESENT | _SWAPPED)) and not flags & _FILE for flags in range(256)
)
_RUN = re.compile(b"\x01\x01{0,%d}" % (COPY_SIZE // PAGE - 1))


class PrivatePages:
    """The pages that one process has written. They stay private, so hashes tell what is new."""

    def __init__(self, pid: int, ram: Path, ram_size: int) -> None:
        """`ram` is the path that the process sees."""
        self._pid, self._ram, self._ram_size = pid, ram, ram_size
        self._mappings: list[tuple[int, int, int]] = []
        self._hashes: dict[int, int] | None = None  # By offset, as of the last copy.

    @property
    def are_remembered(self) -> bool:
        """Whether the next copy will leave out the pages that have not changed since the last."""
        return self._hashes is not None

    def copy_changed(self, target: Path) -> None:
        """Copy each changed page to its offset in `target`."""
        # After a failure, `target` may hold anything, so the next copy must leave out nothing.
        before, self._hashes = self._hashes or {}, None
        runs, hashes = list(self._runs()), {}
        is_small = sum(size for _, size, _ in runs) <= MAX_REMEMBERED_SIZE
        with (
            open(f"/proc/{self._pid}/mem", "rb", buffering=0) as memory,
            open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as copy,
        ):
            for address, size, offset in runs:
                pages = memoryview(os.pread(memory.fileno(), size, address))
                if len(pages) != size:
                    raise VmmError("cannot read the guest's changed pages")
                first = 0  # Of the bytes that are neither written nor left out yet.
                for start in range(0, size, PAGE) if is_small or before else ():
                    found = hashes[offset + start] = xxh3_128_intdigest(pages[start : start + PAGE])
                    if found == before.get(offset + start):
                        _write(copy.fileno(), pages[first:start], offset + first)
                        first = start + PAGE
                _write(copy.fileno(), pages[first:], offset + first)
        self._hashes = hashes if is_small else None

    def _runs(self) -> Iterator[tuple[int, int, int]]:
        """Yield the address, size and file offset of each run of private pages."""
        self._mappings = self._mappings or list(_mappings(self._pid, self._ram, self._ram_size))
        with open(f"/proc/{self._pid}/pagemap", "rb") as pagemap:
            for address, length, offset in self._mappings:
                pagemap.seek(address // PAGE * 8)
                entries = pagemap.read(length // PAGE * 8)
                if len(entries) != length // PAGE * 8:
                    raise VmmError("the VMM ended as its pages were read")
                for run in _RUN.finditer(entries[7::8].translate(_IS_PRIVATE)):
                    start, end = run.start() * PAGE, run.end() * PAGE
                    yield address + start, end - start, offset + start


def _write(descriptor: int, pages: memoryview, offset: int) -> None:
    if pages and os.pwrite(descriptor, pages, offset) != len(pages):
        raise VmmError("cannot copy the guest's changed pages: a copy fell short")


def _mappings(pid: int, ram: Path, ram_size: int) -> Iterator[tuple[int, int, int]]:
    """Yield the address, length and file offset of each mapping of the guest's RAM."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    name = re.escape(str(ram))
    found = re.findall(rf"^(\w+)-(\w+) ...p (\w+) \S+ \d+ +{name}$", maps, re.MULTILINE)
    if sum(int(end, 16) - int(start, 16) for start, end, _ in found) != ram_size:
        raise VmmError("the VMM does not map the whole of the guest's RAM")
    for start, end, offset in found:
        yield int(start, 16), int(end, 16) - int(start, 16), int(offset, 16)
