"""A cache of snapshots in the store: image layers, build steps and boots. GC drops unused ones."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from blake3 import blake3
from cachetools import TTLCache

from aenv.errors import Conflict, Damaged, NotFound, Unavailable
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.snapshot_store import SnapshotStore
from aenv.storage.pins import Pins
from aenv.storage.records import CachedSnapshot
from aenv.storage.stores.base import Store
from aenv.storage.table import Table
from aenv.tasks import KeyedLock
from aenv.teams import TeamScoped

TOUCH_INTERVAL = 3600
MAX_RECENT, RECENT_FOR = 256, 60.0


class SnapshotCache(TeamScoped):
    def __init__(self, store: Store, snapshots: SnapshotStore) -> None:
        self._entries = Table(store, CachedSnapshot)
        self._snapshots = snapshots
        self._locks = KeyedLock[str]()
        self._recent: TTLCache[str, str] = TTLCache(MAX_RECENT, RECENT_FOR)

    async def get(self, key: str, pins: Pins) -> Snapshot | None:
        with suppress(NotFound, Damaged):
            if row := await self._entries.get(self._name(key)):
                snapshot = await self._snapshots.load(row.record.snapshot_id, pins)
                self._snapshots.keep(snapshot)
                if time.time() - row.record.used_at > TOUCH_INTERVAL:
                    with suppress(Conflict, Unavailable):
                        await self._entries.swap(self._name(key), row.version, _entry(snapshot))
                return snapshot
        return None

    async def get_or_create(
        self, key: str, create: Callable[[], Awaitable[Snapshot]], pins: Pins
    ) -> Snapshot:
        """Fill a miss once per node. Others wait, and take over if it fails or is cancelled."""
        async with self._locks.hold(self._name(key)):
            return await self.get(key, pins) or await self.put(key, await create(), pins)

    async def recall_or_create(
        self, key: str, create: Callable[[], Awaitable[Snapshot]], pins: Pins
    ) -> Snapshot:
        """Like `get_or_create`, but without a read of the store for a key in recent use."""
        if snapshot_id := self._recent.get(self._name(key)):
            with suppress(NotFound, Damaged):
                self._snapshots.keep(snapshot := await self._snapshots.load(snapshot_id, pins))
                return snapshot
        snapshot = await self.get_or_create(key, create, pins)
        self._recent[self._name(key)] = snapshot.id
        return snapshot

    async def put(
        self, key: str, snapshot: Snapshot, pins: Pins, *, replace: bool = False
    ) -> Snapshot:
        """Commit and cache a snapshot. Without `replace`, an earlier one wins and is returned."""
        snapshot.team = self.team
        await self._snapshots.commit(pins.add(snapshot))
        if not replace:
            with suppress(Conflict):
                await self._entries.swap(self._name(key), None, _entry(snapshot))
            if first := await self.get(key, pins):
                return first
        await self._entries.put(self._name(key), _entry(snapshot))
        self._snapshots.keep(snapshot)
        return snapshot

    def _name(self, key: str) -> str:
        return self.own_name(blake3(key.encode(errors="surrogateescape")).hexdigest())


def _entry(snapshot: Snapshot) -> CachedSnapshot:
    return CachedSnapshot(snapshot_id=snapshot.id, used_at=time.time())
