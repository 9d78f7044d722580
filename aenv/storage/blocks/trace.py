"""Finds the pages of a file that a guest touches, apart from those that the kernel reads ahead.

The kernel reads 128 KiB around each page fault, which makes a working set four times too large.
If that read fails, it asks again for each page when it is touched, and only such a failure counts.
"""

from aenv.storage.layers.runs import Run, RunSet
from aenv.storage.layers.working_set import MAX_BLOCKS, WorkingSet, coalesce


class Trace:
    def __init__(self) -> None:
        self._refused = RunSet()
        self._touched: list[Run] = []  # At most MAX_BLOCKS.

    def admits(self, start: int, end: int) -> bool:
        """Note a read, and return whether to answer it. No block is refused twice."""
        if len(self._touched) == MAX_BLOCKS:
            return True
        if end - start > 1 and self._refused.count_missing(start, end) == end - start:
            self._refused.add(start, end)
            return False
        self._touched.append((start, end))
        return True

    def runs(self) -> list[Run]:
        bounded = WorkingSet()
        bounded.add(coalesce(self._touched))
        return bounded.runs()
