"""Quotas across three simulated nodes: exact while they hear each other, and else bounded."""

import random
from contextlib import suppress
from functools import partial

import pytest
import trio

from aenv.cluster.peers import Peers
from aenv.cluster.quotas import COUNT_TIMEOUT, Quotas
from aenv.errors import AenvError, QuotaExceeded
from aenv.sandbox.usage import Usage
from aenv.storage.pins import Pins
from aenv.storage.records import Quota, SandboxRecord, Team
from aenv.tasks import gather
from tests.cluster.simulation import CALM_FOR, SETTINGS

LIMIT = 3
RED = SETTINGS.replace(team="red")


async def find_team(team_id):
    quota = Quota(sandboxes=LIMIT) if team_id == "red" else Quota()
    return Team(id=team_id, name=team_id, created_at=0, quota=quota)


def with_quotas(simulation):
    simulation.teams.append("red")
    for node in simulation.nodes.values():
        node.quotas = Quotas(node.manager, node.peers, find_team)
    return list(simulation.nodes.values())


async def create(node, settings=RED):
    """Return the new sandbox's id, or None if the quota refuses it."""
    with Pins() as pins, suppress(QuotaExceeded):
        base = await node.simulation.open_template(node, "base", pins)
        return (await node.scheduler.create(base, settings)).id
    return None


async def burst(nodes, count=4):
    return list(filter(None, await gather(partial(create, x) for x in nodes for _ in range(count))))


def running(simulation):
    return len(simulation.checker.machines)


@pytest.mark.parametrize("seed", range(5))
def test_no_mix_of_starts_through_any_nodes_passes_the_quota(simulate, seed):
    async def scenario(simulation):
        nodes, known, peak = with_quotas(simulation), [], 0
        record_run = simulation.checker.record_run

        def count_run(machine):
            nonlocal peak
            record_run(machine)
            peak = max(peak, running(simulation))

        async def fork(node, sandbox):
            children = await node.scheduler.fork(sandbox, [{}] * 3, RED.timeout, spread=True)
            known.extend(each.id for each in children if isinstance(each, SandboxRecord))

        async def client():
            for _ in range(40):
                node, ways = random.choice(nodes), [simulation.pause, simulation.kill]
                with suppress(AenvError):
                    if known and (way := random.choice([*ways, simulation.connect, fork, None])):
                        await node.on_owner(random.choice(known[-6:]), way)
                    else:
                        known.extend(filter(None, [await create(node)]))

        simulation.checker.record_run = count_run
        await gather([client] * 6)
        assert (peak, len(known) > 3 * LIMIT) == (LIMIT, True)
        # Nothing stays counted, whatever failed or was refused.
        left = LIMIT - running(simulation)
        assert len(await burst(nodes)) == left

    assert simulate(seed, scenario=scenario).faults == []


def test_what_ends_on_one_node_may_start_on_another_at_once(simulate):
    async def scenario(simulation):
        nodes = with_quotas(simulation)
        names = await burst(nodes)
        assert len(names) == LIMIT
        for node in nodes * 3:
            await random.choice(nodes).on_owner(names.pop(0), simulation.kill)
            names.append(await create(node))
            assert names[-1] and not await create(node)
        assert await create(nodes[0], SETTINGS)  # Another team's.

    assert simulate(0, scenario=scenario).faults == []


def test_a_move_is_not_refused_and_stays_counted(simulate):
    async def scenario(simulation):
        nodes = with_quotas(simulation)
        await burst(nodes[:1])
        await trio.sleep(5)
        report = await nodes[0].drain(drained=True)
        assert report["moved"] and not report["stayed"]
        assert (await burst(nodes), running(simulation)) == ([], LIMIT)

    assert simulate(0, scenario=scenario).faults == []


