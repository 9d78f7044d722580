"""COPY: rewrites the uploaded archive into one that can be unpacked at the guest's root.

All of this blocks. Nothing is ever unpacked on the host.
"""

import gzip
import io
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any

from aenv.config import MIB
from aenv.errors import InvalidRequest
from aenv.template.images.unpacker.headers import StrictEntry

CHUNK_SIZE = 1 * MIB
MAX_ENTRIES = 1_000_000

_MALFORMED = tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, OverflowError


@dataclass(frozen=True)
class Placement:
    source: PurePosixPath  # In the archive.
    target: PurePosixPath  # In the guest.
    uid: int
    gid: int
    mode: int | None

    def path_of(self, name: str) -> str:
        path = PurePosixPath(name)
        if "\0" in name:  # The guest would read it only that far.
            raise InvalidRequest(f"the uploaded entry {name[:200]!r} has a NUL in its name")
        if ".." in path.parts or not path.is_relative_to(self.source) or path.is_absolute():
            raise InvalidRequest(f"the uploaded entry {name[:200]!r} is outside '{self.source}'")
        return str((self.target / path.relative_to(self.source)).relative_to("/"))


def find_source(upload: io.BufferedReader, pattern: str) -> tuple[PurePosixPath, bool]:
    """Return the prefix of the pattern that has no wildcards, and whether that is one file."""
    source = PurePosixPath(pattern)
    with _open_archive(upload) as archive:
        first = archive.next()
    if first and PurePosixPath(first.name) == source:
        return source, not first.isdir()
    plain = takewhile(lambda part: not re.search(r"[*?\[{]", part), source.parts)
    return PurePosixPath(*plain), False


def repack(upload: io.BufferedReader, placement: Placement) -> Iterator[bytes]:
    pending = bytearray()
    with _open_archive(upload) as archive:
        for count, entry in enumerate(iter(archive.next, None)):
            archive.members.clear()  # type: ignore[attr-defined]  # Else it keeps every entry.
            if count == MAX_ENTRIES:
                raise InvalidRequest(f"one COPY is limited to {MAX_ENTRIES} files")
            if entry.isdir() and PurePosixPath(entry.name) == placement.source:
                continue  # A directory's contents are merged into the target, which stays as it is.
            pending += _header(entry, placement)
            content = archive.extractfile(entry) if entry.isreg() else None
            while True:
                if len(pending) >= CHUNK_SIZE:
                    yield bytes(pending)
                    pending.clear()
                if not (piece := content and content.read(CHUNK_SIZE)):
                    break
                pending += piece
            if content:
                pending += bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)


def _header(entry: tarfile.TarInfo, placement: Placement) -> bytes:
    placed = tarfile.TarInfo(placement.path_of(entry.name))
    placed.uid, placed.gid, placed.mtime = placement.uid, placement.gid, int(entry.mtime)
    placed.mode = entry.mode if placement.mode is None else placement.mode
    if entry.isreg():
        placed.size = entry.size
    elif entry.isdir() or entry.isfifo() or entry.issym():
        placed.type, placed.linkname = entry.type, entry.linkname
    elif entry.islnk():
        placed.type, placed.linkname = entry.type, placement.path_of(entry.linkname)
    else:
        raise InvalidRequest(f"{entry.name[:200]!r} is a device, which COPY does not support")
    return placed.tobuf(tarfile.GNU_FORMAT)


class _BoundedReader:
    """Limits the size of a read, since `tarfile` reads a header whole, however long it is."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int) -> bytes:
        if not 0 <= size <= CHUNK_SIZE:
            raise tarfile.ReadError("a header is too long")
        return self._file.read(size)


@contextmanager
def _open_archive(upload: io.BufferedReader) -> Iterator[tarfile.TarFile]:
    upload.seek(0)
    is_gzip = upload.peek(2).startswith(b"\x1f\x8b")
    file: Any = _BoundedReader(gzip.GzipFile(fileobj=upload) if is_gzip else upload)
    try:
        with tarfile.TarFile(fileobj=file, tarinfo=StrictEntry) as archive:
            yield archive
    except _MALFORMED as error:
        raise InvalidRequest(f"the upload is not a whole tar archive: {error}") from None
