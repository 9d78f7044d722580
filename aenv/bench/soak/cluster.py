"""Three nodes on one store, and the means to kill, stop, freeze and start each."""

import logging
import math
import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import trio

from aenv.bench.node import BenchNode, run_node
from aenv.bench.soak.model import Worker
from aenv.bench.soak.report import SoakReport
from aenv.bench.soak.store_relay import StoreRelay
from aenv.errors import HostError
from aenv.ids import shard_of
from aenv.tasks import gather

NODES = 3
MIN_WORKERS = 2
FIRST_PORT = 8001  # A node keeps its port, so the SDK's objects outlive a restart.
STOP_TIMEOUT = 30  # The nodes' setting: short, so that an outage can outlast it.
EXIT_TIMEOUT = STOP_TIMEOUT + 120
SECOND_START_DELAY = 5.0
LOG_TAIL_SIZE = 8000  # A node that has crashed says why at the end.

SETTINGS = {
    "AENV_CLUSTER": "127.0.0.1:0",
    "AENV_SPREAD_FORKS": "true",
    "AENV_POOL_SIZE": "1",
    "AENV_SLEEP_AFTER": "2s",  # Shorter than a user's longest wait.
    "AENV_CACHE_SIZE": "1GiB",
    "AENV_STOP_TIMEOUT": f"{STOP_TIMEOUT}s",
}

log = logging.getLogger(__name__)


class Member:
    """One node, through all its restarts."""

    def __init__(
        self, home: Path, port: int, variables: Mapping[str, str], relay: StoreRelay | None
    ) -> None:
        self.home = home
        self.port = port
        self.environment = {**variables, **SETTINGS}
        self.relay = relay  # None with a directory store.
        self.node: BenchNode  # Its latest process.
        self.exited = trio.Event()
        self.is_up = self.is_meant_to_exit = False

    @property
    def node_id(self) -> str:
        return (self.home / "node-id").read_text().strip()


class Cluster:
    def __init__(
        self, members: list[Member], logs: Path, report: SoakReport, nursery: trio.Nursery
    ) -> None:
        self.members = members
        self.deaths: list[Worker] = []  # Those that were killed, or whose node lost its lease.
        self.report = report
        self.healthy_from = -math.inf
        self._logs = logs
        self._nursery = nursery

    @property
    def nodes(self) -> list[BenchNode]:
        """The nodes that are up."""
        return [member.node for member in self.members if member.is_up]

    def worker_number(self, sandbox_id: str) -> int:
        return 1 + shard_of(sandbox_id, self.report.workers)

    def was_healthy_since(self, moment: float) -> bool:
        return all(member.is_up for member in self.members) and self.healthy_from < moment

    @contextmanager
    def disturbed(self, recovery_time: float) -> Iterator[None]:
        """Let requests fail, from now until some seconds after the body."""
        self.healthy_from = math.inf
        yield
        self.healthy_from = trio.current_time() + recovery_time

    async def start_all(self) -> None:
        start = partial(self._nursery.start, self._run_node)
        await start(self.members[0])  # It makes `base`.
        await gather(partial(start, member) for member in self.members[1:])

    async def start(self, member: Member) -> None:
        """Start a node again. If that fails twice, the soak cannot go on."""
        try:
            await self._nursery.start(self._run_node, member)
        except HostError as error:
            self.report.record_loss(f"{member.home.name}: {error}")
            await trio.sleep(SECOND_START_DELAY)
            await self._nursery.start(self._run_node, member)

    async def kill(self, member: Member) -> None:
        self._note_death(member)
        member.is_up, member.is_meant_to_exit = False, True
        member.node.process.kill()
        await member.exited.wait()

    def kill_worker(self, member: Member, sandbox_id: str) -> bool:
        """Kill the worker that runs a sandbox, and return whether there was one."""
        for pid in (pid for pid, name in member.node.vmms().items() if name == sandbox_id):
            self.deaths.append(Worker(member.node_id, self.worker_number(sandbox_id)))
            os.kill(psutil.Process(pid).ppid(), signal.SIGKILL)
            return True
        return False

    async def stop(self, member: Member) -> None:
        """Send SIGTERM, and wait for the exit. Requests go on arriving meanwhile."""
        member.is_meant_to_exit = True
        member.node.process.terminate()
        with trio.move_on_after(EXIT_TIMEOUT):
            await member.exited.wait()
        if (status := member.node.process.returncode) is None:
            self.report.record_loss(f"{member.home.name} runs {EXIT_TIMEOUT} s after SIGTERM")
            await self.kill(member)
        elif status:
            self.report.record_loss(
                f"{member.home.name} stopped with {status}: {_log_tail(member)}"
            )

    @contextmanager
    def frozen(self, member: Member) -> Iterator[None]:
        """Suspend a node's main process. Its workers and guests run on."""
        self._note_death(member)
        member.is_up = False
        member.node.process.send_signal(signal.SIGSTOP)
        yield
        member.node.process.send_signal(signal.SIGCONT)
        member.is_up = True

    async def _run_node(self, member: Member, task_status: trio.TaskStatus[None]) -> None:
        member.exited, member.is_meant_to_exit = trio.Event(), False
        try:
            async with run_node(member.home, member.environment, port=member.port) as member.node:
                member.is_up = True
                task_status.started()
                await member.node.process.wait()
                member.is_up = False
        finally:
            self._keep_log(member)
        member.exited.set()
        if not member.is_meant_to_exit:
            self.report.record_loss(f"{member.home.name} ended by itself: {_log_tail(member)}")
            self._note_death(member)
            await self.start(member)

    def _note_death(self, member: Member) -> None:
        self.deaths += (Worker(member.node_id, 1 + x) for x in range(self.report.workers))

    def _keep_log(self, member: Member) -> None:
        """Check the log of a process that has ended, and add it to those of its forerunners."""
        path = member.home.with_suffix(".log")
        with (self._logs / path.name).open("a") as kept:
            kept.write(text := path.read_text())
        _, found, rest = text.partition("Traceback")
        if found:
            self.report.record_loss(f"{path.stem} logged: {found} ... {rest[-LOG_TAIL_SIZE:]}")


def _log_tail(member: Member) -> str:
    return member.home.with_suffix(".log").read_text()[-LOG_TAIL_SIZE:]