@pytest.mark.parametrize("cut_off", [[0], [1], [2], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("after", [0, 20])
def test_each_part_of_a_split_cluster_keeps_to_the_quota_by_itself(simulate, cut_off, after):
    async def scenario(simulation):
        nodes, parts = with_quotas(simulation), min(3, len(cut_off) + 1)
        for number in cut_off:
            nodes[number].reaches_peers = False
        await trio.sleep(after)  # At first, they have yet to notice.
        for _ in range(3):
            await burst(nodes)
            assert LIMIT <= running(simulation) <= parts * LIMIT
        for node in nodes:
            node.reaches_peers = True
        await trio.sleep(CALM_FOR)
        assert await burst(nodes) == []

    assert simulate(0, scenario=scenario).faults == []


def test_a_dead_nodes_sandboxes_stop_counting(simulate):
    async def scenario(simulation):
        nodes, simulation.downtime = with_quotas(simulation), (3 * CALM_FOR, 3 * CALM_FOR)
        granting = simulation.nodes[nodes[0].peers.responsible_node("red")]
        for node in nodes:
            node.manager.admission.is_drained = node is not granting
        await trio.sleep(5)
        assert len(await burst([granting])) == LIMIT
        granting.crash()
        for node in (others := [each for each in nodes if each is not granting]):
            node.manager.admission.is_drained = False
        await trio.sleep(CALM_FOR)
        assert len(await burst(others)) == LIMIT
        await trio.sleep(3 * CALM_FOR)

    assert simulate(0, scenario=scenario).faults == []


def test_a_team_without_a_quota_asks_nobody_and_refusals_share_their_counts(simulate, monkeypatch):
    calls, call = [], Peers.call
    monkeypatch.setattr(Peers, "call", lambda *a, **k: calls.append(a[2]) or call(*a, **k))

    async def scenario(simulation):
        nodes = with_quotas(simulation)
        await create(nodes[0], SETTINGS)
        assert not {"grant_quota", "count_usage"} & set(calls)
        await burst(nodes)
        calls.clear()
        assert await burst(nodes, 100) == []
        assert calls.count("count_usage") < calls.count("grant_quota") / 5

    assert simulate(0, scenario=scenario).faults == []


def test_a_node_that_hangs_does_not_delay_every_start(simulate):
    async def hang(teams):
        await trio.sleep_forever()

    async def scenario(simulation):
        nodes = with_quotas(simulation)
        granting = nodes[0].peers.responsible_node("red")
        first, hung, _ = sorted(nodes, key=lambda node: node.id != granting)
        hung.peers.provide("count_usage", hang)
        waits = []
        for name in "abc":
            began = trio.current_time()
            async with first.quotas.claim("red", name, Usage(1, 0, 0, 0)):
                waits.append(round(trio.current_time() - began))
        assert waits == [COUNT_TIMEOUT, 0, 0]

    assert simulate(0, scenario=scenario).faults == []


def test_a_build_takes_its_turn_among_another_teams_burst(simulate):
    async def scenario(simulation):
        node = with_quotas(simulation)[0]
        admission, started = node.manager.admission, []
        admission.has_room_elsewhere = lambda: False

        async def start(name):
            async with admission.turn(name, "blue"):
                started.append(name)
                await trio.sleep(0.1)

        async with trio.open_nursery() as nursery:
            for number in range(admission.capacity + 100):
                nursery.start_soon(start, str(number))
            await trio.sleep(0.05)
            before = len(started)
            async with admission.reserve("red"):
                assert len(started) <= 2 * before < 100
        assert admission.holding == 0

    assert simulate(0, scenario=scenario).faults == []


def test_a_node_that_would_ignore_a_restriction_is_passed_over(simulate, monkeypatch):
    async def scenario(simulation):
        first, old, new = with_quotas(simulation)
        first.manager.admission.is_drained = True
        start = old.scheduler._start_for_peer  # noqa: SLF001

        async def start_as_before(
            source, snapshot_id, preview, cold_boot, settings, parent, count, request
        ):
            return await start(
                source, snapshot_id, preview, cold_boot, settings, parent, count, request
            )

        old.peers.provide("start", start_as_before)
        await trio.sleep(5)
        assert {name[-6:] for name in await burst([first])} == {new.id}
        assert old.id in {name[-6:] for name in [await create(first, SETTINGS) for _ in range(3)]}

    assert simulate(0, scenario=scenario).faults == []
