"""Writes the hunks of a unified diff, at a cost that no content can raise past a bound."""

from collections.abc import Iterable, Iterator
from difflib import Match, SequenceMatcher
from io import BytesIO
from itertools import accumulate, takewhile

CONTEXT_LINES = 3
# The search for common lines may take so many steps for one file, and for a whole patch.
MAX_FILE_STEPS, MAX_STEPS = 10_000_000, 100_000_000


class HunkWriter:
    def __init__(self) -> None:
        self._steps = MAX_STEPS

    def write(self, old: bytes, new: bytes) -> Iterator[bytes]:
        before, after = BytesIO(old).readlines(), BytesIO(new).readlines()
        matcher = _BoundedMatcher(before, after, allowed := min(self._steps, MAX_FILE_STEPS))
        for hunk in matcher.get_grouped_opcodes(CONTEXT_LINES):
            (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = hunk[0], hunk[-1]
            yield b"@@ -%s +%s @@\n" % (_range(old_start, old_end), _range(new_start, new_end))
            for operation, old_start, old_end, new_start, new_end in hunk:
                if operation == "equal":
                    yield _marked(b" ", before[old_start:old_end])
                else:
                    yield _marked(b"-", before[old_start:old_end])
                    yield _marked(b"+", after[new_start:new_end])
        self._steps -= allowed - matcher.steps


class _BoundedMatcher(SequenceMatcher[bytes]):
    """Once its steps are used up, it matches only the lines at the two ends of a range.

    The hunks are then longer than they need be, and as right.
    """

    b2j: dict[bytes, list[int]]

    def __init__(self, old: list[bytes], new: list[bytes], steps: int) -> None:
        super().__init__(None, old, new)
        self.steps = steps
        self._old, self._new = old, new
        self._costs = list(accumulate((1 + len(self.b2j.get(x, ())) for x in old), initial=0))

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        assert ahi is not None and bhi is not None
        if (cost := self._costs[ahi] - self._costs[alo]) <= self.steps:
            self.steps -= cost
            if (match := super().find_longest_match(alo, ahi, blo, bhi)).size:
                return match
        if size := self._count_equal(range(alo, ahi), range(blo, bhi)):
            return Match(alo, blo, size)
        size = self._count_equal(reversed(range(alo, ahi)), reversed(range(blo, bhi)))
        return Match(ahi - size, bhi - size, size)

    def _count_equal(self, old: Iterable[int], new: Iterable[int]) -> int:
        are_equal = (self._old[i] == self._new[j] for i, j in zip(old, new, strict=False))
        return sum(takewhile(bool, are_equal))


def _range(start: int, end: int) -> bytes:
    count = end - start
    return b"%d" % end if count == 1 else b"%d,%d" % (start + bool(count), count)


def _marked(mark: bytes, lines: list[bytes]) -> bytes:
    text = mark.join([b"", *lines])
    return text + b"\n\\ No newline at end of file\n" if text and text[-1:] != b"\n" else text
