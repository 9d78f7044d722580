"""Commits snapshots in the background, and retries while the store is unavailable."""

import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

import trio

from aenv.errors import AenvError, Busy, Unavailable
from aenv.retry import retry
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import TemplateRecord
from aenv.tasks import time_limit

# Background work starts this much later, so that the reply gets the CPUs first.
BACKGROUND_DELAY = 0.005
# With this many queued, `sealed` calls wait for their commits too, and captures wait for room.
MAX_QUEUED = 64
ROOM_TIMEOUT = 30.0

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    what: str
    snapshot: Snapshot  # Pinned until it is done.
    template: TemplateRecord | None  # The name that it gives the snapshot, as its only tag.
    has_failed: bool = False
    has_succeeded: bool = False
    done: trio.Event = field(default_factory=trio.Event)  # Also when it is given up.


class CommitQueue:
    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._waiting_for_room = trio.lowlevel.ParkingLot()
        self._nursery: trio.Nursery

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Job]:
        return iter(tuple(self._jobs))

    @property
    def is_full(self) -> bool:
        return len(self._jobs) >= MAX_QUEUED

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    async def wait_for_room(self) -> None:
        with time_limit(ROOM_TIMEOUT, Busy(f"{MAX_QUEUED} snapshots already wait for the store")):
            while self.is_full:
                await self._waiting_for_room.park()

    def add(
        self,
        what: str,
        snapshot: Snapshot,
        work: Callable[[], Awaitable[object]],
        should_retry: Callable[[], bool] = lambda: True,
        template: TemplateRecord | None = None,
    ) -> trio.Event:
        """Run `work` with the snapshot pinned. The event is set when it is done or given up."""
        pins, job = Pins(snapshot), Job(what, snapshot, template)

        def may_yet_succeed(error: Exception) -> bool:
            if not isinstance(error, Unavailable) or not should_retry() or snapshot.lost.is_set():
                return False
            if not job.has_failed:
                log.warning("cannot commit %s, and keeps trying: %s", what, error)
            job.has_failed = True
            return True

        async def run_job() -> None:
            try:
                with pins:
                    await trio.sleep(BACKGROUND_DELAY)
                    await retry(work, math.inf, may_yet_succeed)
                job.has_succeeded = True
            except AenvError as error:
                log.warning("cannot commit %s: %s", what, error)
            except Exception:  # One snapshot's trouble must not end the node.
                log.exception("cannot commit %s", what)
            finally:
                self._jobs.remove(job)
                job.done.set()
                self._waiting_for_room.unpark_all()

        self._jobs.append(job)
        self._nursery.start_soon(run_job)
        return job.done
