"""A node's parked sandboxes: paused ones that have only a row in the index, and no task."""

import logging
import math
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NoReturn

import trio

from aenv.errors import AenvError, Unavailable
from aenv.sandbox.protocols import SandboxRow
from aenv.sandbox.record_index import RecordIndex, Stamp, Update
from aenv.sandbox.registry import SandboxRegistry
from aenv.sandbox.selection import Selection, position_of
from aenv.sandbox.state import now
from aenv.storage.records import SandboxRecord
from aenv.storage.stores.base import Store
from aenv.storage.table import Table
from aenv.tasks import gather

PARK_AFTER = 20.0
PAGE_SIZE = 256
EXPIRY_INTERVAL = 1.0
MAX_CONCURRENT_EXPIRIES = 8

log = logging.getLogger(__name__)


class ParkedSandboxes:
    """A sandbox that is in the registry overrides its row, and only its own task writes that."""

    def __init__(
        self, index: RecordIndex, store: Store, registry: SandboxRegistry, node_id: str
    ) -> None:
        self.index = index
        self.park_after = PARK_AFTER
        self.has_unstamped = False  # Whether rows have been written since the last reconcile.
        self.generation = 0  # Rises whenever the index may have come to lack something.
        self.changed = trio.Event()  # Set when that happens, or a reconcile ends.
        self._records = Table(store, SandboxRecord)
        self._registry = registry
        self._node_id = node_id
        self._reconciled_generation = -1
        self._failure: str | None = None
        self._watchers: dict[object, set[str]] = {}
        self._next_expiry = -math.inf
        self._returns = 0
        index.database.on_loss = self.invalidate

    # Whether the index is complete.

    @property
    def is_complete(self) -> bool:
        return self._reconciled_generation == self.generation

    def invalidate(self) -> None:
        """Have lists wait for the next reconcile."""
        self.generation += 1
        self._announce(None)

    def record_reconcile(self, generation: int) -> None:
        self._reconciled_generation = generation
        self._announce(None)

    def record_failure(self, error: Exception) -> None:
        self._announce(f"the node cannot read the records of its paused sandboxes: {error}")

    async def wait_until_complete(self) -> None:
        while not self.is_complete:
            if self._failure:
                raise Unavailable(self._failure)
            await self.changed.wait()

    def _announce(self, failure: str | None) -> None:
        self._failure = failure
        self.changed.set()
        self.changed = trio.Event()

    # Changes by a sandbox's own task.

    async def park(self, row: SandboxRow, history: bytes) -> None:
        await self.index.write([Update(row, True, history=history)])
        self._next_expiry = min(self._next_expiry, row.record.expires_at or math.inf)

    async def unpark(self, sandbox_id: str) -> None:
        await self.index.unpark(sandbox_id)

    def record_load(self) -> None:
        """Call it as a sandbox enters the registry, so that a list under way still finds it."""
        self._returns += 1

    def touch(self, sandbox_id: str) -> None:
        """Keep what was read of that record until now from being written to the index."""
        self.has_unstamped = True
        for touched in self._watchers.values():
            touched.add(sandbox_id)

    # Changes after a read of the store.

    @contextmanager
    def watching(self) -> Iterator[set[str]]:
        """Collect the ids that are touched during the block. Enter it before reading the store."""
        self._watchers[key := object()] = set()
        try:
            yield self._watchers[key]
        finally:
            del self._watchers[key]

    async def write(
        self,
        rows: Collection[tuple[SandboxRow, Stamp | None]],
        deleted: Collection[str],
        touched: Collection[str],
    ) -> None:
        """Write what was read to the index, except where the node may know better."""

        def is_current(name: str) -> bool:
            return name not in touched and name not in self._registry.sandboxes

        updates = [
            Update(x, self.belongs(x.record), at) for x, at in rows if is_current(x.record.id)
        ]
        self.has_unstamped |= any(each.stamp is None and each.is_parked for each in updates)
        await self.index.write(updates, list(filter(is_current, deleted)))
        if any(each.is_parked and each.row.record.expires_at for each in updates):
            self._next_expiry = -math.inf

    def belongs(self, record: SandboxRecord) -> bool:
        return record.owner == self._node_id and record.visible_state == "paused"

    async def refresh(self, sandbox_id: str) -> bool:
        """Read one record again, and say whether it is a paused sandbox of this node."""
        with self.watching() as touched:
            row = await self._records.get(sandbox_id)
            if row and self.belongs(row.record):
                return True
            if sandbox_id not in touched:
                self.touch(sandbox_id)
                await self.write([(row, None)] if row else [], [] if row else [sandbox_id], ())
        return False

    async def confirm(self, sandbox_id: str, timeout: float = math.inf) -> bool:
        """Say whether it is parked here. The store has the last word, if it answers."""
        if (await self.index.get(sandbox_id)).row is None:
            return False
        with trio.move_on_after(timeout), suppress(AenvError):
            return await self.refresh(sandbox_id)
        return True

    # Reading.

    async def select(self, selection: Selection, most: int | None) -> list[SandboxRecord]:
        """List the node's sandboxes that match, parked or not."""

        def in_registry() -> dict[str, SandboxRecord]:
            listed = self._registry.listed(
                newest_first=selection.newest_first, after=selection.after
            )
            matching = filter(selection.matches, (each.record for each in listed))
            return {record.id: record for record in islice(matching, most)}

        while True:
            await self.wait_until_complete()
            generation, returns, found = self.generation, self._returns, in_registry()
            if "paused" in selection.states:
                found |= {record.id: record for record in await self._select(selection, most)}
            if generation == self.generation:
                break
        if returns != self._returns:  # One may have left the index before it was read.
            found |= in_registry()
        if "ended" in selection.states:
            found |= {record.id: record for record in self._registry.select_ended(selection, most)}
        return sorted(found.values(), key=position_of, reverse=selection.newest_first)[:most]

    async def _select(self, selection: Selection, most: int | None) -> list[SandboxRecord]:
        found: list[SandboxRecord] = []
        size = min(most or PAGE_SIZE, PAGE_SIZE)
        while most is None or len(found) < most:
            page = await self.index.select(selection, size)
            found += [x for x in page if x.id not in self._registry and selection.matches(x)]
            if len(page) < size:
                break
            selection = replace(selection, after=position_of(page[-1]))
        return found

    # Retention.

    async def expire_forever(self, expire: Callable[[str], Awaitable[None]]) -> NoReturn:
        """Call `expire` for each sandbox that has been parked past its retention."""
        while True:
            await trio.sleep(EXPIRY_INTERVAL)
            try:
                while self.is_complete and self._next_expiry <= now():
                    await self._expire_page(expire)
            except AenvError as error:
                log.debug("cannot end sandboxes that are past their retention: %s", error)
            except Exception:  # One record's trouble must not end the node.
                log.exception("cannot end sandboxes that are past their retention")

    async def _expire_page(self, expire: Callable[[str], Awaitable[None]]) -> None:
        self._next_expiry = math.inf  # What is parked during the query lowers it again.
        page = await self.index.next_to_expire(PAGE_SIZE)
        self._next_expiry = min(self._next_expiry, page[0][0] if page else math.inf)
        due = [partial(expire, name) for expires_at, name in page if expires_at <= now()]
        await gather(due, limit=MAX_CONCURRENT_EXPIRIES)
