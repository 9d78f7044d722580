"""A layer's entries, from a pipe: decompressed, bounded, and checked against their digest."""

import gzip
import hashlib
import io
import os
import select
import tarfile
import time
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import zstandard

from aenv.errors import InvalidRequest, TooLarge
from aenv.template.images.unpacker.headers import StrictEntry
from aenv.template.images.unpacker.request import Interrupted

MAX_ENTRIES = 4_000_000
STALL_TIMEOUT = 120
REPORT_INTERVAL = 0.5
CHUNK_SIZE = 64 << 10

_MALFORMED = tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError


class Layer:
    def __init__(self, pipe: int, max_size: int, on_progress: Callable[[int], None]) -> None:
        self._blob = io.BufferedReader(_Pipe(pipe, max_size, on_progress), CHUNK_SIZE)
        self._max_size = max_size
        self._size = 0
        self._digest = hashlib.sha256()
        self._tar = _decompressed(self._blob)

    def entries(self, diff_id: str) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
        """Yield the entries. The digest is checked last, so keep nothing unless this finishes."""
        try:
            yield from self._parse()
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"it is damaged, or not a tar archive: {error}") from None
        while self.read(CHUNK_SIZE):
            pass
        if (found := f"sha256:{self._digest.hexdigest()}") != diff_id:
            raise InvalidRequest(f"it is damaged: its digest is {found}, and should be {diff_id}")

    def read(self, size: int) -> bytes:
        try:
            chunk = self._tar.read(size)
        except _MALFORMED as error:
            raise InvalidRequest(f"it is damaged: {error}") from None
        self._digest.update(chunk)
        self._size += len(chunk)
        _check_size(self._size, self._max_size)
        return chunk

    def _parse(self) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
        stream: Any = self  # In this mode tarfile only calls `read`.
        with tarfile.open(
            fileobj=stream, mode="r|", bufsize=CHUNK_SIZE, tarinfo=StrictEntry, encoding="utf-8"
        ) as archive:
            for _ in range(MAX_ENTRIES + 1):
                if (entry := archive.next()) is None:
                    return
                archive.members.clear()  # type: ignore[attr-defined]
                yield entry, archive.extractfile(entry) if entry.isreg() else None
        raise TooLarge(f"it has over {MAX_ENTRIES} entries")


class _Pipe(io.RawIOBase):
    def __init__(self, pipe: int, max_size: int, on_progress: Callable[[int], None]) -> None:
        self._pipe = pipe
        self._max_size = max_size
        self._on_progress = on_progress
        self._size = 0
        self._reported_at = time.monotonic()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not select.select([self._pipe], [], [], STALL_TIMEOUT)[0]:
            raise Interrupted(f"its download stood still for {STALL_TIMEOUT} s")
        count = os.readv(self._pipe, [buffer])
        self._size += count
        _check_size(self._size, self._max_size)
        if time.monotonic() - self._reported_at > REPORT_INTERVAL:
            self._reported_at = time.monotonic()
            self._on_progress(self._size)
        return count


def _decompressed(blob: "io.BufferedReader[_Pipe]") -> IO[bytes] | gzip.GzipFile:
    """Decompress by magic number: archives give no media type, and a registry's may be wrong."""
    head = blob.peek(4)[:4]
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=blob)
    if head == b"\x28\xb5\x2f\xfd" or head[1:] == b"\x2a\x4d\x18":  # A frame, or a skippable one.
        return zstandard.ZstdDecompressor().stream_reader(blob, read_across_frames=True)
    return blob


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"it is over {limit >> 20} MiB (see max_image_size)")
