"""Collectors beside commits, loads, deletes and crashes, in virtual time and from a seed."""

import os
import random
from contextlib import suppress
from functools import partial

import pytest
import trio
import trio.testing

from aenv import retry
from aenv.errors import Conflict, Damaged, NotFound, Unavailable
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.gc.collector import Sweep
from aenv.storage.gc.roots import Roots
from aenv.storage.manifests import Manifests
from aenv.storage.pins import Pins
from aenv.storage.records import NodeState, SandboxRecord
from aenv.storage.table import Table
from aenv.storage.volumes import with_version
from aenv.template.names import Reference
from tests.storage.gc.small_node import SmallNode, missing_keys, names_in, needed_keys, version_of
from tests.support.memory_store import MemoryStore
from tests.support.repeatable import schedule_by

# Raise it for a longer search.
SEEDS = range(int(os.environ.get("AENV_TEST_SEEDS", "4")))
DURATION = 300
NAMES = ["red", "green"]
EXPECTED = (Unavailable, NotFound, Conflict)


class FlakyLink:
    """One node's link to the store: slow, at times stalled, and losing requests and replies."""

    def __init__(self, world):
        self._world = world

    def __getattr__(self, method):
        async def call(*args, **options):
            await self._travel()
            result = await getattr(self._world.store, method)(*args, **options)
            if method in ("delete", "compare_and_swap") and not args[0].startswith("holdings/"):
                self._world.check()
            await self._travel()
            return result

        return call

    async def _travel(self):
        rng, is_flaky = self._world.rng, self._world.is_flaky
        await trio.sleep(rng.uniform(0, 12 if is_flaky and rng.random() < 0.005 else 0.05))
        if is_flaky and rng.random() < 0.002:
            raise Unavailable("it was lost on the way")


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.store = MemoryStore()
        self.nodes = []
        self.is_flaky = False
        self.lost = []
        self.deleted = 0
        self._sandboxes = Table(self.store, SandboxRecord)

    def check(self):
        self.lost = self.lost or missing_keys(self.store, self.nodes)

    async def run(self):
        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(self._live_and_crash, name)
            await trio.sleep(1)
            self.is_flaky = True
            for _ in range(DURATION):
                await trio.sleep(0 if self.lost else 1)
            nursery.cancel_scope.cancel()
        self.is_flaky = False

    async def collect_the_rest(self):
        """Collect once more. Returns the objects that are left, and those that should be."""
        for name in names_in(self.store, "holdings"):
            await self._settle(name)
        self.nodes = [node := SmallNode(FlakyLink(self), "last")]
        async with trio.open_nursery() as nursery:
            await nursery.start(node.run)
            await node.collector.collect()
            nursery.cancel_scope.cancel()
        left = {key for key in self.store.objects if key.startswith(("layers/", "snapshots/"))}
        return left, needed_keys(self.store, [])

    async def _live_and_crash(self, name):
        for life in range(1000):
            node = SmallNode(FlakyLink(self), f"{name}{life}-")
            self.nodes.append(node)
            with trio.move_on_after(self.rng.uniform(30, 300)):
                async with trio.open_nursery() as nursery:
                    while not await self._attempt(node.writer.flush):
                        pass
                    nursery.start_soon(node.writer.run)
                    for _ in range(2):
                        nursery.start_soon(self._work, node)
                    if name != "c":
                        nursery.start_soon(self._collect, node)
            self.nodes.remove(node)
            await trio.sleep(self.rng.uniform(0, 15))
            await self._settle(node.name)

    async def _settle(self, name):
        if row := await Table(self.store, NodeState).get(name):
            for sandbox in row.record.running:
                lost = sandbox.replace(state="ended", end_reason="node_lost")
                await self._sandboxes.put(lost.id, lost)
        await self.store.delete(f"holdings/{name}")

    async def _collect(self, node):
        while True:
            await trio.sleep(self.rng.uniform(0, 30))
            with suppress(*EXPECTED):
                self.deleted += (await node.collector.collect())["layers"].objects

    async def _attempt(self, action, *args):
        with suppress(*EXPECTED):
            await action(*args)
            return True
        return False

    async def _work(self, node):
        actions = [
            self._capture,
            self._load,
            self._load,
            self._release,
            self._release,
            self._delete,
            self._use_volume,
        ]
        while True:
            await trio.sleep(self.rng.uniform(0, 2))
            await self._attempt(self.rng.choice(actions), node)

    async def _capture(self, node):
        with Pins() as pins:
            below = self.rng.choice([None, *node.held])
            await self._use(node, await node.commit(pins, getattr(below, "disk", below)), pins)

    async def _load(self, node):
        """Any snapshot, even one that is garbage, as a user who kept its id may."""
        if known := sorted(names_in(self.store, "snapshots")):
            with Pins() as pins:
                await self._use(node, await node.snapshots.load(self.rng.choice(known), pins), pins)

    async def _use_volume(self, node):
        """Its newest version may be cloned or mounted while others delete it."""
        volume = await node.volumes.find("t", self.rng.choice(NAMES))
        if self.rng.random() < 0.5:
            await node.volumes.remove("t", volume.id)
            return
        with Pins() as pins:
            await self._use(node, await node.snapshots.load(volume.newest.snapshot_id, pins), pins)

    async def _add_version(self, node, name, snapshot):
        try:
            volume = await node.volumes.find("t", name)
        except NotFound:
            await node.add_volume(name, snapshot.id)
            return
        change = partial(node.volumes.change, "t", volume.id)
        await change(lambda old: old.replace(pending=snapshot.id))
        await change(lambda old: with_version(old, version_of(snapshot.id)))

    async def _use(self, node, snapshot, pins):
        uses = "hold", "stack", "run", "publish", "pause", "cache", "version", "mount", "drop"
        match self.rng.choice(uses):
            case "hold":
                node.hold(snapshot)
            case "stack":
                node.hold(snapshot.disk)
            case "run":
                node.running.append(node.sandbox(snapshot.id, "running"))
            case "publish":
                await node.catalog.publish(snapshot, Reference(self.rng.choice(NAMES)))
            case "pause":
                sandbox = node.sandbox(snapshot.id, "paused")
                await Table(node.store, SandboxRecord).put(sandbox.id, sandbox)
            case "cache":
                await node.cache.put(self.rng.choice(NAMES), snapshot, pins, replace=True)
            case "version":
                await self._add_version(node, self.rng.choice(NAMES), snapshot)
            case "mount":
                root = await node.commit(pins)
                node.running.append(node.sandbox(root.id, "running", mounted=[snapshot.id]))
        node.snapshots.evict([snapshot.id])
        self.check()

    async def _release(self, node):
        if things := self.rng.choice([node.held, node.running]):
            position = self.rng.randrange(len(things))
            if things is node.running:
                del things[position]
                return
            with Pins() as pins:
                if isinstance(thing := node.unhold(position, pins), Snapshot):
                    await self._use(node, thing, pins)  # From one kind of reference to another.

    async def _delete(self, node):
        if rows := await self._sandboxes.scan():
            killed = self.rng.choice(rows).record.replace(state="ended", end_reason="killed")
            await Table(node.store, SandboxRecord).put(killed.id, killed)
            await node.store.delete(f"sandboxes/{killed.id}")
        await node.catalog.delete(self.rng.choice(NAMES))


