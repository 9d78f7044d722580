"""Garbage collection, beside commits, readers and other collectors, with no clocks compared.

A collector condemns the manifests that no record refers to, waits for fresh node state from
every node, looks at the records again, and only then deletes. The order of the reads is the
proof, so keep it. docs/internals/storage.md says why that is safe.
"""

import logging
import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, NoReturn

import trio

from aenv.errors import AenvError, Conflict, Damaged
from aenv.ids import new_id
from aenv.storage.gc.expiry import DAY, Retention, find_expired, store_time
from aenv.storage.gc.roots import PinnedIds, Roots, reading_references
from aenv.storage.layers.format import LAYERS
from aenv.storage.manifests import Manifests
from aenv.storage.node_state import layer_pin
from aenv.storage.records import CachedSnapshot, GcLock, Manifest
from aenv.storage.stores.base import Entry, Store, Version
from aenv.storage.table import Row, Table
from aenv.tasks import gather

MAX_CONCURRENCY = 8  # Few enough to leave the store's threads to sandboxes.
LOCK_NAME = "turn"

log = logging.getLogger(__name__)


class Totals(NamedTuple):
    objects: int
    size: int


class Collector:
    """Runs collections. It calls `evict` with the snapshots that the node should stop caching."""

    def __init__(
        self,
        store: Store,
        cache_retention: float,
        evict: Callable[[list[str]], None],
        audit_retention: float = math.inf,
        history_retention: float = math.inf,
    ) -> None:
        self._store = store
        self._locks = Table(store, GcLock)
        self._retention = Retention(cache_retention, audit_retention, history_retention)
        self.evict = evict
        self._collecting = trio.Lock()

    async def run(self, interval: float) -> NoReturn:
        """Collect whenever no node has begun to for a whole interval."""
        while True:
            delay = interval * random.uniform(1, 1.1)  # Nodes that started together drift apart.
            due_at = trio.current_time() + delay
            try:
                before = await self._lock_version()
                await trio.sleep_until(due_at)
                if await self._lock_version() == before:
                    freed = sum(each.size for each in (await self.collect()).values())
                    log.info("collected %d bytes of garbage", freed)
            except AenvError as error:
                log.warning("cannot collect garbage, and will try again: %s", error)
            except Exception:  # Whatever lies in the store must not end the node.
                log.exception("cannot collect garbage, and will try again")
            await trio.sleep_until(due_at)

    async def collect(self, *, dry_run: bool = False) -> dict[str, Totals]:
        """Delete garbage, and return its totals by folder. Stopping at any point is harmless."""
        async with self._collecting:
            # Raises if a later release has collected, which may know references that we do not.
            with suppress(Damaged):
                await self._locks.get(LOCK_NAME)
            lock = None if dry_run else await self._take_lock()
            sweep = Sweep(self._store, dry_run)
            await sweep.expire(self._retention)
            self.evict(await sweep.condemn())
            await self._require_lock(lock)
            pins = await sweep.find_references()
            await sweep.delete_snapshots(pins.snapshots)
            unused = await sweep.find_unused_layers(pins.layers)
            # Another collector could have removed a manifest before we saw what it handed on.
            await self._require_lock(lock)
            await sweep.delete(LAYERS, unused)
            await sweep.clear_tombstones()
            return sweep.totals

    async def _lock_version(self) -> Version | None:
        stored = await self._store.get(f"{GcLock.folder}/{LOCK_NAME}")
        return stored.version if stored else None

    async def _take_lock(self) -> Version:
        version = await self._lock_version()
        with suppress(Conflict):
            return await self._locks.swap(LOCK_NAME, version, GcLock(token=new_id()))
        raise _lock_lost()

    async def _require_lock(self, lock: Version | None) -> None:
        if lock is not None and await self._lock_version() != lock:
            raise _lock_lost()


def _lock_lost() -> Conflict:
    return Conflict("another node has begun a collection, which takes over from this one")


@dataclass
class _ManifestInfo:
    """One manifest, as a sweep knows it."""

    entry: Entry
    layers: frozenset[str] = frozenset()
    is_tombstone: bool = False
    condemned: Row[Manifest] | None = None
    damage: Damaged | None = None


