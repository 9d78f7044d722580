"""One team's volumes. Each version is a snapshot that has a disk and nothing else."""

import time
from collections.abc import Callable
from contextlib import suppress

from aenv.errors import Conflict, Damaged, NotFound, Unavailable
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.snapshot_store import SnapshotStore
from aenv.storage import volumes
from aenv.storage.blocks.client import StackFile
from aenv.storage.layers.runs import RunSet
from aenv.storage.node_state import layer_pin
from aenv.storage.pins import Pins
from aenv.storage.records import GuestSettings, VolumeRecord, VolumeVersion
from aenv.storage.stores.base import Store
from aenv.storage.volumes import VolumeTable
from aenv.teams import TeamScoped

MAX_VOLUMES = 10_000  # Of a team.

_NO_GUEST = GuestSettings(cpus=0, memory=0)


class HoldLost(Conflict):
    """The sandbox was taken for ended, and its volume was freed."""


class VolumeStore(TeamScoped):
    def __init__(self, store: Store, snapshots: SnapshotStore) -> None:
        self._table = VolumeTable(store)
        self._snapshots = snapshots

    async def find(self, reference: str) -> VolumeRecord:
        return await self._table.find(self.team, reference)

    async def read_all(self) -> list[VolumeRecord]:
        return await self._table.of_team(self.team)

    async def change(
        self, volume_id: str, change: Callable[[VolumeRecord], VolumeRecord]
    ) -> VolumeRecord:
        return await self._table.change(self.team, volume_id, change)

    async def delete(self, reference: str) -> VolumeRecord:
        """Delete a volume. Snapshots and sandboxes name its layers themselves, and keep them."""
        volume = await self.find(reference)
        with suppress(NotFound):  # The swap landed, and its reply was lost.
            await self._table.remove(self.team, volume.id)
        self._snapshots.evict(list(volume.snapshot_ids))
        return volume

    async def require_free_name(self, name: str) -> None:
        """Fail early what `create` or `clone` would, and keep the team within its limit."""
        with suppress(NotFound):
            raise volumes.name_taken_error(await self.find(name))
        if len(await self._table.live_names(self.team)) >= MAX_VOLUMES:
            raise Conflict(f"a team can have at most {MAX_VOLUMES} volumes")

    async def create(self, name: str, disk: StackFile) -> VolumeRecord:
        volume_id = volumes.new_volume_id(self.team, name)
        with Pins(snapshot := self.new_version(volume_id, disk)):
            volume = volumes.new_volume(self.team, name, volume_id, await self._save(snapshot))
            await self._table.add(volume)
            await self._snapshots.confirm(snapshot)
        return volume

    async def clone(self, name: str, source: VolumeVersion) -> VolumeRecord:
        """Make a volume that shares a version's manifest. That opens none of its layers."""
        volume = volumes.new_volume(self.team, name, volumes.new_volume_id(self.team, name), source)
        async with self._snapshots.claimed(source.snapshot_id):
            await self._table.add(volume)
        return volume

    async def open(self, snapshot_id: str, pins: Pins) -> StackFile:
        """Open the disk of a version, and keep it open for the next who mounts it."""
        self._snapshots.keep(snapshot := await self._snapshots.load(snapshot_id, pins))
        return snapshot.disk

    async def hold(self, volume_id: str, sandbox_id: str) -> VolumeRecord:
        def hold(volume: VolumeRecord) -> VolumeRecord:
            if volume.holder not in (None, sandbox_id):
                raise volumes.held_error(volume)
            return volume.replace(holder=sandbox_id, pending=None)

        return await self.change(volume_id, hold)

    async def release(self, volume_id: str, sandbox_id: str) -> VolumeRecord:
        def release(volume: VolumeRecord) -> VolumeRecord:
            is_held = volume.holder == sandbox_id
            return volume.replace(holder=None, pending=None) if is_held else volume

        return await self.change(volume_id, release)

    async def is_unchanged(self, version: VolumeVersion, disk: StackFile) -> bool:
        """Whether a disk has a version's files. A mount or a freeze writes only the superblock."""
        with Pins() as pins, suppress(Damaged, NotFound):
            changed = await disk.differences(await self.open(version.snapshot_id, pins))
            return disk.size == version.size and RunSet.from_bytes(changed).end <= 1
        return False

    async def match_capture(self, volume: VolumeRecord, capture_id: str) -> VolumeRecord:
        """Note that a writer's snapshot has the content of the volume's newest version."""

        def match(stored: VolumeRecord) -> VolumeRecord:
            if stored.newest.number != volume.newest.number:
                return stored
            newest = stored.newest.replace(capture_id=capture_id)
            return stored.replace(versions=(*stored.versions[:-1], newest))

        return await self.change(volume.id, match)

    def new_version(self, volume_id: str, disk: StackFile) -> Snapshot:
        return Snapshot(
            guest=_NO_GUEST, disk=disk, memory=None, team=self.team, volume_id=volume_id
        )

    async def commit(
        self,
        snapshot: Snapshot,
        *,
        holder: str | None,
        after: int | None = None,
        capture_id: str | None = None,
    ) -> VolumeRecord:
        """Add a version, if the volume has that holder, and none has followed the version `after`.

        The record names the manifest before it is written. So even the late swap of a node that
        was given up for dead, and whose pins have lapsed, cannot add one that was collected.
        """
        assert snapshot.volume_id is not None

        def check(volume: VolumeRecord) -> VolumeRecord:
            if holder and volume.holder != holder:
                raise HoldLost(f"sandbox {holder} no longer holds volume {volume.name!r}")
            if volume.holder != holder or after not in (None, volume.newest.number):
                raise _overtaken(volume)
            return volume

        def finish(volume: VolumeRecord) -> VolumeRecord:
            if any(each.snapshot_id == snapshot.id for each in volume.versions):
                return volume  # The swap landed, and its reply was lost.
            if check(volume).pending != snapshot.id:
                raise _overtaken(volume)
            return volumes.with_version(volume, version)

        with Pins(snapshot):
            await self.change(snapshot.volume_id, lambda x: check(x).replace(pending=snapshot.id))
            version = (await self._save(snapshot)).replace(sandbox_id=holder, capture_id=capture_id)
            volume = await self.change(snapshot.volume_id, finish)
            self._snapshots.evict([each.snapshot_id for each in volume.versions[-2:-1]])
            self._snapshots.keep(snapshot)
        return volume

    async def _save(self, snapshot: Snapshot) -> VolumeVersion:
        await self._snapshots.commit(snapshot)
        sizes = await snapshot.disk.layer_sizes()
        return VolumeVersion(
            number=0,
            snapshot_id=snapshot.id,
            created_at=time.time(),
            size=snapshot.disk.size,
            layers={layer_pin(layer_id): size for layer_id, size in sizes.items()},
        )


def _overtaken(volume: VolumeRecord) -> Unavailable:
    return Unavailable(f"another writer has taken or changed volume {volume.name!r}; try again")
