"""Three nodes on one store, of which one at a time is killed and started again."""

import logging
import math
import random
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import trio

from aenv.bench.node import BenchNode, run_node
from aenv.bench.soak.report import SoakReport
from aenv.cluster.membership import REVOKE_AFTER
from aenv.tasks import gather

NODES = 3
KILL_INTERVAL_RANGE = 5.0, 25.0  # Seconds between a node's return and the next kill.
# Mostly a node is back before its peers revoke its lease, and sometimes well after.
DOWNTIMES = 0.0, 0.0, 3.0, 2 * REVOKE_AFTER
CACHE_LOSS_CHANCE = 0.25
# For how long after a node's return its peers may still fail on its old incarnation.
RECOVERY_TIME = REVOKE_AFTER
LOG_TAIL_SIZE = 8000  # A node that has crashed says why at the end.

log = logging.getLogger(__name__)


class Cluster:
    def __init__(
        self, folder: Path, variables: Mapping[str, str], report: SoakReport, nursery: trio.Nursery
    ) -> None:
        self.deaths: list[str] = []  # The id of each node that was killed.
        self._homes = [folder / f"node{number}" for number in range(NODES)]
        self._environment = {
            **variables,
            "AENV_STORE": str(folder / "store"),
            "AENV_CLUSTER": "127.0.0.1:0",
            "AENV_SPREAD_FORKS": "true",
            "AENV_POOL_SIZE": "1",
        }
        self.report = report
        self._nursery = nursery
        self._up: dict[Path, tuple[BenchNode, trio.CancelScope]] = {}
        self._recovering_until = -math.inf

    @property
    def nodes(self) -> list[BenchNode]:
        """The nodes that are up."""
        return [self._up[home][0] for home in self._homes if home in self._up]

    def was_healthy_since(self, moment: float) -> bool:
        return len(self._up) == NODES and self._recovering_until < moment

    async def start(self) -> None:
        start = partial(self._nursery.start, self._run_node)
        await start(self._homes[0])  # It makes `base`.
        await gather(partial(start, home) for home in self._homes[1:])

    async def kill_nodes_until(self, rng: random.Random, until: float) -> None:
        while (due := trio.current_time() + rng.uniform(*KILL_INTERVAL_RANGE)) < until:
            await trio.sleep_until(due)
            home, downtime = rng.choice(sorted(self._up)), rng.choice(DOWNTIMES)
            self._record_death(home).cancel()
            log.info("killing node %s for %.0f s", self.deaths[-1], downtime)
            self.report.faults["nodes killed"] += 1
            await trio.sleep(1 + downtime)
            if rng.random() < CACHE_LOSS_CHANCE:
                self.report.faults["caches deleted"] += 1
                await trio.to_thread.run_sync(shutil.rmtree, home / "cache", True)
            await self._restart(home)

    def _record_death(self, home: Path) -> trio.CancelScope:
        self.deaths.append((home / "node-id").read_text().strip())
        return self._up.pop(home)[1]

    async def _restart(self, home: Path) -> None:
        await self._nursery.start(self._run_node, home)
        self._recovering_until = trio.current_time() + RECOVERY_TIME

    async def _run_node(self, home: Path, task_status: trio.TaskStatus[None]) -> None:
        """Run a node until its scope is cancelled, which sends SIGKILL."""
        with trio.CancelScope() as scope:
            async with run_node(home, self._environment) as node:
                self._up[home] = node, scope
                task_status.started()
                try:
                    await node.process.wait()
                finally:
                    self._check_log(home)
            log_tail = home.with_suffix(".log").read_text()[-LOG_TAIL_SIZE:]
            self.report.record_loss(f"{home.name} ended by itself: {log_tail}")
            self._record_death(home)
            await self._restart(home)

    def _check_log(self, home: Path) -> None:
        _, found, rest = home.with_suffix(".log").read_text().partition("Traceback")
        if found:
            self.report.record_loss(f"{home.name} logged: {found} ... {rest[-LOG_TAIL_SIZE:]}")
