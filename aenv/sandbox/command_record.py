"""What a history keeps of one command: excerpts of its text and output, and its end. No I/O."""

import time
from collections.abc import Mapping
from typing import Any, Literal, Self

from aenv.config import KIB

MAX_TEXT_SIZE = 64 * KIB
EXCERPT_SIZE = 2 * KIB  # Of a stream's head, and of its tail.
# A shorter value, such as `1` or `false`, would match all over the output.
MIN_VALUE_SIZE = 6

Outcome = Literal["running", "exited", "signaled", "timeout", "unknown"]
Stream = Literal["stdout", "stderr"]
Values = Mapping[bytes, str]
"""Text that must not be recorded, and the name of the variable that holds each."""


def values_of(variables: Mapping[str, str]) -> dict[bytes, str]:
    """Go by lines, since a terminal or a filter may come between them."""
    return {
        line: name
        for name, value in variables.items()
        for line in map(bytes.strip, encode(value).splitlines())
        if len(line) >= MIN_VALUE_SIZE
    }


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def mask(text: bytes, values: Values, start: int, end: int) -> bytes:
    """Return `text[start:end]` with `${NAME}` for each value, even for one that the cut divides."""
    found = []
    for value, name in values.items():
        at = text.find(value, max(0, start - len(value) + 1))
        while 0 <= at < end:
            found.append((at, -len(value), name))
            at = text.find(value, at + 1)
    pieces: list[bytes] = []
    for at, minus_size, name in sorted(found):  # The longest first, of those at one place.
        if at >= start or (not pieces and at - minus_size > start):
            pieces += text[start:at], b"${%b}" % encode(name[:100])
        start = max(start, at - minus_size)
    return b"".join([*pieces, text[start:end]])


class Excerpt:
    """The head and the tail of a stream, with margins in which to find values."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._kept = 2 * EXCERPT_SIZE + max(map(len, values), default=0)
        self._head = self._tail = b""
        self._size = 0

    def feed(self, data: bytes) -> None:
        if len(self._head) < self._kept:
            self._head += data[: self._kept - len(self._head)]
        self._tail = (self._tail + data[-self._kept :])[-self._kept :]
        self._size += len(data)

    def result(self) -> tuple[bytes, bytes, int, int]:
        """Return the head, the tail, the size of the stream, and how much of it is omitted."""
        head, tail, omitted = self._head, self._tail, self._size - 2 * EXCERPT_SIZE
        if omitted <= 0:
            return mask(head, self._values, 0, len(head)), b"", self._size, 0
        head = mask(head, self._values, 0, EXCERPT_SIZE)
        tail = mask(tail, self._values, len(tail) - EXCERPT_SIZE, len(tail))
        return head, tail, self._size, omitted


class CommandRecord:
    def __init__(self, values: Values) -> None:
        self.index = -1  # Of its entry.
        self.began = time.time()
        self._values = values
        self._streams: dict[str, Excerpt] | None = {}
        self._end: dict[str, object] = {}

    @classmethod
    def of_end(cls, index: int, began: float) -> Self:
        """Make one that keeps no output, since the values of its variables are no longer known."""
        record = cls({})
        record.index, record.began, record._streams = index, began, None
        return record

    @property
    def has_ended(self) -> bool:
        return bool(self._end)

    def add_output(self, stream: Stream, data: bytes) -> None:
        if self._streams is not None:
            if stream not in self._streams:
                self._streams[stream] = Excerpt(self._values)
            self._streams[stream].feed(data)

    def end(self, outcome: Outcome, exit_code: int) -> None:
        duration = max(0.0, time.time() - self.began)
        self._end = {"outcome": outcome, "exit_code": exit_code, "duration": duration}

    def results(self) -> dict[str, Any]:
        """Return the fields that complete its entry."""
        streams = {name: excerpt.result() for name, excerpt in (self._streams or {}).items()}
        return {"index": self.index, **streams, **self._end}
