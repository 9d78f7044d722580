"""A worker's process: it runs one shard of the node's sandboxes, and serves their requests."""

import gc

if __name__ == "__main__":
    gc.disable()  # It would take a fifth of the imports' time, and find next to nothing.

import logging
import math
import pickle
import signal
import socket
import sys
from dataclasses import replace
from functools import partial

import trio

from aenv import logs
from aenv.api import tls
from aenv.api.control.app import control_plane
from aenv.api.credentials import Credentials
from aenv.api.router import Router
from aenv.api.server import HttpServer
from aenv.cluster.failover import Failover
from aenv.cluster.forwarding import Forwarder
from aenv.cluster.ownership import Ownership
from aenv.cluster.resumer import Resumer
from aenv.errors import AenvError
from aenv.node.components import build_services, open_index
from aenv.node.workers.board import Board
from aenv.node.workers.calls import Handler
from aenv.node.workers.diffs import WorkerDiffer
from aenv.node.workers.dispatch import NodePeers
from aenv.node.workers.handover import Handover
from aenv.node.workers.lending import Lender
from aenv.node.workers.mesh_relay import RelayedMesh
from aenv.node.workers.siblings import MAIN, Siblings
from aenv.node.workers.starter import Starter
from aenv.node.workers.status import Report, Reporter, Status, WorkerMembership, WorkerNodeState
from aenv.node.workers.supervisor import WorkerSpec
from aenv.node.workers.templates import WorkerBoots, WorkerCatalog
from aenv.retry import retry
from aenv.sandbox.host import Host, open_worker_host
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.shutdown import Shutdown
from aenv.storage.outbox import Outbox
from aenv.storage.stores.base import Store
from aenv.storage.stores.locations import open_store
from aenv.tasks import first_error, race
from aenv.vm.drivers import selection

log = logging.getLogger("aenv.node.workers.worker")


