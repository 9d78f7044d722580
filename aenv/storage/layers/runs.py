"""Sets of block numbers, kept as runs so that their size follows change, not capacity."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

BLOCK_SIZE = 4096

Run = tuple[int, int]  # The first block, and the one after the last.


class RunSet:
    def __init__(self, runs: Iterable[Run] = ()) -> None:
        self._edges: list[int] = []  # start, end, start, end, ...
        edges = self._edges
        for start, end in runs:
            if not edges or start > edges[-1]:
                edges += start, end
            elif start == edges[-1]:
                edges[-1] = end
            else:
                self.add(start, end)

    @classmethod
    def from_bytes(cls, encoded: bytes) -> "RunSet":
        runs = cls()
        runs._edges = array("Q", encoded).tolist()
        return runs

    def to_bytes(self) -> bytes:
        return array("Q", self._edges).tobytes()

    def add(self, start: int, end: int) -> None:
        left, right = bisect_left(self._edges, start), bisect_right(self._edges, end)
        self._edges[left:right] = [start] * (left % 2 == 0) + [end] * (right % 2 == 0)

    def split(self, start: int, end: int) -> Iterator[tuple[int, int, bool]]:
        """Cut a range into runs, each with whether it is in the set."""
        left, right = bisect_right(self._edges, start), bisect_left(self._edges, end)
        inside = left % 2 == 1
        for edge in [*self._edges[left:right], end]:
            yield start, edge, inside
            start, inside = edge, not inside

    def count_missing(self, start: int, end: int) -> int:
        """Count the blocks of a range that are not in the set."""
        left, right = bisect_right(self._edges, start), bisect_left(self._edges, end)
        edges = [start, *self._edges[left:right], end][left % 2 :]
        return sum(edges[1::2]) - sum(edges[:-1:2])

    def __iter__(self) -> Iterator[Run]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def count_runs(self) -> int:
        return len(self._edges) // 2

    @property
    def end(self) -> int:
        return self._edges[-1] if self._edges else 0

    def copy(self) -> "RunSet":
        other = RunSet()
        other._edges = self._edges.copy()
        return other

    def count_blocks(self) -> int:
        return sum(self._edges[1::2]) - sum(self._edges[::2])


def in_parts(runs: Iterable[Run], blocks: int, longest: int | None = None) -> Iterator[list[Run]]:
    """Cut runs into lists of exactly so many blocks, but for the last. `longest` bounds a run."""
    part, room = list[Run](), blocks
    for start, end in runs:
        while start < end:
            count = min(room, end - start, longest or blocks)
            part.append((start, start + count))
            start, room = start + count, room - count
            if not room:
                yield part
                part, room = [], blocks
    if part:
        yield part
