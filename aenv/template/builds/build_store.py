"""Records of builds and their logs, kept in the store so that any node can answer for any build."""

import itertools
import math
import time
from contextlib import suppress
from functools import partial
from typing import Literal, NoReturn

import trio

from aenv.cluster.membership import Membership
from aenv.errors import Conflict, Damaged, NotFound, Unavailable
from aenv.retry import retry
from aenv.storage.records import BuildRecord, LogLine, LogPage
from aenv.storage.stores.base import Store, Version
from aenv.storage.table import MAX_CONCURRENT_READS, Row, Table
from aenv.tasks import gather
from aenv.teams import TeamScoped
from aenv.template.catalog import Catalog
from aenv.template.names import Reference

LINES_PER_PAGE = 100
MAX_OUTPUT_LINES = 50_000
LOG_FLUSH_INTERVAL = 0.25
MIN_RETENTION = 600  # After a build ends, since its client may still be polling.
MAX_BUILDS_KEPT = 100
START_TIMEOUT = 6 * 3600
CANCEL_POLL_INTERVAL = 2.0
CANCELLED = "it was cancelled"


class BuildStore(TeamScoped):
    def __init__(self, store: Store, members: Membership, catalog: Catalog) -> None:
        self._store = store
        self._builds = Table(store, BuildRecord)
        self._pages = Table(store, LogPage)
        self._members = members
        self._catalog = catalog

    async def add(self, build: BuildRecord) -> None:
        await self._builds.put(build.key, build.replace(team=self.team))
        if await self.count(build.template_id) > MAX_BUILDS_KEPT:
            await self.delete_finished(build.template_id, keep_newest=MAX_BUILDS_KEPT)

    async def claim(self, template_id: str, build_id: str) -> BuildRecord:
        """Make this node the one that runs a waiting build."""
        build, version = await self._row(template_id, build_id)
        if (await self._resolve_orphan(build)).status == "waiting":
            owner = {"node_id": self._members.node_id, "incarnation": self._members.incarnation}
            claimed = build.replace(status="building", updated_at=time.time(), **owner)
            with suppress(Conflict):
                await self._write_claim(version, claimed)
                return claimed
        raise Conflict(f"build {build_id} was started already, or has expired")

    async def _write_claim(self, version: Version, build: BuildRecord) -> None:
        """Swap until the result is known. A failed write may have landed, orphaning the build."""

        async def swap_unless_landed() -> None:
            if (await self._row(build.template_id, build.id)).record != build:
                await self._builds.swap(build.key, version, build)

        try:
            await self._builds.swap(build.key, version, build)
        except Unavailable:
            await retry(swap_unless_landed, math.inf)

    async def cancel(self, template_id: str, build_id: str) -> None:
        """Mark a build as failed unless it has ended. Whichever node runs it then stops."""
        build, version = await self._row(template_id, build_id)
        if build.status in ("waiting", "building"):
            cancelled = build.replace(status="error", failure=CANCELLED, updated_at=time.time())
            await self._builds.swap(build.key, version, cancelled)

    async def fail_when_cancelled(self, build: BuildRecord) -> NoReturn:
        while True:
            await trio.sleep(CANCEL_POLL_INTERVAL)
            with suppress(Unavailable, Damaged):
                row = await self._builds.get(build.key)
                if row is None or row.record.failure == CANCELLED:
                    raise Conflict(CANCELLED)

    async def finish(self, build: BuildRecord) -> None:
        await self._builds.put(build.key, build.replace(updated_at=time.time()))

    async def get(self, template_id: str, build_id: str) -> BuildRecord:
        return await self._resolve_orphan((await self._row(template_id, build_id)).record)

    async def count(self, template_id: str) -> int:
        return len(await self._ids(template_id))

    async def history(self, template_id: str) -> list[BuildRecord]:
        """List a template's builds, newest first."""

        async def get_if_intact(build_id: str) -> BuildRecord | None:
            with suppress(NotFound, Damaged):
                return await self.get(template_id, build_id)
            return None

        reads = (partial(get_if_intact, each) for each in await self._ids(template_id))
        builds = await gather(reads, limit=MAX_CONCURRENT_READS)
        return sorted(filter(None, builds), key=lambda build: build.created_at, reverse=True)

    async def delete_finished(self, template_id: str, keep_newest: int = 0) -> None:
        for build in (await self.history(template_id))[keep_newest:]:
            may_be_polled = keep_newest and time.time() < build.updated_at + MIN_RETENTION
            if build.status in ("ready", "error") and not may_be_polled:
                for page in itertools.count():
                    if await self._pages.get(name := f"{build.id}.{page}") is None:
                        break
                    await self._pages.delete(name)
                await self._builds.delete(build.key)

    async def cancel_all(self) -> None:
        """Cancel every build of the team."""

        async def cancel(key: str) -> None:
            with suppress(NotFound, Conflict, Damaged):
                await self.cancel(*key.split("/"))

        keys = (entry.name for entry in await self._store.walk(BuildRecord.folder))
        await gather((partial(cancel, key) for key in keys), limit=MAX_CONCURRENT_READS)

    async def read_log(self, build: BuildRecord, offset: int) -> tuple[LogLine, ...]:
        """Read the log from line `offset` to the end of that page."""
        page, first = divmod(offset, LINES_PER_PAGE)
        row = await self._pages.get(f"{build.id}.{page}")
        return row.record.lines[first:] if row else ()

    def open_log(self, build: BuildRecord) -> "BuildLog":
        return BuildLog(self._pages, build.id)

    async def _ids(self, template_id: str) -> list[str]:
        return await self._store.list(f"{BuildRecord.folder}/{template_id}")

    async def _row(self, template_id: str, build_id: str) -> Row[BuildRecord]:
        row = await self._builds.get(f"{template_id}/{build_id}")
        if row and row.record.team == self.team:
            return row
        raise NotFound(f"template {template_id} has no build {build_id}")

    async def _resolve_orphan(self, build: BuildRecord) -> BuildRecord:
        """Infer the outcome of a build that was never started, or whose node has died."""
        if build.status == "waiting" and time.time() > build.created_at + START_TIMEOUT:
            return build.replace(status="error", failure="the client never started this build")
        owner = build.node_id, build.incarnation
        if build.status != "building" or await self._members.is_alive(*owner):
            return build
        template = await self._catalog.find(Reference(build.name))
        if template and any(resolved.id == build.id for resolved in template.tags.values()):
            return build.replace(status="ready")
        return build.replace(status="error", failure=f"node {build.node_id} died during the build")


