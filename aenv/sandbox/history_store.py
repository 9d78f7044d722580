"""Finds the history of any sandbox, and keeps those of ended ones in the store."""

import logging
import math
import time
from contextlib import suppress
from functools import partial
from typing import NoReturn

import trio

from aenv.config import MIB, Config
from aenv.errors import AenvError, Conflict, Damaged, NewerFormat, SandboxEnded
from aenv.ids import is_id
from aenv.retry import retry
from aenv.sandbox.history import Event, History
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.state import EXPECTED_ENDS
from aenv.storage.manifests import Manifests
from aenv.storage.records import EndedHistory, Manifest, SandboxRecord, SavedHistory
from aenv.storage.stores.base import Store
from aenv.storage.table import Table

MAX_CONCURRENT_WRITES = 4
MAX_UNWRITTEN, MAX_UNWRITTEN_SIZE = 10_000, 256 * MIB  # While the store is away.
WRITE_TIMEOUT = 2.0  # How long an end, or a stop of the node, waits for those writes.

log = logging.getLogger(__name__)


class HistoryStore:
    def __init__(self, config: Config, store: Store) -> None:
        self.is_enabled = config.history_size > 0
        self._max_size = config.history_size
        self.keeps_ended = self.is_enabled and config.history_retention > 0
        self._retention = config.history_retention
        self._manifests = Manifests(store)
        self._table = Table(store, EndedHistory)
        self._unwritten: dict[str, tuple[EndedHistory, trio.Event]] = {}
        self._unwritten_size = 0
        self._queue, self._queued = trio.open_memory_channel[str](math.inf)

    # Of sandboxes that have not ended.

    def continue_from(self, snapshot: Snapshot, record: SandboxRecord) -> History | None:
        """Return the history for a machine that restores this snapshot."""
        if not self.is_enabled:
            return None
        saved = visible_history(snapshot.original or snapshot, record.settings.team)
        return History(saved, record.id, self._max_size)

    async def of_snapshot(self, snapshot_id: str, team: str) -> SavedHistory:
        """Read a committed snapshot's history. That needs no pin, and opens no layer."""
        row = await self._manifests.get(snapshot_id)
        return visible_history(row.record, team) if row else SavedHistory(has_gap=True)

    def with_event(
        self, saved: SavedHistory, sandbox_id: str, event: Event, **details: str | None
    ) -> SavedHistory:
        history = History(saved, sandbox_id, self._max_size)
        history.add_event(event, **details)
        return history.save()

    # Of ended ones.

    async def run(self) -> NoReturn:
        """Write the histories of sandboxes as they end."""
        async with trio.open_nursery() as nursery:
            for _ in range(MAX_CONCURRENT_WRITES):
                nursery.start_soon(self._write_forever)
        raise AssertionError

    def add_ended(self, record: SandboxRecord, saved: SavedHistory) -> None:
        """Make a history readable here at once, and write it in the background."""
        if not self.keeps_ended or record.id in self._unwritten:
            return
        ended = self._ended(record, saved)
        size = self._unwritten_size + ended.history.stored_size
        if len(self._unwritten) >= MAX_UNWRITTEN or size > MAX_UNWRITTEN_SIZE:
            log.error("the store is away, so the history of sandbox %s is dropped", record.id)
            return
        self._unwritten[record.id], self._unwritten_size = (ended, trio.Event()), size
        self._queue.send_nowait(record.id)

    async def flush(self, sandbox_id: str | None = None) -> None:
        """Wait a moment for one history, or for all, to reach the store."""
        with trio.move_on_after(WRITE_TIMEOUT):
            for name in [sandbox_id] if sandbox_id else list(self._unwritten):
                if name in self._unwritten:
                    await self._unwritten[name][1].wait()

    async def add_lost(self, record: SandboxRecord) -> None:
        """Keep what the last snapshot knows of a sandbox that was lost with its node."""
        if self.keeps_ended and record.end_reason == "node_lost":
            with suppress(Conflict, Damaged, NewerFormat):  # Its node may have written the whole.
                saved = await self.of_snapshot(record.snapshot_id, record.settings.team)
                ended = self._ended(record, saved.replace(has_gap=True))
                await self._table.swap(record.id, None, ended)

    async def find_ended(self, sandbox_id: str) -> EndedHistory | None:
        if sandbox_id in self._unwritten:
            return self._unwritten[sandbox_id][0]
        row = await self._table.get(sandbox_id) if self.keeps_ended and is_id(sandbox_id) else None
        return row.record if row and time.time() < row.record.ended_at + self._retention else None

    async def recover(self, sandbox_id: str, ended: SandboxEnded) -> SavedHistory | None:
        """Make do with the last snapshot of a sandbox that ended too abruptly to leave more."""
        if not self.keeps_ended or ended.team is None or ended.reason in EXPECTED_ENDS:
            return None
        saved = await self.of_snapshot(ended.last_snapshot_id, ended.team)
        saved = saved.replace(has_gap=True)
        return self.with_event(saved, sandbox_id, "ended", end_reason=ended.reason)

    def _ended(self, record: SandboxRecord, saved: SavedHistory) -> EndedHistory:
        details = {"end_reason": record.end_reason, "detail": record.end_detail}
        history = self.with_event(saved, record.id, "ended", **details)
        return EndedHistory(team=record.settings.team, ended_at=time.time(), history=history)

    async def _write_forever(self) -> None:
        async for sandbox_id in self._queued:
            ended, written = self._unwritten[sandbox_id]
            try:
                await retry(partial(self._table.put, sandbox_id, ended), math.inf)
            except AenvError as error:
                log.error("cannot store the history of sandbox %s: %s", sandbox_id, error)
            del self._unwritten[sandbox_id]
            self._unwritten_size -= ended.history.stored_size
            written.set()


def visible_history(snapshot: Snapshot | Manifest, team: str) -> SavedHistory:
    """Return a snapshot's history. A public template tells other teams nothing of its past."""
    if snapshot.team != team or snapshot.sandbox_id is None:
        return SavedHistory()
    return snapshot.history or SavedHistory(has_gap=True)
