"""Finds objects that have expired. Ages are differences between times of the store's own clock."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import NamedTuple

from aenv.errors import Damaged, NewerFormat
from aenv.storage.records import (
    AuditPage,
    BuildRecord,
    CachedSnapshot,
    EndedHistory,
    ImageRecord,
    Lease,
    LogPage,
    NodeState,
    Record,
)
from aenv.storage.stores import conditional_writes
from aenv.storage.stores.base import Entry, Store
from aenv.storage.table import MAX_CONCURRENT_READS, Table
from aenv.tasks import gather

DAY = 86400
UPLOADS = "uploads"


class Retention(NamedTuple):
    """The seconds for which objects are kept, of the kinds that have a setting for that."""

    cache: float
    audit: float
    history: float


async def store_time(store: Store) -> float:
    """Estimate the store's clock: never ahead, and only seconds behind while any node runs."""
    return max((entry.modified for entry in await store.walk(NodeState.folder)), default=0)


async def find_expired(
    store: Store, now: float, retention: Retention
) -> dict[str, Sequence[Entry]]:
    """Return the expired objects, by folder."""

    async def older(folder: str, age: float) -> list[Entry]:
        return [entry for entry in await store.walk(folder) if entry.modified < now - age]

    async def older_records(kind: type[Record], age: float) -> list[Entry]:
        return await _select(await older(kind.folder, age), partial(_is_known, Table(store, kind)))

    pages = await older_records(LogPage, DAY)
    builds = await store.walk(BuildRecord.folder)
    old = [entry for entry in builds if entry.modified < now - DAY]
    ended = await _select(old, partial(_has_ended, store))
    kept_ids = {entry.name.rpartition("/")[2] for entry in {*builds} - {*ended}}
    return {
        CachedSnapshot.folder: await older_records(CachedSnapshot, retention.cache),
        ImageRecord.folder: await older_records(ImageRecord, retention.cache),
        BuildRecord.folder: ended,
        LogPage.folder: [page for page in pages if page.name.rpartition(".")[0] not in kept_ids],
        AuditPage.folder: await older_records(AuditPage, retention.audit),
        EndedHistory.folder: await older_records(EndedHistory, retention.history),
        UPLOADS: await older(UPLOADS, DAY),
        conditional_writes.FOLDER: await older(conditional_writes.FOLDER, DAY),
    }


async def _select(entries: list[Entry], test: Callable[[str], Awaitable[bool]]) -> list[Entry]:
    passed = await gather(
        (partial(test, entry.name) for entry in entries), limit=MAX_CONCURRENT_READS
    )
    return list(compress(entries, passed))


async def _is_known(table: Table[Record], name: str) -> bool:
    """Whether it is not of a later release, which alone would know how long it is kept."""
    with suppress(NewerFormat):
        with suppress(Damaged):
            await table.get(name)
        return True
    return False


async def _has_ended(store: Store, build_key: str) -> bool:
    try:
        row = await Table(store, BuildRecord).get(build_key)
        if row is None or row.record.status != "building":
            return True
        lease = await Table(store, Lease).get(row.record.node_id)
    except (Damaged, NewerFormat):
        return False
    return not lease or lease.record.released or lease.record.incarnation != row.record.incarnation
