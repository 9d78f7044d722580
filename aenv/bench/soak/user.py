"""One user of the cluster, who does one thing at a time to sandboxes that are theirs alone."""

import random
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from e2b import Sandbox

from aenv.bench.soak import guest_probe
from aenv.bench.soak.checker import Checker, attempt
from aenv.bench.soak.client import Client
from aenv.bench.soak.cluster import Cluster
from aenv.bench.soak.model import Loss, Model, Saved
from aenv.bench.soak.report import SoakReport
from aenv.errors import NotFound

FEWEST_SANDBOXES, MOST_SANDBOXES = 2, 5
MOST_SNAPSHOTS = 4
MOST_CHILDREN = 2

Operation = Callable[[], Awaitable[None]]


class Actor:
    def __init__(
        self, name: str, cluster: Cluster, report: SoakReport, template: str, saved: Saved
    ) -> None:
        self._chance = random.Random(f"{report.seed} {name}")
        self._cluster = cluster
        self._report = report
        self._template = template
        self._client = Client(cluster, name, random.Random(self._chance.random()))
        self._model = Model(cluster.deaths)
        self._model.snapshots[template] = saved
        self._judge = Checker(self._model, self._client, cluster, report)

    async def run(self, until: float) -> None:
        """At the end, all that is left is compared with the model and removed."""
        while trio.current_time() < until and not self._report.is_full:
            await self._take_turn()
        for sandbox_id in list(self._model.sandboxes):
            await self._judge.retire(sandbox_id)
        for snapshot_id in self._own_snapshots():
            await self._judge.retire_snapshot(snapshot_id)
        await self._judge.retire_strays()

    async def _take_turn(self) -> None:
        model, judge = self._model, self._judge
        if len(snapshots := self._own_snapshots()) > MOST_SNAPSHOTS:
            return await judge.retire_snapshot(snapshots[0])
        if len(model.sandboxes) < FEWEST_SANDBOXES:
            return await self._perform("create", self._create, None)
        sandbox_id = self._chance.choice(list(model.sandboxes))
        if state := await judge.glance(sandbox_id):
            choices = self._choices(sandbox_id, state)
            (chosen,) = self._chance.choices(choices, [weight for _, weight, _ in choices])
            await self._perform(chosen[0], chosen[2], sandbox_id)
        return None

    def _choices(self, sandbox_id: str, state: str) -> list[tuple[str, int, Operation]]:
        """Each with its kind and its weight."""
        has_room = len(self._model.sandboxes) < MOST_SANDBOXES
        own = [x for x, saved in self._model.snapshots.items() if saved.sandbox_id == sandbox_id]
        always: list[tuple[str, int, Operation]] = [
            ("create", has_room, self._create),
            ("rollback", 3 * bool(own), partial(self._roll_back, sandbox_id, own)),
            ("kill", 1, partial(self._kill, sandbox_id)),
        ]
        if state == "paused":
            return [*always, ("resume", 8, partial(self._resume, sandbox_id))]
        file = self._chance.choice(guest_probe.FILES)
        return [
            *always,
            ("write a file", 4, partial(self._change, sandbox_id, file)),
            ("change memory", 4, partial(self._change, sandbox_id, guest_probe.MEMORY)),
            ("pause", 4, partial(self._pause, sandbox_id)),
            ("snapshot", 2, partial(self._snapshot, sandbox_id)),
            ("fork", 2 * has_room, partial(self._fork, sandbox_id)),
        ]

    async def _perform(self, kind: str, operation: Operation, subject: str | None) -> None:
        before = set(self._model.sandboxes)
        is_acknowledged = await attempt(kind, operation, self._cluster, self._report)
        if not is_acknowledged:
            # The request may yet take effect, so nothing more could be expected of its sandbox.
            if subject and kind != "create":
                await self._judge.retire(subject)
            await self._judge.retire_strays()
        elif subject and kind in ("resume", "rollback", "snapshot", "fork"):
            await self._judge.compare(subject)
        for sandbox_id in [each for each in self._model.sandboxes if each not in before]:
            await self._judge.compare(sandbox_id)

    def _own_snapshots(self) -> list[str]:
        """Oldest first."""
        return [each for each in self._model.snapshots if each != self._template]

    async def _create(self) -> None:
        snapshot_id = self._chance.choice(list(self._model.snapshots))
        with self._model.creating(snapshot_id) as started:
            started.append(await self._client.create(snapshot_id))

    async def _change(self, sandbox_id: str, part: int) -> None:
        seed = self._chance.getrandbits(48)
        with self._model.changing(sandbox_id, part, guest_probe.digest(guest_probe.pattern(seed))):
            await self._client.inside(sandbox_id, partial(guest_probe.change, part=part, seed=seed))

    async def _pause(self, sandbox_id: str) -> None:
        with self._model.pausing(sandbox_id):
            if not await self._client.sdk(Sandbox.pause, sandbox_id):
                raise Loss(f"sandbox {sandbox_id} was paused already")

    async def _resume(self, sandbox_id: str) -> None:
        with self._model.resuming(sandbox_id):
            await self._client.inside(sandbox_id, lambda _: None)

    async def _snapshot(self, sandbox_id: str) -> None:
        with self._model.snapshotting(sandbox_id) as taken:
            taken.append((await self._client.sdk(Sandbox.create_snapshot, sandbox_id)).snapshot_id)

    async def _fork(self, sandbox_id: str) -> None:
        with self._model.forking(sandbox_id) as started:
            started += await self._client.fork(sandbox_id, self._chance.randint(1, MOST_CHILDREN))

    async def _roll_back(self, sandbox_id: str, snapshot_ids: list[str]) -> None:
        snapshot_id, path = self._chance.choice(snapshot_ids), f"/sandboxes/{sandbox_id}/rollback"
        with self._model.rolling_back(sandbox_id, snapshot_id):
            (await self._client.http("POST", path, snapshotID=snapshot_id)).raise_for_status()

    async def _kill(self, sandbox_id: str) -> None:
        with self._model.killing(sandbox_id):
            if not await self._client.sdk(Sandbox.kill, sandbox_id):
                raise NotFound(f"sandbox {sandbox_id} was gone before its kill")
