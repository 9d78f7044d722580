"""Paused sandboxes that have no task or object, in virtual time."""

from functools import partial
from types import SimpleNamespace

import pytest
import trio

from aenv.api.control.routes import listing
from aenv.api.signed_urls import SignerSearch
from aenv.cluster import reconciler
from aenv.cluster.failover import RECONCILE_INTERVAL
from aenv.errors import SandboxEnded
from aenv.sandbox.parked import PARK_AFTER
from aenv.sandbox.record_index import RecordIndex
from aenv.sandbox.selection import Selection
from aenv.storage.records import SandboxRecord
from aenv.storage.table import Table
from tests.cluster.checker import History
from tests.cluster.simulation import FOR_EVER

FIRST = "aaaaaa"


@pytest.fixture
def check(simulate):
    """Run a scenario with the first node, and an object of a sandbox that it has since parked."""

    def check(scenario):
        async def with_a_parked_sandbox(simulation):
            simulation.downtime, node = (0, 0), simulation.nodes[FIRST]
            sandbox = await node.manager.find(await node.perform(simulation.create))
            await sandbox.pause()
            await sandbox.configure(metadata={"run": "1"})
            await trio.sleep(PARK_AFTER + 1)
            assert not node.manager.registry.sandboxes
            await scenario(simulation, node, sandbox)

        assert not simulate(0, scenario=with_a_parked_sandbox).faults

    return check


async def listed(node, most=None):
    return [record.id for record in await node.manager.parked.select(Selection(), most)]


async def restart(simulation, node):
    node.crash()
    await trio.sleep(0.01)
    while not simulation.nodes[node.id].is_ready:  # noqa: ASYNC110
        await trio.sleep(0.01)
    return simulation.nodes[node.id]


def test_it_is_listed_counted_and_found_by_its_signature_without_being_loaded(check):
    async def scenario(simulation, node, sandbox):
        running = await node.perform(simulation.create)
        assert await listed(node) == [running, sandbox.id]
        assert await listed(node, most=1) == [running]
        assert await node.manager.parked.index.count_parked() == 1
        credentials, manager = SimpleNamespace(access_token=str), node.manager
        search = SignerSearch(credentials, manager.registry, manager.parked, node.peers)
        signature = SimpleNamespace(is_made_with=sandbox.id.__eq__)
        assert await search.find(signature, ask_peers=False) == sandbox.id
        assert sandbox.id not in manager.registry

    check(scenario)


def test_it_keeps_its_log_and_a_stale_object_still_works(check):
    async def scenario(simulation, node, stale):
        assert await node.manager.log_of(stale.id) == list(stale.events.entries)
        assert await stale.connect(FOR_EVER)
        assert stale.record.state == "running"
        assert await listed(node) == [stale.id]
        assert await node.manager.parked.index.count_parked() == 0
        await simulation.kill(node, stale)
        assert await listed(node) == []

    check(scenario)


def test_a_bulk_kill_ends_it(check):
    async def scenario(simulation, node, sandbox):
        listing.register_peer_calls(SimpleNamespace(manager=node.manager, peers=node.peers))
        simulation.checker.histories[sandbox.id].may_be_killed = True
        for run, killed in (2, []), (1, [sandbox.id]), (1, []):
            query = listing.Filter(metadata=f"run={run}").model_dump_json()
            assert await node.peers.call(node.id, "kill_matching", query=query) == killed

    check(scenario)


def test_retention_ends_it_after_a_restart_without_any_call(check):
    async def scenario(simulation, node, sandbox):
        simulation.checker.histories[sandbox.id].may_be_killed = True
        await sandbox.configure(paused_retention=200)
        expires_at = sandbox.record.expires_at
        node = await restart(simulation, node)
        await trio.sleep_until(expires_at - 5)
        assert await listed(node) == [sandbox.id]
        await trio.sleep(10)
        assert await listed(node) == []
        with pytest.raises(SandboxEnded, match="retention"):
            await node.manager.find(sandbox.id)

    check(scenario)


def test_it_leaves_the_list_when_a_peer_takes_it(check):
    async def scenario(simulation, node, sandbox):
        other = simulation.nodes["bbbbbb"]
        await other.manager.find(sandbox.id)
        await trio.sleep(5)
        assert (await listed(node), await listed(other)) == ([], [sandbox.id])

    check(scenario)


def test_a_dead_nodes_sandboxes_are_adopted_without_objects(check):
    async def scenario(simulation, node, sandbox):
        others = [each for each in simulation.nodes.values() if each is not node]
        for each in others:
            each.manager.parked.park_after = FOR_EVER
        simulation.downtime = 60, 60
        node.crash()
        await trio.sleep(59)
        assert sorted([await listed(each) for each in others]) == [[], [sandbox.id]]
        assert not any(each.manager.registry.sandboxes for each in others)

    check(scenario)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_start_waits_for_no_record_and_reads_only_what_changed(check, monkeypatch, has_index):
    monkeypatch.setattr(reconciler, "PAGE_SIZE", 4)

    async def scenario(simulation, node, sandbox):
        store, reads, may_list = simulation.store, [], trio.Event()
        records, names = Table(store, SandboxRecord), [f"{x:014}{FIRST}" for x in range(11)]
        for name in names:
            await records.put(name, sandbox.record.replace(id=name))
            simulation.checker.histories[name] = History(work=1)
        await trio.sleep(RECONCILE_INTERVAL + 30)
        await records.delete(names.pop())
        await records.put(names[0], sandbox.record.replace(id=names[0], cpus=7))
        if not has_index:
            simulation.indexes[FIRST] = RecordIndex()

        async def get(original, key):
            reads.extend([key] if key.startswith("sandboxes/") else [])
            return await original(key)

        async def walk(original, folder):
            await may_list.wait()
            return await original(folder)

        with monkeypatch.context() as patch:
            for wrapper in get, walk:
                method = partial(wrapper, getattr(store, wrapper.__name__))
                method.__name__ = wrapper.__name__
                patch.setattr(store, wrapper.__name__, method)
            node = await restart(simulation, node)
            assert not reads
            assert (await node.manager.find(names[0])).record.cpus == 7
            with trio.move_on_after(5) as waiting:
                await listed(node)
            assert waiting.cancelled_caught
            may_list.set()
            assert sorted(await listed(node)) == sorted([*names, sandbox.id])
        assert len(set(reads)) == (1 if has_index else len(names) + 1)

    check(scenario)


@pytest.mark.parametrize("turns", range(6))
def test_a_list_finds_it_while_it_is_being_loaded(check, turns):
    async def scenario(simulation, node, sandbox):
        manager, select = node.manager, node.manager.parked.index.select
        row = (await manager.parked.index.get(sandbox.id)).row

        async def select_then_load(*arguments):
            page = await select(*arguments)
            await manager.adopt(row)
            for _ in range(turns):
                await trio.lowlevel.checkpoint()
            return page

        manager.parked.index.select = select_then_load
        assert await listed(node) == [sandbox.id]

    check(scenario)
