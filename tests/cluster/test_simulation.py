"""Seeded runs with lost replies, pauses, crashes and partitions. AENV_SEEDS=1000 runs more."""

import math
import os
from collections import Counter
from functools import partial
from types import SimpleNamespace

import msgpack
import pytest
import trio
import trio.testing

from aenv.api.control.routes import listing
from aenv.cluster.peers import Peers
from aenv.errors import NewerFormat, SandboxEnded, Unavailable
from aenv.storage.layers.format import LAYERS
from aenv.storage.pins import Pins
from aenv.storage.records import SandboxRecord
from aenv.storage.table import Table
from tests.cluster.simulation import FAULTS, FOR_EVER
from tests.support.memory_store import MemoryStore

SEEDS = range(int(os.environ.get("AENV_SEEDS", 4)))


def test_one_owner_no_snapshot_lost_and_no_needed_layer_deleted(simulate):
    actions = "pause", "connect", "fork", "publish", "kill"
    unseen = {*FAULTS, *actions, "moved", "in outbox", "node_lost", "deleted layer"}
    for seed in range(max(len(SEEDS), 20)):  # Not every run lets a drain succeed.
        if seed in SEEDS or unseen:
            checker = simulate(seed)
            assert not checker.faults, f"seed {seed}"
            unseen -= set(+checker.seen)
    assert not unseen


class StoreThatOverwritesSandboxes(MemoryStore):
    async def compare_and_swap(self, key, expected, content):
        if not key.startswith(SandboxRecord.folder):
            return await super().compare_and_swap(key, expected, content)
        await self.put(key, [content])
        return self.version_of(key)


@pytest.mark.slow
def test_without_the_compare_and_swap_a_sandbox_gets_two_owners(simulate):
    runs = (simulate(seed, StoreThatOverwritesSandboxes()) for seed in range(20))
    assert any("has two owners" in fault for checker in runs for fault in checker.faults)


async def lose_the_store_behind(simulation, node, name, action):
    """The order's write of the record lands, and the node hears nothing more."""
    key = f"{SandboxRecord.folder}/{name}"
    write = simulation.store.write

    def write_and_cut_off(written, content):
        if written == key:
            node.reaches_store = node.reaches_peers = False
            simulation.store.write = write
        return write(written, content)

    simulation.store.write = write_and_cut_off
    with pytest.raises(Unavailable):
        await node.on_owner(name, action)


def test_a_guest_whose_pause_is_in_doubt_does_not_run_beside_its_successor(simulate):
    async def scenario(simulation):
        first, second, _ = simulation.nodes.values()
        name = await first.perform(simulation.create)
        await lose_the_store_behind(simulation, first, name, simulation.pause)
        await second.on_owner(name, simulation.connect)
        first.reaches_store = first.reaches_peers = True
        await trio.sleep(10)
        assert [machine.node for machine in simulation.checker.machines] == [second]
        assert name not in first.manager.registry

    assert not simulate(0, scenario=scenario).faults


@pytest.mark.parametrize("failed_uploads", [0, 1, math.inf])
def test_children_on_other_nodes_restore_early_and_exist_only_once_committed(
    simulate, failed_uploads
):
    async def scenario(simulation):
        name = await simulation.nodes["aaaaaa"].perform(simulation.create)
        (home,) = (node for node in simulation.nodes.values() if name in node.manager.registry)
        others = [node for node in simulation.nodes.values() if node is not home]
        put, seen = simulation.store.put, []

        async def put_slowly(key, chunks):
            if key.startswith(LAYERS):
                await trio.sleep(20)
                running = sum(len(node.manager.registry.running()) for node in others)
                seen.append((sum(x.node in others for x in simulation.checker.machines), running))
                if len(seen) <= failed_uploads:
                    raise Unavailable("the upload failed")
            await put(key, chunks)

        await trio.sleep(5)  # For gossip to tell of the load.
        simulation.store.put = put_slowly
        children = await home.on_owner(
            name, lambda node, source: node.scheduler.fork(source, [{}] * 2, FOR_EVER, spread=True)
        )
        simulation.store.put = put
        assert seen[0] == (2, 0)
        owners = [home] * 2 if failed_uploads == math.inf else others
        assert sorted(child.owner for child in children) == [node.id for node in owners]
        assert Counter(machine.node for machine in simulation.checker.machines) == Counter(
            [home, *owners]
        )

    assert not simulate(0, scenario=scenario).faults


@pytest.mark.parametrize("who", ["children", "source"])
def test_a_death_during_the_upload_leaves_no_early_child_behind(simulate, who):
    async def scenario(simulation):
        name = await simulation.nodes["aaaaaa"].perform(simulation.create)
        (home,) = (node for node in simulation.nodes.values() if name in node.manager.registry)
        put, early = simulation.store.put, []

        async def fail_and_put(key, chunks):
            if key.startswith(LAYERS):
                simulation.store.put = put
                await trio.sleep(5)
                early.extend(x for x in simulation.checker.machines if x.node is not home)
                if who == "source":
                    home.crash()
                else:
                    for machine in early:
                        machine.disk.client.ended.set()
                await trio.sleep(5)
            await put(key, chunks)

        await trio.sleep(5)  # For gossip to tell of the load.
        simulation.store.put = fail_and_put
        fork = partial(
            home.on_owner,
            name,
            lambda node, x: node.scheduler.fork(x, [{}] * 2, FOR_EVER, spread=True),
        )
        if who == "children":
            assert [child.owner for child in await fork()] == [home.id] * 2
        else:
            with pytest.raises(Unavailable):
                await fork()
        await trio.sleep(15)
        assert len(early) == 2
        for machine in early:
            assert machine not in simulation.checker.machines
            assert not machine.node.manager.registry.running()

    assert not simulate(0, scenario=scenario).faults


