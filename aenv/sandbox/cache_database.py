"""A SQLite database that is only a cache, and so carries on through damage and a full disk."""

import logging
import os
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import trio

from aenv.errors import Damaged, NewerFormat
from aenv.tasks import in_thread

BUSY_TIMEOUT = 10.0  # For another process's write.
_DAMAGE = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}
_FAILURES = sqlite3.DatabaseError, OSError, Damaged, NewerFormat

T = TypeVar("T")

log = logging.getLogger(__name__)


class CacheDatabase:
    """A damaged file is made anew. If the disk fails, the content moves to memory.

    Without a path it is in memory from the start and uses no thread, as virtual time requires.
    """

    def __init__(self, path: Path | None, schema: str) -> None:
        self.on_loss: Callable[[], None] = lambda: None  # Called after it has lost its content.
        self._path = path
        self._schema = schema
        self._uses_thread = path is not None
        self._connection: sqlite3.Connection | None = None
        self._lock = trio.Lock()
        self._thread = trio.CapacityLimiter(1)
        self._has_lost_content = False

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run one transaction, after all that were asked for earlier. It may be repeated."""
        async with self._lock:
            try:
                if self._uses_thread:
                    return await in_thread(self._run, work, limiter=self._thread)
                return self._run(work)
            finally:
                if self._has_lost_content:
                    self._has_lost_content = False
                    self.on_loss()

    def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        for may_recreate in True, False:
            try:
                return self._attempt(work)
            except _FAILURES as error:
                self._recover(error, may_recreate=may_recreate)
        return self._attempt(work)

    def _attempt(self, work: Callable[[sqlite3.Connection], T]) -> T:
        if self._connection is None:
            self._connection = self._open()
        with self._connection:
            return work(self._connection)

    def _open(self) -> sqlite3.Connection:
        if self._path and not self._path.exists():  # SQLite gives its other files the same mode.
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))
        name = self._path or ":memory:"
        connection = sqlite3.connect(name, BUSY_TIMEOUT, check_same_thread=False)
        try:
            connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                f"PRAGMA temp_store = MEMORY; PRAGMA secure_delete = FAST; {self._schema}"
            )
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _recover(self, error: Exception, *, may_recreate: bool) -> None:
        old, self._connection = self._connection, None
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        is_damaged = isinstance(error, Damaged | NewerFormat) or code in _DAMAGE
        if not (is_damaged and may_recreate):
            log.warning(
                "cannot use %s, so it stays in memory until a restart: %s", self._path, error
            )
            self._path = None
        if old and not is_damaged:
            with suppress(sqlite3.Error):
                old.backup(copy := self._open())
                self._connection = copy
        if old:
            old.close()
        if self._path:
            log.warning("%s is damaged, and is built again: %s", self._path, error)
            for suffix in "-wal", "-shm", "":
                with suppress(OSError):
                    Path(f"{self._path}{suffix}").unlink()
        self._has_lost_content |= self._connection is None