class Sweep:
    """The steps of one collection."""

    def __init__(self, store: Store, dry_run: bool) -> None:
        self.totals: dict[str, Totals] = {}
        self._store = store
        self._dry_run = dry_run
        self.roots = Roots(store)
        self._manifests = Manifests(store)
        self._expired_cache: set[str] = set()  # Entries that only a dry run has left in place.
        self._layers: Sequence[Entry] = ()
        self._infos: dict[str, _ManifestInfo] = {}

    async def expire(self, retention: Retention) -> None:
        now = await store_time(self._store)
        expired = await find_expired(self._store, now, retention)
        for folder, entries in expired.items():
            await self.delete(folder, entries)
        if self._dry_run:
            self._expired_cache = {entry.name for entry in expired[CachedSnapshot.folder]}
        else:
            await self._store.discard_unfinished(before=now - DAY)

    async def condemn(self) -> list[str]:
        """Condemn the manifests that no record refers to, and return their ids.

        Pins are not read yet, since a condemned snapshot is still usable.
        """
        self._layers = await self._store.walk(LAYERS)
        recorded = await self.roots.recorded(except_cached=self._expired_cache)

        async def condemn_if_unreferenced(entry: Entry) -> None:
            row = await self._read(entry)
            if row and entry.name not in recorded:
                row = row if self._dry_run else await self._manifests.condemn(row)
                slim = row and Row(row.record.without_bulk(), row.version)
                self._infos[entry.name].condemned = slim

        entries = await self._store.walk(Manifest.folder)
        calls = (partial(condemn_if_unreferenced, entry) for entry in entries)
        await gather(calls, limit=MAX_CONCURRENCY)
        return [entry.name for entry in entries if entry.name not in recorded]

    async def find_references(self) -> PinnedIds:
        """Read pins and then records, since a pin is dropped only after its record is written."""
        pins = await self.roots.fresh_pins()
        pins.snapshots |= await self.roots.recorded(except_cached=self._expired_cache)
        return pins

    async def delete_snapshots(self, needed: set[str]) -> None:
        async def mark_deleted(info: _ManifestInfo) -> None:
            # Nobody can claim a damaged one.
            if info.damage or self._dry_run or await self._write_tombstone(info):
                info.is_tombstone = True
                self._count(Manifest.folder, [info.entry])

        self._count(Manifest.folder, [])
        unneeded = (info for name, info in self._infos.items() if name not in needed)
        garbage = (info for info in unneeded if info.condemned or info.damage)
        await gather((partial(mark_deleted, info) for info in garbage), limit=MAX_CONCURRENCY)

    async def find_unused_layers(self, pinned: set[str]) -> list[Entry]:
        """Find the layers that nothing pins and no manifest names.

        Manifests are listed after the pins, since a pin is dropped only once its manifest exists.
        """
        new = [x for x in await self._store.walk(Manifest.folder) if x.name not in self._infos]
        await gather((partial(self._read, entry) for entry in new), limit=MAX_CONCURRENCY)
        used: set[str] = set()
        for info in self._infos.values():
            if not info.is_tombstone:
                used |= info.layers
                if info.damage:
                    with reading_references():
                        raise info.damage
        return [x for x in self._layers if x.name not in used and layer_pin(x.name) not in pinned]

    async def clear_tombstones(self) -> None:
        """Delete tombstones, except pinned ones: a reader's swap could bring the key back."""
        if not self._dry_run:
            pinned = (await self.roots.written_pins()).snapshots
            tombstones = [name for name, info in self._infos.items() if info.is_tombstone]
            await self._remove(Manifest.folder, [name for name in tombstones if name not in pinned])

    async def delete(self, folder: str, entries: Sequence[Entry]) -> None:
        if not self._dry_run:
            await self._remove(folder, [entry.name for entry in entries])
        self._count(folder, entries)

    async def _write_tombstone(self, info: _ManifestInfo) -> bool:
        return info.condemned is not None and await self._manifests.mark_deleted(info.condemned)

    async def _read(self, entry: Entry) -> Row[Manifest] | None:
        """Read a manifest and remember its layers. Returns None if it is damaged or deleted."""
        try:
            row = await self._manifests.get(entry.name)
        except Damaged as error:
            self._infos[entry.name] = _ManifestInfo(entry, damage=error)
            return None
        if row is None:
            return None
        is_tombstone = row.record.fate == "deleted"
        self._infos[entry.name] = _ManifestInfo(entry, row.record.layer_ids, is_tombstone)
        return None if is_tombstone else row

    async def _remove(self, folder: str, names: Sequence[str]) -> None:
        deletions = (partial(self._store.delete, f"{folder}/{name}") for name in names)
        await gather(deletions, limit=MAX_CONCURRENCY)

    def _count(self, folder: str, entries: Sequence[Entry]) -> None:
        objects, size = self.totals.get(folder, (0, 0))
        self.totals[folder] = Totals(objects + len(entries), size + sum(x.size for x in entries))
