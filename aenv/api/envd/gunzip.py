"""Decompresses gzip in steps of bounded size, however much the input expands. No I/O."""

import zlib
from collections.abc import Iterator

from aenv.errors import InvalidRequest

MAX_STEP_SIZE = 256 << 10

_GZIP_FORMAT = zlib.MAX_WBITS | 16


class Gunzip:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_FORMAT)

    def expand(self, data: bytes) -> Iterator[bytes]:
        """Decompress the next input. Some of the yielded pieces may be empty."""
        piece = b""
        while data or (len(piece) == MAX_STEP_SIZE and not self._member.eof):
            if self._member.eof:  # gzip files may be joined end to end
                self._member = zlib.decompressobj(_GZIP_FORMAT)
            try:
                piece = self._member.decompress(data, MAX_STEP_SIZE)
            except zlib.error as error:
                raise InvalidRequest(f"the body is not valid gzip: {error}") from None
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            yield piece

    def check_complete(self) -> None:
        if not self._member.eof:
            raise InvalidRequest("the gzip body is cut short")
