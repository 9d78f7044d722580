"""Objects that go by age. Ages are differences between times of the store's own clock."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from aenv.errors import Damaged, NewerFormat
from aenv.storage.records import BuildRecord, CachedSnapshot, Lease, LogPage, NodeState, Record
from aenv.storage.stores import conditional_writes
from aenv.storage.stores.base import Entry, Store
from aenv.storage.table import READ_AT_ONCE, Table
from aenv.tasks import gather

DAY = 86400
UPLOADS = "uploads"


async def store_time(store: Store) -> float:
    """Never ahead of the store's clock, and while any node runs only seconds behind it."""
    return max((entry.modified for entry in await store.walk(NodeState.folder)), default=0)


async def find_expired(
    store: Store, now: float, cache_retention: float
) -> dict[str, Sequence[Entry]]:
    """By their folders."""

    async def older(folder: str, age: float) -> list[Entry]:
        return [entry for entry in await store.walk(folder) if entry.modified < now - age]

    async def older_records(kind: type[Record], age: float) -> list[Entry]:
        old = await older(kind.folder, age)
        reads = (partial(_is_newer, Table(store, kind), each.name) for each in old)
        newer = await gather(reads, at_once=READ_AT_ONCE)
        return [entry for entry, is_newer in zip(old, newer, strict=True) if not is_newer]

    pages = await older_records(LogPage, DAY)
    builds = await store.walk(BuildRecord.folder)
    old = [entry for entry in builds if entry.modified < now - DAY]
    over = await gather((partial(_is_over, store, each.name) for each in old), at_once=READ_AT_ONCE)
    ended = [entry for entry, is_over in zip(old, over, strict=True) if is_over]
    kept_ids = {entry.name.rpartition("/")[2] for entry in {*builds} - {*ended}}
    return {
        CachedSnapshot.folder: await older_records(CachedSnapshot, cache_retention),
        BuildRecord.folder: ended,
        LogPage.folder: [page for page in pages if page.name.rpartition(".")[0] not in kept_ids],
        UPLOADS: await older(UPLOADS, DAY),
        conditional_writes.FOLDER: await older(conditional_writes.FOLDER, DAY),
    }


async def _is_newer(table: Table[Record], name: str) -> bool:
    """Then only the release that wrote it knows how long it is kept."""
    try:
        with suppress(Damaged):
            await table.get(name)
    except NewerFormat:
        return True
    return False


async def _is_over(store: Store, build_key: str) -> bool:
    try:
        row = await Table(store, BuildRecord).get(build_key)
        if row is None or row.record.status != "building":
            return True
        lease = await Table(store, Lease).get(row.record.node_id)
    except (Damaged, NewerFormat):
        return False
    return not lease or lease.record.released or lease.record.incarnation != row.record.incarnation
