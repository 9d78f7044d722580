"""Reads an untrusted tar stream from a guest, in the plain form that busybox writes.

`tarfile` parses each header. Left to read the stream, it would hold a long name of any size in
memory, expand sparse files, and take a stream that is cut short for a whole one.
"""

import os
import tarfile
from collections.abc import Iterator

from aenv.errors import GuestError

MAX_NAME = 4096
MAX_ENTRIES = 1_000_000
MAX_TRAILER = 1 << 20

_LONG = {tarfile.GNUTYPE_LONGNAME: "name", tarfile.GNUTYPE_LONGLINK: "linkname"}
_PLAIN = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE)
_SPECIAL = (tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE)


def invalid_archive(reason: str) -> GuestError:
    return GuestError(f"refused the archive that was sent: {reason}")


class TarStream:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._pending = memoryview(b"")

    def entries(self) -> Iterator[tarfile.TarInfo]:
        """Yield each entry. A regular file's `content` must be consumed before the next."""
        for _ in range(MAX_ENTRIES + 1):
            if (entry := self._next_entry()) is None:
                return self._drain()
            yield entry
        raise invalid_archive(f"it has over {MAX_ENTRIES:,} entries")

    def content(self, size: int) -> Iterator[memoryview]:
        yield from self._take(size)
        b"".join(self._take(-size % tarfile.BLOCKSIZE))

    def _next_entry(self) -> tarfile.TarInfo | None:
        long: dict[str, str] = {}
        while any(block := b"".join(self._take(tarfile.BLOCKSIZE))):
            try:
                entry = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            except (tarfile.HeaderError, ValueError):
                raise invalid_archive("a header is malformed") from None
            field = _LONG.get(entry.type)
            if field and field not in long and 0 < entry.size <= MAX_NAME:
                long[field] = os.fsdecode(b"".join(self.content(entry.size)).partition(b"\0")[0])
                continue
            if field:
                raise invalid_archive(f"a name is over {MAX_NAME} bytes, or given twice")
            if entry.type not in _PLAIN + _SPECIAL:
                raise invalid_archive(f"it has an entry of the unknown type {entry.type!r}")
            if entry.size < 0 or (entry.size and not entry.isreg()):
                raise invalid_archive("an entry has an impossible size")
            entry.name = long.get("name", entry.name)
            entry.linkname = long.get("linkname", entry.linkname)
            return entry
        return None

    def _take(self, count: int) -> Iterator[memoryview]:
        while count:
            while not self._pending:
                if (chunk := next(self._chunks, None)) is None:
                    raise invalid_archive("it is cut short")
                self._pending = memoryview(chunk)
            piece, self._pending = self._pending[:count], self._pending[count:]
            count -= len(piece)
            yield piece

    def _drain(self) -> None:
        """Read to the very end, where the sender may still report a failure."""
        size = 0
        for chunk in self._chunks:
            if (size := size + len(chunk)) > MAX_TRAILER:
                raise invalid_archive("it goes on after its end")
