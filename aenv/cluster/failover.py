"""Recovers from dead nodes: records their running sandboxes as lost, and adopts the paused ones."""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio

from aenv.cluster.membership import Membership
from aenv.cluster.ownership import Ownership
from aenv.cluster.peers import Peers
from aenv.cluster.reconciler import Reconciler, Running
from aenv.errors import AenvError, Damaged, NewerFormat
from aenv.ids import WHOLE_NODE
from aenv.retry import retry
from aenv.sandbox.manager import CONCURRENCY, SandboxManager
from aenv.sandbox.protocols import OwnershipLost, SandboxRow
from aenv.storage.envelope import FORMAT_VERSION
from aenv.storage.node_state import node_state_name, parse_node_state_name
from aenv.storage.table import Row
from aenv.tasks import gather

SWEEP_INTERVAL = 5.0
# The node's own writes get their stamps this often, which spares the next start reading them.
RECONCILE_INTERVAL = 600.0
PAGE_SIZE = 1000

log = logging.getLogger(__name__)


class DeadNodes:
    """Finds the node states that dead nodes have left, and that are this node's to settle."""

    def __init__(self, members: Membership, ownership: Ownership, peers: Peers) -> None:
        self._members = members
        self._ownership = ownership
        self._peers = peers
        self._known: set[str] = set()

    async def find(self) -> list[str]:
        names = await self.other_node_states()
        # An older node may delete a node state, and leave the sandboxes that it cannot read.
        self._known = {*names, *(self._known if self._peers.older_than(FORMAT_VERSION) else ())}
        return [name for name in sorted(self._known) if await self._is_to_settle(name)]

    async def forget(self, name: str) -> None:
        """Delete a node state, once all that it lists has been recorded as lost."""
        await self._ownership.node_states.delete(name)
        self._known.discard(name)
        self._members.others.pop(parse_node_state_name(name)[0], None)

    async def other_node_states(self) -> list[str]:
        own = node_state_name(self._members.node_id, self._members.incarnation)
        return [name for name in await self._members.list_node_states() if name != own]

    async def _is_to_settle(self, name: str) -> bool:
        node_id, incarnation = parse_node_state_name(name)
        ours = node_id == self._members.node_id or self._peers.is_successor_of(node_id)
        with suppress(NewerFormat):  # Left to a node that can read it.
            if ours and not await self._members.is_alive(node_id, incarnation):
                with suppress(Damaged):
                    await self._ownership.node_states.get(name)
                return True
        return False


