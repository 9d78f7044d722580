"""Three nodes on one store, of which one at a time is killed and started again."""

import logging
import math
import os
import random
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import trio

from aenv.bench.node import Subject, run_subject
from aenv.bench.soak.report import SoakReport
from aenv.cluster.membership import REVOKE_AFTER
from aenv.tasks import gather

NODES = 3
CALM = 5.0, 25.0  # The least and the most seconds between a node's return and the next kill.
# Mostly a node is back before its peers revoke its lease, and sometimes well after.
DOWNTIMES = 0.0, 0.0, 3.0, 2 * REVOKE_AFTER
CACHE_LOSS_CHANCE = 0.25
# For how long after a node's return its peers may still trip over its former self.
AFTERMATH = REVOKE_AFTER
QUOTED_LOG = 8000  # From its end, where a node that has crashed says why.

log = logging.getLogger(__name__)


class Cluster:
    def __init__(
        self,
        folder: Path,
        environment: Mapping[str, str],
        report: SoakReport,
        tasks: trio.Nursery,
    ) -> None:
        self.deaths: list[str] = []  # The id of each node that was killed.
        self._homes = [folder / f"node{number}" for number in range(NODES)]
        self._environment = {
            **environment,
            "AENV_STORE": str(folder / "store"),
            "AENV_CLUSTER": "127.0.0.1:0",
            "AENV_SPREAD_FORKS": "true",
            "AENV_POOL_SIZE": "1",
        }
        self._report = report
        self._tasks = tasks
        self._up: dict[Path, tuple[Subject, trio.CancelScope]] = {}
        self._troubled_until = -math.inf

    @property
    def nodes(self) -> list[Subject]:
        """Those that are up."""
        return [self._up[home][0] for home in self._homes if home in self._up]

    def was_calm_since(self, moment: float) -> bool:
        return len(self._up) == NODES and self._troubled_until < moment

    async def start(self) -> None:
        first, *others = (partial(self._tasks.start, self._live, home) for home in self._homes)
        await first()  # It makes `base`.
        await gather(others)

    async def keep_killing(self, chance: random.Random, until: float) -> None:
        while (due := trio.current_time() + chance.uniform(*CALM)) < until:
            await trio.sleep_until(due)
            home, downtime = chance.choice(sorted(self._up)), chance.choice(DOWNTIMES)
            self._note_death(home).cancel()
            log.info("killing node %s for %.0f s", self.deaths[-1], downtime)
            self._report.faults["nodes killed"] += 1
            await trio.sleep(1 + downtime)
            if chance.random() < CACHE_LOSS_CHANCE:
                self._report.faults["caches deleted"] += 1
                await trio.to_thread.run_sync(shutil.rmtree, home / "cache", True)
            await self._start_again(home)

    def _note_death(self, home: Path) -> trio.CancelScope:
        self.deaths.append((home / "node-id").read_text().strip())
        return self._up.pop(home)[1]

    async def _start_again(self, home: Path) -> None:
        await self._tasks.start(self._live, home)
        self._troubled_until = trio.current_time() + AFTERMATH

    async def _live(self, home: Path, task_status: trio.TaskStatus[None]) -> None:
        """One life of a node. Cancelling it is SIGKILL."""
        with trio.CancelScope() as life:
            async with run_subject(home, self._environment) as node:
                self._up[home] = node, life
                task_status.started()
                try:
                    await _wait_for_end(node.pid)
                finally:
                    self._read_log(home)
            last_words = home.with_suffix(".log").read_text()[-QUOTED_LOG:]
            self._report.note_loss(f"{home.name} ended by itself: {last_words}")
            self._note_death(home)
            await self._start_again(home)

    def _read_log(self, home: Path) -> None:
        _, found, rest = home.with_suffix(".log").read_text().partition("Traceback")
        if found:
            self._report.note_loss(f"{home.name} logged: {found} ... {rest[-QUOTED_LOG:]}")


async def _wait_for_end(pid: int) -> None:
    handle = os.pidfd_open(pid)
    try:
        await trio.lowlevel.wait_readable(handle)
    finally:
        os.close(handle)
