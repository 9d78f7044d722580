"""Finds what a stopped process has written to its private mapping of a file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from aenv.config import MIB
from aenv.errors import VmmError

PAGE = 4096
COPY_SIZE = 4 * MIB

# The last byte of a page's entry in pagemap holds these flags. A written page is anonymous.
_PRESENT, _SWAPPED, _FILE = 0x80, 0x40, 0x20
_IS_PRIVATE = bytes(
    bool(flags & (_PRESENT | _SWAPPED)) and not flags & _FILE for flags in range(256)
)


def copy_private_pages(pid: int, ram: Path, ram_size: int, target: Path) -> None:
    """Copy each written page to its offset in `target`. `ram` is the path that the process sees."""
    with (
        Path(f"/proc/{pid}/pagemap").open("rb") as pagemap,
        Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory,
        open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as copy,
    ):
        for address, length, offset in _mappings(pid, ram, ram_size):
            pagemap.seek(address // PAGE * 8)
            private = pagemap.read(length // PAGE * 8)[7::8].translate(_IS_PRIVATE)
            for run in re.finditer(b"\x01{1,%d}" % (COPY_SIZE // PAGE), private):
                start, size = run.start() * PAGE, len(run[0]) * PAGE
                pages = os.pread(memory.fileno(), size, address + start)
                if os.pwrite(copy.fileno(), pages, offset + start) != size:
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
