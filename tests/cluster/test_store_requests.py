"""What a pause, a resume and the node state ask of the store, in virtual time."""

from contextlib import contextmanager

import pytest
import trio

from aenv.errors import NotFound, Unavailable
from aenv.storage.pins import Pins
from aenv.storage.records import Lease, NodeState
from aenv.storage.table import Table
from aenv.template.template_cache import TRUSTED_FOR
from tests.cluster.fakes import FaultyStore
from tests.cluster.simulation import FOR_EVER, SETTINGS


@contextmanager
def requests_of(node, monkeypatch):
    """Collect a node's requests as (method, folder), and have them take no time."""
    seen = []

    def method_of(store, name):
        async def request(key, *arguments):
            if store is node.store:
                seen.append((name, key.partition("/")[0]))
            return await getattr(node.simulation.store, name)(key, *arguments)

        return request

    with monkeypatch.context() as patch:
        patch.setattr(FaultyStore, "__getattr__", method_of)
        yield seen


async def start_quiet_node(simulation):
    node = simulation.nodes["aaaaaa"]
    node.delay = trio.lowlevel.checkpoint
    await trio.sleep(5.123)  # No regular write falls on this instant.
    return node


@pytest.mark.parametrize("age", [0, 5])
def test_a_pause_writes_the_node_state_only_if_nothing_lists_it(simulate, monkeypatch, age):
    async def scenario(simulation):
        node = await start_quiet_node(simulation)
        sandbox = await node.manager.find(await simulation.create(node))
        await trio.sleep(age)
        layers, manifest = {("put", "layers")}, {("put", "snapshots"), ("get", "leases")}
        with requests_of(node, monkeypatch) as seen:
            await sandbox.pause()
        flush = set() if age else {("compare_and_swap", "holdings")}
        assert (set(seen[:-3]), set(seen[-3:-1])) == (layers | flush, manifest)
        assert (seen[-1], len(seen)) == (("put_if_absent", "sandboxes"), 4 + len(flush))

        with requests_of(node, monkeypatch) as seen:
            await sandbox.connect(FOR_EVER)
        assert seen == [swap := ("compare_and_swap", "sandboxes")]

        with requests_of(node, monkeypatch) as seen:
            await sandbox.pause()
        assert (set(seen[:1]), set(seen[1:3]), seen[3:]) == (layers, manifest, [swap])

    assert not simulate(0, scenario=scenario).faults


def test_a_sandbox_that_failover_did_not_see_is_not_paused_without_pins(simulate):
    async def scenario(simulation):
        node, store = await start_quiet_node(simulation), simulation.store
        sandbox = await node.manager.find(await simulation.create(node))
        await node.manager.node_state.flush()  # After failover has read it, and before this:
        await Table(store, Lease).update(node.id, lambda lease: lease.replace(released=True))
        await store.delete(f"holdings/{node.id}-{node.members.incarnation}")
        with pytest.raises(Unavailable, match="given up for dead"):
            await sandbox.pause()
        assert f"sandboxes/{sandbox.id}" not in store.objects

    assert not simulate(0, scenario=scenario).faults


def test_the_node_state_follows_a_sandbox_and_leaves_out_its_settings(simulate):
    async def scenario(simulation):
        node = await start_quiet_node(simulation)
        settings = SETTINGS.replace(env={"A": "x" * 4096}, metadata={"b": "y" * 4096})
        with Pins() as pins:
            snapshot = await simulation.open_template(node, "base", pins)
            sandbox = await node.manager.find((await node.scheduler.create(snapshot, settings)).id)
        name = f"{node.id}-{node.members.incarnation}"
        for timeout in 1000, 2000:
            await sandbox.set_timeout(timeout)
            await trio.sleep(2)
            (held,) = (await Table(simulation.store, NodeState).get(name)).record.running
            assert held.replace(settings=settings) == sandbox.record
            assert len(simulation.store.objects[f"holdings/{name}"]) < 1024

    assert not simulate(0, scenario=scenario).faults


def test_a_create_reads_nothing_from_the_store(simulate, monkeypatch):
    async def scenario(simulation):
        node = await start_quiet_node(simulation)
        await simulation.create(node)
        await trio.sleep(30.111)
        with requests_of(node, monkeypatch) as seen:
            await simulation.create(node)
        assert seen == []

    assert simulate(0, scenario=scenario).faults == []


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_no_node_goes_by_a_name_as_it_was_once_its_change_is_acknowledged(simulate, is_cut_off):
    async def scenario(simulation):
        reader, writer = await start_quiet_node(simulation), simulation.nodes["bbbbbb"]
        await writer.catalog.add_tags("base", ["stable"])
        assert await reader.catalog.resolve("base:stable")
        reader.reaches_peers = not is_cut_off
        began = trio.current_time()
        await writer.catalog.delete("base:stable")
        assert (trio.current_time() - began >= TRUSTED_FOR) == is_cut_off
        for node in reader, writer:
            with pytest.raises(NotFound):
                await node.catalog.resolve("base:stable")
        reader.reaches_peers = True

    assert simulate(0, scenario=scenario).faults == []
