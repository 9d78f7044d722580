"""Makes an idle guest drop its page cache, so that the balloon can return that RAM."""

from contextlib import suppress

import trio

from aenv.config import MIB
from aenv.errors import AenvError
from aenv.sandbox.event_log import Sample
from aenv.sandbox.idleness import IDLE_BELOW_CPUS
from aenv.sandbox.machine import Machine

DROP_TIMEOUT = 30.0
MIN_GROWTH = 16 * MIB


class Reclaim:
    """Decides when one guest's page cache is worth dropping.

    The cache that a guest began with is shared with its siblings. Dropping that only makes the
    guest read it again, into private pages. So this waits until the VMM has moved enough bytes for
    at least half of the cache to be the guest's own.
    """

    def __init__(self) -> None:
        self._idle_since: float | None = None
        self._moved_before = 0

    async def consider(self, machine: Machine, sample: Sample, idle_for: float) -> None:
        if self.is_due(sample, machine.bytes_moved, idle_for):
            with trio.move_on_after(DROP_TIMEOUT), suppress(AenvError):
                await machine.guest.drop_page_cache()

    def is_due(self, sample: Sample, moved: int, idle_for: float) -> bool:
        """`moved` is how many bytes the VMM has read and written in its life."""
        if sample.cpu_percent / 100 * sample.cpus >= IDLE_BELOW_CPUS:
            self._idle_since = None
            return False
        if self._idle_since is None:
            self._idle_since = sample.time
        if moved < self._moved_before:  # It is another VMM.
            self._moved_before = 0
        has_grown = moved - self._moved_before >= max(MIN_GROWTH, sample.memory_cached / 2)
        if is_due := has_grown and sample.time - self._idle_since >= idle_for:
            self._moved_before = moved
        return is_due
