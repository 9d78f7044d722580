"""Commits snapshots in the background, and retries while the store is unavailable."""

import logging
from collections.abc import Awaitable, Callable

import trio

from aenv.errors import AenvError, Unavailable
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.pins import Pins

# Background work starts this much later, so that the reply gets the CPUs first.
BACKGROUND_DELAY = 0.005
# With this many queued, `sealed` calls wait for their commits too.
MAX_QUEUED = 64
RETRY_DELAY = 5.0

log = logging.getLogger(__name__)


class CommitQueue:
    def __init__(self) -> None:
        self._jobs: set[trio.Event] = set()
        self._finishing = trio.Event()
        self._nursery: trio.Nursery

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def is_full(self) -> bool:
        return len(self._jobs) >= MAX_QUEUED or self._finishing.is_set()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    def add(
        self,
        what: str,
        snapshot: Snapshot,
        work: Callable[[], Awaitable[object]],
        should_retry: Callable[[], bool] = lambda: True,
    ) -> trio.Event:
        """Run `work` with the snapshot pinned. The event is set when it is done or given up."""
        pins, lost, done = Pins(snapshot), snapshot.lost, trio.Event()

        async def run_job() -> None:
            try:
                with pins:
                    await self._retry(what, work, lambda: should_retry() and not lost.is_set())
            except Exception:  # One snapshot's trouble must not end the node.
                log.exception("cannot commit %s", what)
            finally:
                self._jobs.remove(done)
                done.set()

        self._jobs.add(done)
        self._nursery.start_soon(run_job)
        return done

    async def finish(self) -> None:
        """Give each job one last try, because the node is stopping."""
        self._finishing.set()
        for done in list(self._jobs):
            await done.wait()

    async def _retry(
        self, what: str, work: Callable[[], Awaitable[object]], should_retry: Callable[[], bool]
    ) -> None:
        await trio.sleep(BACKGROUND_DELAY)
        while True:
            is_last_try = self._finishing.is_set()
            try:
                await work()
                return
            except AenvError as error:
                log.warning("cannot commit %s: %s", what, error)
                if is_last_try or not isinstance(error, Unavailable) or not should_retry():
                    return
            with trio.move_on_after(RETRY_DELAY):
                await self._finishing.wait()
