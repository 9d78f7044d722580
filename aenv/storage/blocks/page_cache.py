"""Controls the page cache of the block server's files, from the node. Every call blocks.

The server must not do this itself. If it were killed while one of its threads waited for a page,
that thread would wait for ever, and keep the mount alive.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from aenv.config import KIB
from aenv.storage.blocks import SPECULATIVE
from aenv.storage.layers.runs import BLOCK_SIZE, Run, RunSet

# The kernel cuts one piece of advice down to the mount's read-ahead. That is at least 128 KiB, and
# twice as much for a sequential reader.
ADVICE_BLOCKS = 256 * KIB // BLOCK_SIZE


def flush(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fdatasync(descriptor)


def fill(path: Path, runs: Iterable[Run]) -> None:
    """Start to read the pages that are absent, and wait for none."""
    with _opened(path, SPECULATIVE) as descriptor:
        _advise_need(descriptor, runs)


def load(path: Path, runs: Sequence[Run]) -> None:
    """Read the pages that are absent, and wait for the last."""
    with _opened(path) as descriptor:
        _advise_need(descriptor, runs)
        os.pread(descriptor, 1, (runs[-1][1] - 1) * BLOCK_SIZE)


def drop(path: Path) -> None:
    """The kernel drops only pages that are clean, so no write can be lost."""
    with _opened(path) as descriptor:
        os.fdatasync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def drop_all_but(path: Path, kept: Iterable[Run]) -> None:
    """The kernel also keeps the pages that a process maps."""
    with _opened(path) as descriptor:
        for start, end, is_kept in RunSet(kept).split(
            0, os.fstat(descriptor).st_size // BLOCK_SIZE
        ):
            if start < end and not is_kept:
                length = (end - start) * BLOCK_SIZE
                os.posix_fadvise(descriptor, start * BLOCK_SIZE, length, os.POSIX_FADV_DONTNEED)


def _advise_need(descriptor: int, runs: Iterable[Run]) -> None:
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
    for start, end in runs:
        for first in range(start, end, ADVICE_BLOCKS):
            length = min(ADVICE_BLOCKS, end - first) * BLOCK_SIZE
            os.posix_fadvise(descriptor, first * BLOCK_SIZE, length, os.POSIX_FADV_WILLNEED)


@contextmanager
def _opened(path: Path, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