@pytest.fixture
def simulate(monkeypatch):
    def run(main, seed=0):
        schedule_by(monkeypatch, random.Random(seed))
        monkeypatch.setattr(retry, "random", random.Random(seed))
        return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))

    return run


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_needed_is_deleted_and_all_garbage_goes(simulate, seed):
    world = World(seed)
    simulate(world.run, seed)
    left, needed = simulate(world.collect_the_rest)
    assert world.lost == []
    assert left == needed
    assert world.deleted > 0


def look_only_once(monkeypatch):
    condemn = Sweep.condemn

    async def first_look(self):
        self.found = await self.roots.written_pins()
        self.found.snapshots |= await self.roots.recorded()
        return await condemn(self)

    async def only_wait(self):
        await self.roots.fresh_pins()
        return self.found

    monkeypatch.setattr(Sweep, "condemn", first_look)
    monkeypatch.setattr(Sweep, "find_references", only_wait)


def trust_stale_node_state(monkeypatch):
    monkeypatch.setattr(Roots, "fresh_pins", Roots.written_pins)


def load_without_reviving(monkeypatch):
    async def read(self, snapshot_id):
        if (row := await self.get(snapshot_id)) is None or row.record.fate == "deleted":
            raise NotFound(snapshot_id)
        return row.record

    monkeypatch.setattr(Manifests, "claim", read)


@pytest.mark.parametrize("weaken", [look_only_once, trust_stale_node_state, load_without_reviving])
def test_it_fails_without_each_safeguard(simulate, monkeypatch, weaken):
    def loses_something(seed):
        world = World(seed)
        try:
            simulate(world.run, seed)
        except* Damaged as missing_layer:
            world.lost = missing_layer.exceptions
        return world.lost

    weaken(monkeypatch)
    assert any(loses_something(seed) for seed in range(40))
