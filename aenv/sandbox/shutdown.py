"""Saves a stopping node's sandboxes: to the store if it answers in time, and else to the home."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import trio

from aenv.errors import AenvError, Unavailable
from aenv.ids import is_id
from aenv.retry import delays
from aenv.sandbox.commit_queue import Job
from aenv.sandbox.manager import CONCURRENCY, SandboxManager
from aenv.sandbox.sandbox import Sandbox
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.outbox import Outbox
from aenv.storage.pins import Pins
from aenv.storage.records import Lease, TemplateRecord
from aenv.tasks import gather, race, time_limit

# What takes longer to commit goes to the outbox too, in case the node is killed meanwhile.
COMMIT_TIMEOUT = 20.0
FLUSH_TIMEOUT = 3.0
POLL_INTERVAL = 1.0
MAX_CAPTURE_FAILURES = 3  # Of those that waiting is not likely to fix.

log = logging.getLogger(__name__)


class Shutdown:
    def __init__(self, manager: SandboxManager, outbox: Outbox, *, is_worker: bool = False) -> None:
        """A node's processes share its outbox. A worker has no builds there, and clears nothing."""
        self.others_use_outbox = self._is_worker = is_worker
        self.in_outbox: set[str] = set()  # The ids of sandboxes and of builds.
        self._manager = manager
        self._outbox = outbox
        self._queue = manager.snapshots.commit_queue
        self._deadline = trio.current_time() + manager.config.stop_timeout
        self._named_jobs: dict[str, Job] = {}  # Of `sealed` snapshots, by build id.
        self._capture_failures = Counter[str]()
        self._store_has_failed = False  # In this round, whose other commits then do not wait.

    async def run(self, interrupted: Callable[[], Awaitable[object]]) -> list[str]:
        """Save everything, and return what is lost. `interrupted` ends the wait for the store."""
        self._manager.admission.is_stopping = True

        async def end_wait() -> None:
            await interrupted()
            self.end_wait()
            await trio.sleep_forever()

        await race(self.save_in_rounds, end_wait)
        await self._manager.histories.flush()
        registry = self._manager.registry
        at_risk = registry.unrecorded.keys() | registry.admitted
        with trio.move_on_after(FLUSH_TIMEOUT), suppress(Unavailable):
            await self._manager.node_state.flush()
        if self.in_outbox:
            log.warning(
                "%d sandboxes and snapshots stay in %s, to be committed at the next start",
                len(self.in_outbox),
                self._outbox.folder,
            )
        elif not self.others_use_outbox:
            with _logged("clear the outbox"):  # Only now, since a layer is exported only once.
                await self._outbox.clear()
        # These are saved, even if a request has since left a change of their records in doubt.
        saved = registry.unrecorded.keys() - at_risk
        return sorted(self._unsaved() - self.in_outbox - saved)

    def end_wait(self) -> None:
        self._deadline = trio.current_time()

    def _is_stale(self, name: str) -> bool:
        """Whether a record in the outbox is this process's, and of something that it has saved."""
        is_own = self._manager.shard.has(name) if is_id(name) else not self._is_worker
        return is_own and name not in self.in_outbox

    async def save_in_rounds(self) -> None:
        """Try everything at least once, however short the grace period is."""
        sandboxes = self._manager.registry
        for delay in delays():
            self._store_has_failed = False
            unsaved = [*sandboxes.active(), *sandboxes.unrecorded.values()]
            tried = self._unsaved()
            await gather([partial(self._save, each) for each in unsaved], limit=CONCURRENCY)
            await gather([partial(self._finish, job) for job in self._queue], limit=CONCURRENCY)
            with _logged("tidy the outbox"):
                self.in_outbox &= self._unsaved()
                await self._outbox.delete_records(self._is_stale)
            is_done = not (self._queue or any(map(self._may_yet_save, sandboxes.not_durable())))
            # A request that was under way may have left something new.
            if is_done or (self._time_left() < delay and self._unsaved() <= tried):
                return
            await trio.sleep(min(delay, self._time_left()))

    def _unsaved(self) -> set[str]:
        self._named_jobs |= {_build_id(job.template): job for job in self._queue if job.template}
        builds = {name for name, job in self._named_jobs.items() if not job.has_succeeded}
        return builds | {each.id for each in self._manager.registry.not_durable()}

    def _may_yet_save(self, sandbox: Sandbox) -> bool:
        is_lost = sandbox.commits.sealed and sandbox.commits.sealed.lost.is_set()
        return not is_lost and self._capture_failures[sandbox.id] < MAX_CAPTURE_FAILURES

    def _time_left(self) -> float:
        return max(0, self._deadline - trio.current_time())

    async def _save(self, sandbox: Sandbox) -> None:
        with _logged(f"save sandbox {sandbox.id}"):
            try:
                await self._suspend(sandbox)
            except Exception as error:
                self._capture_failures[sandbox.id] += not isinstance(error, Unavailable)
                raise
            await self._try_store(sandbox.commit_pause)
            if sandbox.commits.is_unrecorded and sandbox.id not in self.in_outbox:
                record = sandbox.commits.paused_record
                await self._export(sandbox.commits.sealed)
                await self._outbox.sandboxes.put(sandbox.id, record)
                self.in_outbox.add(sandbox.id)

    async def _suspend(self, sandbox: Sandbox) -> None:
        """Suspend it, but let no guest that waits for the store hold up the others or the exit."""

        async def waits_for_store() -> bool:
            return sandbox.machine is not None and await sandbox.machine.waits_for_store()

        async def wait_until_blocked() -> None:
            while not await waits_for_store():
                await trio.sleep(POLL_INTERVAL)
                if not self._time_left():
                    sandbox.abort_restore("the node is stopping")

        if not await waits_for_store():
            # A capture that has begun goes on, and a later round finds it done.
            await race(partial(sandbox.suspend, commit=False), wait_until_blocked)
        if sandbox.record.state == "running":
            raise Unavailable("its guest is waiting for the store, and cannot be captured now")

    async def _finish(self, job: Job) -> None:
        """Wait for a background commit: that of a fork's capture, or of a `sealed` call."""
        await self._try_store(job.done.wait)
        if job.done.is_set() or (job.template and _build_id(job.template) in self.in_outbox):
            return
        with _logged(f"save {job.what}"):
            await self._export(job.snapshot)
            if job.template:
                await self._outbox.templates.put(_build_id(job.template), job.template)
                self.in_outbox.add(_build_id(job.template))

    async def _try_store(self, work: Callable[[], Awaitable[None]]) -> None:
        if not self._store_has_failed:
            seconds = min(COMMIT_TIMEOUT, self._time_left())
            try:
                with time_limit(seconds, Unavailable(f"it took more than {seconds:.0f} s")):
                    await work()
            except Unavailable as error:
                log.warning(
                    "cannot commit, and tries for %.0f s more: %s", self._time_left(), error
                )
                self._store_has_failed = True

    async def _export(self, snapshot: Snapshot | None) -> None:
        with Pins(*filter(None, [snapshot])):
            node_id, incarnation = self._manager.node_id, self._manager.lease.incarnation
            lease = Lease(node_id=node_id, incarnation=incarnation, beat=0)
            await self._outbox.leases.update(node_id, lambda _: lease)
            if snapshot and not snapshot.committed:
                manifest = await self._manager.snapshots.export(snapshot, self._outbox.folder)
                await self._outbox.manifests.update(manifest.id, lambda old: old or manifest)


def _build_id(template: TemplateRecord) -> str:
    (build,) = template.tags.values()
    return build.id


@contextmanager
def _logged(what: str) -> Iterator[None]:
    """Log a failure and go on, since the rest must still be saved."""
    try:
        yield
    except AenvError as error:
        log.warning("cannot %s: %s", what, error)
    except Exception:
        log.exception("cannot %s", what)
