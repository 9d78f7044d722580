"""The node's index of the store's sandbox records. It is a cache, and never the truth.

A parked sandbox has its whole record here, with its log and samples. Every other record has a
stub, which spares reading it again while it stays the same.
"""

import json
import math
import sqlite3
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from aenv.ids import WHOLE_NODE, Shard
from aenv.sandbox.cache_database import CacheDatabase
from aenv.sandbox.protocols import SandboxRow
from aenv.sandbox.selection import Position, Selection
from aenv.storage.records import SandboxRecord
from aenv.storage.table import Row, decode, encode

MAX_TERMS = 16  # Of a filter, that SQLite checks. The caller checks all.
_FILE_VERSION = 2  # Raise it with any change of the schema.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS records (
    id TEXT PRIMARY KEY, size INTEGER, modified REAL, state TEXT, owner TEXT, incarnation TEXT,
    parked INTEGER, started_at REAL, expires_at REAL, terms TEXT, version TEXT, record BLOB,
    history BLOB, team TEXT
);
CREATE INDEX IF NOT EXISTS by_start ON records (started_at, id) WHERE parked;
CREATE INDEX IF NOT EXISTS by_team ON records (team, started_at, id) WHERE parked;
CREATE INDEX IF NOT EXISTS by_expiry ON records (expires_at) WHERE parked AND expires_at NOT NULL;
CREATE INDEX IF NOT EXISTS stubs ON records (owner, id) WHERE NOT parked;
"""
_PUT = """
INSERT OR REPLACE INTO records VALUES (
    ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12,
    CASE WHEN ?7 THEN coalesce(?13, (SELECT history FROM records WHERE id = ?1)) END, ?14
)
"""

Stamp = tuple[int, float]  # An object's size and time of change, as the store lists them.


class Stub(NamedTuple):
    stamp: Stamp | None
    state: str
    owner: str
    incarnation: str


class Update(NamedTuple):
    row: SandboxRow
    is_parked: bool
    stamp: Stamp | None = None
    history: bytes | None = None  # None keeps what the index has.


class Cached(NamedTuple):
    row: SandboxRow | None  # If it is parked.
    history: bytes | None


def index_path(home: Path, node_id: str, shard: Shard = WHOLE_NODE) -> Path:
    part = f"{shard.number + 1}-of-{shard.total}"
    return home / "index" / f"sandboxes-{node_id}-{part}-{_FILE_VERSION}.sqlite"


class RecordIndex:
    def __init__(self, path: Path | None = None) -> None:
        self.database = CacheDatabase(path, _SCHEMA)

    async def write(self, updates: Collection[Update], deleted: Collection[str] = ()) -> None:
        def write(db: sqlite3.Connection) -> None:
            db.executemany(_PUT, map(_columns, updates))
            db.executemany("DELETE FROM records WHERE id = ?", ((name,) for name in deleted))

        if updates or deleted:
            await self.database.run(write)

    async def unpark(self, sandbox_id: str) -> None:
        """Leave only a stub, which the next reconcile reads again, and the history."""
        sql = "UPDATE records SET parked = 0, size = NULL, terms = NULL, record = NULL WHERE id = ?"
        await self.database.run(lambda db: db.execute(sql, [sandbox_id]).close())

    async def get(self, sandbox_id: str) -> Cached:
        def get(db: sqlite3.Connection) -> Cached:
            sql = "SELECT record, version, history FROM records WHERE id = ?"
            for content, version, history in db.execute(sql, [sandbox_id]).fetchall():
                return Cached(Row(_decode(content), version) if content else None, history)
            return Cached(None, None)

        return await self.database.run(get)

    async def count_parked(self) -> int:
        sql = "SELECT count(*) FROM records INDEXED BY by_start WHERE parked"
        return int(await self.database.run(lambda db: db.execute(sql).fetchall()[0][0]))

    async def select(self, selection: Selection, most: int) -> list[SandboxRecord]:
        """List parked sandboxes in order. Some may not match, if the filter has many terms."""
        conditions, values = ["parked", "team = ?", "started_at >= ?"], list[object]()
        values += selection.team, selection.earliest
        if selection.after:
            conditions.append(f"(started_at, id) {'<' if selection.newest_first else '>'} (?, ?)")
            values += selection.after
        for term in _terms([selection.template], sorted(selection.metadata))[:MAX_TERMS]:
            conditions.append("instr(terms, ?)")
            values.append(term)
        order = "DESC" if selection.newest_first else "ASC"
        sql = (
            f"SELECT record FROM records WHERE {' AND '.join(conditions)} "
            f"ORDER BY started_at {order}, id {order} LIMIT ?"
        )
        return await self.database.run(
            lambda db: [_decode(x) for (x,) in db.execute(sql, [*values, most]).fetchall()]
        )

    async def positions(self, before: Position | None, most: int) -> list[Position]:
        """List parked sandboxes, newest first, without reading their records."""
        sql = (
            "SELECT started_at, id FROM records WHERE parked AND (started_at, id) < (?, ?) "
            "ORDER BY started_at DESC, id DESC LIMIT ?"
        )
        values = [*(before or (math.inf, "")), most]
        return await self.database.run(lambda db: db.execute(sql, values).fetchall())

    async def next_to_expire(self, most: int) -> list[tuple[float, str]]:
        sql = (
            "SELECT expires_at, id FROM records WHERE parked AND expires_at NOT NULL "
            "ORDER BY expires_at LIMIT ?"
        )
        return await self.database.run(lambda db: db.execute(sql, [most]).fetchall())

    async def between(self, after: str, last: str) -> dict[str, Stub]:
        sql = (
            "SELECT id, size, modified, state, owner, incarnation FROM records "
            "WHERE id > ? AND id <= ?"
        )
        return await self.database.run(
            lambda db: {
                name: Stub(None if size is None else (size, modified), *rest)
                for name, size, modified, *rest in db.execute(sql, [after, last])
            }
        )

    async def owners_of_stubs(self) -> list[str]:
        sql = "SELECT DISTINCT owner FROM records WHERE NOT parked ORDER BY owner"
        return await self.database.run(lambda db: [owner for (owner,) in db.execute(sql)])

    async def stubs_of(self, owner: str, after: str, most: int) -> list[str]:
        sql = "SELECT id FROM records WHERE NOT parked AND owner = ? AND id > ? ORDER BY id LIMIT ?"
        return await self.database.run(
            lambda db: [name for (name,) in db.execute(sql, [owner, after, most])]
        )


def _columns(update: Update) -> tuple[object, ...]:
    (record, version), settings = update.row, update.row.record.settings
    stub = (
        record.id,
        *(update.stamp or (None, None)),
        record.state,
        record.owner,
        record.incarnation,
    )
    if not update.is_parked:
        return *stub, False, *[None] * 7
    terms = "".join(_terms([settings.template_id, settings.alias], settings.metadata.items()))
    times = record.started_at, record.expires_at
    return *stub, True, *times, terms, version, encode(record), update.history, settings.team


def _terms(templates: Iterable[str | None], metadata: Iterable[tuple[str, str]]) -> list[str]:
    """Spell out what a filter can ask for, so that a search for a substring finds it."""
    return [json.dumps(x) for x in (*([name] for name in templates if name is not None), *metadata)]


def _decode(content: bytes) -> SandboxRecord:
    return decode(SandboxRecord, content, key="a record in the index")
