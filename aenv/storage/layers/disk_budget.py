"""How the home's file system is shared between the reserve, guests' writes and the cache."""

import os
from pathlib import Path
from typing import NamedTuple

from aenv.config import GIB, MIB

BASE_RESERVE = MAX_MARGIN = GIB
MAX_INODE_RESERVE = 4096


def is_on_disk_of(home: Path, store_location: str) -> bool:
    """Whether the store is a directory on the home's device. Neither need exist yet."""

    def device(path: Path) -> int:
        return next(each for each in (path, *path.parents) if os.path.exists(each)).stat().st_dev  # noqa: PTH110

    return "://" not in store_location and device(Path(store_location)) == device(home)


class Capacity(NamedTuple):
    """What a file system says of itself. One that has no limit on inodes says 0."""

    total: int
    free: int
    inodes: int = 0
    free_inodes: int = 0
    error: str | None = None

    @classmethod
    def of(cls, folder: Path) -> "Capacity":
        try:
            disk = os.statvfs(folder)
        except OSError as error:
            return cls(0, 0, error=error.strerror)
        total, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        if not total:  # It has no limit of its own, like a ramfs.
            total = free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        read_only = "Read-only file system" if disk.f_flag & os.ST_RDONLY else None
        return cls(total, free, disk.f_files, disk.f_favail, read_only)

    @property
    def margin(self) -> int:
        """The room above the reserve that a heavy writer must leave to its neighbours."""
        return min(self.total // 20, MAX_MARGIN)

    @property
    def inode_reserve(self) -> int:
        return min(self.inodes // 10, MAX_INODE_RESERVE)

    def reserve(self, setting: int | None, guest_memory: int = 0) -> int:
        """By default, enough to store the memory that guests have changed, up to a tenth."""
        return min(self.total // 10, BASE_RESERVE + guest_memory) if setting is None else setting


class Usage(NamedTuple):
    """What the block server holds."""

    uncommitted: int = 0  # Guests' writes.
    in_memory: int = 0  # Those of them that have yet to reach the disk.
    cache_bytes: int = 0  # Only if the cache is on the same file system.
    cache_files: int = 0
    error: str | None = None  # Why a write failed, until one succeeds.
    to_copy: int = 0  # What commits of those writes have yet to put on the same disk.


class DiskBudget(NamedTuple):
    capacity: Capacity
    usage: Usage
    reserve: int

    @property
    def spare(self) -> int:
        """The bytes that nothing has a claim to. The cache has none."""
        claimed = self.reserve + self.usage.to_copy + self.usage.in_memory
        return self.capacity.free + self.usage.cache_bytes - claimed

    @property
    def error(self) -> str | None:
        return self.capacity.error or self.usage.error

    def cache_limit(self, promised: int = 0) -> int:
        """How much the cache may hold, if `promised` bytes are about to be written."""
        capacity, usage = self.capacity, self.usage
        room = self.spare - promised - capacity.margin
        limit = max(room - capacity.margin, min(room, capacity.margin))
        if capacity.inodes and usage.cache_files:
            files = usage.cache_files + capacity.free_inodes - 2 * capacity.inode_reserve
            limit = min(limit, files * usage.cache_bytes // usage.cache_files)
        elif capacity.free_inodes < 2 * capacity.inode_reserve:
            return 0
        return max(0, limit)

    def shortage(self, wanted: int = 0) -> str | None:
        """Say why no new work can begin, which is known to need `wanted` bytes."""
        capacity, usage = self.capacity, self.usage
        if self.error:
            return f"the node's disk takes no writes: {self.error}"
        if self.spare - wanted < capacity.margin:
            return (
                f"the node is short of disk space: {(capacity.free + usage.cache_bytes) // MIB} "
                f"MiB is free, and it keeps {self.reserve // MIB} MiB (disk_reserve), "
                f"{capacity.margin // MIB} MiB for running sandboxes, and "
                f"{(usage.to_copy + wanted) // MIB} MiB for what it has yet to store"
            )
        if capacity.free_inodes + usage.cache_files < capacity.inode_reserve:
            return f"the node's disk is short of inodes: {capacity.free_inodes} are free"
        return None
