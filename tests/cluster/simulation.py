"""A cluster of real sandbox managers, leases, gossip, routing and collectors, in virtual time."""

import random
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain, cycle
from types import SimpleNamespace

import trio

from aenv.cluster.failover import Failover
from aenv.cluster.forwarding import Forwarder
from aenv.cluster.membership import Membership
from aenv.cluster.migration import Migrator
from aenv.cluster.ownership import Ownership
from aenv.cluster.peers import Peers
from aenv.cluster.recovery import commit_outbox
from aenv.cluster.resumer import Resumer
from aenv.cluster.scheduler import Scheduler
from aenv.config import Config
from aenv.errors import AenvError, Damaged, NotFound, SandboxEnded, Unavailable
from aenv.p2p.gossip.protocol import Gossip
from aenv.p2p.mesh import Mesh
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.record_index import RecordIndex
from aenv.sandbox.selection import Selection
from aenv.sandbox.shutdown import Shutdown
from aenv.sandbox.snapshot import Size
from aenv.storage.gc.collector import Collector
from aenv.storage.layers.format import LAYERS
from aenv.storage.outbox import Outbox
from aenv.storage.pins import Pins
from aenv.storage.records import GuestSettings, SandboxRecord, SandboxSettings
from aenv.storage.table import Table
from aenv.tasks import first_error, gather, race
from aenv.teams import DEFAULT_TEAM
from aenv.template.catalog import Catalog
from aenv.template.names import Reference
from tests.cluster.checker import Checker, stored_layers
from tests.cluster.fakes import NO_WARM_POOL, NONE_STOPPED, FaultyStore, make_snapshot, work_in
from tests.storage.gc.small_node import names_in
from tests.support.memory_blocks import MemoryBlocks, MemoryStack
from tests.support.memory_store import MemoryStore

NODE_IDS = "aaaaaa", "bbbbbb", "cccccc"
CONFIG = Config(max_sandboxes=4, metrics_interval="1d", stop_timeout="30s")
FOR_EVER = 10**6
SETTINGS = SandboxSettings(template_id="base", timeout=FOR_EVER)
CLIENTS, CONTESTED = 6, 4
FAULTY_FOR, CALM_FOR = 240, 60
CLIENT_TIMEOUT = 10
LOSS = 0.02
# "peers", "store" and "both" say what a node is cut off from.
FAULTS = "crash", "freeze", "peers", "store", "both", "drain", "stop", "stop without store"


class MemoryOutbox(Outbox):
    def __init__(self):
        self.store = MemoryStore()
        super().__init__(self.store, self.store)

    def read_layer(self, key):
        if key not in self.store.objects:
            raise Damaged(f"{key} is missing")
        return nullcontext([self.store.objects[key]])


