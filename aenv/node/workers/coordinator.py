"""The main process's part in what all workers share: the lease, the node state, and their ends."""

import itertools
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import trio

from aenv.api.control.services import Services
from aenv.cluster.failover import SWEEP_INTERVAL, DeadNodes, attempt
from aenv.cluster.membership import Membership
from aenv.errors import AenvError
from aenv.node.workers.calls import WorkerGone
from aenv.node.workers.lending import Lender
from aenv.node.workers.siblings import Siblings
from aenv.node.workers.status import Status, WorkerState
from aenv.sandbox.shutdown import Shutdown
from aenv.sandbox.statistics import Statistics, Totals
from aenv.storage.node_state import NodeStateWriter
from aenv.storage.records import NodeState
from aenv.tasks import gather, race

TICK = 1.0
# Ticks, and not seconds, so that a whole host that was frozen loses no worker.
MAX_SILENT_TICKS = 30

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(
        self,
        siblings: Siblings,
        services: Services,
        members: Membership,
        node_state: NodeStateWriter,
        lender: Lender,
        kill: Callable[[int], None],
    ) -> None:
        self._siblings = siblings
        self._services = services
        self._manager = services.manager
        self._members = members
        self._node_state = node_state
        self._lender = lender
        self._kill = kill
        self._numbers = itertools.count()
        self._worker_states = defaultdict[int, WorkerState](WorkerState)
        # The last status that each worker has answered, and the checksums of its peers' filters.
        self._filters: dict[int, tuple[int, dict[str, int]]] = {}
        self._silent_ticks = Counter[int]()
        self._latest_totals: dict[int, Totals] = {}
        self._former_totals = Totals()  # Of workers that have ended, so that no counter falls.
        self._manager.state_of_workers = self._gather_reports
        self._manager.host.blocks.on_stalls = self.tell_all
        siblings.handle("join", self._join)
        siblings.handle("ready", self._ready)
        siblings.handle("flush", node_state.flush)
        siblings.handle("require_listed", node_state.require_listed)
        siblings.handle("suspect", self._suspect)

    async def run(self) -> NoReturn:
        """Tell the workers that the node state has not just asked, and kill those that hang."""
        async with trio.open_nursery() as nursery:
            while True:
                await trio.sleep(TICK)
                for index in self._siblings.ready_workers():
                    self._silent_ticks[index] += 1
                    if self._silent_ticks[index] == 2:
                        nursery.start_soon(self._try_to_tell, index)
                    elif self._silent_ticks[index] == MAX_SILENT_TICKS:
                        log.error("worker %d has stopped answering, and is killed", index)
                        self._kill(index)
        raise AssertionError

    async def settle_forever(self, dead: DeadNodes) -> NoReturn:
        """Have each worker recover its shard of a dead node, and then forget that node."""

        async def settle() -> None:
            if names := await dead.find():
                settled = await self._siblings.call_each(self._workers, "settle", names=names)
                for name in set.intersection(*map(set, settled)):
                    await dead.forget(name)

        while True:
            await attempt(settle)
            await trio.sleep(SWEEP_INTERVAL)

    async def tell_all(self) -> None:
        """Return once every worker knows the present status."""
        await gather(partial(self._try_to_tell, x) for x in self._siblings.ready_workers())

    async def call_all(self, method: str, /, **arguments: object) -> dict[int, Any]:
        """Call the workers that run. One that ends meanwhile is left out."""
        siblings = self._siblings
        return await siblings.call_running(siblings.ready_workers(), method, **arguments)

    async def abandon_all(self) -> None:
        await self.tell_all()
        await self.call_all("abandon_all")
        for state in self._worker_states.values():  # Those of workers that have ended.
            state.number = -1
            state.running.clear()
        await self._manager.abandon_all()

    async def statistics(self) -> Statistics:
        workers: dict[int, Statistics] = await self.call_all("statistics")
        self._latest_totals |= {index: each.totals for index, each in workers.items()}
        whole = sum(workers.values(), await self._manager.statistics())
        silent = (x for index, x in self._latest_totals.items() if index not in workers)
        whole.totals = sum(silent, whole.totals + self._former_totals)
        return whole

    async def stop(
        self, shutdown: Shutdown, interrupted: Callable[[], Awaitable[object]]
    ) -> list[str]:
        """Save every worker's sandboxes and this process's snapshots, and return what is lost."""

        asked, answers = self._siblings.ready_workers(), dict[int, tuple[list[str], bool]]()

        async def stop_workers() -> None:
            answers.update(await self.call_all("stop"))

        async def save() -> None:
            await gather([stop_workers, shutdown.save_in_rounds])

        async def pass_interruption_on() -> None:
            await interrupted()
            shutdown.end_wait()
            await self.call_all("end_wait")
            await trio.sleep_forever()

        await race(save, pass_interruption_on)
        # One that ended during the stop may have left some in the outbox.
        shutdown.others_use_outbox = any(x not in answers or answers[x][1] for x in asked)
        lost = await shutdown.run(interrupted)  # A worker may have handed it a snapshot since.
        lost += (name for names, _ in answers.values() for name in names)
        lost += (
            name
            for x in self._workers
            if x not in answers
            for name in self._worker_states[x].running
        )
        return sorted(lost)

    @property
    def _workers(self) -> range:
        return self._siblings.workers

    def _status(self, index: int) -> Status:
        (_, known), peers = self._filters.get(index, (-1, {})), self._services.peers.heard()
        blocks = self._manager.host.blocks.latest_client
        return Status(
            number=next(self._numbers),
            lease=self._members.view(),
            store_fails_at=time.monotonic() + self._node_state.fails_at - trio.current_time(),
            peers=[
                x._replace(layer_filter=b"")
                if known.get(x.node_id) == x.stamp.filter_checksum
                else x
                for x in peers
            ],
            disk_usage=blocks.disk_usage,
            stalled_disks=blocks.stalled,
            pending_templates=self._services.catalog.pending_ids(),
        )

    async def _tell(self, index: int, since: int | None = None) -> Any:
        status = self._status(index)
        answer = await self._siblings.call_if_ready(index, "status", status=status, since=since)
        if status.number > self._filters.get(index, (-1, {}))[0]:
            checksums = {peer.node_id: peer.stamp.filter_checksum for peer in status.peers}
            self._filters[index] = status.number, checksums
        self._silent_ticks[index] = 0
        return answer

    async def _try_to_tell(self, index: int) -> None:
        try:
            await self._tell(index)
        except AenvError:
            self._silent_ticks[index] = 0  # It has ended, or the next tick tries again.

    async def _gather_reports(self) -> NodeState:
        """What a worker held when it ended stays listed, until the next has recorded its loss."""

        async def ask(index: int) -> None:
            state = self._worker_states[index]
            with suppress(WorkerGone):
                since = state.number
                report = await self._tell(index, since)
                if state.number == since or report.removed is None:
                    state.add(report)

        await gather(partial(ask, index) for index in self._siblings.ready_workers())
        held = self._worker_states.values()
        return NodeState.model_construct(
            pins=tuple(self._lender.take_lent().union(*(each.pins for each in held))),
            running=tuple(record for each in held for record in each.running.values()),
            layers=tuple(layer for each in held for layer in each.layers),
        )

    async def _join(self, index: int) -> Status:
        self._filters.pop(index, None)
        self._former_totals += self._latest_totals.pop(index, Totals())
        return self._status(index)

    async def _ready(self, index: int) -> tuple[Status, bool]:
        """Count a worker in, and return the status and whether the node is drained."""
        self._manager.admission.require_running()
        self._worker_states[index], self._silent_ticks[index] = WorkerState(), 0
        self._siblings.board.set_ready(index)
        return self._status(index), self._manager.admission.is_drained

    async def _suspect(self, node_id: str) -> None:
        self._members.suspect(node_id)
