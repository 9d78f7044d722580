"""A node: the tree of its tasks, from start to SIGTERM."""

import logging
import signal
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import trio

from aenv import home, logs
from aenv.api import server
from aenv.api.control.app import control_plane
from aenv.api.control.services import Services
from aenv.api.credentials import Credentials
from aenv.api.public_address import announce, public_domain
from aenv.api.router import Router
from aenv.cluster.forwarding import Forwarder
from aenv.cluster.membership import Membership
from aenv.cluster.migration import Migrator
from aenv.cluster.peers import Peers, describe
from aenv.cluster.scheduler import Scheduler
from aenv.config import Address, Config
from aenv.errors import Unavailable
from aenv.p2p.mesh import Mesh
from aenv.sandbox.host import open_host
from aenv.sandbox.manager import SandboxManager
from aenv.storage.gc.collector import Collector
from aenv.storage.stores.base import Store
from aenv.storage.stores.conditional_writes import require_conditional_writes
from aenv.storage.stores.locations import open_store
from aenv.tasks import first_error, race
from aenv.template.boot import Booter
from aenv.template.builds.build_store import BuildStore
from aenv.template.builds.builder import Builder
from aenv.template.builds.job import BuildContext
from aenv.template.builds.uploads import Uploads
from aenv.template.catalog import Catalog
from aenv.template.images.cold_start import ColdStarts
from aenv.template.images.converter import ImageConverter
from aenv.template.snapshot_cache import SnapshotCache
from aenv.vm.isolation.launcher import enter_private_mounts

if TYPE_CHECKING:
    from aenv.p2p.transport.endpoint import Transport

log = logging.getLogger(__name__)


def run_node(config: Config) -> None:
    logs.configure(config.log_format, config.log_level)
    enter_private_mounts()
    with home.lock(config.home) as node_id:
        trio.run(_run, config, node_id)


async def _run(config: Config, node_id: str) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals, first_error():
        # Listen first: a port in use is worth hearing of at once, and early clients can wait.
        listeners = await server.listen(config.listen)
        bound = Address(*listeners[0].socket.getsockname()[:2])
        store = open_store(config.store_location)
        await require_conditional_writes(store)
        credentials = await Credentials.load(store)
        context = await announce(config, bound, store, credentials)

        async with (
            open_host(config) as host,
            _open_transport(config) as transport,
            trio.open_nursery() as nursery,
        ):
            contact = transport.contact.replace(**host.blocks.contact_fields) if transport else None
            manager = SandboxManager(config, Membership(store, node_id, contact), host, store)
            await nursery.start(manager.members.hold_lease)
            nursery.start_soon(credentials.refresh_forever)
            mesh = (
                Mesh(transport, manager.members, partial(describe, manager)) if transport else None
            )
            peers = Peers(manager, mesh)
            domain = public_domain(config, bound)
            services = await _start_services(config, domain, credentials, store, peers, nursery)
            control = control_plane(services)
            forwarder = Forwarder(mesh, peers, services.migrator) if mesh else None
            from_peers = Router(control, services, forwarder, is_first_hop=False)
            if mesh:
                await nursery.start(mesh.run)
            await nursery.start(manager.run)
            if forwarder:
                nursery.start_soon(server.serve, from_peers, [forwarder], None)
                nursery.start_soon(forwarder.kept.close_unused)

            async def become_ready() -> None:
                await services.booter.ensure_base()
                app = Router(control, services, forwarder, is_first_hop=True)
                nursery.start_soon(server.serve, app, listeners, context)
                log.info(
                    "node %s is ready on %s; `aenv env` prints how to reach it", node_id, bound
                )
                await trio.sleep_forever()

            await race(become_ready, lambda: anext(signals))
            log.info("stopping: pausing %d sandboxes", len(manager.registry.running()))
            lost = await manager.pause_all()
            nursery.cancel_scope.cancel()
    if lost:
        raise Unavailable(f"these sandboxes could not be paused, and are lost: {' '.join(lost)}")


def _open_transport(config: Config) -> AbstractAsyncContextManager["Transport | None"]:
    if config.cluster is None:
        return nullcontext()
    from aenv.p2p.transport.endpoint import open_transport  # A lone node never loads iroh.

    return open_transport(config.cluster)


async def _start_services(
    config: Config,
    domain: str,
    credentials: Credentials,
    store: Store,
    peers: Peers,
    nursery: trio.Nursery,
) -> Services:
    manager, host = peers.manager, peers.manager.host
    catalog = Catalog(store, manager.snapshots)
    cache = SnapshotCache(store, manager.snapshots)
    booter = Booter(config, manager, catalog, cache)
    images = ImageConverter(config, host.launcher, host.blocks, store, cache)
    context = BuildContext(config, host, catalog, cache, booter, images, Uploads(store))
    builder = Builder(context, BuildStore(store, manager, catalog))
    await nursery.start(builder.run)
    collector = Collector(store, config.build_cache_retention, manager.snapshots.release)
    nursery.start_soon(collector.run, config.gc_interval)
    return Services(
        config=config,
        domain=domain,
        credentials=credentials,
        store=store,
        manager=manager,
        peers=peers,
        scheduler=Scheduler(manager, peers, peer_frames=config.peer_frames),
        migrator=Migrator(manager, peers, nursery),
        catalog=catalog,
        booter=booter,
        images=images,
        cold_starts=ColdStarts(host, images, booter, cache, nursery),
        builder=builder,
        collector=collector,
    )
