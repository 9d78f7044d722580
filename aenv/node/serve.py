"""Runs a node, from its start to SIGTERM."""

import logging
import signal
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING

import trio

from aenv import home, logs
from aenv.api import server, tls
from aenv.api.control.app import control_plane
from aenv.api.control.services import Services
from aenv.api.credentials import Credentials
from aenv.api.public_address import client_variables_writer, public_domain
from aenv.api.router import Router
from aenv.cluster.failover import Failover
from aenv.cluster.forwarding import Forwarder
from aenv.cluster.membership import Membership
from aenv.cluster.migration import Migrator
from aenv.cluster.ownership import Ownership
from aenv.cluster.peers import Peers
from aenv.cluster.recovery import commit_outbox
from aenv.cluster.resumer import Resumer
from aenv.cluster.scheduler import Scheduler
from aenv.config import Address, Config
from aenv.errors import AenvError, Unavailable
from aenv.p2p.gossip.protocol import Gossip
from aenv.p2p.mesh import Mesh
from aenv.sandbox.host import open_host
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.record_index import RecordIndex, index_path
from aenv.sandbox.shutdown import Shutdown
from aenv.storage.gc.collector import Collector
from aenv.storage.outbox import Outbox
from aenv.storage.stores.conditional_writes import wait_for_store
from aenv.storage.stores.locations import open_store
from aenv.tasks import first_error, race
from aenv.template.boot import TemplateBooter
from aenv.template.builds.build_job import BuildServices
from aenv.template.builds.build_store import BuildStore
from aenv.template.builds.builder import Builder
from aenv.template.builds.uploads import Uploads
from aenv.template.catalog import Catalog
from aenv.template.images.cold_start import ColdStarts
from aenv.template.images.converter import ImageConverter
from aenv.template.snapshot_cache import SnapshotCache
from aenv.vm.isolation.child_processes import enter_private_mounts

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

        async def next_signal() -> int | None:
            return await anext(signals)

        # Listen first: a port in use should be reported at once, and early clients can wait.
        listeners = await server.listen(config.listen)
        bound = Address(*listeners[0].socket.getsockname()[:2])
        store = open_store(config.store_location)
        outbox = Outbox(config.home / "outbox")

        async def prepare_store() -> None:
            await wait_for_store(store)
            await commit_outbox(outbox, store, node_id)

        if await race(prepare_store, next_signal):
            return
        domain = public_domain(config, bound)
        tls_context = await tls.server_context(config, store, domain.split(":")[0])
        write_client_variables = client_variables_writer(config, bound)
        credentials = await Credentials.load(store, on_new_key=write_client_variables)
        write_client_variables(credentials.api_key)

        async with (
            open_host(config) as host,
            _open_transport(config) as transport,
            trio.open_nursery() as nursery,
        ):
            contact = transport.contact.replace(**host.blocks.contact_fields) if transport else None
            members = Membership(store, node_id, contact, gossip := Gossip(node_id))
            mesh = Mesh(transport, members, gossip) if transport else None
            peers = Peers(members, mesh)
            ownership = Ownership(store, members, peers, nursery)
            index = RecordIndex(index_path(config.home, node_id))
            manager = SandboxManager(config, host, store, members, ownership, peers, index)
            scheduler = Scheduler(manager, peers)
            migrator = Migrator(manager, ownership, peers, scheduler)
            forwarder = Forwarder(mesh, manager, ownership, peers, migrator) if mesh else None

            catalog = Catalog(store, manager.snapshots, peers)
            cache = SnapshotCache(store, manager.snapshots)
            booter = TemplateBooter(config, host, manager.admission, catalog, cache)
            images = ImageConverter(config, host.launcher, host.blocks, store, cache)
            builds = BuildServices(config, host, catalog, cache, booter, images, Uploads(store))
            services = Services(
                config=config,
                domain=domain,
                credentials=credentials,
                store=store,
                manager=manager,
                peers=peers,
                scheduler=scheduler,
                migrator=migrator,
                catalog=catalog,
                booter=booter,
                images=images,
                cold_starts=ColdStarts(host, images, booter, cache, nursery),
                builder=Builder(builds, BuildStore(store, members, catalog)),
                collector=Collector(store, config.build_cache_retention, manager.snapshots.evict),
            )
            control = control_plane(services)
            peer_router = Router(control, services, forwarder, is_first_hop=False)

            await nursery.start(members.hold_lease, manager.abandon_all)
            await nursery.start(services.builder.run)
            nursery.start_soon(catalog.run)
            nursery.start_soon(credentials.refresh_forever)
            nursery.start_soon(services.collector.run, config.gc_interval)
            if mesh:
                await nursery.start(mesh.run, scheduler.advert)
            await nursery.start(manager.run)
            await nursery.start(Failover(manager, members, ownership, peers).run)
            if forwarder:
                nursery.start_soon(server.serve, peer_router, [forwarder], None)
                nursery.start_soon(forwarder.pool.close_unused)

            async def become_ready() -> None:
                await booter.ensure_base()  # First, since it may need room for a machine.
                nursery.start_soon(Resumer(manager, migrator).run)
                app = Router(control, services, forwarder, is_first_hop=True)
                nursery.start_soon(server.serve, app, listeners, tls_context)
                log.info(
                    "node %s is ready on %s; `aenv env` prints how to reach it", node_id, bound
                )
                await trio.sleep_forever()

            async def stop() -> list[str]:
                log.info("stopping: pausing %d sandboxes", len(manager.registry.running()))
                shutdown, manager.admission.is_stopping = Shutdown(manager, outbox), True
                await migrator.finish_requests()
                lost = await shutdown.run(interrupted=next_signal)
                # Peers would report what is in the outbox as lost as soon as they saw a release.
                members.releases_lease = not shutdown.in_outbox
                return lost

            try:
                await race(become_ready, next_signal)
            except AenvError:
                await stop()  # Peers may have placed sandboxes here already.
                raise
            lost = await stop()
            nursery.cancel_scope.cancel()
    if lost:
        raise Unavailable(
            f"these sandboxes and snapshots could not be saved, and are lost: {' '.join(lost)}"
        )


def _open_transport(config: Config) -> AbstractAsyncContextManager["Transport | None"]:
    if config.cluster is None:
        return nullcontext()
    from aenv.p2p.transport.endpoint import open_transport  # A lone node never loads iroh.

    return open_transport(config.cluster)
