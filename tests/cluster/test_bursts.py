"""Starts wait for their turn and for room, in order, in virtual time."""

from functools import partial
from types import SimpleNamespace

import pytest
import trio

from aenv.api.router import _Reply
from aenv.errors import AenvError, Busy, SandboxEnded, Unavailable
from aenv.sandbox import start_queue
from aenv.storage.records import SandboxRecord
from tests.cluster.fakes import FakeMachine
from tests.cluster.simulation import CONFIG, FOR_EVER


class Clients:
    """Makes requests a moment apart, and notes how and when each ends."""

    def __init__(self, nursery):
        self.results, self.took, self.scopes = {}, {}, {}
        self._nursery = nursery

    async def ask(self, name, request):
        async def run():
            began = trio.current_time()
            with trio.CancelScope() as self.scopes[name]:
                try:
                    self.results[name] = await request()
                except AenvError as error:
                    self.results[name] = error
                self.took[name] = trio.current_time() - began

        self._nursery.start_soon(run)
        await trio.sleep(0.01)


@pytest.fixture
def check(simulate):
    """Run a scenario on a quick node, whose peers are drained."""

    def check(scenario):
        async def on_one_node(simulation):
            node = simulation.nodes["aaaaaa"]
            node.delay = trio.lowlevel.checkpoint
            for each in simulation.nodes.values():
                each.manager.admission.is_drained = each is not node
            await trio.sleep(10)
            async with trio.open_nursery() as nursery:
                await scenario(simulation, node, Clients(nursery))
            assert not node.manager.admission.queue
            assert not node.manager.admission.queue.granted

        assert not simulate(0, scenario=on_one_node).faults

    return check


async def fill(simulation, node):
    names = [await simulation.create(node) for _ in range(CONFIG.max_sandboxes)]
    return [await node.manager.find(name) for name in names]


def test_a_burst_starts_in_order_and_only_those_under_way_count_for_memory(check, monkeypatch):
    restore = FakeMachine.restore

    async def restore_slowly(*arguments):
        await trio.sleep(CONFIG.room_timeout)
        return await restore(*arguments)

    async def scenario(simulation, node, clients):
        monkeypatch.setattr(FakeMachine, "restore", restore_slowly)
        monkeypatch.setattr(start_queue, "MAX_QUEUED", 8)
        node.manager.admission.capacity = 100
        node.memory_pressure = SimpleNamespace(shortage=lambda starting: starting > 2 and "short")
        for number in range(11):
            await clients.ask(number, partial(simulation.create, node))
        assert (len(node.manager.registry.starting), len(node.manager.admission.queue)) == (2, 8)
        assert "8 starts already wait" in str(clients.results.pop(10))
        await trio.sleep(60)
        assert [(x, type(result)) for x, result in clients.results.items()] == [
            (number, str) for number in range(10)
        ]

    check(scenario)


def test_room_goes_to_the_first_who_still_waits_and_the_rest_get_429_in_time(check):
    async def scenario(simulation, node, clients):
        first, *_ = await fill(simulation, node)
        for name in "gone", "early", "late":
            await clients.ask(name, partial(simulation.create, node))
        clients.scopes["gone"].cancel()
        await trio.sleep(2)
        await simulation.kill(node, first)
        await clients.ask("newcomer", partial(simulation.create, node))
        await trio.sleep(10)
        kinds = {name: type(result) for name, result in clients.results.items()}
        assert kinds == {"early": str, "late": Busy, "newcomer": Busy}
        assert clients.took == pytest.approx({"early": 2, "late": 5, "newcomer": 5}, abs=0.15)

    check(scenario)


def test_memory_that_is_freed_unannounced_is_found(check):
    async def scenario(simulation, node, clients):
        source = await node.manager.find(await simulation.create(node))
        until = trio.current_time() + 3
        node.memory_pressure = SimpleNamespace(
            shortage=lambda starting=0: trio.current_time() < until and "short"
        )
        children = await node.scheduler.fork(source, [{}] * 4, FOR_EVER, spread=False)
        assert [type(child) for child in children] == [SandboxRecord] * 3 + [Busy]

    check(scenario)


@pytest.mark.parametrize("event", ["room", "kill", "hang-up", "stop", "drain"])
def test_resumes_of_one_sandbox_wait_together(check, event):
    async def scenario(simulation, node, clients):
        paused = await node.manager.find(await simulation.create(node))
        await paused.pause()
        first, *_ = await fill(simulation, node)
        for name in "ab":
            await clients.ask(name, partial(paused.connect, FOR_EVER))
        assert len(node.manager.admission.queue) == 1
        if event == "hang-up":
            for scope in clients.scopes.values():
                scope.cancel()
            await trio.sleep(0.01)
        node.manager.admission.is_stopping = event == "stop"
        node.manager.admission.is_drained = event == "drain"
        with trio.fail_after(0.5):
            await simulation.kill(node, paused if event == "kill" else first)
        await trio.sleep(0.5)
        kinds = {"room": bool, "kill": SandboxEnded, "stop": Unavailable, "drain": Busy}
        expected = [kinds[event]] * 2 if event in kinds else []
        assert [type(result) for result in clients.results.values()] == expected
        assert (paused.record.state == "running") == (event == "room")
        node.manager.admission.is_stopping = False

    check(scenario)


def test_a_start_leaves_for_a_peer_that_gets_room_and_a_peer_is_refused_at_once(check):
    async def scenario(simulation, node, clients):
        await fill(simulation, node)
        peer = simulation.nodes["bbbbbb"]
        await clients.ask("create", partial(simulation.create, node))
        order = {"timeout": 1, "reboot": False, "size": {}, "source": peer.id, "request": None}
        with trio.fail_after(0.01), pytest.raises(Busy):
            await node.peers.call(node.id, "resume", sandbox_id="a" * 20, **order)
        peer.manager.admission.is_drained = False
        await trio.sleep(10)
        assert clients.results["create"].endswith(peer.id)
        assert clients.took["create"] < CONFIG.room_timeout

    check(scenario)


async def test_a_429_of_the_router_has_retry_after(monkeypatch):
    async def send(message):
        sent.append(message)

    sent = []
    monkeypatch.setattr(
        "aenv.api.router.connection_of", lambda _: SimpleNamespace(is_hijacked=False)
    )
    await _Reply({"type": "http", "path": "/"}, send, None).fail(Busy("full"))
    assert (sent[0]["status"], dict(sent[0]["headers"])[b"retry-after"]) == (429, b"1")
