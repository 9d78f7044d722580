"""Names of `sealed` snapshots, which hold on this node before they are in the store."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import trio

from aenv.errors import Unavailable
from aenv.sandbox.commit_queue import CommitQueue
from aenv.sandbox.snapshot import Snapshot
from aenv.tasks import time_limit
from aenv.template.names import ResolvedTemplate

PATIENCE = 60.0


class _Entry(NamedTuple):
    resolved: ResolvedTemplate
    done: trio.Event


class PendingNames:
    def __init__(self, commit_queue: CommitQueue) -> None:
        self._commit_queue = commit_queue
        self._entries: list[_Entry] = []  # Oldest first.

    def add(
        self, resolved: ResolvedTemplate, snapshot: Snapshot, write: Callable[[], Awaitable[None]]
    ) -> None:
        earlier = self._of(resolved.template_id)

        async def write_in_turn() -> None:
            for entry in earlier:
                await entry.done.wait()
            await write()

        what = f"snapshot {resolved.reference}"
        done = self._commit_queue.add(what, snapshot, write_in_turn)
        self._entries = [*self._of(None), _Entry(resolved, done)]

    def newest_first(self) -> list[ResolvedTemplate]:
        return [entry.resolved for entry in reversed(self._of(None))]

    async def wait(self, template_id: str | None) -> None:
        """Until the store has what was promised of that template, or of all."""
        with time_limit(PATIENCE, Unavailable("a sealed snapshot has yet to reach the store")):
            for entry in self._of(template_id):
                await entry.done.wait()

    def _of(self, template_id: str | None) -> list[_Entry]:
        unfinished = (entry for entry in self._entries if not entry.done.is_set())
        return [entry for entry in unfinished if template_id in (None, entry.resolved.template_id)]
