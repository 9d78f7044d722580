"""Builds the components that every process of a node has."""

import ssl
from contextlib import suppress
from dataclasses import dataclass

import trio

from aenv.api.control.services import Services
from aenv.api.credentials import Credentials
from aenv.cluster.membership import Membership, OnRevoked
from aenv.cluster.migration import Migrator
from aenv.cluster.ownership import Ownership
from aenv.cluster.peers import Peers
from aenv.cluster.quotas import Quotas
from aenv.cluster.scheduler import Scheduler
from aenv.cluster.volume_access import VolumeAccess
from aenv.config import Config
from aenv.ids import Shard
from aenv.node.diffs.differ import NodeDiffer
from aenv.p2p.mesh import Mesh
from aenv.sandbox.host import Host
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.record_index import RecordIndex, index_path
from aenv.sandbox.volumes.servers import VolumeServers
from aenv.storage.audit_log import AuditLog
from aenv.storage.gc.collector import Collector
from aenv.storage.stores.base import Store
from aenv.storage.volume_usage import VolumeUsage
from aenv.template.boot import TemplateBooter
from aenv.template.builds.build_machines import BuildMachines
from aenv.template.builds.build_store import BuildStore
from aenv.template.builds.builder import Builder
from aenv.template.builds.services import BuildServices
from aenv.template.builds.uploads import Uploads
from aenv.template.catalog import Catalog
from aenv.template.images.cold_start import ColdStarts
from aenv.template.images.converter import ImageConverter
from aenv.template.snapshot_cache import SnapshotCache
from aenv.template.volume_disks import VolumeDisks


@dataclass(frozen=True)
class NodeParts:
    """What the first process of a node has opened, however many will share the work."""

    config: Config
    domain: str
    listeners: list[trio.SocketListener]
    tls: ssl.SSLContext | None
    store: Store
    credentials: Credentials
    host: Host
    members: Membership
    mesh: Mesh | None


async def start_node_tasks(
    parts: NodeParts, services: Services, on_revoked: OnRevoked, nursery: trio.Nursery
) -> None:
    """Take the lease, and start the tasks that run once for a node."""
    await nursery.start(parts.members.hold_lease, on_revoked)
    await nursery.start(services.builder.run)
    nursery.start_soon(services.catalog.run)
    nursery.start_soon(services.audit_log.run)
    nursery.start_soon(parts.credentials.refresh_forever)
    nursery.start_soon(services.collector.run, parts.config.gc_interval)
    if parts.mesh:
        await nursery.start(parts.mesh.run, services.scheduler.advert)
    await nursery.start(services.manager.run)


def build_services(
    domain: str,
    credentials: Credentials,
    store: Store,
    manager: SandboxManager,
    ownership: Ownership,
    peers: Peers,
    catalog: Catalog,
    nursery: trio.Nursery,
) -> Services:
    config, host = manager.config, manager.host
    scheduler = Scheduler(manager, peers)
    cache = SnapshotCache(store, manager.snapshots)
    booter = TemplateBooter(config, host, manager.admission, catalog, cache)
    images = ImageConverter(config, host.launcher, host.blocks, store, cache)
    uploads = Uploads(store)
    machines = BuildMachines(config, host, booter, images, cache, uploads)
    builds = BuildServices(config, host, catalog, cache, booter, images, uploads, machines)
    migrator = Migrator(manager, ownership, peers, scheduler)
    volume_disks = VolumeDisks(config, host, images, booter, cache)
    servers = VolumeServers(host, manager.volumes, volume_disks.open_server)
    usage = VolumeUsage(store)
    return Services(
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
        sized_templates=booter,
        images=images,
        cold_starts=ColdStarts(host, images, booter, cache, manager.egress, nursery),
        builder=Builder(builds, BuildStore(store, peers.members, catalog)),
        build_machines=machines,
        differ=NodeDiffer(host, nursery),
        volumes=manager.volumes,
        volume_disks=volume_disks,
        volume_usage=usage,
        volume_access=VolumeAccess(
            manager, migrator, ownership, servers, usage, credentials.find_team
        ),
        collector=Collector(
            store,
            config.build_cache_retention,
            manager.snapshots.evict,
            config.audit_retention,
            config.history_retention,
        ),
        quotas=Quotas(manager, peers, credentials.find_team),
        egress=manager.egress,
        audit_log=AuditLog(store),
        statistics=manager.statistics,
    )


def open_index(config: Config, node_id: str, shard: Shard) -> RecordIndex:
    return RecordIndex(index_path(config.home, node_id, shard))


def remove_other_indexes(config: Config, node_id: str, workers: int) -> None:
    """Remove those of another number of workers, which would keep ended sandboxes' variables."""
    paths = [index_path(config.home, node_id, Shard(n, workers)) for n in range(workers)]
    with suppress(OSError):
        for file in paths[0].parent.iterdir():
            if not file.name.startswith(tuple(path.name for path in paths)):
                file.unlink()
