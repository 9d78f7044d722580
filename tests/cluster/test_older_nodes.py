"""Beside a node that reads only format version 1, in virtual time.

`scripts/test-upgrade` tries the same with the real release.
"""

import pytest
import trio

from aenv.cluster import membership
from aenv.cluster.peers import Peers
from aenv.cluster.placement import responsible_node
from aenv.errors import Busy
from aenv.sandbox.selection import Selection
from aenv.storage.envelope import FORMAT_VERSION
from aenv.storage.node_state import node_state_name
from aenv.storage.records import NodeState
from tests.cluster.simulation import CONFIG, FOR_EVER, NODE_IDS
from tests.cluster.test_quotas import RED, create

FIRST = NODE_IDS[0]
OLD = responsible_node(FIRST, NODE_IDS[1:])  # By the hash, it is the first one's successor.
(NEW,) = set(NODE_IDS) - {FIRST, OLD}


@pytest.fixture
def check(simulate, monkeypatch):
    def check(scenario):
        async def with_an_old_node(simulation):
            simulation.teams.append(RED.team)
            simulation.downtime = 1, 1
            with monkeypatch.context() as patch:
                patch.setattr(membership, "FORMAT_VERSION", "")
                simulation.nodes[OLD].crash()
                await trio.sleep(15)
            await scenario(simulation, *(simulation.nodes[x] for x in (FIRST, OLD, NEW)))

        assert simulate(0, scenario=with_an_old_node).faults == []

    return check


def test_it_is_known_as_outdated_and_serves_only_what_it_reads(check):
    async def scenario(simulation, first, old, new):
        assert await first.members.find_outdated_nodes() == [OLD]
        for node in first, new:
            for version, able in (1, {FIRST, OLD, NEW}), (FORMAT_VERSION, {FIRST, NEW}):
                assert {node.peers.responsible_node(str(n), version) for n in range(50)} == able
        await old.stop()
        await trio.sleep(15)
        assert await first.members.find_outdated_nodes() == []

    check(scenario)


def test_it_is_never_asked_to_run_what_it_would_refuse(check, monkeypatch):
    asked, call = set(), Peers.call
    monkeypatch.setattr(Peers, "call", lambda *a, **k: asked.add(a[1:3]) or call(*a, **k))

    async def scenario(simulation, first, old, new):
        source = await first.manager.find(await create(first))
        room = 2 * CONFIG.max_sandboxes - 1
        children = await first.scheduler.fork(source, [{}] * (room + 1), FOR_EVER, spread=True)
        assert [type(child) is Busy for child in children].count(True) == 1
        await trio.sleep(5)
        with pytest.raises(Busy):
            await create(first)
        stayed = (await first.drain(drained=True))["stayed"]
        assert set(stayed.values()) == {"no other upgraded node has room"}
        assert not {(OLD, "start"), (OLD, "resume")} & asked

    check(scenario)


def test_a_new_node_adopts_what_it_leaves_of_a_stopped_node(check):
    async def scenario(simulation, first, old, new):
        name = await create(first)
        await first.on_owner(name, simulation.pause)
        simulation.downtime, old.peers.is_successor_of = (40, 40), lambda node_id: False
        await first.stop()
        state = node_state_name(FIRST, first.members.incarnation)
        await simulation.store.delete(f"{NodeState.folder}/{state}")  # As the old successor would.
        await trio.sleep(30)
        assert [x.id for x in await new.manager.parked.select(Selection(RED.team), None)] == [name]

    check(scenario)