class Node:
    """One incarnation of one node. It stands for its own host and transport too."""

    memory_pressure = disk_pressure = SimpleNamespace(shortage=lambda starting=0: None)
    warm_pool, stopped = NO_WARM_POOL, NONE_STOPPED
    starts = SimpleNamespace(total_tokens=2)

    def __init__(self, simulation, node_id, incarnation):
        self.simulation, self.id = simulation, node_id
        self.is_dead = self.is_ready = False
        self.reaches_store = self.reaches_peers = True
        self.frozen_until = 0
        self.connections = None
        self.outbox = simulation.outboxes[node_id]
        self.store = FaultyStore(self)
        self.blocks = MemoryBlocks(self.store, f"{node_id[0]}{incarnation}x")

    async def run(self):
        with suppress(Unavailable), first_error():  # Which a start without the store ends in.
            async with trio.open_nursery() as self.tasks:
                await self._start()
                self.is_ready = True
                while True:  # Clients skip the HTTP, and call the owner's manager.
                    (await self.forwarder.accept()).close()
        self.crash()

    async def _start(self):
        store, gossip = self.store, Gossip(self.id)
        self.members = members = Membership(store, self.id, None, gossip)
        self.peers = peers = Peers(members, mesh := Mesh(self, members, gossip))
        self.ownership = ownership = Ownership(store, members, peers, self.tasks)
        index = self.simulation.indexes[self.id]
        self.manager = manager = SandboxManager(
            CONFIG, self, store, members, ownership, peers, index
        )
        if self.id != NODE_IDS[0]:  # So that parking gets in the way of requests.
            manager.parked.park_after = 0.5
        self.scheduler = Scheduler(manager, peers)
        self.migrator = Migrator(manager, ownership, peers, self.scheduler)
        self.forwarder = Forwarder(mesh, manager, ownership, peers, self.migrator)
        self.catalog = Catalog(store, manager.snapshots, peers)
        self.collector = Collector(store, FOR_EVER, manager.snapshots.evict)
        self.drain = partial(peers.call, self.id, "drain")
        await commit_outbox(self.outbox, store, self.id)
        await self.tasks.start(members.hold_lease, manager.abandon_all)
        await self.tasks.start(mesh.run, self.scheduler.advert)
        await self.tasks.start(manager.run)
        await self.tasks.start(Failover(manager, members, ownership, peers).run)
        self.tasks.start_soon(self.catalog.run)
        self.tasks.start_soon(Resumer(manager, self.migrator).run)

    async def stop(self):
        """Stop as on SIGTERM, and return what was lost."""
        shutdown = Shutdown(self.manager, self.outbox)
        lost = await self.perform(lambda node: shutdown.run(trio.sleep_forever))
        self.simulation.checker.seen["in outbox"] += len(shutdown.in_outbox)
        self.members.releases_lease = not shutdown.in_outbox
        self.is_ready = False
        self.tasks.cancel_scope.cancel()
        return lost

    def forget(self, snapshot_id):
        pass

    def crash(self):
        self.is_dead, self.is_ready = True, False
        self.tasks.cancel_scope.cancel()

    def reaches(self, other):
        return all(each.reaches_peers and not each.is_dead for each in (self, other))

    async def delay(self):
        """Before and after all that the node does to the world."""
        if self.simulation.happens(0.1):
            await trio.sleep(self.simulation.random.expovariate(5))
        if trio.current_time() < self.frozen_until:
            await trio.sleep_until(self.frozen_until)

    async def perform(self, work):
        """As a request, which ends with the node."""
        if not self.is_ready:
            raise Unavailable("the node is down")
        sender, results = trio.open_memory_channel(1)

        async def handle():
            with sender:
                try:
                    await self.delay()
                    sender.send_nowait((await work(self), None))
                except AenvError as error:
                    sender.send_nowait((None, error))

        self.tasks.start_soon(handle)
        async for result, error in results:
            if not self.is_dead:
                if error:
                    raise error
                return result
        raise Unavailable("the node died")

    async def on_owner(self, sandbox_id, work):
        async def find_and_work(node):
            return await work(node, await node.manager.find(sandbox_id))

        stream = await self.perform(lambda node: node.forwarder.to_owner(sandbox_id))
        return await (stream.far if stream else self).perform(find_and_work)


