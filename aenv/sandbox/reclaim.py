"""When to have an idle guest drop its page cache, so that the balloon can return that RAM."""

from contextlib import suppress

import trio

from aenv.config import MIB
from aenv.errors import AenvError
from aenv.sandbox.event_log import Sample
from aenv.sandbox.machine import Machine

DROP_LIMIT = 30.0
IDLE_BELOW_CPUS = 0.1
LEAST_WORTH_IT = 16 * MIB


class Reclaim:
    """The cache that a guest began with is shared with its siblings, and costs nothing.

    To drop that only makes the guest read it again, into pages of its own. So this waits until the
    VMM has moved enough bytes for at least half of the cache to be the guest's own.
    """

    def __init__(self) -> None:
        self._idle_since: float | None = None
        self._moved_before = 0

    async def consider(self, machine: Machine, sample: Sample, patience: float) -> None:
        if self.is_due(sample, machine.bytes_moved, patience):
            with trio.move_on_after(DROP_LIMIT), suppress(AenvError):
                await machine.guest.drop_page_cache()

    def is_due(self, sample: Sample, moved: int, patience: float) -> bool:
        """`moved` is how many bytes the VMM has read and written in its life."""
        if sample.cpu_percent / 100 * sample.cpus >= IDLE_BELOW_CPUS:
            self._idle_since = None
            return False
        if self._idle_since is None:
            self._idle_since = sample.time
        if moved < self._moved_before:  # It is another VMM.
            self._moved_before = 0
        has_grown = moved - self._moved_before >= max(LEAST_WORTH_IT, sample.memory_cached / 2)
        if is_due := has_grown and sample.time - self._idle_since >= patience:
            self._moved_before = moved
        return is_due
