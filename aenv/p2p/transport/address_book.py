"""Caches each node's key and address from its lease. Entries remain usable in a store outage."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import trio
from cachetools import FIFOCache

from aenv.errors import AenvError, Unavailable
from aenv.storage.records import Contact
from aenv.tasks import KeyedLock, time_limit

CACHE_TTL = 30.0
# A peer that fails may have a new key, so its lease is read again if it is older than this.
REREAD_AFTER = 0.5
LEASE_CHECK_INTERVAL = 5.0
STORE_TIMEOUT = 2.0
REFRESH_TIMEOUT = 0.2
MAX_ENTRIES = 8192

LookUp = Callable[[str], Awaitable[Contact | None]]


class _Entry(NamedTuple):
    contact: Contact
    read_at: float


class AddressBook:
    def __init__(self, look_up: LookUp) -> None:
        self._look_up = look_up
        self._known: FIFOCache[str, _Entry] = FIFOCache(MAX_ENTRIES)
        self._locks = KeyedLock[str]()

    def cached(self, node_id: str) -> Contact | None:
        known = self._known.get(node_id)
        return known.contact if known else None

    async def find(self, node_id: str, max_age: float | None = None) -> Contact | None:
        """Return a live lease's contact. Raises only for an unknown node if the store is down."""
        oldest = trio.current_time() - (CACHE_TTL if max_age is None else max_age)
        async with self._locks.hold(node_id):
            known = self._known.get(node_id)
            if known and known.read_at > oldest:
                return known.contact
            try:
                with time_limit(STORE_TIMEOUT, Unavailable("the store is slow")):
                    contact = await self._look_up(node_id)
            except AenvError:
                if known is None:
                    raise
                contact = known.contact
            self._known.pop(node_id, None)
            if contact is not None:
                self._known[node_id] = _Entry(contact, trio.current_time())
            return contact

    async def is_authorized(self, node_id: str, peer_id: str) -> bool:
        contact = await self.find(node_id)
        if contact and contact.peer_id != peer_id:  # It may have restarted since.
            contact = await self.find(node_id, max_age=0)
        return contact is not None and contact.peer_id == peer_id


class NonBlockingAddressBook(AddressBook):
    """An address book for page faults: if the store is slow, it answers from its cache."""

    def __init__(self, look_up: LookUp, nursery: trio.Nursery) -> None:
        super().__init__(look_up)
        self._nursery = nursery

    async def find(self, node_id: str, max_age: float | None = None) -> Contact | None:
        if self.cached(node_id) is None:
            return await super().find(node_id, max_age)
        done = trio.Event()
        self._nursery.start_soon(self._refresh, node_id, max_age, done)
        with trio.move_on_after(REFRESH_TIMEOUT):
            await done.wait()
        return self.cached(node_id)

    async def _refresh(self, node_id: str, max_age: float | None, done: trio.Event) -> None:
        with suppress(AenvError):
            await super().find(node_id, max_age)
        done.set()