def test_a_kill_that_seemed_to_fail_is_not_undone_once_others_have_seen_it(simulate):
    async def scenario(simulation):
        first, second, _ = simulation.nodes.values()
        name = await first.perform(simulation.create)
        await first.on_owner(name, simulation.pause)
        await lose_the_store_behind(simulation, first, name, simulation.kill)
        for node in second, first:
            with pytest.raises(SandboxEnded):
                await node.on_owner(name, simulation.connect)
            first.reaches_store = first.reaches_peers = True

    assert not simulate(0, scenario=scenario).faults


def test_a_later_releases_node_does_not_keep_the_dead_from_being_settled(simulate):
    async def scenario(simulation):
        first, second, _ = simulation.nodes.values()
        name = await first.perform(simulation.create)
        await trio.sleep(5)
        # Several, so that each node is the heir of one.
        newer = {f"holdings/00000{n}-1": msgpack.packb(["holdings", 99]) for n in range(10)}
        simulation.store.objects |= newer
        incarnation = f"holdings/{first.id}-{first.members.incarnation}"
        first.reaches_store = first.reaches_peers = False
        await trio.sleep(90)
        assert incarnation not in simulation.store.objects
        assert (await second.ownership.records.get(name)).record.end_reason == "node_lost"
        assert {key: simulation.store.objects.pop(key) for key in newer} == newer
        first.reaches_store = first.reaches_peers = True

    assert not simulate(0, scenario=scenario).faults


def fail_once(monkeypatch, owner, name):
    """With an error that nobody expects."""
    method = getattr(owner, name)

    async def fail(*_, **__):
        monkeypatch.setattr(owner, name, method)
        await trio.lowlevel.checkpoint()
        raise ZeroDivisionError

    monkeypatch.setattr(owner, name, fail)


def is_one_logged_fault(checker):
    return ["ZeroDivisionError" in fault for fault in checker.faults] == [True]


@pytest.mark.parametrize("task", ["lease", "node state", "sweep", "commit", "collector", "discard"])
def test_a_fault_in_the_background_is_logged_and_the_node_goes_on(simulate, monkeypatch, task):
    async def scenario(simulation):
        node = simulation.nodes["aaaaaa"]
        name, other = await node.perform(simulation.create), await node.perform(simulation.create)
        manager, sandbox = node.manager, await node.manager.find(name)
        if task == "lease":
            fail_once(monkeypatch, node.members, "renew")
        elif task == "node state":
            fail_once(monkeypatch, manager.snapshots, "node_state")
        elif task == "sweep":
            fail_once(monkeypatch, node.members, "list_node_states")
        elif task == "commit":
            fail_once(monkeypatch, manager.snapshots, "commit")
            with Pins() as pins:
                await sandbox.capture(pins)
        elif task == "collector":
            fail_once(monkeypatch, node.collector, "collect")
            node.tasks.start_soon(node.collector.run, 10)
        else:
            fail_once(monkeypatch, sandbox, "end")
            node.tasks.start_soon(manager.discard, name)
        await trio.sleep(30)
        assert not node.is_dead
        await node.on_owner(other, simulation.pause)

    assert is_one_logged_fault(simulate(0, scenario=scenario))


def test_a_fault_in_one_pause_does_not_cost_a_stopping_node_the_others(simulate, monkeypatch):
    async def scenario(simulation):
        node = simulation.nodes["aaaaaa"]
        for each in simulation.nodes.values():
            each.manager.admission.is_drained = each is not node
        await trio.sleep(5)
        name, other = await node.perform(simulation.create), await node.perform(simulation.create)
        fail_once(monkeypatch, await node.manager.find(name), "suspend")
        assert await node.stop() == []
        for each in name, other:
            assert (await Table(simulation.store, SandboxRecord).get(each)).record.is_suspended

    assert is_one_logged_fault(simulate(0, scenario=scenario))


def test_a_later_releases_reply_is_named_as_that(simulate, monkeypatch):
    async def scenario(simulation):
        first, second, _ = simulation.nodes.values()
        paused = await first.perform(simulation.create)
        await first.on_owner(paused, simulation.pause)
        running = await first.perform(simulation.create)
        for node in simulation.nodes.values():
            node.manager.admission.is_drained = node is not second
        await trio.sleep(5)
        call = Peers.call

        async def call_a_later_release(self, node_id, method, /, **arguments):
            reply = await call(self, node_id, method, **arguments)
            for record in reply if isinstance(reply, list) else [reply]:
                if isinstance(record, dict):
                    record["state"] = "hibernating"
            return reply

        with monkeypatch.context() as patch:
            patch.setattr(Peers, "call", call_a_later_release)
            newer = partial(pytest.raises, NewerFormat, match="reply of node .*'state'; upgrade")
            before = second.manager.registry.running()
            with newer():
                await first.perform(simulation.create)
            assert second.manager.registry.running() == before
            with newer():
                await second.migrator.record_of(running)
            with newer():
                await first.on_owner(paused, simulation.connect)
            for node in simulation.nodes.values():
                services = SimpleNamespace(manager=node.manager, peers=node.peers)
                services.ask_all_for_team = node.peers.ask_all
                listing.register_peer_calls(services)
                if running not in node.manager.registry:
                    of_another_node = services
            with newer():
                await listing.list_running(of_another_node, listing.Filter())

    assert not simulate(0, scenario=scenario).faults
