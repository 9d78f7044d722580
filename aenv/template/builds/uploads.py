"""Stores the archives that clients upload for COPY steps. GC deletes them after about a day."""

import io
import time
from functools import partial
from typing import IO, TYPE_CHECKING

import trio

from aenv.config import GIB, MIB
from aenv.errors import NotFound
from aenv.storage.stores.base import Store
from aenv.teams import TeamScoped
from aenv.template.builds.outages import outlast_outage

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_UPLOAD_SIZE = 32 * GIB
CHUNK_SIZE = 4 * MIB
# An upload counts as present only in the period in which it came, so that no build is ever
# told to rely on one that is about to be deleted.
PERIOD = 6 * 3600
PERIODS_KEPT = 4


class Uploads(TeamScoped):
    def __init__(self, store: Store) -> None:
        self._store = store

    async def is_present(self, digest: str) -> bool:
        return await self._exists(self._key(digest))

    async def put(self, digest: str, file: IO[bytes]) -> None:
        await self._store.put(self._key(digest), iter(partial(file.read, CHUNK_SIZE), b""))

    async def open(self, digest: str) -> io.BufferedReader:
        """Open an upload as a file, which must be read in one of Trio's worker threads."""
        for age in range(PERIODS_KEPT):
            if await outlast_outage(partial(self._exists, key := self._key(digest, age))):
                return io.BufferedReader(_StoredFile(self._store, key), CHUNK_SIZE)
        raise NotFound(f"the files {digest} were not uploaded, or are over a day old")

    async def _exists(self, key: str) -> bool:
        return await self._store.get_range(key, 0, 1) is not None

    def _key(self, digest: str, age: int = 0) -> str:
        return f"uploads/{self.own_name(digest)}.{int(time.time()) // PERIOD - age}"


class _StoredFile(io.RawIOBase):
    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._key = key
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            raise io.UnsupportedOperation("the size of an upload is not known")
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        read = partial(self._store.get_range, self._key, self._position, len(view))
        data = trio.from_thread.run(outlast_outage, read)
        if data is None:
            raise NotFound("the uploaded files have expired; build again")
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
