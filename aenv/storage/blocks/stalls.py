"""Decides which COW disks' guests must wait for room on the host's disk.

A write cannot be refused: the kernel told the guest long ago that it succeeded. Nor can its reply
be held for long, since all guests share the mount's limit on dirty pages. So the write is kept, in
memory if need be, and the node stops the guest.
"""

from collections import Counter
from collections.abc import Sequence

import trio

from aenv.config import MIB
from aenv.storage.blocks.files import Files
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.disk_budget import Usage
from aenv.storage.layers.disk_space import DiskSpace, next_measurement
from aenv.storage.layers.overlay import Write

# What a guest may write during a shortage before it stalls, so that one which only logs goes on.
MIN_ALLOWANCE, MAX_ALLOWANCE = 2 * MIB, 16 * MIB
MAX_IN_MEMORY = 256 * MIB  # For all guests together. Above it there is no allowance.
MAX_WRITE_THREADS = 32  # A disk uses one at a time.


class Stalls:
    def __init__(self, files: Files, space: DiskSpace) -> None:
        self._space = space
        self._files = files
        self._overdrawn = Counter[str]()  # What each disk has taken since it ran short.
        self._stalled: set[str] = set()
        self._stopped: set[str] = set()  # Those that the node has acted on.
        self._waiting = trio.lowlevel.ParkingLot()  # For any change.
        self._reported = Usage()
        # Until it is told, the node counts that as spare.
        space.on_cache_shrunk = self._waiting.unpark_all
        self._threads = trio.CapacityLimiter(MAX_WRITE_THREADS)

    async def write(self, name: str, disk: CowDisk, writes: Sequence[Write]) -> None:
        """Write to a disk that is pinned, and that nothing else changes meanwhile."""
        overlay, size = disk.open_overlay(), sum(len(content) for _, content in writes)
        before = overlay.size + overlay.memory_size
        await overlay.write_in_thread(writes, self._threads, to_memory=self._space.is_exhausted)
        self._space.record_write(overlay, size)
        if not self._space.is_ample and name not in self._stalled and self._is_short(disk):
            self._overdrawn[name] += min(size, overlay.size + overlay.memory_size - before)
            is_memory_full = self._space.budget.usage.in_memory > MAX_IN_MEMORY
            if self._overdrawn[name] > (0 if is_memory_full else self._allowance):
                self._stalled.add(name)
                self._waiting.unpark_all()

    def must_wait(self, name: str, disk: CowDisk) -> bool:
        """Whether the reply to a write must be held until `wait` returns."""
        is_behind = disk.overlay is not None and self._space.is_behind(disk.overlay)
        return is_behind or self.is_ahead_of_node(name)

    async def wait(self, name: str, disk: CowDisk) -> None:
        if disk.overlay:
            await self._space.catch_up(disk.overlay)
        await self.wait_for_node(name)

    def is_ahead_of_node(self, name: str) -> bool:
        """Whether the disk is stalled, and its guest may not have been stopped yet."""
        return name in self._stalled and name not in self._stopped

    async def wait_for_node(self, name: str) -> None:
        while self.is_ahead_of_node(name):
            await self._waiting.park()

    async def exchange(self, stopped: set[str]) -> set[str]:
        """Take the disks whose guests are stopped, and return those that should be.

        It returns soon if a disk is short or the usage has changed, and otherwise waits for that.
        """
        self._stopped = stopped
        self._waiting.unpark_all()
        while True:
            if self._stalled == stopped:
                with trio.move_on_at(next_measurement()):
                    await self._waiting.park()
            usage = self._space.refresh().usage
            if self._stalled != stopped or self._overdrawn or usage != self._reported:
                break
        self._reported = usage
        for name in list(self._overdrawn):
            disk = file.content if (file := self._files.by_name.get(name)) else None
            if not (isinstance(disk, CowDisk) and self._is_short(disk, self._allowance)):
                del self._overdrawn[name]
                self._stalled.discard(name)
        self._stopped = stopped & self._stalled
        return set(self._stalled)

    @property
    def _allowance(self) -> int:
        return min(max(self._space.budget.capacity.margin // 8, MIN_ALLOWANCE), MAX_ALLOWANCE)

    def _is_short(self, disk: CowDisk, wanted: int = 0) -> bool:
        """The more a disk holds, the sooner it runs short. So a neighbour can use the margin."""
        budget = self._space.budget
        spare, margin = budget.spare - wanted, budget.capacity.margin
        overlays = disk.uncommitted
        is_in_memory = any(overlay.memory_size for overlay in overlays)
        return is_in_memory or spare < min(margin, sum(overlay.size for overlay in overlays))
