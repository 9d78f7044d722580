"""Garbage collection, beside commits, readers and other collectors, with no clocks compared.

A collector condemns the manifests that no record refers to, waits for every node to say afresh
what it holds, looks at the records again, and only then deletes. The order of the reads is the
proof, so keep it. docs/internals/storage.md says why that is safe.
"""

import logging
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, NoReturn

import trio

from aenv.errors import AenvError, Conflict, Damaged
from aenv.ids import new_id
from aenv.storage.gc.expiry import DAY, find_expired, store_time
from aenv.storage.gc.roots import PinnedIds, Roots, nothing_unread
from aenv.storage.layers.format import LAYERS
from aenv.storage.manifests import Manifests
from aenv.storage.node_state import layer_pin
from aenv.storage.records import CachedSnapshot, GcLock, Manifest
from aenv.storage.stores.base import Entry, Store, Version
from aenv.storage.table import Row, Table
from aenv.tasks import gather

AT_ONCE = 8  # Few enough to leave the store's threads to sandboxes.
TURN = "turn"

log = logging.getLogger(__name__)


class Tally(NamedTuple):
    objects: int
    size: int


class Collector:
    """`release` is told of the snapshots that the node should stop keeping warm."""

    def __init__(
        self, store: Store, cache_retention: float, release: Callable[[list[str]], None]
    ) -> None:
        self._store = store
        self._turns = Table(store, GcLock)
        self._cache_retention = cache_retention
        self._release = release
        self._collecting = trio.Lock()

    async def run(self, interval: float) -> NoReturn:
        """Collect whenever no node has begun to for a whole interval."""
        while True:
            rest = interval * random.uniform(1, 1.1)  # Nodes that started together drift apart.
            rested_at = trio.current_time() + rest
            try:
                before = await self._turn()
                await trio.sleep_until(rested_at)
                if await self._turn() == before:
                    freed = sum(tally.size for tally in (await self.collect()).values())
                    log.info("collected %d bytes of garbage", freed)
            except AenvError as error:
                log.warning("cannot collect garbage, and will try again: %s", error)
            except Exception:  # Whatever lies in the store must not end the node.
                log.exception("cannot collect garbage, and will try again")
            await trio.sleep_until(rested_at)

    async def collect(self, *, dry_run: bool = False) -> dict[str, Tally]:
        """What was deleted, or would be, by its folder. Stopping at any point is harmless."""
        async with self._collecting:
            # Raises if a later release has collected, which may know references that we do not.
            with suppress(Damaged):
                await self._turns.get(TURN)
            turn = None if dry_run else await self._take_turn()
            sweep = Sweep(self._store, dry_run)
            await sweep.expire(self._cache_retention)
            self._release(await sweep.condemn())
            await self._require(turn)
            pins = await sweep.look_again()
            await sweep.delete_snapshots(pins.snapshots)
            unused = await sweep.find_unused_layers(pins.layers)
            # Another collector could have removed a manifest before we saw what it handed on.
            await self._require(turn)
            await sweep.delete(LAYERS, unused)
            await sweep.clear_tombstones()
            return sweep.tallies

    async def _turn(self) -> Version | None:
        stored = await self._store.get(f"{GcLock.folder}/{TURN}")
        return stored.version if stored else None

    async def _take_turn(self) -> Version:
        with suppress(Conflict):
            return await self._turns.swap(TURN, await self._turn(), GcLock(token=new_id()))
        raise _overtaken()

    async def _require(self, turn: Version | None) -> None:
        if turn is not None and await self._turn() != turn:
            raise _overtaken()


def _overtaken() -> Conflict:
    return Conflict("another node has begun a collection, which takes over from this one")


@dataclass
class _Seen:
    """One manifest, as a sweep knows it."""

    entry: Entry
    layers: set[str] = field(default_factory=set)
    condemned: Row[Manifest] | None = None
    damage: Damaged | None = None
    is_buried: bool = False


