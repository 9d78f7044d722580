"""Runs a node's builds, each in a task that always records an outcome in the store."""

import logging
import math
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial

import trio

from aenv.errors import AenvError, Busy, Conflict, Unavailable
from aenv.fair_queue import FairLimiter
from aenv.ids import derived_id
from aenv.retry import retry
from aenv.sandbox.usage import ONE_BUILD
from aenv.storage.pins import Pins
from aenv.storage.records import BuildRecord
from aenv.tasks import KeyedLock, race, time_limit
from aenv.teams import TeamScoped
from aenv.template.builds.build_job import BuildJob
from aenv.template.builds.build_store import CANCELLED, BuildLog, BuildStore
from aenv.template.builds.outages import outlast_outage
from aenv.template.builds.recipe import Recipe
from aenv.template.builds.services import BuildServices
from aenv.template.names import Reference

MAX_QUEUED = 4096  # For each team.
CLAIM_TIMEOUT = 20.0
SHUTDOWN_TIMEOUT = 10.0

log = logging.getLogger(__name__)


class Builder(TeamScoped):
    def __init__(self, services: BuildServices, build_store: BuildStore) -> None:
        self.build_store = build_store
        self.uploads = services.uploads
        self._services = services
        self._slots = FairLimiter(services.config.max_builds)
        self._unfinished = Counter[str]()  # By team.
        self._recipe_locks = KeyedLock[str]()
        self._nursery: trio.Nursery

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    async def start(self, template_id: str, build_id: str, recipe: Recipe) -> None:
        if self._unfinished[self.team] >= MAX_QUEUED:
            raise Busy(f"the node already has {MAX_QUEUED} builds to do")
        # The task claims it, so that a client that leaves cannot orphan a claimed build.
        report, outcome = trio.open_memory_channel[Exception | None](1)
        self._nursery.start_soon(self._run_build, template_id, build_id, recipe, report)
        late = Unavailable(f"the store is unavailable; build {build_id} may start once it is back")
        with time_limit(CLAIM_TIMEOUT, late):
            if error := await outcome.receive():
                raise error

    async def _run_build(
        self,
        template_id: str,
        build_id: str,
        recipe: Recipe,
        report: trio.MemorySendChannel[Exception | None],
    ) -> None:
        self._unfinished[self.team] += 1
        try:
            async with AsyncExitStack() as quota:
                try:
                    await quota.enter_async_context(self._services.booter.claim_quota(ONE_BUILD))
                    build = await self.build_store.claim(template_id, build_id)
                except Exception as error:
                    return report.send_nowait(error)
                report.send_nowait(None)
                await self._build_and_record(build, recipe, quota)
        finally:
            self._unfinished[self.team] -= 1

    async def _build_and_record(
        self, build: BuildRecord, recipe: Recipe, quota: AsyncExitStack
    ) -> None:
        build_log = self.build_store.open_log(build)
        try:
            build = await self._build_or_fail(build, recipe, build_log)
            await quota.aclose()  # Whoever sees the outcome may start the next build.
            await self._record_outcome(build, build_log)
        except BaseException:  # Cancellation, which may come as a group.
            if build.status == "building":
                build = _failed(build, build_log, f"node {build.node_id} stopped during the build")
            with trio.move_on_after(SHUTDOWN_TIMEOUT, shield=True):
                await self._record_outcome(build, build_log)
            raise

    async def _build_or_fail(
        self, build: BuildRecord, recipe: Recipe, build_log: BuildLog
    ) -> BuildRecord:
        try:
            with Pins() as pins:
                run = partial(self._build, build, recipe, build_log, pins)
                cancelled = partial(self.build_store.fail_when_cancelled, build)
                return await race(run, build_log.flush_forever, cancelled)
        except AenvError as error:
            return _failed(build, build_log, str(error))
        except Exception:  # A fault in one build must not end the node and its sandboxes.
            log.exception("build %s failed", build.id)
            return _failed(build, build_log, "an internal error; the node's log has the details")

    async def _build(
        self, build: BuildRecord, recipe: Recipe, build_log: BuildLog, pins: Pins
    ) -> BuildRecord:
        # Trainers start the same build once per trial. All but the first then find it cached.
        key = derived_id(self.team, recipe, build.cpus, build.memory)
        if key in self._recipe_locks.in_use or not self._slots.available:
            build_log.write("Waiting for other builds")
        timeout = self._services.config.build_timeout
        async with self._recipe_locks.hold(key), self._slots.hold(self.team):
            with time_limit(timeout, AenvError(f"it took over {timeout} s (build_timeout)")):
                job = BuildJob(self._services, build, recipe, build_log, pins)
                snapshot, startup = await job.run()
        build_log.step = "finalize"

        async def publish() -> None:
            now = await self.build_store.get(build.template_id, build.id)
            if now.failure == CANCELLED:
                raise Conflict(CANCELLED)
            if now.status != "building":
                raise Conflict(f"node {build.node_id} was given up for dead during the build")
            await self._services.catalog.publish(
                snapshot, Reference(build.name), tags=build.tags, build_id=build.id, startup=startup
            )

        await outlast_outage(publish, build_log.write, committing=snapshot)
        build_log.write(f"Built {', '.join(f'{build.name}:{tag}' for tag in build.tags)}")
        size = {"cpus": snapshot.guest.cpus, "memory": snapshot.guest.memory}
        return build.replace(status="ready", disk_size=snapshot.disk.size, **size)

    async def _record_outcome(self, build: BuildRecord, build_log: BuildLog) -> None:
        """Write the log and then the outcome, since clients stop reading once they see one."""
        report = partial(log.warning, "cannot record the end of build %s yet: %s", build.id)
        for write in build_log.flush, partial(self.build_store.finish, build):
            try:
                await retry(write, math.inf, on_first_retry=report)
            except Unavailable as error:  # The node is stopping, and its time is up.
                report(error)
            except Exception:  # This must not lose the outcome, or stop the node.
                log.exception("cannot record the end of build %s", build.id)


def _failed(build: BuildRecord, build_log: BuildLog, message: str) -> BuildRecord:
    message = message.encode(errors="backslashreplace").decode()  # It may quote a guest's path.
    build_log.write(message, "error")
    return build.replace(status="error", failure=message, failed_step=build_log.step)
