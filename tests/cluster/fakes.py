"""What the simulation fakes besides blocks: machines, and the ways to the store and to peers."""

import math
from contextlib import asynccontextmanager, suppress
from functools import partial
from types import SimpleNamespace

import trio

from aenv.errors import AenvError, Unavailable, VmmError
from aenv.p2p.wire import Unreachable
from aenv.sandbox.metrics import Timing
from aenv.sandbox.snapshot import Memory, Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import Platform

PLATFORM = Platform(vmm="none", vmm_version="", cpu="", kernel="", agent_protocol=0)
TIMEOUT = 3.0
NO_WARM_POOL = SimpleNamespace(record_create=lambda snapshot: None)
NONE_STOPPED = SimpleNamespace(drop_all=lambda: None)


class FakeMachine:
    """Its RAM is one number, which rises whenever the guest runs."""

    sleeper = None

    def __init__(self, node, origin, sandbox_id):
        self.node, self.sandbox_id = node, sandbox_id
        self.origin = origin
        self._pins = Pins(origin)
        self.settings, self.disk = origin.guest, origin.disk
        self.work = work_in(origin)
        self.timing = Timing()
        self.is_still = self._is_closed = False

    @classmethod
    async def restore(cls, node, snapshot, spec):
        await node.delay()
        if node.simulation.happens(node.simulation.loss) or node.is_dead:
            raise VmmError("the VMM did not start")
        machine = cls(node, snapshot, spec.sandbox_id)
        machine.history = spec.history
        node.simulation.checker.record_run(machine)
        return machine

    def require_room_for_snapshot(self, *, memory):
        pass

    async def waits_for_store(self):
        return False

    @asynccontextmanager
    async def hold(self, pins, *, memory, volumes=()):
        self.is_still, self.disk = True, self.disk.extended(self._pins)
        try:
            with self.timing.of("stall"):
                yield pins.add(make_snapshot(self.settings, self.disk, self.work))
        finally:
            self.is_still = False
            if not (self._is_closed or self.node.is_dead):
                self.node.simulation.checker.record_run(self)

    async def wait_for_end(self):
        await self.disk.client.ended.wait()
        return "crashed", "the block server ended"

    def close_in_background(self):
        self._is_closed = True
        self._pins.close()
        self.node.simulation.checker.machines.discard(self)

    async def aclose(self):
        self.close_in_background()


def make_snapshot(settings, disk, work):
    memory = Memory(PLATFORM, disk, disk, b"%d" % work)
    return Snapshot(guest=settings, disk=disk, memory=memory, working_set=())


def work_in(snapshot):
    return int(snapshot.memory.vmm_state)


class FaultyStore:
    """One node's way to the store. A request may be lost, land unanswered, or land much later."""

    def __init__(self, node):
        self._node = node

    def __getattr__(self, method):
        return partial(self._request, getattr(self._node.simulation.store, method))

    async def _request(self, method, *arguments, **options):
        node, simulation = self._node, self._node.simulation
        carry_out = partial(method, *arguments, **options)
        await node.delay()
        if node.is_dead or not node.reaches_store:
            await trio.sleep(simulation.random.uniform(0, TIMEOUT))
            raise Unavailable("the store does not answer")
        # A late delete would be a late collector, which `delay` already makes.
        if simulation.happens(simulation.loss) and method.__name__ != "delete":
            simulation.tasks.start_soon(_land_late, carry_out, simulation.random.uniform(0, 10))
            raise Unavailable("the request timed out")
        result = await carry_out()
        await node.delay()
        if simulation.happens(simulation.loss) or not node.reaches_store:
            raise Unavailable("the reply was lost")
        return result


async def _land_late(carry_out, seconds):
    await trio.sleep(seconds)
    with suppress(AenvError):
        await carry_out()


class FakeConnectionManager:
    """In place of iroh, beneath the real mesh. Its transport is the simulated node."""

    def __init__(self, node, node_id, directory):
        self._node = node
        self._handlers = {}
        self.serve = self._handlers.__setitem__

    async def run(self, task_status):
        async with trio.open_nursery() as self.nursery:
            self._node.connections = self
            task_status.started()
            try:
                await trio.sleep_forever()
            finally:
                self._node.connections = None

    async def open(self, node_id, protocol, question=b""):
        near, far = self._node, self._node.simulation.nodes[node_id]
        await near.delay()
        if not (near.reaches(far) and far.connections):
            await trio.sleep(TIMEOUT)
            raise Unreachable(f"cannot reach node {node_id}")
        ours, theirs = FakeStream(near, far), FakeStream(far, near)
        ours.other_end, theirs.other_end = theirs, ours
        far.connections.nursery.start_soon(far.connections.handle, protocol, theirs)
        if question:
            try:
                await ours.send_all(question)
            except trio.BrokenResourceError:
                raise Unreachable(f"cannot reach node {node_id}") from None
        return ours

    async def handle(self, protocol, stream):
        with suppress(trio.BrokenResourceError, AenvError):
            async with stream:
                await self._node.delay()
                await self._handlers[protocol](stream, stream.far.id)


class FakeStream(trio.abc.AsyncResource):
    """Each read gives one whole write."""

    def __init__(self, near, far):
        self.near, self.far = near, far
        self.deliver, self._inbox = trio.open_memory_channel(math.inf)

    async def send_all(self, data):
        await self.near.delay()
        if self.near.simulation.happens(self.near.simulation.loss) or not self.near.reaches(
            self.far
        ):
            self.abort()
        try:
            self.other_end.deliver.send_nowait(data)
        except trio.ClosedResourceError:
            raise trio.BrokenResourceError("the stream broke") from None

    async def receive_some(self, limit=None):
        with suppress(trio.EndOfChannel):
            while self.near.reaches(self.far):
                with trio.move_on_after(TIMEOUT):
                    return await self._inbox.receive()
        raise trio.BrokenResourceError("the stream broke")

    send_message, receive_message = send_all, receive_some

    def abort(self):
        self.deliver.close()
        self.other_end.deliver.close()

    async def aclose(self):
        self.abort()
