"""A store without threads, for tests in virtual time."""

import hashlib
from functools import lru_cache

import trio

from aenv.errors import Conflict, Unavailable
from aenv.storage.stores.base import Entry, Stored


@lru_cache(maxsize=256)
def _version(content):
    return hashlib.sha256(content).hexdigest()


class MemoryStore:
    def __init__(self):
        self.objects = {}
        self.modified = {}
        self.reads = self.writes = 0
        self.is_down = False
        self.loses_replies = False

    async def get(self, key):
        await self._request()
        self.reads += 1
        return Stored(self.objects[key], self.version_of(key)) if key in self.objects else None

    async def get_range(self, key, offset, length):
        stored = await self.get(key)
        return stored and stored.content[offset : offset + length]

    async def put(self, key, chunks):
        await self._request()
        self.write(key, b"".join(chunks))

    async def put_if_absent(self, key, content):
        return await self.compare_and_swap(key, None, content)

    async def compare_and_swap(self, key, expected, content):
        await self._request()
        if self.version_of(key) != expected:
            raise Conflict(key)
        return self.write(key, content)

    async def list(self, folder):
        await self._request()
        split = (key.rpartition("/") for key in self.objects)
        return sorted(name for parent, _, name in split if parent == folder)

    async def walk(self, folder):
        await self._request()
        return sorted(
            Entry(key.removeprefix(f"{folder}/"), len(content), self.modified.get(key, 0))
            for key, content in self.objects.items()
            if key.startswith(f"{folder}/")
        )

    async def discard_unfinished(self, before):
        await self._request()

    async def delete(self, key):
        await self._request()
        self.objects.pop(key, None)

    async def _request(self):
        await trio.lowlevel.checkpoint()
        if self.is_down:
            raise Unavailable("the store is down")

    def version_of(self, key):
        return _version(bytes(self.objects[key])) if key in self.objects else None

    def write(self, key, content):
        self.objects[key] = content
        self.modified[key] = trio.current_time()
        self.writes += 1
        if self.loses_replies:
            raise Unavailable("the reply was lost")
        return self.version_of(key)
