"""Snapshots that save work: image layers, build steps, boots. The collector drops unused ones."""

import time
from contextlib import suppress

from blake3 import blake3

from aenv.errors import Conflict, Damaged, NotFound, Unavailable
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.snapshot_store import SnapshotStore
from aenv.storage.pins import Pins
from aenv.storage.records import CachedSnapshot
from aenv.storage.stores.base import Store
from aenv.storage.table import Table

NOTE_USE_EVERY = 3600


class SnapshotCache:
    def __init__(self, store: Store, snapshots: SnapshotStore) -> None:
        self._entries = Table(store, CachedSnapshot)
        self._snapshots = snapshots

    async def get(self, key: str, pins: Pins) -> Snapshot | None:
        with suppress(NotFound, Damaged):
            if row := await self._entries.get(_name(key)):
                snapshot = await self._snapshots.load(row.record.snapshot_id, pins)
                self._snapshots.keep(snapshot)
                if time.time() - row.record.used_at > NOTE_USE_EVERY:
                    with suppress(Conflict, Unavailable):
                        await self._entries.swap(_name(key), row.version, _entry(snapshot))
                return snapshot
        return None

    async def put(
        self, key: str, snapshot: Snapshot, pins: Pins, *, replace: bool = False
    ) -> Snapshot:
        """Commits it. Unless told to `replace`, whoever was first wins, and theirs is returned."""
        await self._snapshots.commit(pins.add(snapshot))
        if not replace:
            with suppress(Conflict):
                await self._entries.swap(_name(key), None, _entry(snapshot))
            if first := await self.get(key, pins):
                return first
        await self._entries.put(_name(key), _entry(snapshot))
        self._snapshots.keep(snapshot)
        return snapshot


def _name(key: str) -> str:
    return blake3(key.encode(errors="surrogateescape")).hexdigest()


def _entry(snapshot: Snapshot) -> CachedSnapshot:
    return CachedSnapshot(snapshot_id=snapshot.id, used_at=time.time())