class BuildLog:
    """A build's log. Lines are buffered, and written to the store in batches."""

    def __init__(self, pages: Table[LogPage], build_id: str) -> None:
        self.step = "base"
        self._pages = pages
        self._build_id = build_id
        self._first_page = 0  # The one that `_lines` begins with. Those before are written.
        self._lines: list[LogLine] = []
        self._is_flushed = True
        self._output_lines = 0

    def write(self, message: str, level: Literal["info", "warn", "error"] = "info") -> None:
        self._lines.append(LogLine(time=time.time(), level=level, message=message, step=self.step))
        self._is_flushed = False

    def output(self, line: str) -> None:
        """Log a line of the guest's output, up to a limit."""
        self._output_lines += 1
        if self._output_lines <= MAX_OUTPUT_LINES:
            self.write(line)
        elif self._output_lines == MAX_OUTPUT_LINES + 1:
            self.write(f"Output beyond {MAX_OUTPUT_LINES} lines is not kept.", "warn")

    async def flush_forever(self) -> NoReturn:
        while True:
            await trio.sleep(LOG_FLUSH_INTERVAL)
            await retry(self.flush, math.inf)

    async def flush(self) -> None:
        while not self._is_flushed:
            page = tuple(self._lines[:LINES_PER_PAGE])
            await self._pages.put(f"{self._build_id}.{self._first_page}", LogPage(lines=page))
            self._is_flushed = len(self._lines) == len(page)
            if len(page) == LINES_PER_PAGE:
                del self._lines[:LINES_PER_PAGE]
                self._first_page += 1
            else:
                return  # Lines that came meanwhile can wait for the next batch.
