"""A node with one worker, which is its only process."""

from collections.abc import Awaitable, Callable

import trio

from aenv.api.control.app import control_plane
from aenv.api.router import Router
from aenv.api.server import HttpServer
from aenv.cluster.failover import Failover
from aenv.cluster.forwarding import Forwarder
from aenv.cluster.ownership import Ownership
from aenv.cluster.peers import Peers
from aenv.cluster.resumer import Resumer
from aenv.ids import WHOLE_NODE
from aenv.node.components import NodeParts, build_services, open_index, start_node_tasks
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.shutdown import Shutdown
from aenv.template.catalog import Catalog


class SingleProcess:
    def __init__(self, parts: NodeParts, nursery: trio.Nursery) -> None:
        config, store, members, mesh = parts.config, parts.store, parts.members, parts.mesh
        self._parts, self._nursery = parts, nursery
        peers = Peers(members, mesh)
        ownership = Ownership(store, members, peers, nursery)
        index = open_index(config, members.node_id, WHOLE_NODE)
        manager = SandboxManager(config, parts.host, store, members, ownership, peers, index)
        catalog = Catalog(store, manager.snapshots, peers, lambda: parts.credentials.teams)
        self.services = services = build_services(
            parts.domain, parts.credentials, store, manager, ownership, peers, catalog, nursery
        )
        self._failover = Failover(manager, members, ownership, peers)
        migrator = services.migrator
        self._forwarder = Forwarder(mesh, manager, ownership, peers, migrator) if mesh else None
        self._control = control_plane(services)

    async def start(self) -> None:
        """Join the cluster, and serve peers."""
        nursery, services, forwarder = self._nursery, self.services, self._forwarder
        await start_node_tasks(self._parts, services, services.manager.abandon_all, nursery)
        await nursery.start(self._failover.run)
        if forwarder:
            router = Router(self._control, services, forwarder, is_first_hop=False)
            nursery.start_soon(HttpServer(router).serve, [forwarder])
            nursery.start_soon(forwarder.pool.close_unused)

    async def serve_clients(self) -> None:
        services = self.services
        self._nursery.start_soon(Resumer(services.manager, services.migrator).run)
        router = Router(self._control, services, self._forwarder, is_first_hop=True)
        self._nursery.start_soon(HttpServer(router, self._parts.tls).serve, self._parts.listeners)

    async def raise_on_failure(self) -> None:
        await trio.sleep_forever()

    async def stop(
        self, shutdown: Shutdown, interrupted: Callable[[], Awaitable[object]]
    ) -> list[str]:
        await self.services.migrator.finish_requests()
        return await shutdown.run(interrupted)
