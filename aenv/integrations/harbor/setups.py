"""Sets each task up once, and keeps the running result for its trials to start from.

That result is a paused sandbox. It costs its node nothing, and expires if this process is killed.
"""

import asyncio
import atexit
import logging
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from aenv.client.api import ApiError, Client, connect, segment
from aenv.client.builds import Build
from aenv.client.envd import TOOLS_DIR, Guest
from aenv.errors import AenvError
from aenv.integrations.harbor.compose import ComposeProject
from aenv.integrations.harbor.sandboxes import LeasedSandbox
from aenv.integrations.harbor.shells import Command, ContainerShell, Shell
from aenv.integrations.harbor.single import SingleContainer
from aenv.integrations.harbor.tasks import MAIN_SERVICE, Task, TemplateRequest
from aenv.integrations.harbor.threads import Cancellation, Work, in_thread

RETENTION = 6 * 3600
CLEAN_UP_TIMEOUT = 20.0
HEALTH_INTERVAL = 1.0
PROCESS_LABEL = "harbor.process"

log = logging.getLogger(__name__)


class Setup(NamedTuple):
    snapshot_id: str
    containers: dict[str, str]  # By service. Empty unless the task uses Compose.

    def shell(self, guest: Guest) -> Shell:
        main = self.containers.get(MAIN_SERVICE)
        return ContainerShell(guest, main) if main else Shell(guest)


class Setups:
    """The set-ups of one process. At its exit, they and any sandbox of theirs are removed."""

    def __init__(self) -> None:
        self.kept: set[str] = set()  # Sandboxes that the user has asked to keep.
        self._id = uuid.uuid4().hex
        self._work: dict[Task, Work[Setup]] = {}
        self._abandoned: list[Work[Setup]] = []
        self._waiters: Counter[Task] = Counter()

    async def start_trial(
        self, task: Task, labels: Mapping[str, str], trial: str, logger: logging.Logger = log
    ) -> tuple[LeasedSandbox, Setup]:
        """Start a copy of the task's running set-up, which is made first if there is none."""
        labels = {**labels, PROCESS_LABEL: self._id}
        may_retry = True
        while True:
            work = self._work.get(task) or self._begin(task, labels, logger)
            setup = await self._wait_for(task, work)
            start = partial(LeasedSandbox, setup.snapshot_id, labels | {"harbor.trial": trial})
            try:
                return await in_thread(partial(start, {}, task.egress), LeasedSandbox.kill), setup
            except ApiError as error:
                if error.status != 404 or not may_retry:
                    raise
            self._forget(task, work)  # It has expired.
            may_retry = False

    def clean_up(self) -> None:
        everything = [*self._work.values(), *self._abandoned]
        for work in everything:
            work.cancellation.set()
        wait([work.future for work in everything], CLEAN_UP_TIMEOUT)
        self._work.clear()
        try:
            with connect(timeout=CLEAN_UP_TIMEOUT) as client:
                ours = client.list_all("/v2/sandboxes", metadata=f"{PROCESS_LABEL}={self._id}")
                for sandbox_id in {each["sandboxID"] for each in ours} - self.kept:
                    with suppress(ApiError):
                        client.call("DELETE", f"/sandboxes/{sandbox_id}")
        except AenvError as error:
            log.warning("some sandboxes are left to expire: %s", error)

    def _begin(self, task: Task, labels: Mapping[str, str], logger: logging.Logger) -> Work[Setup]:
        atexit.unregister(self.clean_up)
        atexit.register(self.clean_up)
        self._work[task] = Work(partial(_set_up, task, labels, logger))
        return self._work[task]

    async def _wait_for(self, task: Task, work: Work[Setup]) -> Setup:
        """Wait with the task's other trials. The set-up stops when the last one gives up."""
        self._waiters[task] += 1
        try:
            return await asyncio.wrap_future(work.future)
        except asyncio.CancelledError:
            if self._waiters[task] == 1 and not work.future.done():
                work.cancellation.set()
                self._abandoned = [x for x in (*self._abandoned, work) if not x.future.done()]
                self._forget(task, work)
            raise
        except Exception:
            self._forget(task, work)  # A later trial tries again.
            raise
        finally:
            self._waiters[task] -= 1

    def _forget(self, task: Task, work: Work[Setup]) -> None:
        if self._work.get(task) is work:
            del self._work[task]


def _set_up(
    task: Task, labels: Mapping[str, str], logger: logging.Logger, cancellation: Cancellation
) -> Setup:
    # The name lasts only until the sandbox exists. The build's steps stay in the node's cache.
    name = f"harbor/{uuid.uuid4().hex}"
    with connect() as client:
        kind = (ComposeProject if task.compose_files else SingleContainer)(client, task)
        try:
            _build(client, name, kind.request, task, logger, cancellation)
            started = time.monotonic()
            sandbox = LeasedSandbox(name, labels, kind.sandbox_env, task.egress, cancellation)
        finally:
            with suppress(AenvError):
                client.call("DELETE", f"/templates/{segment(name)}")
    try:
        _make_log_folders(task, Shell(sandbox.guest), cancellation)
        setup = Setup("", kind.start(sandbox.guest, cancellation))
        _wait_until_healthy(task, setup.shell(sandbox.guest), cancellation)
        setup = setup._replace(snapshot_id=sandbox.pause(RETENTION))
    except BaseException:
        with suppress(AenvError):
            sandbox.kill()
        raise
    logger.debug("aenv: set %s up in %.1f s", task.name, time.monotonic() - started)
    return setup


def _build(
    client: Client,
    name: str,
    request: TemplateRequest,
    task: Task,
    logger: logging.Logger,
    cancellation: Cancellation,
) -> None:
    started, build = time.monotonic(), Build(client, name, **request.sizes)
    with build.cancelled_on_error():
        for digest, files in request.uploads.items():
            cancellation.sleep()
            build.upload(digest, files.write)
        build.start(request.recipe | {"force": task.force_build})
        for entry in build.follow(cancellation.sleep):
            logger.debug("%s", entry["message"])
            cancellation.sleep()
    logger.debug("aenv: built %s in %.1f s", task.name, time.monotonic() - started)


def _make_log_folders(task: Task, shell: Shell, cancellation: Cancellation) -> None:
    script = f'PATH={TOOLS_DIR}; for each; do mkdir -p "$each" && chmod 777 "$each" || exit; done'
    command = Command([f"{TOOLS_DIR}/sh", "-c", script, "sh", *task.log_folders], user="root")
    shell.run(command, cancellation).check("making the folders for logs")


def _wait_until_healthy(task: Task, shell: Shell, cancellation: Cancellation) -> None:
    """Wait here, so that no trial has to. If the check never passes, Harbor's own run says so."""
    if check := task.health_check:
        command = Command(["bash", "-c", check.command], task.workdir, timeout=check.timeout)
        deadline = time.monotonic() + check.patience
        while time.monotonic() < deadline:
            with suppress(RuntimeError):  # It timed out.
                if shell.run(command, cancellation).code == 0:
                    break
            cancellation.sleep(HEALTH_INTERVAL)
