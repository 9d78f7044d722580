"""Brings the node's index in step with the store's sandbox records, reading only what differs."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial

from aenv.ids import Shard
from aenv.sandbox.parked import ParkedSandboxes
from aenv.sandbox.record_index import Stamp
from aenv.storage.gc.expiry import store_time
from aenv.storage.records import SandboxRecord
from aenv.storage.stores.base import Entry, Store
from aenv.storage.table import Table
from aenv.tasks import gather

PAGE_SIZE = 1000
MAX_CONCURRENT_READS = 8  # Few enough to leave the store's threads to sandboxes.
# A store's times may be whole seconds, so a record this new could change and keep its stamp.
STAMP_MARGIN = 2.0
_AFTER_ALL_IDS = "\x7f"

Running = defaultdict[tuple[str, str], list[str]]  # Ids, by owner and incarnation.


class Reconciler:
    def __init__(self, store: Store, parked: ParkedSandboxes, shard: Shard) -> None:
        self._shard = shard
        self._store = store
        self._records = Table(store, SandboxRecord)
        self._parked = parked

    async def run(self) -> Running:
        """Update the index, and return the sandboxes whose records say that they run."""
        running: Running = defaultdict(list)
        self._parked.has_unstamped = False
        with self._parked.watching() as touched:
            settled = await store_time(self._store) - STAMP_MARGIN
            listed = await self._store.walk(SandboxRecord.folder)
            entries = [x for x in listed if x.name.isascii() and self._shard.has(x.name)]
            after = ""
            for start in range(0, len(entries) + 1, PAGE_SIZE):
                page = entries[start : start + PAGE_SIZE]
                last = page[-1].name if len(page) == PAGE_SIZE else _AFTER_ALL_IDS
                await self._compare(page, (after, last), settled, touched, running)
                after = last
        return running

    async def _compare(
        self,
        page: Sequence[Entry],
        span: tuple[str, str],
        settled: float,
        touched: Collection[str],
        running: Running,
    ) -> None:
        known = await self._parked.index.between(*span)
        changed: dict[str, Stamp | None] = {}
        for name, size, modified in page:
            stub = known.pop(name, None)
            if stub is None or stub.stamp != (size, modified):
                changed[name] = (size, modified) if modified < settled else None
            elif stub.state == "running":
                running[stub.owner, stub.incarnation].append(name)
        reads = (partial(self._records.get_readable, name) for name in changed)
        rows = dict(zip(changed, await gather(reads, limit=MAX_CONCURRENT_READS), strict=True))
        for name, row in rows.items():
            if row and row.record.state == "running":
                running[row.record.owner, row.record.incarnation].append(name)
        found = [(row, changed[name]) for name, row in rows.items() if row]
        gone = [*known, *(name for name, row in rows.items() if row is None)]
        await self._parked.write(found, gone, touched)
