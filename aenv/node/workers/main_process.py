"""The main process of a node with workers. It has what exists once, and runs no sandbox."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import trio

from aenv.api.control.app import control_plane
from aenv.api.router import Router
from aenv.api.server import HttpServer
from aenv.cluster.failover import DeadNodes
from aenv.cluster.ownership import Ownership
from aenv.errors import AenvError
from aenv.node.components import NodeParts, build_services, start_node_tasks
from aenv.node.workers.coordinator import Coordinator
from aenv.node.workers.diffs import serve_diffs
from aenv.node.workers.dispatch import NodePeers
from aenv.node.workers.handover import Handover
from aenv.node.workers.lending import Lender
from aenv.node.workers.mesh_relay import MeshRelay
from aenv.node.workers.siblings import MAIN, Siblings
from aenv.node.workers.starter import Starter
from aenv.node.workers.supervisor import Sockets, Supervisor
from aenv.node.workers.templates import serve_templates
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.shutdown import Shutdown
from aenv.storage.node_state import NodeStateWriter
from aenv.template.catalog import Catalog


class MainProcess:
    def __init__(self, parts: NodeParts, sockets: Sockets, nursery: trio.Nursery) -> None:
        config, store, members, host = parts.config, parts.store, parts.members, parts.host
        self._parts, self._sockets, self._nursery = parts, sockets, nursery
        siblings = Siblings(MAIN, sockets.network, sockets.ports, sockets.board, nursery)
        peers = NodePeers(members, parts.mesh, siblings)
        ownership = Ownership(store, members, peers, nursery)
        manager = SandboxManager(
            config, host, store, members, ownership, peers, None, siblings.shard
        )
        manager.admission.other_workers = siblings.board
        host.disk_pressure.total_changed_memory = siblings.board.total_changed_memory
        host.memory_pressure.total_claims = siblings.board.total_claims
        lender = Lender(siblings, manager)
        catalog = Catalog(store, manager.snapshots, peers, lambda: parts.credentials.teams)
        own = build_services(
            parts.domain, parts.credentials, store, manager, ownership, peers, catalog, nursery
        )
        own.scheduler.start_here = Starter(siblings, manager, lender).start
        own.collector.evict = catalog.evict = self._evict
        self._supervisor = Supervisor(config, members.node_id, parts.domain, host, sockets)
        self._supervisor.on_end = siblings.hang_up
        assert isinstance(manager.node_state, NodeStateWriter)
        self._coordinator = coordinator = Coordinator(
            siblings, own, members, manager.node_state, lender, self._supervisor.kill
        )
        self.services = services = replace(own, statistics=coordinator.statistics)
        serve_templates(siblings, services, lender, coordinator.tell_all)
        serve_diffs(siblings, services.differ, lender)
        if parts.mesh:
            MeshRelay(siblings, parts.mesh)
        self._siblings, self._dead = siblings, DeadNodes(members, ownership, peers)
        self._handover = Handover(siblings, sockets.senders, sockets.inboxes[MAIN][1])
        router = partial(Router, control_plane(services), services, None, self._handover)
        self._router = router(is_first_hop=True)
        self._handover.serve_relayed(self._router, router(is_first_hop=False))

    async def start(self) -> None:
        """Join the cluster. Peers' calls wait for the workers."""
        nursery, coordinator = self._nursery, self._coordinator
        await start_node_tasks(self._parts, self.services, coordinator.abandon_all, nursery)
        await self._dead.other_node_states()
        self.services.manager.admission.is_open = True
        nursery.start_soon(self._siblings.accept_forever, self._sockets.listeners[MAIN])
        nursery.start_soon(coordinator.run)

    async def serve_clients(self) -> None:
        nursery, handover = self._nursery, self._handover
        nursery.start_soon(self._supervisor.run)
        await self._supervisor.wait_until_ready()
        nursery.start_soon(self._coordinator.settle_forever, self._dead)
        nursery.start_soon(handover.adopt_forever, HttpServer(self._router, None, handover.offer))
        for listener in self._parts.listeners:
            nursery.start_soon(handover.accept_forever, listener)

    async def raise_on_failure(self) -> None:
        await self._supervisor.raise_on_failure()

    async def stop(
        self, shutdown: Shutdown, interrupted: Callable[[], Awaitable[object]]
    ) -> list[str]:
        self._supervisor.is_stopping = True
        return await self._coordinator.stop(shutdown, interrupted)

    def _evict(self, snapshot_ids: list[str]) -> None:
        async def evict_in_workers() -> None:
            with suppress(AenvError):
                await self._coordinator.call_all("evict", snapshot_ids=snapshot_ids)

        self.services.manager.snapshots.evict(snapshot_ids)
        self._nursery.start_soon(evict_in_workers)
