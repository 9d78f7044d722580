"""The blocks of a file that a restore is likely to want, in the order in which to load them."""

from collections.abc import Iterable

from aenv.config import MIB
from aenv.storage.layers.runs import BLOCK_SIZE, Run, RunSet

MAX_BLOCKS = 64 * MIB // BLOCK_SIZE
MAX_RUNS = 4096
# Sorting out what is new waits until it is needed, so that it never adds to a guest's stall.
MAX_UNSORTED = 64


class WorkingSet:
    """Keeps what came first. Each block is in it once."""

    def __init__(self) -> None:
        self._runs: list[Run] = []
        self._seen = RunSet()
        self._room = MAX_BLOCKS
        self._unsorted: list[Iterable[Run]] = []

    def add(self, runs: Iterable[Run]) -> None:
        """The runs are read later, perhaps more than once, and must not change."""
        if self._room:
            self._unsorted.append(runs)
            if len(self._unsorted) > MAX_UNSORTED:
                self._sort_out()

    def copy(self) -> "WorkingSet":
        other = WorkingSet()
        other._runs, other._seen = self._runs.copy(), self._seen.copy()
        other._room, other._unsorted = self._room, self._unsorted.copy()
        return other

    def runs(self) -> list[Run]:
        self._sort_out()
        return self._runs.copy()

    def _sort_out(self) -> None:
        unsorted, self._unsorted = self._unsorted, []
        for runs in unsorted:
            for start, end in runs:
                for first, after, is_known in self._seen.split(start, end):
                    if not self._room:
                        return
                    if not is_known:
                        self._append(first, min(after, first + self._room))

    def _append(self, start: int, end: int) -> None:
        self._seen.add(start, end)
        self._room -= end - start
        if self._runs and self._runs[-1][1] == start:
            start = self._runs.pop()[0]
        self._runs.append((start, end))
        if len(self._runs) == MAX_RUNS:
            self._room = 0


def clamp(runs: Iterable[Run], size: int) -> list[Run]:
    """What is of use, in a file of this size, of runs that may be anything."""
    blocks = size // BLOCK_SIZE
    inside = ((max(start, 0), min(end, blocks)) for start, end in runs)
    return [(start, end) for start, end in inside if start < end][:MAX_RUNS]
