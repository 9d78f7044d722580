"""What a history keeps of one command: excerpts of its text and output, and its end. No I/O."""

import time
from typing import Any, Literal, Self

from aenv.config import KIB
from aenv.sandbox.masking import Values, mask

MAX_TEXT_SIZE = 64 * KIB
EXCERPT_SIZE = 2 * KIB  # Of a stream's head, and of its tail.
MAX_MIDDLE_SIZE = 16 * KIB  # What lies between is dropped in batches.

Outcome = Literal["running", "exited", "signaled", "timeout", "unknown"]
Stream = Literal["stdout", "stderr"]


class Excerpt:
    """The head and the tail of a stream, with margins in which to find values."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._kept = EXCERPT_SIZE + max(map(len, values), default=0)
        self._bytes = bytearray()  # All of a short stream, and both ends of a long one.
        self._cut = 0

    def feed(self, data: bytes) -> None:
        self._bytes += data
        if (middle := len(self._bytes) - 2 * self._kept) > MAX_MIDDLE_SIZE:
            del self._bytes[self._kept : -self._kept]
            self._cut += middle

    def result(self) -> tuple[bytes, bytes, int, int]:
        """Return the head, the tail, the size of the stream, and how much of it is omitted."""
        text, size = bytes(self._bytes), len(self._bytes) + self._cut
        omitted = max(0, size - 2 * EXCERPT_SIZE)
        head = mask(text, self._values, 0, EXCERPT_SIZE if omitted else size)
        tail = mask(text, self._values, len(text) - EXCERPT_SIZE, len(text)) if omitted else b""
        return (
            (b"", b"", size, size) if head is None or tail is None else (head, tail, size, omitted)
        )


class CommandRecord:
    def __init__(self, values: Values) -> None:
        self.index = -1  # Of its entry.
        self.began = time.time()
        self.missed_output = False  # Whether it ran for a while without a reader.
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
        is_whole = self.has_ended and self._streams is not None and not self.missed_output
        return {"index": self.index, **streams, **self._end, "saw_all_output": is_whole}
