"""The blocks of a file that a restore is likely to want, in the order in which to load them."""

from collections.abc import Iterable

from aenv.config import MIB
from aenv.storage.layers.runs import BLOCK_SIZE, Run, RunSet

MAX_BLOCKS = 64 * MIB // BLOCK_SIZE
MAX_RUNS = 4096
# Deduplication is put off until it is needed, so that it never adds to a guest's stall.
MAX_PENDING = 64
MAX_GAP = 8  # Blocks that nobody wants, and that cost less to load than another request.


class WorkingSet:
    """A bounded list of distinct blocks. Once it is full, later ones are ignored."""

    def __init__(self) -> None:
        self._runs: list[Run] = []
        self._seen = RunSet()
        self._capacity = MAX_BLOCKS
        self._pending: list[Iterable[Run]] = []

    def add(self, runs: Iterable[Run]) -> None:
        """Append runs. They are read later, perhaps more than once, and must not change."""
        if self._capacity:
            self._pending.append(runs)
            if len(self._pending) > MAX_PENDING:
                self._deduplicate()

    def copy(self) -> "WorkingSet":
        other = WorkingSet()
        other._runs, other._seen = self._runs.copy(), self._seen.copy()
        other._capacity, other._pending = self._capacity, self._pending.copy()
        return other

    def runs(self) -> list[Run]:
        self._deduplicate()
        return self._runs.copy()

    def _deduplicate(self) -> None:
        pending, self._pending = self._pending, []
        for runs in pending:
            for start, end in runs:
                for first, after, is_known in self._seen.split(start, end):
                    if not self._capacity:
                        return
                    if not is_known:
                        self._append(first, min(after, first + self._capacity))

    def _append(self, start: int, end: int) -> None:
        self._seen.add(start, end)
        self._capacity -= end - start
        if self._runs and self._runs[-1][1] == start:
            start = self._runs.pop()[0]
        self._runs.append((start, end))
        if len(self._runs) == MAX_RUNS:
            self._capacity = 0


def coalesce(runs: list[Run]) -> list[Run]:
    """Join runs that are near, so that they take fewer reads. Each keeps its earliest place."""
    joined: list[list[int]] = []
    for start, end, place in sorted((*run, place) for place, run in enumerate(runs)):
        if joined and start <= (last := joined[-1])[2] + MAX_GAP:
            last[0], last[2] = min(last[0], place), max(last[2], end)
        else:
            joined.append([place, start, end])
    return [(start, end) for _, start, end in sorted(joined)]


def clamp(runs: Iterable[Run], size: int) -> list[Run]:
    """Cut untrusted runs down to those that lie in a file of this size."""
    blocks = size // BLOCK_SIZE
    inside = ((max(start, 0), min(end, blocks)) for start, end in runs)
    return [(start, end) for start, end in inside if start < end][:MAX_RUNS]
