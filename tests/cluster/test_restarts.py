"""Stops, drains, outages of the store and lost leases, as users see them, in virtual time."""

import math
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import pytest
import trio

from aenv.cluster.membership import REVOKE_AFTER
from aenv.errors import Busy, Conflict, SandboxEnded, Unavailable, VmmError
from aenv.retry import retry
from aenv.sandbox.commit_tracker import MAX_UNCOMMITTED
from aenv.sandbox.state import now
from aenv.storage.pins import Pins
from aenv.template.names import Reference
from tests.cluster.fakes import FakeMachine
from tests.cluster.simulation import CONFIG, FOR_EVER

FIRST = "aaaaaa"


@pytest.fixture
def check(simulate, monkeypatch):
    """Run a scenario with the first node, which has one running sandbox."""

    async def set_egress(machine, egress):
        await trio.lowlevel.checkpoint()

    monkeypatch.setattr(FakeMachine, "set_egress", set_egress, raising=False)

    def check(scenario):
        async def with_a_sandbox(simulation):
            simulation.downtime = 2, 2
            node = simulation.nodes[FIRST]
            name = await node.perform(simulation.create)
            sandbox = await node.manager.find(name)
            await trio.sleep(10)
            await scenario(simulation, node, sandbox)

        assert not simulate(0, scenario=with_a_sandbox).faults

    return check


async def record_of(simulation, sandbox, through=FIRST):
    async def read(node, found):
        return found.record

    return await simulation.nodes[through].on_owner(sandbox.id, read)


def machines_of(simulation, sandbox):
    return [each for each in simulation.checker.machines if each.sandbox_id == sandbox.id]


def times(record):
    return record.visible_state, record.started_at, record.end_at, record.settings


@contextmanager
def outage(simulation):
    simulation.store.is_down = True
    try:
        yield
    finally:
        simulation.store.is_down = False


async def stop_during(node, simulation, seconds):
    """Stop a node as an outage begins. It starts again by itself."""
    async with trio.open_nursery() as nursery:

        async def stop():
            assert await node.stop() == []

        with outage(simulation):
            nursery.start_soon(stop)
            await trio.sleep(seconds)
    await trio.sleep(30)


@pytest.mark.parametrize("seconds", [0, 2, 20, 300], ids="outage of {} s".format)
def test_a_restart_does_not_show(check, seconds):
    async def scenario(simulation, node, sandbox):
        await sandbox.configure(on_timeout="kill")
        paused = await node.manager.find(await node.perform(simulation.create))
        await paused.pause()
        before = times(sandbox.record), times(paused.record)
        await stop_during(node, simulation, seconds)
        assert bool(simulation.checker.seen["in outbox"]) == (seconds > CONFIG.stop_timeout)
        assert len(machines_of(simulation, sandbox)) == 1  # Before any call.
        assert not machines_of(simulation, paused)
        assert before == tuple([times(await record_of(simulation, x)) for x in (sandbox, paused)])
        assert not node.outbox.store.objects

    check(scenario)


def test_a_drain_does_not_show(check):
    async def scenario(simulation, node, sandbox):
        before = times(sandbox.record)
        assert list((await node.drain(drained=True))["moved"]) == [sandbox.id]
        moved = await record_of(simulation, sandbox)
        assert (times(moved), moved.state) == (before, "running")
        assert moved.owner != FIRST

    check(scenario)


@pytest.mark.parametrize("action", ["kill", "pause"])
def test_a_deadline_that_passes_while_the_node_is_down_is_kept(check, action):
    async def scenario(simulation, node, sandbox):
        await sandbox.configure(on_timeout=action)
        await sandbox.set_timeout(100)
        simulation.checker.histories[sandbox.id].may_be_killed = action == "kill"
        await stop_during(node, simulation, 300)
        if action == "kill":
            with pytest.raises(SandboxEnded, match="timeout"):
                await record_of(simulation, sandbox)
        else:
            assert (await record_of(simulation, sandbox)).visible_state == "paused"
        assert simulation.checker.histories[sandbox.id].work == 1  # It never ran again.

    check(scenario)