class Sweep:
    """The steps of one collection."""

    def __init__(self, store: Store, dry_run: bool) -> None:
        self.tallies: dict[str, Tally] = {}
        self._store = store
        self._dry_run = dry_run
        self._roots = Roots(store)
        self._manifests = Manifests(store)
        self._expired_cache: set[str] = set()  # Entries that only a dry run has left in place.
        self._layers: Sequence[Entry] = ()
        self._seen: dict[str, _Seen] = {}

    async def expire(self, cache_retention: float) -> None:
        now = await store_time(self._store)
        expired = await find_expired(self._store, now, cache_retention)
        for folder, entries in expired.items():
            await self.delete(folder, entries)
        if self._dry_run:
            self._expired_cache = {entry.name for entry in expired[CachedSnapshot.folder]}
        else:
            await self._store.discard_unfinished(before=now - DAY)

    async def condemn(self) -> list[str]:
        """The first look. Pins wait for the second, since a condemned snapshot is still usable."""
        self._layers = await self._store.walk(LAYERS)
        recorded = await self._roots.recorded(except_cached=self._expired_cache)

        async def judge(entry: Entry) -> None:
            row = await self._read(entry)
            if row and entry.name not in recorded:
                row = row if self._dry_run else await self._manifests.condemn(row)
                # Without the VMM's state, which is most of its size.
                slim = row and Row(row.record.replace(memory=None), row.version)
                self._seen[entry.name].condemned = slim

        entries = await self._store.walk(Manifest.folder)
        await gather((partial(judge, entry) for entry in entries), at_once=AT_ONCE)
        return [entry.name for entry in entries if entry.name not in recorded]

    async def look_again(self) -> PinnedIds:
        """Holdings and then records, since a pin is dropped only after its record is written."""
        pins = await self._roots.fresh_pins()
        pins.snapshots |= await self._roots.recorded(except_cached=self._expired_cache)
        return pins

    async def delete_snapshots(self, needed: set[str]) -> None:
        async def mark_deleted(seen: _Seen) -> None:
            # Nobody can claim a damaged one.
            if seen.damage or self._dry_run or await self._try_to_bury(seen):
                seen.is_buried = True
                self._count(Manifest.folder, [seen.entry])

        self._count(Manifest.folder, [])
        unneeded = (seen for name, seen in self._seen.items() if name not in needed)
        doomed = (seen for seen in unneeded if seen.condemned or seen.damage)
        await gather((partial(mark_deleted, seen) for seen in doomed), at_once=AT_ONCE)

    async def find_unused_layers(self, pinned: set[str]) -> list[Entry]:
        """Manifests after holdings, since a layer's pin is dropped only after its manifest."""
        new = [x for x in await self._store.walk(Manifest.folder) if x.name not in self._seen]
        await gather((partial(self._read, entry) for entry in new), at_once=AT_ONCE)
        used: set[str] = set()
        for seen in self._seen.values():
            if not seen.is_buried:
                used |= seen.layers
                if seen.damage:
                    with nothing_unread():
                        raise seen.damage
        return [x for x in self._layers if x.name not in used and layer_pin(x.name) not in pinned]

    async def clear_tombstones(self) -> None:
        """Except under a reader that may be about to swap, which would bring the key back."""
        if not self._dry_run:
            pinned = (await self._roots.written_pins()).snapshots
            buried = [name for name, seen in self._seen.items() if seen.is_buried]
            await self._remove(Manifest.folder, [name for name in buried if name not in pinned])

    async def delete(self, folder: str, entries: Sequence[Entry]) -> None:
        if not self._dry_run:
            await self._remove(folder, [entry.name for entry in entries])
        self._count(folder, entries)

    async def _try_to_bury(self, seen: _Seen) -> bool:
        return seen.condemned is not None and await self._manifests.mark_deleted(seen.condemned)

    async def _read(self, entry: Entry) -> Row[Manifest] | None:
        """Take note of a manifest, and give it if it is still one."""
        try:
            row = await self._manifests.get(entry.name)
        except Damaged as error:
            self._seen[entry.name] = _Seen(entry, damage=error)
            return None
        if row is None:
            return None
        layers = {layer for stack in row.record.stacks for layer in stack.layers}
        self._seen[entry.name] = _Seen(entry, layers, is_buried=row.record.fate == "deleted")
        return None if row.record.fate == "deleted" else row

    async def _remove(self, folder: str, names: Sequence[str]) -> None:
        deletions = (partial(self._store.delete, f"{folder}/{name}") for name in names)
        await gather(deletions, at_once=AT_ONCE)

    def _count(self, folder: str, entries: Sequence[Entry]) -> None:
        objects, size = self.tallies.get(folder, (0, 0))
        self.tallies[folder] = Tally(objects + len(entries), size + sum(x.size for x in entries))