class Worker:
    def __init__(
        self,
        spec: WorkerSpec,
        siblings: Siblings,
        host: Host,
        store: Store,
        credentials: Credentials,
        nursery: trio.Nursery,
    ) -> None:
        config = spec.config
        self._spec, self._siblings, self._nursery = spec, siblings, nursery
        self._mesh = RelayedMesh(siblings) if config.cluster else None
        self._members = members = WorkerMembership(store, spec.node_id, siblings, nursery)
        self._node_state = WorkerNodeState(siblings)
        peers = NodePeers(members, self._mesh, siblings)
        ownership = Ownership(store, members, peers, nursery)
        index = open_index(config, spec.node_id, siblings.shard)
        self._manager = manager = SandboxManager(
            config, host, store, members, ownership, peers, index, siblings.shard, self._node_state
        )
        manager.admission.other_workers = siblings.board
        host.disk_pressure.total_changed_memory = siblings.board.total_changed_memory
        host.memory_pressure.total_claims = siblings.board.total_claims
        lender = Lender(siblings, manager)
        self._catalog = WorkerCatalog(
            store, manager.snapshots, peers, lambda: credentials.teams, siblings, lender
        )
        services = build_services(
            spec.domain, credentials, store, manager, ownership, peers, self._catalog, nursery
        )
        services.scheduler.start_here = Starter(siblings, manager, lender).start
        boots = WorkerBoots(siblings, self._catalog, services.booter)
        differ = WorkerDiffer(siblings, lender)
        self._services = replace(services, sized_templates=boots, cold_starts=boots, differ=differ)
        self._failover = Failover(manager, members, ownership, peers)
        mesh, migrator = self._mesh, services.migrator
        self._forwarder = Forwarder(mesh, manager, ownership, peers, migrator) if mesh else None
        self._reporter = Reporter(manager, lender)
        self._status_number = -1
        self._wait_has_ended = trio.Event()
        handlers: dict[str, Handler] = {
            "status": self._take_status,
            "settle": self._failover.settle,
            "abandon_all": manager.abandon_all,
            "statistics": manager.statistics,
            "evict": self._evict,
            "stop": self._stop,
            "end_wait": self._end_wait,
        }
        for name, handler in handlers.items():
            siblings.handle(name, handler)

    async def start(self) -> None:
        spec, siblings, nursery, services = (
            self._spec,
            self._siblings,
            self._nursery,
            self._services,
        )
        context = await tls.server_context(spec.config, services.store, spec.domain, publish=False)
        self._follow(await siblings.call(MAIN, "join", index=spec.number))
        await nursery.start(self._manager.run)
        if spec.is_replacement:
            await self._failover.settle_former_worker()
        status, is_drained = await siblings.call(MAIN, "ready", index=spec.number)
        self._follow(status)
        self._manager.admission.is_drained = is_drained
        await services.credentials.read_again()
        await nursery.start(self._failover.run)
        nursery.start_soon(services.credentials.refresh_forever)
        nursery.start_soon(self._catalog.run)
        nursery.start_soon(services.audit_log.run)
        nursery.start_soon(Resumer(self._manager, services.migrator).run)

        handover = Handover(siblings, spec.senders, spec.inbox)
        router = partial(Router, control_plane(services), services, self._forwarder, handover)
        first_hop, later_hop = router(is_first_hop=True), router(is_first_hop=False)
        handover.serve_relayed(first_hop, later_hop)
        nursery.start_soon(handover.adopt_forever, HttpServer(first_hop, context, handover.offer))
        if self._forwarder:
            nursery.start_soon(HttpServer(later_hop).serve, [self._forwarder])
            nursery.start_soon(self._forwarder.pool.close_unused)
        nursery.start_soon(siblings.accept_forever, socket.socket(fileno=spec.listener))

    def _follow(self, status: Status) -> None:
        if status.number > self._status_number:
            self._status_number = status.number
            self._members.follow(status.lease)
            self._node_state.fails_at = status.store_fails_at
            self._catalog.pending_in_main.clear()  # In place, for its views.
            self._catalog.pending_in_main |= status.pending_templates
            blocks = self._manager.host.blocks.latest_client
            blocks.set_disk_state(status.stalled_disks, status.disk_usage)
            if self._mesh:
                self._mesh.update(status.peers)

    async def _take_status(self, status: Status, since: int | None) -> Report | None:
        self._follow(status)
        return None if since is None else self._reporter.report(since)

    async def _evict(self, snapshot_ids: list[str]) -> None:
        self._manager.snapshots.evict(snapshot_ids)

    async def _stop(self) -> tuple[list[str], bool]:
        """Save the sandboxes, and return what is lost and whether any are in the outbox."""
        outbox = Outbox(self._spec.config.home / "outbox")
        shutdown = Shutdown(self._manager, outbox, is_worker=True)
        self._manager.admission.is_stopping = True
        await self._services.migrator.finish_requests()
        return await shutdown.run(self._wait_has_ended.wait), bool(shutdown.in_outbox)

    async def _end_wait(self) -> None:
        self._wait_has_ended.set()


async def _run(spec: WorkerSpec) -> None:
    config, store = spec.config, open_store(spec.config.store_location)
    credentials = await retry(partial(Credentials.load, store), math.inf)
    async with trio.open_nursery() as connections:
        board = Board(spec.board, spec.number, len(spec.ports))
        siblings = Siblings(spec.number, spec.network, spec.ports, board, connections)
        connect = partial(spec.network.connect, spec.blocks_port)
        async with (
            open_worker_host(config, siblings.shard, spec.hub, spec.cgroup, connect) as host,
            trio.open_nursery() as nursery,
        ):
            await Worker(spec, siblings, host, store, credentials, nursery).start()


def main() -> None:
    for number in signal.SIGTERM, signal.SIGINT:  # A stop is the main process's to carry out.
        signal.signal(number, signal.SIG_IGN)
    spec: WorkerSpec = pickle.load(sys.stdin.buffer)
    logs.configure(spec.config.log_format, spec.config.log_level)
    selection.log.setLevel(logging.ERROR)  # The main process has given its warnings.
    gc.freeze()  # As in the main process.
    gc.enable()
    try:
        with first_error():
            trio.run(race, partial(_run, spec), partial(trio.lowlevel.wait_readable, sys.stdin))
    except AenvError as error:
        log.error("worker %d cannot go on: %s", spec.number, error)
        sys.exit(1)


if __name__ == "__main__":
    main()
