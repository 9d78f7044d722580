"""Reads an untrusted tar archive as it arrives, in bounded memory.

`tarfile` parses each entry's headers from a window of the stream. Given the stream itself, it would
need a thread, and would hold a header of any size.
"""

import io
import tarfile

from aenv.config import KIB, MIB
from aenv.errors import InvalidRequest
from aenv.template.images.unpacker.headers import StrictEntry
from aenv.vm.guest.transfers import Read

MAX_HEADERS_SIZE = 32 * KIB  # Of one entry. Two of the longest paths fit several times.
MAX_TRAILER_SIZE = 16 * MIB

_END = bytes(tarfile.BLOCKSIZE)


class TarReader:
    def __init__(self, read: Read) -> None:
        self._read = read
        self._buffer = bytearray()
        self._unread = self._padding = 0

    async def next_entry(self) -> tarfile.TarInfo | None:
        """Return the next entry. What is left of the last one's content is skipped."""
        while await self.read():
            pass
        while len(self._buffer) < self._padding + MAX_HEADERS_SIZE and await self._receive():
            pass
        del self._buffer[: self._padding]
        if len(self._buffer) < tarfile.BLOCKSIZE:
            raise _cut_short()
        if self._buffer.startswith(_END):
            await self._check_trailer()
            return None
        entry = _parse(bytes(self._buffer[:MAX_HEADERS_SIZE]))
        del self._buffer[: entry.offset_data]
        self._unread = entry.size if entry.isreg() else 0
        self._padding = -self._unread % tarfile.BLOCKSIZE
        return entry

    async def read(self) -> bytes:
        """Return the next chunk of the last entry's content, or no bytes at its end."""
        if self._unread and not self._buffer and not await self._receive():
            raise _cut_short()
        chunk = bytes(self._buffer[: self._unread])
        del self._buffer[: len(chunk)]
        self._unread -= len(chunk)
        return chunk

    async def _receive(self) -> bool:
        self._buffer += (chunk := await self._read())
        return bool(chunk)

    async def _check_trailer(self) -> None:
        """Read to the body's end, so that no entry after a block of zeros is silently lost."""
        size = 0
        while self._buffer or await self._receive():
            size += len(self._buffer)
            if self._buffer.strip(b"\0") or size > MAX_TRAILER_SIZE:
                raise InvalidRequest("the archive goes on after its end")
            self._buffer.clear()


def _parse(window: bytes) -> tarfile.TarInfo:
    try:
        archive = tarfile.TarFile(fileobj=io.BytesIO(window), tarinfo=StrictEntry, encoding="utf-8")
    except tarfile.TarError as error:
        raise InvalidRequest(
            f"this is not a plain tar archive, or a header is damaged or over {MAX_HEADERS_SIZE} "
            f"bytes: {error}"
        ) from None
    if (entry := archive.next()) is None:
        raise _cut_short()
    if entry.issparse():
        raise InvalidRequest(f"the archive's file {entry.name[:200]!r} is sparse; pack it in full")
    return entry


def _cut_short() -> InvalidRequest:
    return InvalidRequest("the archive is cut short")
