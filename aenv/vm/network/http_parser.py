"""h11 for peers that are not trusted. No I/O.

Its patterns take quadratic time on a run of blanks, and each line costs far more than its bytes.
Only its buffer is told what is about to be parsed and what is a body, so the limits are there.
"""

import h11
from h11._receivebuffer import ReceiveBuffer, blank_line_regex

from aenv.config import KIB

MAX_BLANKS = 256  # In a row. Line ends count, since h11 joins folded lines.
MAX_CHUNK_LINE_SIZE = 4 * KIB  # There, the times for all its runs of blanks add up.

_BLANKS_TO_SPACES = bytes.maketrans(b"\t\r\n", b"   ")
_TOO_MANY_SPACES = b" " * (MAX_BLANKS + 1)


def new_parser(
    role: type[h11.CLIENT] | type[h11.SERVER], max_head_size: int, max_headers: int
) -> h11.Connection:
    """Make a connection that refuses a head, chunk line or trailer that is slow to parse."""
    parser = h11.Connection(role, max_head_size)
    parser._receive_buffer = _GuardedBuffer(max_headers)
    return parser


class _GuardedBuffer(ReceiveBuffer):
    def __init__(self, max_headers: int) -> None:
        super().__init__()
        self._max_headers = max_headers

    def maybe_extract_lines(self) -> list[bytearray] | None:
        """Take a head or a trailer, once it is whole."""
        data = self._data
        if data and not data.startswith((b"\n", b"\r\n")):
            end = blank_line_regex.search(data, self._multiple_lines_search)
            size = end.start() if end else len(data) - len(b"\n\r")  # That may begin its end.
            if data.count(b"\n", 0, size) > self._max_headers:
                raise h11.RemoteProtocolError("too many headers", error_status_hint=431)
            if end:
                _check_blanks(data[:size])
        return super().maybe_extract_lines()

    def maybe_extract_next_line(self) -> bytearray | None:
        """Take the line that begins a chunk, once it is whole."""
        if line := super().maybe_extract_next_line():
            if len(line) > MAX_CHUNK_LINE_SIZE:
                raise h11.RemoteProtocolError(f"a chunk's line is over {MAX_CHUNK_LINE_SIZE} bytes")
            _check_blanks(line)
        return line


def _check_blanks(text: bytearray) -> None:
    if len(text) > MAX_BLANKS and _TOO_MANY_SPACES in text.translate(_BLANKS_TO_SPACES):
        raise h11.RemoteProtocolError(f"over {MAX_BLANKS} blanks in a row")
