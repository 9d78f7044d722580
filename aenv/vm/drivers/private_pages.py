"""Finds what a stopped process has written to its private mapping of a file."""

import os
from pathlib import Path

from xxhash import xxh3_128_intdigest

from aenv.config import MIB
from aenv.errors import VmmError
from aenv.vm.drivers.guest_ram import PAGE, PRIVATE, GuestRam, Run

COPY_SIZE = 4 * MIB
# Every capture reads and hashes all private pages. Above this, it costs less to give them up.
MAX_REMEMBERED_SIZE = 32 * MIB


class PrivatePages:
    """The pages that one process has written. They stay private, so hashes tell what is new."""

    def __init__(self, ram: GuestRam) -> None:
        self._ram = ram
        self._hashes: dict[int, int] | None = None  # By offset, as of the last copy.

    @property
    def are_remembered(self) -> bool:
        """Whether the next copy will leave out the pages that have not changed since the last."""
        return self._hashes is not None

    def copy_changed(self, target: Path) -> None:
        """Copy each changed page to its offset in `target`."""
        # After a failure, `target` may hold anything, so the next copy must leave out nothing.
        before, self._hashes = self._hashes or {}, None
        runs, hashes = self._runs(), {}
        is_small = sum(end - start for start, end in runs) * PAGE <= MAX_REMEMBERED_SIZE
        with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as copy:
            for (page, _), content in zip(runs, self._ram.read(runs), strict=True):
                pages, offset = memoryview(content), page * PAGE
                first = 0  # Of the bytes that are neither written nor left out yet.
                for start in range(0, len(pages), PAGE) if is_small or before else ():
                    found = hashes[offset + start] = xxh3_128_intdigest(pages[start : start + PAGE])
                    if found == before.get(offset + start):
                        _write(copy.fileno(), pages[first:start], offset + first)
                        first = start + PAGE
                _write(copy.fileno(), pages[first:], offset + first)
        self._hashes = hashes if is_small else None

    def _runs(self) -> list[Run]:
        """List the private pages, and those that were private until the guest slept."""
        ram, states = self._ram, self._ram.states(with_code=False)
        for start, end, file, _ in ram.mappings() if ram.unsaved_files else ():
            if file in ram.unsaved_files and start < ram.pages:
                states[start:end] = bytes([PRIVATE]) * (end - start)
        return list(ram.private_runs(states, COPY_SIZE // PAGE))


def _write(descriptor: int, pages: memoryview, offset: int) -> None:
    if pages and os.pwrite(descriptor, pages, offset) != len(pages):
        raise VmmError("cannot copy the guest's changed pages: a copy fell short")
