"""A team that runs all that its quota allows through each fault, and then asks for more."""

import random

from e2b import Sandbox

from aenv.bench.soak.checker import attempt
from aenv.bench.soak.client import LIFETIME, Client
from aenv.bench.soak.cluster import Cluster
from aenv.bench.soak.model import Loss
from aenv.tasks import gather

TEAM, QUOTA = "small", 2


class QuotaUser:
    def __init__(self, cluster: Cluster, key: str) -> None:
        self._cluster = cluster
        self._client = Client(cluster, TEAM, random.Random(f"{cluster.report.seed} {TEAM}"), key)

    async def check(self) -> None:
        """Call it between faults, since a cluster that is split may grant more."""
        await attempt("fill a quota", self._fill, self._cluster)

    async def kill_all(self) -> None:
        await self._client.kill_all()

    async def _fill(self) -> None:
        """Free a place, and ask for one sandbox too many, at once and through any nodes."""
        running = await self._client.own_sandboxes("running")
        if running:
            await self._client.sdk(Sandbox.kill, running.pop())
        room = QUOTA - len(running)
        granted = sum(await gather([self._start] * (max(room, 0) + 1)))
        if granted != room:
            raise Loss(f"a team with {len(running)} of {QUOTA} sandboxes could start {granted}")

    async def _start(self) -> bool:
        body = {"templateID": "base", "timeout": LIFETIME, "metadata": self._client.tag}
        reply = await self._client.http("POST", "/v2/sandboxes", **body)
        if reply.status_code == 429 and "maxSandboxes" in reply.text:
            self._cluster.report.refused_by_quota += 1
            return False
        reply.raise_for_status()
        self._cluster.report.granted_by_quota += 1
        return True