class Failover:
    """Recovers one shard. With workers, the main process finds the dead and has each `settle`."""

    def __init__(
        self, manager: SandboxManager, members: Membership, ownership: Ownership, peers: Peers
    ) -> None:
        self._node_id = members.node_id
        self._manager = manager
        self._members = members
        self._ownership = ownership
        self._peers = peers
        self._parked = manager.parked
        self._dead = DeadNodes(members, ownership, peers) if manager.shard == WHOLE_NODE else None
        self._reconciler = Reconciler(ownership.store, manager.parked, manager.shard)
        self._recovering = trio.Lock()
        self._reconciled_at = 0.0
        self._is_starting = True

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Open the node to requests, recover its own past meanwhile, and watch the other nodes."""
        if self._dead:
            await self._dead.other_node_states()
        self._manager.admission.is_open = True
        task_status.started()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._recover_forever)
            while True:
                await attempt(self._manager.record_pauses)
                await attempt(self._delete_expired_records)
                await trio.sleep(SWEEP_INTERVAL)

    async def settle(self, names: list[str]) -> list[str]:
        """Bring the index up to date, and recover from these dead node states. Returns those done.

        The records must be read after the deaths, when they no longer change unseen.
        """
        async with self._recovering:
            parked = self._parked
            # In a cluster a takeover may go unnoticed: its reply, or its notice, can be lost.
            may_differ = parked.has_unstamped or self._peers.mesh is not None
            is_due = may_differ and trio.current_time() > self._reconciled_at + RECONCILE_INTERVAL
            if parked.is_complete and not names and not is_due:
                return []
            generation, was_complete = parked.generation, parked.is_complete
            running = await self._reconciler.run()
            self._reconciled_at = trio.current_time()
            if is_due or not was_complete:
                await self._adopt_from(self._peers.is_successor_of)
                self._is_starting = False
                parked.record_reconcile(generation)
            return [name for name in names if await self._settle_one(name, running)]

    async def settle_former_worker(self) -> None:
        """Record as lost what ran in this shard, before this worker runs anything itself."""
        own = node_state_name(self._node_id, self._members.incarnation)
        await retry(partial(self.settle, [own]), math.inf)

    async def _settle_one(self, name: str, running: Running) -> bool:
        node_id, incarnation = parse_node_state_name(name)
        recorded, shard = running[node_id, incarnation], self._manager.shard
        with suppress(NewerFormat):
            with self._parked.watching() as touched:
                rows = await self._ownership.declare_all_lost(name, recorded, shard)
                await self._parked.write([(row, None) for row in rows], (), touched)
            await self._adopt_from(node_id.__eq__)
            keep_history = self._manager.histories.add_lost
            await gather((partial(keep_history, row.record) for row in rows), limit=CONCURRENCY)
            return True
        return False

    async def _recover_forever(self) -> None:
        while True:
            if error := await attempt(self._recover):
                self._parked.record_failure(error)
                await trio.sleep(SWEEP_INTERVAL)
            elif self._parked.is_complete:
                with trio.move_on_after(SWEEP_INTERVAL):
                    await self._parked.changed.wait()

    async def _recover(self) -> None:
        if self._dead is None:
            await self.settle([])
            return
        for name in await self.settle(await self._dead.find()):
            await self._dead.forget(name)

    async def _adopt_from(self, is_ours: Callable[[str], bool]) -> None:
        """Take in the paused and ended sandboxes of our own past, and of nodes that are gone."""
        index = self._parked.index
        for owner in await index.owners_of_stubs():
            if owner == self._node_id or (is_ours(owner) and await self._is_gone(owner)):
                after = ""
                while names := await index.stubs_of(owner, after, PAGE_SIZE):
                    await self._adopt_page(owner, names)
                    after = names[-1]

    async def _is_gone(self, node_id: str) -> bool:
        with suppress(NewerFormat):
            return not await self._members.lease_of(node_id)
        return False

    async def _adopt_page(self, owner: str, names: list[str]) -> None:
        registry = self._manager.registry
        with self._parked.watching() as touched:
            calls = [partial(self._adopt, owner, name) for name in names if name not in registry]
            rows = list(filter(None, await gather(calls, limit=CONCURRENCY)))
            for record in sorted((row.record for row in rows), key=lambda record: record.end_at):
                if record.state == "ended" and record.id not in registry:
                    registry.add_ended(record, [], stored=True)
            paused = [(row, None) for row in rows if row.record.state == "paused"]
            await self._parked.write(paused, (), touched)

    async def _adopt(self, owner: str, sandbox_id: str) -> SandboxRow | None:
        """Return the sandbox's record if it is now this node's to park, or to report as ended."""
        row = await self._ownership.records.get_readable(sandbox_id)
        # It may be ours already, from an attempt that broke off.
        if row is None or row.record.owner not in (owner, self._node_id):
            return None
        if row.record.state != "paused":
            return row
        with suppress(OwnershipLost):
            if not row.record.is_suspended:
                record, claim = await self._ownership.take_over(row)
                return Row(record, claim.version) if claim.version else None
            # Leave a restarting node its suspended sandboxes, unless it could forward to this one.
            if self._is_starting or self._peers.mesh or row.record.owner == self._node_id:
                await self._manager.adopt(row)
        return None

    async def _delete_expired_records(self) -> None:
        registry = self._manager.registry
        while ended := registry.expired_ended():
            sandbox_id = ended.record.id
            if ended.stored:
                await self._ownership.records.delete(sandbox_id)
                await self._parked.write((), [sandbox_id], ())
            registry.ended.pop(sandbox_id, None)


async def attempt(work: Callable[[], Awaitable[None]]) -> Exception | None:
    try:
        await work()
    except AenvError as error:
        log.debug("a sweep failed, and will be tried again: %s", error)
        return error
    except Exception as error:  # One record's trouble must not end the node.
        log.exception("a sweep failed, and will be tried again")
        return error
    return None
