"""The audit log: who did what to which object. Each process writes pages of its own."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import trio

from aenv.errors import AenvError
from aenv.ids import new_id
from aenv.storage.records import AuditEntry, AuditPage
from aenv.storage.stores.base import Store
from aenv.storage.table import Table

FLUSH_INTERVAL, FLUSH_TIMEOUT = 5.0, 3.0
# A page is rewritten until it is full or old. Its size counts entries and the objects in them.
MAX_PAGE_SIZE, MAX_PAGE_SECONDS = 1000, 3600
MAX_UNWRITTEN_PAGES = 100  # Of one team, while the store is away.

Position = tuple[float, str]

log = logging.getLogger(__name__)


def position_of(entry: AuditEntry) -> Position:
    return entry.time, entry.id


@dataclass
class _Page:
    name: str
    entries: list[AuditEntry] = field(default_factory=list)
    size: int = 0
    written: int = 0  # Of its entries.


class _Listed(NamedTuple):
    latest: float  # No entry of the page is later.
    earliest: float
    name: str


class AuditLog:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._table = Table(store, AuditPage)
        self._writer = new_id()
        self._pages = defaultdict[str, list[_Page]](list)  # By team. Only the last still grows.
        self._flushing = trio.Lock()

    def add(self, team: str, entry: AuditEntry) -> None:
        pages, size = self._pages[team], 1 + len(entry.objects)
        if not pages or not _has_room(pages[-1], entry.time, size):
            if len(pages) >= MAX_UNWRITTEN_PAGES:
                log.error("the store is away, so the audit log lacks: %s", entry.model_dump_json())
                return
            pages.append(_Page(f"{team}/{round(entry.time * 1e6)}-{self._writer}"))
        pages[-1].entries.append(entry)
        pages[-1].size += size

    async def run(self) -> NoReturn:
        try:
            while True:
                await trio.sleep(FLUSH_INTERVAL)
                with suppress(AenvError):
                    await self.flush()
        finally:
            with trio.CancelScope(shield=True):
                await self.try_to_flush()

    async def try_to_flush(self) -> None:
        with trio.move_on_after(FLUSH_TIMEOUT), suppress(AenvError):
            await self.flush()

    async def flush(self) -> None:
        async with self._flushing:
            for pages in list(self._pages.values()):
                for page in list(pages):
                    if page.written < len(entries := tuple(page.entries)):
                        await self._table.put(page.name, AuditPage(entries=entries))
                        page.written = len(entries)
                pages[:-1] = [page for page in pages[:-1] if page.written < len(page.entries)]

    async def read(self, team: str | None, before: Position | None, most: int) -> list[AuditEntry]:
        """Return the newest entries of one team, or of all, newest first."""
        folder = f"{team}/" if team else ""
        stored = await self._store.walk(f"{AuditPage.folder}/{folder}".rstrip("/"))
        found: list[AuditEntry] = []
        for latest, earliest, name in _newest_first([folder + each.name for each in stored]):
            if len(found) == most and found[-1].time > latest:
                break
            if (before is None or earliest <= before[0]) and (
                row := await self._table.get_readable(name)
            ):
                found += (x for x in row.record.entries if not before or position_of(x) < before)
                found = sorted(found, key=position_of, reverse=True)[:most]
        return found


def _has_room(page: _Page, time: float, size: int) -> bool:
    is_recent = 0 <= time - page.entries[0].time < MAX_PAGE_SECONDS
    return is_recent and page.size + size <= MAX_PAGE_SIZE


def _newest_first(names: Sequence[str]) -> list[_Listed]:
    """Bound each page's times by its name, and by that of its writer's next page."""
    starts = []
    for name in names:
        team, _, rest = name.partition("/")
        microseconds, _, writer = rest.partition("-")
        if microseconds.isdecimal():
            starts.append((int(microseconds) / 1e6, (team, writer), name))
    pages, next_start = [], dict[tuple[str, str], float]()
    for start, series, name in sorted(starts, reverse=True):
        latest = min(start + MAX_PAGE_SECONDS, next_start.get(series, math.inf))
        pages.append(_Listed(latest, start, name))
        next_start[series] = start
    return sorted(pages, reverse=True)