def test_a_suspended_sandbox_takes_every_call_of_a_running_one(check):
    async def scenario(simulation, node, sandbox):
        async def capture():
            with Pins() as pins:
                await sandbox.capture(pins)

        for call in sandbox.reach, capture, partial(sandbox.connect, 1):
            before = times(sandbox.record)
            await sandbox.suspend(commit=True)
            await call()
            assert (times(sandbox.record), sandbox.record.state) == (before, "running")

        await sandbox.suspend(commit=True)
        await sandbox.set_timeout(500)
        assert (await node.ownership.records.get(sandbox.id)).record.end_at == sandbox.record.end_at
        assert sandbox.record.end_at == pytest.approx(now() + 500, abs=5)
        await sandbox.pause()
        await trio.sleep(30)
        assert sandbox.record.visible_state == "paused"
        assert not machines_of(simulation, sandbox)

    check(scenario)


@pytest.mark.parametrize("error", [VmmError, Conflict])  # After a conflict, the peers try too.
def test_one_that_cannot_resume_is_shown_as_paused(check, monkeypatch, error):
    async def scenario(simulation, node, sandbox):
        async def fail(*_):
            raise error("no")

        with monkeypatch.context() as patch:
            patch.setattr(FakeMachine, "restore", fail)
            await sandbox.suspend(commit=True)
            await trio.sleep(60)

        async def check_paused(owner, found):
            assert found.record.visible_state == "paused"
            assert "cannot resume" in found.events.entries[-1].message
            assert await found.connect(FOR_EVER)

        await node.on_owner(sandbox.id, check_paused)

    check(scenario)


def test_the_outbox_is_dropped_once_peers_have_reported_the_loss(check):
    async def scenario(simulation, node, sandbox):
        simulation.downtime, node.reaches_store = (120, 120), False
        assert await node.stop() == []
        assert node.outbox.store.objects
        await trio.sleep(150)
        for through in simulation.nodes:
            with pytest.raises(SandboxEnded, match="node_lost"):
                await record_of(simulation, sandbox, through)
        assert not node.outbox.store.objects

    check(scenario)


def test_a_kill_that_the_outbox_would_undo_is_refused(check):
    async def scenario(simulation, node, sandbox):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_during, node, simulation, 100)
            await trio.sleep(10)
            with pytest.raises(Unavailable, match="stopping"):
                await sandbox.kill()
        assert (await record_of(simulation, sandbox)).state == "running"

    check(scenario)


@pytest.mark.parametrize("block_server", ["lives", "dies"])
def test_a_sealed_snapshot_waits_in_the_outbox_with_its_name(check, block_server):
    async def scenario(simulation, node, sandbox):
        simulation.store.is_down = True
        with Pins() as pins:
            snapshot = await sandbox.capture(pins, durability="sealed")
            await node.catalog.publish_sealed(snapshot, Reference("late"))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_during, node, simulation, 100)
            await trio.sleep(15)
            if block_server == "dies":
                await node.blocks.restart()
        assert (await record_of(simulation, sandbox)).state == "running"
        other = simulation.nodes["bbbbbb"]
        assert (await other.catalog.resolve("late")).build.snapshot_id == snapshot.id
        with Pins() as pins:
            await other.manager.snapshots.load(snapshot.id, pins)

    check(scenario)


def block_next_capture(machine, simulation):
    """Have its guest begin a read as the capture begins, too late for a refusal."""
    hold, began = machine.hold, trio.Event()

    async def waits_for_store():
        return began.is_set() and simulation.store.is_down

    @asynccontextmanager
    async def hold_after_read(pins, **options):
        began.set()
        await retry(partial(simulation.store.get, "frame"), math.inf)
        async with hold(pins, **options) as snapshot:
            yield snapshot

    machine.hold, machine.waits_for_store = hold_after_read, waits_for_store


@pytest.mark.parametrize("seconds", [20, 100], ids="outage of {} s".format)
def test_a_capture_that_waits_for_a_read_holds_up_nothing_else(check, monkeypatch, seconds):
    monkeypatch.setattr("aenv.sandbox.shutdown.CONCURRENCY", 1)

    async def scenario(simulation, node, sandbox):
        second = await node.manager.find(await node.perform(simulation.create))
        blocked, other = sorted([sandbox, second], key=lambda each: each.id)
        block_next_capture(*machines_of(simulation, blocked), simulation)
        is_lost = seconds > CONFIG.stop_timeout

        async def stop():
            with trio.fail_after(CONFIG.stop_timeout + 30):
                assert await node.stop() == [blocked.id] * is_lost

        async with trio.open_nursery() as nursery:
            with outage(simulation):
                nursery.start_soon(stop)
                await trio.sleep(15)
                assert await node.outbox.sandboxes.get(other.id)
                await trio.sleep(seconds - 15)
        await trio.sleep(30)
        assert len(machines_of(simulation, other)) == 1
        assert len(machines_of(simulation, blocked)) == (not is_lost)

    check(scenario)


