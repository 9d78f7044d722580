"""A simulated user, who does one random operation at a time on sandboxes of their own."""

import random
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import NamedTuple

import httpx
import trio
from e2b import Sandbox

from aenv.bench.soak import guest_probe
from aenv.bench.soak.checker import RETRY_DELAY, Checker, attempt
from aenv.bench.soak.client import Client
from aenv.bench.soak.cluster import Cluster
from aenv.bench.soak.model import Loss, Model
from aenv.bench.soak.teams import Team
from aenv.config import MIB
from aenv.errors import NotFound

MIN_SANDBOXES, MAX_SANDBOXES = 2, 5
MAX_SNAPSHOTS = 4
MAX_CHILDREN = 2
MAX_FILE_SIZE = 2 * MIB
WAITS = 0, 0, 0, 3

Operation = Callable[[], Awaitable[None]]
Choice = tuple[str, int, Operation]  # With its kind and weight.


class Belongings(NamedTuple):
    sandboxes: list[str]
    snapshots: list[str]
    volumes: list[str]


class User:
    def __init__(self, name: str, cluster: Cluster, team: Team) -> None:
        self.team = team
        self._rng = random.Random(f"{cluster.report.seed} {name}")
        self._cluster = cluster
        self._template = team.template
        self._client = Client(cluster, name, random.Random(self._rng.random()), team.key)
        self._model = Model(cluster.deaths)
        self._model.snapshots[team.template] = team.saved
        self._checker = Checker(self._model, self._client, cluster)
        self._turn = trio.Lock()

    @property
    def belongings(self) -> Belongings:
        model = self._model
        volumes = [model.volume.id] if model.volume else []
        return Belongings(list(model.sandboxes), list(model.snapshots), volumes)

    async def run(self, done: trio.Event) -> None:
        while not done.is_set() and not self._cluster.report.is_full:
            async with self._turn:
                await self._step()

    def expect_drain(self) -> AbstractContextManager[None]:
        return self._model.draining()

    async def check_all(self) -> int:
        """Compare every sandbox with the model, resuming none. Returns how many there are."""
        async with self._turn:
            for sandbox_id in list(self._model.sandboxes):
                await self._checker.compare(sandbox_id, resume=False)
            return len(self._model.sandboxes)

    async def clean_up(self) -> None:
        """Compare all that is left with the model, and remove it."""
        for sandbox_id in list(self._model.sandboxes):
            await self._checker.check_and_kill(sandbox_id)
        for snapshot_id in self._own_snapshots():
            await self._checker.check_and_delete_snapshot(snapshot_id)
        await self._checker.kill_untracked()

    async def kill_all(self) -> None:
        await self._client.kill_all()

    async def _step(self) -> None:
        model, checker = self._model, self._checker
        if len(snapshots := self._own_snapshots()) > MAX_SNAPSHOTS:
            return await checker.check_and_delete_snapshot(snapshots[0])
        if len(model.sandboxes) < MIN_SANDBOXES:
            return await self._perform("create", self._create, None)
        sandbox_id = self._pick_sandbox()
        if state := await checker.poll_state(sandbox_id):
            choices = self._choices(sandbox_id, state)
            (chosen,) = self._rng.choices(choices, [weight for _, weight, _ in choices])
            if state == "running" and chosen[0] != "create" and await self._is_asleep(sandbox_id):
                self._cluster.report.on_sleeping[chosen[0]] += 1
            await self._perform(chosen[0], chosen[2], sandbox_id)
        return None

    def _pick_sandbox(self) -> str:
        return self._rng.choice(list(self._model.sandboxes))

    async def _is_asleep(self, sandbox_id: str) -> bool:
        """Wait a little now and then, as for a model. What fails here, the operation will meet."""
        await trio.sleep(self._rng.choice(WAITS))
        with suppress(httpx.HTTPError):
            reply = await self._client.http("GET", f"/sandboxes/{sandbox_id}/memory")
            return bool(reply.raise_for_status().json()["asleep"])
        return False

    def _choices(self, sandbox_id: str, state: str) -> list[Choice]:
        """The operations that are possible in this state."""
        has_room = self._has_room
        own = [x for x, saved in self._model.snapshots.items() if saved.sandbox_id == sandbox_id]
        always: list[Choice] = [
            ("create", has_room, self._create),
            ("rollback", 3 * bool(own), partial(self._roll_back, sandbox_id, own)),
            ("kill", 1, partial(self._kill, sandbox_id)),
        ]
        if state == "paused":
            return [*always, ("resume", 8, partial(self._resume, sandbox_id))]
        file = self._rng.choice(guest_probe.FILES)
        return [
            *always,
            ("write a file", 2, partial(self._change, file, sandbox_id)),
            ("write and sync", 4, partial(self._write, file, sandbox_id)),
            ("change memory", 3, partial(self._change, guest_probe.MEMORY, sandbox_id)),
            ("pause", 4, partial(self._pause, sandbox_id)),
            ("snapshot", 2, partial(self._snapshot, sandbox_id)),
            ("fork", 2 * has_room, partial(self._fork, sandbox_id)),
        ]

    async def _perform(self, kind: str, operation: Operation, target: str | None) -> None:
        before = set(self._model.sandboxes)
        is_acknowledged = await attempt(kind, operation, self._cluster)
        self._cluster.report.by_team[self.team.name] += is_acknowledged
        if not is_acknowledged:
            # The request may yet take effect, so nothing more could be expected of its sandbox.
            if target and kind != "create":
                await self._checker.check_and_kill(target)
            await self._checker.kill_untracked()
            await trio.sleep(RETRY_DELAY)
        elif target and kind in ("resume", "rollback", "snapshot", "fork"):
            await self._checker.compare(target)
        for sandbox_id in [each for each in self._model.sandboxes if each not in before]:
            await self._checker.compare(sandbox_id)

    @property
    def _has_room(self) -> bool:
        return len(self._model.sandboxes) < MAX_SANDBOXES

    def _own_snapshots(self) -> list[str]:
        """The snapshots that this user took, oldest first."""
        return [each for each in self._model.snapshots if each != self._template]

    async def _create(self) -> None:
        snapshot_id = self._rng.choice(list(self._model.snapshots))
        with self._model.creating(snapshot_id) as started:
            started.append(await self._client.create(snapshot_id))

    async def _change(self, part: int, sandbox_id: str) -> None:
        seed = self._rng.getrandbits(48)
        change = partial(guest_probe.change, part=part, seed=seed)
        with self._model.changing(sandbox_id, part, guest_probe.digest(guest_probe.pattern(seed))):
            await self._checker.call(sandbox_id, change)

    async def _write(self, part: int, sandbox_id: str, size: int | None = None) -> None:
        seed, size = self._rng.getrandbits(48), size or self._rng.randint(1, MAX_FILE_SIZE)
        write = partial(guest_probe.write_synced, part=part, seed=seed, size=size)
        digest = guest_probe.digest(guest_probe.pattern(seed, size))
        with self._model.changing(sandbox_id, part, digest):
            await self._checker.call(sandbox_id, write)

    async def _pause(self, sandbox_id: str) -> None:
        with self._model.pausing(sandbox_id):
            if not await self._client.sdk(Sandbox.pause, sandbox_id):
                raise Loss(f"sandbox {sandbox_id} was paused already")

    async def _resume(self, sandbox_id: str) -> None:
        with self._model.resuming(sandbox_id):
            await self._client.connect(sandbox_id)

    async def _snapshot(self, sandbox_id: str) -> None:
        with self._model.snapshotting(sandbox_id) as taken:
            taken.append((await self._client.sdk(Sandbox.create_snapshot, sandbox_id)).snapshot_id)

    async def _fork(self, sandbox_id: str) -> None:
        with self._model.forking(sandbox_id) as started:
            started += await self._client.fork(sandbox_id, self._rng.randint(1, MAX_CHILDREN))

    async def _roll_back(self, sandbox_id: str, snapshot_ids: list[str]) -> None:
        snapshot_id, path = self._rng.choice(snapshot_ids), f"/sandboxes/{sandbox_id}/rollback"
        with self._model.rolling_back(sandbox_id, snapshot_id):
            (await self._client.http("POST", path, snapshotID=snapshot_id)).raise_for_status()

    async def _kill(self, sandbox_id: str) -> None:
        with self._model.killing(sandbox_id):
            if not await self._client.sdk(Sandbox.kill, sandbox_id):
                raise NotFound(f"sandbox {sandbox_id} was gone before its kill")
