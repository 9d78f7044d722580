"""Nodes reduced to what a collector meets, and checks that the store has what they need."""

import itertools
from types import SimpleNamespace

import trio

from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.snapshot_store import SnapshotStore
from aenv.storage.envelope import unwrap
from aenv.storage.gc.collector import Collector
from aenv.storage.gc.expiry import DAY
from aenv.storage.node_state import NodeStateWriter
from aenv.storage.pins import Pins
from aenv.storage.records import (
    GuestSettings,
    SandboxRecord,
    SandboxSettings,
    VolumeMount,
    VolumeVersion,
)
from aenv.storage.volumes import VolumeTable, new_volume, new_volume_id
from aenv.template.catalog import Catalog
from aenv.template.snapshot_cache import SnapshotCache
from tests.support.memory_blocks import MemoryBlocks, MemoryStack

RETENTION = 30 * DAY


class SmallNode:
    """The real pins, loads, commits and collector. `held` and `running` stand for its sandboxes."""

    def __init__(self, store, name):
        self.store, self.name = store, name
        self.held, self.running = [], []
        self._pins = Pins()
        self.blocks = MemoryBlocks(store, name)
        self.writer = NodeStateWriter(
            store, lambda: name, lambda: self.snapshots.node_state(tuple(self.running))
        )
        self.snapshots = SnapshotStore(store, self.blocks, self.writer.flush)
        self.catalog = Catalog(store, self.snapshots)
        self.cache = SnapshotCache(store, self.snapshots)
        self.volumes = VolumeTable(store)
        self.collector = Collector(store, RETENTION, self.snapshots.evict)
        self._numbers = itertools.count()

    async def run(self, task_status=trio.TASK_STATUS_IGNORED):
        async with trio.open_nursery() as nursery:
            await nursery.start(self.snapshots.run)
            await self.writer.flush()
            nursery.start_soon(self.writer.run)
            task_status.started()

    def hold(self, thing):
        self.held.append(thing)
        self._pins.replace(*self.held)

    def unhold(self, position, pins):
        thing = pins.add(self.held.pop(position))
        self._pins.replace(*self.held)
        return thing

    def new_name(self):
        return f"{self.name}.{next(self._numbers)}"

    async def commit(self, pins, below=None):
        """Commit a snapshot with one layer more than the stack `below`."""
        disk = (below or MemoryStack(self.blocks.current)).extended(pins)
        guest = GuestSettings(cpus=1, memory=1)
        snapshot = pins.add(Snapshot(id=self.new_name(), guest=guest, disk=disk, memory=None))
        await self.snapshots.commit(snapshot)
        return snapshot

    async def garbage(self, below=None):
        """Commit a snapshot that nothing pins, and return its id."""
        with Pins() as pins:
            return (await self.commit(pins, below)).id

    async def add_volume(self, name, snapshot_id):
        volume = new_volume("t", name, new_volume_id("t", name), version_of(snapshot_id))
        await self.volumes.add(volume)
        return volume

    def sandbox(self, snapshot_id, state, parent=None, end_reason=None, mounted=()):
        """`mounted` has the manifests of the versions that it began with."""
        mount = VolumeMount(volume_id="v", name="v", path="/v", mode="ro", version=1)
        mounts = [mount.replace(snapshot_id=each) for each in mounted]
        return SandboxRecord(
            id=self.new_name(),
            state=state,
            owner=self.name,
            incarnation="",
            epoch=0,
            settings=SandboxSettings(template_id="t", volumes=mounts),
            cpus=1,
            memory=1,
            disk_size=0,
            snapshot_id=snapshot_id,
            parent_sandbox_id=None,
            parent_snapshot_id=parent or snapshot_id,
            started_at=0,
            end_at=0,
            end_reason=end_reason,
        )


def version_of(snapshot_id):
    return VolumeVersion(number=1, snapshot_id=snapshot_id, created_at=0, size=0, layers={})


def names_in(store, folder):
    return {key.partition("/")[2] for key in store.objects if key.startswith(f"{folder}/")}


def _read(store, key):
    return SimpleNamespace(**unwrap(key.partition("/")[0], store.objects[key], name=key))


def recorded(store):
    """The snapshots that records refer to, worked out apart from the collector."""
    found = set()
    for name in names_in(store, "templates"):
        found |= {x["snapshot_id"] for x in _read(store, f"templates/{name}").tags.values()}
    for folder in "sandboxes", "cached":
        records = (_read(store, f"{folder}/{name}") for name in names_in(store, folder))
        found |= {x.snapshot_id for x in records if getattr(x, "end_reason", None) != "killed"}
    for name in names_in(store, "sandboxes"):
        if (sandbox := _read(store, f"sandboxes/{name}")).state != "ended":
            found |= {x["snapshot_id"] for x in sandbox.settings["volumes"]}
    for name in names_in(store, "volumes"):
        volume = _read(store, f"volumes/{name}")
        found |= {x["snapshot_id"] for x in volume.versions} | {volume.pending} - {None}
    return found


def needed_keys(store, nodes):
    keys, snapshot_ids = set(), recorded(store)
    for node in nodes:
        snapshot_ids |= {sandbox.snapshot_id for sandbox in node.running}
        snapshot_ids |= {x.snapshot_id for each in node.running for x in each.settings.volumes}
        for each in node.held:
            if isinstance(each, Snapshot):
                snapshot_ids.add(each.id)
            else:
                keys |= {f"layers/{layer.id}" for layer in each.layers}
    for key in (f"snapshots/{snapshot_id}" for snapshot_id in snapshot_ids):
        keys.add(key)
        if key in store.objects:
            keys |= {f"layers/{layer}" for layer in _read(store, key).disk["layers"]}
    return keys


def missing_keys(store, nodes):
    def is_there(key):
        is_manifest = key.startswith("snapshots/")
        return key in store.objects and not (is_manifest and _read(store, key).fate == "deleted")

    return sorted(key for key in needed_keys(store, nodes) if not is_there(key))
