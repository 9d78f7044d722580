"""Keeps the block server's use of the home's file system within its budget."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import trio

from aenv.config import MIB
from aenv.storage.layers.disk_budget import Capacity, DiskBudget, Usage
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.overlay import WRITE_OUT_BLOCKS, Overlay
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.tasks import in_thread

MEASURE_INTERVAL = 0.5
MEASURES_PER_MARGIN = 16  # It also measures after writes of this part of the margin.
# Sooner than the kernel writes pages out by itself, and so before it could drop one that failed.
SYNC_INTERVAL = 15.0
# A failed sync takes all that was unsynced into memory. Above the limit, a writer waits for one.
SYNC_SIZE, MAX_UNSYNCED = 64 * MIB, 256 * MIB


def next_measurement() -> float:
    """Return when to look at the disk again. All who do so share one wake-up of the process."""
    return (trio.current_time() // MEASURE_INTERVAL + 1) * MEASURE_INTERVAL


class DiskSpace:
    """Measures the disk, shrinks the cache, and moves overlays' blocks from memory to the disk."""

    def __init__(
        self, cache: FrameCache, measure: Callable[[], Capacity], reserve: int | None = None
    ) -> None:
        self.holds_store = True  # Whether commits go to the same disk.
        self.on_cache_shrunk: Callable[[], object] = lambda: None
        self._sync_is_due = trio.Event()
        self._write_out_is_due = trio.Event()
        self._cache = cache
        self._measure = measure
        self._reserve = reserve
        self._overlays: set[Overlay] = set()
        self._promised = 0
        # These follow from the budget, and are kept because every write asks.
        self.is_exhausted = False  # Whether a write would take from the reserve.
        self.is_ample = True  # Whether no disk can be short.
        self._until_measure = 0  # In bytes written.
        self.budget = self.refresh()

    @classmethod
    def of(cls, folder: Path, cache: FrameCache, reserve: int | None = None) -> "DiskSpace":
        return cls(cache, partial(Capacity.of, folder), reserve)

    def refresh(self) -> DiskBudget:
        capacity, overlays = self._measure(), self._overlays
        usage = Usage(
            sum(overlay.size for overlay in overlays),
            sum(overlay.memory_size for overlay in overlays),
            *self._cache.reclaimable,
            next((overlay.error for overlay in overlays if overlay.error), None),
            sum(max(0, each.size - each.copied) for each in overlays) if self.holds_store else 0,
        )
        budget = self.budget = DiskBudget(capacity, usage, capacity.reserve(self._reserve))
        self.is_exhausted = capacity.free < budget.reserve
        self.is_ample = budget.spare >= capacity.margin and not (usage.in_memory or budget.error)
        if usage.in_memory or usage.error:
            self._write_out_is_due.set()
        self._until_measure = capacity.margin // MEASURES_PER_MARGIN
        self._cache.set_room(budget.cache_limit(self._promised))
        return budget

    def record_write(self, overlay: Overlay, size: int) -> None:
        if overlay not in self._overlays:
            self._overlays.add(overlay)
            overlay.on_release(partial(self._overlays.remove, overlay))
        self._until_measure -= size
        if overlay.unsynced_size > SYNC_SIZE:
            self._sync_is_due.set()
        is_news = overlay.error and not self.budget.error
        if is_news or self._until_measure < 0:
            self.refresh()

    def is_behind(self, overlay: Overlay) -> bool:
        """Whether its writer must wait for `catch_up`."""
        return overlay in self._overlays and overlay.unsynced_size > MAX_UNSYNCED

    async def catch_up(self, overlay: Overlay) -> None:
        if self.is_behind(overlay):
            await overlay.sync(above=MAX_UNSYNCED)

    def has_room(self, size: int) -> bool:
        """Whether that much could be written, twice over, without anyone going short."""
        return self.refresh().shortage(self._promised + 2 * size) is None

    @asynccontextmanager
    async def promise(self, size: int) -> AsyncIterator[None]:
        """Have the cache leave room for what the body writes."""
        self._promised += size
        try:
            await self._shrink_cache()
            yield
        finally:
            self._promised -= size

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._write_out_forever)
            nursery.start_soon(self._sync_forever)
            nursery.start_soon(self._sync_large_forever)
            while True:
                await self._shrink_cache()
                await trio.sleep_until(next_measurement())

    async def _shrink_cache(self) -> None:
        self.refresh()
        if self._cache.used > self._cache.limit:
            await in_thread(self._cache.shrink)
            self.refresh()
            self.on_cache_shrunk()

    async def _write_out_forever(self) -> None:
        while True:
            await self._write_out_is_due.wait()
            await trio.sleep_until(next_measurement())
            self._write_out_is_due = trio.Event()
            # The smallest first, which are those of the guests that did not fill the disk.
            waiting = [each for each in self._overlays if each.memory_size or each.error]
            for overlay in sorted(waiting, key=lambda each: each.memory_size):
                while self._can_write_out(overlay) and await overlay.write_out():
                    self.refresh()

    def _can_write_out(self, overlay: Overlay) -> bool:
        size = min(overlay.memory_size, WRITE_OUT_BLOCKS * BLOCK_SIZE)
        has_room = self.budget.capacity.free - size >= self.budget.reserve
        return overlay in self._overlays and bool(size or overlay.error) and has_room

    async def _sync_forever(self) -> None:
        while True:
            await trio.sleep(SYNC_INTERVAL)
            await self._sync_all(above=0)

    async def _sync_large_forever(self) -> None:
        while True:
            await self._sync_is_due.wait()
            self._sync_is_due = trio.Event()
            await self._sync_all(above=SYNC_SIZE)

    async def _sync_all(self, above: int) -> None:
        for overlay in list(self._overlays):
            if overlay in self._overlays and overlay.unsynced_size > above:
                await overlay.sync(above=above)