def test_a_resume_that_hangs_does_not_hold_up_a_stop(check, monkeypatch):
    async def scenario(simulation, node, sandbox):
        async def hang(*_):
            await trio.sleep_forever()

        async def resume():
            with pytest.raises(Unavailable, match="the node is stopping"):
                await sandbox.connect(FOR_EVER)

        await sandbox.pause()
        async with trio.open_nursery() as nursery:
            with monkeypatch.context() as patch:
                patch.setattr(FakeMachine, "restore", hang)
                nursery.start_soon(resume)
                await trio.sleep(5)
            with outage(simulation), trio.fail_after(CONFIG.stop_timeout + 30):
                assert await node.stop() == []
        await trio.sleep(30)
        assert (await record_of(simulation, sandbox)).visible_state == "paused"

    check(scenario)


def test_captures_do_not_pile_up_during_an_outage(check):
    async def scenario(simulation, node, sandbox):
        (machine,) = machines_of(simulation, sandbox)
        depth = len(machine.disk.layers)
        with outage(simulation):
            await trio.sleep(120)
            assert await sandbox.reach() is machine  # Its peers hear it, so it goes on.
            for action in simulation.fork, simulation.pause, simulation.publish:
                with pytest.raises(Unavailable):
                    await node.on_owner(sandbox.id, action)
            assert len(machine.disk.layers) == depth
            with pytest.raises(Unavailable):
                for _ in range(10 * MAX_UNCOMMITTED):
                    with Pins() as pins:
                        await sandbox.capture(pins, durability="sealed")
            assert len(machine.disk.layers) == depth + MAX_UNCOMMITTED
        await node.on_owner(sandbox.id, simulation.pause)  # At once.

    check(scenario)


def test_a_fork_without_room_is_refused_before_the_capture(check):
    async def scenario(simulation, node, sandbox):
        for each in simulation.nodes.values():
            each.manager.admission.capacity = len(each.manager.registry.admitted)
        await trio.sleep(10)
        (machine,) = machines_of(simulation, sandbox)
        disk = machine.disk
        children = await node.scheduler.fork(sandbox, [{}] * 2, FOR_EVER, spread=False)
        assert [type(child) for child in children] == [Busy, Busy]
        assert machine.disk is disk

    check(scenario)


def test_a_fork_that_a_stop_overtakes_does_not_blame_a_lack_of_room(check):
    async def scenario(simulation, node, sandbox):
        (machine,) = machines_of(simulation, sandbox)
        hold = machine.hold

        def hold_as_the_stop_begins(pins, **options):
            node.manager.admission.is_stopping = True
            return hold(pins, **options)

        machine.hold = hold_as_the_stop_begins
        for each in simulation.nodes.values():
            each.manager.admission.is_drained = each is not node
        await trio.sleep(10)
        (refusal,) = await node.scheduler.fork(sandbox, [{}], FOR_EVER, spread=False)
        assert (type(refusal), str(refusal)) == (Unavailable, "the node is stopping")

    check(scenario)


def test_a_node_that_may_have_lost_its_lease_answers_nothing(check):
    async def scenario(simulation, node, sandbox):
        node.reaches_store = node.reaches_peers = False
        await trio.sleep(3 * REVOKE_AFTER)
        assert await simulation.nodes["bbbbbb"].members.lease_of(FIRST) is None
        with pytest.raises(Unavailable, match="lease"):
            await node.manager.find(sandbox.id)
        node.reaches_peers = True  # Being heard again proves nothing.
        await trio.sleep(2 * REVOKE_AFTER)
        with pytest.raises(Unavailable, match="lease"):
            await node.manager.find(sandbox.id)
        node.reaches_store = True
        with pytest.raises(SandboxEnded, match="node_lost"):
            await node.manager.find(sandbox.id)
        assert not machines_of(simulation, sandbox)

    check(scenario)
