"""Writes to the store that nobody waits for."""

import logging
from collections.abc import Awaitable, Callable

import trio

from aenv.errors import AenvError, Unavailable
from aenv.sandbox.timing import BACKGROUND_DELAY

# With this many behind, `sealed` calls wait for their commits too.
MAX_BEHIND = 64
RETRY_EVERY = 5.0

log = logging.getLogger(__name__)


class CommitQueue:
    def __init__(self) -> None:
        self._jobs: set[trio.Event] = set()
        self._finishing = trio.Event()
        self._tasks: trio.Nursery

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def is_full(self) -> bool:
        return len(self._jobs) >= MAX_BEHIND or self._finishing.is_set()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._tasks:
            task_status.started()
            await trio.sleep_forever()

    def add(
        self, what: str, work: Callable[[], Awaitable[object]], insist: Callable[[], bool]
    ) -> trio.Event:
        """It is tried again while the store is away and `insist` says so. Gives its end."""
        self._jobs.add(done := trio.Event())
        self._tasks.start_soon(self._work_on, what, work, insist, done)
        return done

    async def finish(self) -> None:
        """Give each one last try, for a node that stops."""
        self._finishing.set()
        for done in list(self._jobs):
            await done.wait()

    async def _work_on(
        self,
        what: str,
        work: Callable[[], Awaitable[object]],
        insist: Callable[[], bool],
        done: trio.Event,
    ) -> None:
        try:
            await trio.sleep(BACKGROUND_DELAY)
            while True:
                is_last_try = self._finishing.is_set()
                try:
                    await work()
                    return
                except AenvError as error:
                    log.warning("cannot commit %s: %s", what, error)
                    if is_last_try or not isinstance(error, Unavailable) or not insist():
                        return
                with trio.move_on_after(RETRY_EVERY):
                    await self._finishing.wait()
        except Exception:  # One snapshot's trouble must not end the node.
            log.exception("cannot commit %s", what)
        finally:
            self._jobs.remove(done)
            done.set()
