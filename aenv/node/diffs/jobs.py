"""What the node asks of a process that reads disks."""

from typing import NamedTuple

from aenv.storage.diff.options import Options

MAX_MEMORY = 2 << 30
MAX_CPU_SECONDS = 300


class Base(NamedTuple):
    """The disk to compare with."""

    path: str
    segments: tuple[int, ...]  # The descriptors of its index.
    changed: bytes  # As `StackFile.differences` gives them.


class IndexJob(NamedTuple):
    """Write the segment that completes a disk's index, which without a `base` is all of it."""

    path: str
    base: Base | None
    output: int  # A descriptor.


class DiffJob(NamedTuple):
    path: str
    base: Base
    output: str  # A path.
    since: str
    options: Options