class Simulation:
    def __init__(self, seed, store=None):
        self.random = random.Random(seed)
        self.store = store or MemoryStore()
        self.checker = Checker(self.store)
        self.nodes = {}
        self.outboxes = {node_id: MemoryOutbox() for node_id in NODE_IDS}
        self.indexes = {node_id: RecordIndex() for node_id in NODE_IDS}
        self.downtime = 1, 40
        self.loss = 0
        self.teams = [DEFAULT_TEAM]
        self._known = []  # The sandboxes that a client has been given.
        self._contested = []  # Few, so that clients get in each other's way.
        self._watch_deletions()

    def happens(self, chance):
        return self.random.random() < chance

    async def run(self, scenario):
        async with trio.open_nursery() as self.tasks:
            for node_id in NODE_IDS:
                self.tasks.start_soon(self._keep_running, node_id)
            await trio.sleep(10)
            await self._any_node().perform(self._make_base)
            await scenario(self)
            await trio.sleep(CALM_FOR)
            await self._any_node().perform(lambda node: node.collector.collect())
            await self._check_lists()
            await self._audit()
            await self._check_pins()
            self.tasks.cancel_scope.cancel()
        return self.checker

    async def run_with_faults(self):
        self.loss = LOSS
        with trio.move_on_after(FAULTY_FOR):
            faults = [self._inject_faults] * 2
            await race(*faults, self._keep_collecting, *[self._run_client] * CLIENTS)
        self.loss = 0
        await trio.sleep(CALM_FOR)
        for node in self.nodes.values():  # As the regular reconcile would, minutes later.
            node.manager.parked.invalidate()

    async def _keep_running(self, node_id):
        for incarnation in range(FOR_EVER):
            self.nodes[node_id] = Node(self, node_id, incarnation)
            await self.nodes[node_id].run()
            await trio.sleep(self.random.uniform(*self.downtime))

    def _any_node(self):
        return self.random.choice(list(self.nodes.values()))

    def _watch_deletions(self):
        remove = self.store.delete

        async def delete(key):
            await remove(key)
            if key.startswith(LAYERS):
                self.checker.seen["deleted layer"] += 1
                self.checker.check_layers()

        self.store.delete = delete

    # Faults.

    async def _inject_faults(self):
        for kind in cycle(self.random.sample(FAULTS, len(FAULTS))):
            await trio.sleep(self.random.uniform(0, 30))
            node, seconds = self._any_node(), self.random.uniform(1, 45)
            self.checker.seen[kind] += 1
            if kind == "crash":
                node.crash()
            elif kind == "freeze":
                node.frozen_until = trio.current_time() + seconds
            elif kind.startswith("stop"):
                await self._stop(node, with_store=kind == "stop")
            elif kind == "drain":
                await self._drain(max(self.nodes.values(), key=_running_on), seconds / 4)
            else:
                node.reaches_peers, node.reaches_store = kind == "store", kind == "peers"
                try:
                    await trio.sleep(seconds)
                finally:
                    node.reaches_peers = node.reaches_store = True

    async def _stop(self, node, *, with_store):
        if node.is_ready and not node.manager.admission.is_stopping:
            node.reaches_store = with_store
            with suppress(Unavailable), trio.CancelScope(shield=True):  # A stop cannot be undone.
                self.checker.require(not await node.stop(), "a stop lost a sandbox")

    async def _drain(self, node, seconds):
        try:
            with suppress(AenvError):
                report = await node.perform(lambda node: node.drain(drained=True))
                self.checker.seen["moved"] += len(report["moved"])
            await trio.sleep(seconds)
        finally:
            node.manager.admission.is_drained = False

    async def _keep_collecting(self):
        async def collect():
            with suppress(AenvError):
                await self._any_node().perform(lambda node: node.collector.collect())

        while True:
            self.tasks.start_soon(collect)
            await trio.sleep(self.random.uniform(0, 30))

    # Clients.

    async def _run_client(self):
        actions = [self.pause, self.connect] * 8 + [self.fork, self.publish, self.kill]
        actions += [self.pause_sealed] * 3
        while True:
            await trio.sleep(self.random.uniform(0, 2))
            if len(self._contested) < CONTESTED:
                await self._ask(partial(self._any_node().perform, self.create))
                continue
            # The same request through several nodes at once is what ownership is for.
            nodes = self.random.sample(list(self.nodes.values()), self.random.choice([1, 1, 3]))
            action = partial(
                self._act, self.random.choice(actions), self.random.choice(self._contested)
            )
            await gather(partial(self._ask, partial(action, node)) for node in nodes)

    async def _ask(self, request):
        with trio.move_on_after(CLIENT_TIMEOUT):
            try:
                await request()
            except AenvError as error:
                self.checker.require(not isinstance(error, Damaged), error)

    async def _act(self, action, name, node):
        try:
            await node.on_owner(name, action)
            self.checker.seen[action.__name__] += 1
            is_left_alone = self.happens(0.03)
        except NotFound:
            is_left_alone = True
        if is_left_alone and name in self._contested:
            self._contested.remove(name)

    def _track(self, record):
        self._known.append(record.id)
        self._contested.append(record.id)

    async def _make_base(self, node):
        with Pins() as pins:
            disk = MemoryStack(await node.blocks.client()).extended(pins)
            snapshot = pins.add(make_snapshot(GuestSettings(cpus=1, memory=1), disk, 0))
            await node.catalog.publish(snapshot, Reference("base"))
        self.checker.templates["base"] = stored_layers(disk)

    async def open_template(self, node, template, pins):
        resolved = await node.catalog.resolve(template)
        return await node.catalog.open(resolved.build.snapshot_id, pins)

    async def create(self, node):
        template = self.random.choice(list(self.checker.templates))
        with Pins() as pins:
            record = await node.scheduler.create(
                await self.open_template(node, template, pins), SETTINGS
            )
        self._track(record)
        return record.id

    async def pause(self, node, sandbox):
        await sandbox.pause()
        history = self.checker.histories[sandbox.id]
        snapshot = await _read_snapshot(node, sandbox.record.snapshot_id)
        if work_in(snapshot) > (history.saved_work or 0):
            history.saved_work, history.saved_layers = (
                work_in(snapshot),
                stored_layers(snapshot.disk),
            )

    async def pause_sealed(self, node, sandbox):
        """It may be lost with its node, but may never go back in time."""
        await sandbox.pause(durability="sealed")

    async def connect(self, node, sandbox):
        await node.migrator.connect(sandbox, FOR_EVER, reboot=False, size=Size())

    async def fork(self, node, sandbox):
        for child in await node.scheduler.fork(sandbox, [{}] * 2, FOR_EVER, spread=True):
            if isinstance(child, SandboxRecord):
                self._track(child)

    async def publish(self, node, sandbox):
        """And delete an earlier template, which others may stand on."""
        with Pins() as pins:
            snapshot, templates = await sandbox.capture(pins), self.checker.templates
            await node.catalog.publish(snapshot, Reference(f"t-{snapshot.id}"))
        templates[f"t-{snapshot.id}"] = stored_layers(snapshot.disk)
        if len(templates) > 2:
            del templates[oldest := list(templates)[1]]
            await node.catalog.delete(oldest)

    async def kill(self, node, sandbox):
        history = self.checker.histories[sandbox.id]
        history.may_be_killed = True
        await sandbox.kill()
        history.is_killed = True

    # Afterwards.

    async def _check_lists(self):
        """Each node lists exactly the paused sandboxes that the store says are its own."""
        rows = await Table(self.store, SandboxRecord).scan()
        paused = [row.record for row in rows if row.record.visible_state == "paused"]
        for node in self.nodes.values():
            select = node.manager.parked.select
            listed = chain(*[await select(Selection(x, ["paused"]), None) for x in self.teams])
            wrong = {x.id for x in listed} ^ {x.id for x in paused if x.owner == node.id}
            self.checker.require(not wrong, f"node {node.id} is wrong about {wrong} in its list")

    async def _audit(self):
        self.checker.check_layers()
        for template in self.checker.templates:
            with Pins() as pins:
                await self._any_node().perform(
                    partial(self.open_template, template=template, pins=pins)
                )
        for name in self._known:
            history = self.checker.histories[name]
            try:
                await self._any_node().on_owner(name, partial(self._check_found, history))
            except SandboxEnded as ended:
                if not history.may_be_killed:
                    await self._any_node().perform(partial(self._check_lost, name, ended))
            except NotFound:
                is_excused = history.may_be_killed or history.saved_work is None
                self.checker.require(is_excused, f"{name} vanished after a pause")

    async def _check_pins(self):
        """Once no sandbox is left, no node may hold a stack, whatever was cancelled or failed."""
        for node in self.nodes.values():
            listed = [await node.manager.parked.select(Selection(x), None) for x in self.teams]
            for record in chain(*listed):
                with suppress(AenvError):
                    await self.kill(node, await node.manager.find(record.id))
        for _ in range(CALM_FOR):
            await trio.sleep(1)
            for node in self.nodes.values():
                node.manager.snapshots.evict(list(names_in(self.store, "snapshots")))
            if not (leaking := [x.id for x in self.nodes.values() if x.blocks.current.stacks]):
                break
        self.checker.require(not leaking, f"nodes {leaking} leaked a pin")

    async def _check_found(self, history, node, sandbox):
        self.checker.require(not history.is_killed, f"{sandbox.id} outlived its kill")
        if sandbox.record.state == "paused":
            snapshot = await _read_snapshot(node, sandbox.record.snapshot_id)
            self.checker.require(work_in(snapshot) == history.work, f"{sandbox.id} lost work")
        else:
            is_running = any(each.sandbox_id == sandbox.id for each in self.checker.machines)
            self.checker.require(is_running, f"{sandbox.id} is said to run, and does not")

    async def _check_lost(self, name, ended, node):
        self.checker.seen[ended.reason] += 1
        if (saved := self.checker.histories[name].saved_work) is not None:
            snapshot = await _read_snapshot(node, ended.last_snapshot_id)
            self.checker.require(
                work_in(snapshot) >= saved, f"{name} lost an acknowledged snapshot"
            )


async def _read_snapshot(node, snapshot_id):
    with Pins() as pins:
        return await node.manager.snapshots.load(snapshot_id, pins)


def _running_on(node):
    return len(node.manager.registry.running()) if node.is_ready else 0
