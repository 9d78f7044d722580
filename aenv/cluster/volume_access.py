"""Finds the guest that has a volume's files, wherever its writer is, and commits its changes."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import trio

from aenv.cluster.migration import Migrator
from aenv.cluster.ownership import Ownership
from aenv.config import MIB
from aenv.errors import (
    Busy,
    GuestGone,
    InvalidRequest,
    NotFound,
    SandboxEnded,
    StorageQuotaExceeded,
    Unavailable,
)
from aenv.sandbox.machine import Machine
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.protocols import OwnershipLost
from aenv.sandbox.sandbox import Sandbox
from aenv.sandbox.volumes.mounts import VolumeReference
from aenv.sandbox.volumes.paused_writer import edit_pause
from aenv.sandbox.volumes.servers import SLOT, VolumeServers
from aenv.storage.records import SandboxRecord, Team, VolumeMount, VolumeRecord
from aenv.storage.volume_usage import VolumeUsage
from aenv.storage.volumes import find_version, held_error
from aenv.tasks import KeyedLock
from aenv.teams import TeamScoped
from aenv.vm.guest.volume_files import VolumeFiles

LOOKUP_TIMEOUT = 2.0


class _Mounted(NamedTuple):
    machine: Machine
    slot: int
    writer: Sandbox | None = None  # If the machine is its own.


class VolumeAccess(TeamScoped):
    def __init__(
        self,
        manager: SandboxManager,
        migrator: Migrator,
        ownership: Ownership,
        servers: VolumeServers,
        usage: VolumeUsage,
        find_team: Callable[[str], Awaitable[Team]],
    ) -> None:
        self._volumes = manager.volumes
        self._manager = manager
        self._migrator = migrator
        self._sandboxes = ownership.records
        self._servers = servers
        self._usage = usage
        self._find_team = find_team
        self._editing = KeyedLock[str]()  # By paused sandbox.

    async def find_holder(self, volume: VolumeRecord) -> SandboxRecord | None:
        """Find a volume's writer. A hold lasts as long as its sandbox, and so needs no lease."""
        if volume.holder is None:
            return None
        try:
            return await self._migrator.record_of(volume.holder)
        except NotFound:
            return await self.find_holder(await self._volumes.release(volume.id, volume.holder))

    async def name_holder(self, volume: VolumeRecord) -> str | None:
        """Like `find_holder`, but load no paused sandbox, and wait for no node that is away."""
        row = await self._sandboxes.get_readable(volume.holder) if volume.holder else None
        if row is None or row.record.state != "paused":
            with trio.move_on_after(LOOKUP_TIMEOUT), suppress(Unavailable):
                holder = await self.find_holder(volume)
                return holder.id if holder else None
        return volume.holder

    async def resolve_mount(self, reference: VolumeReference, path: str) -> VolumeMount:
        """Choose what a new sandbox mounts. It takes a writable volume only as it starts."""
        volume = await self._volumes.find(reference.volume)
        if reference.mode == "rw":
            try:
                if holder := await self.find_holder(volume):
                    raise held_error(volume.replace(holder=holder.id))
            except Unavailable as error:  # Its node is away, and its lease has yet to end.
                raise held_error(volume) from error
            await self.require_room()
        version = find_version(volume, reference.version)
        return VolumeMount(
            volume_id=volume.id,
            name=volume.name,
            path=path,
            mode=reference.mode,
            version=version.number,
            snapshot_id=version.snapshot_id,
        )

    async def require_room(self, wanted: int = 1) -> None:
        """Raise unless the team's quota lets it store so many more bytes."""
        team, room = await self._measure_room()
        if room < wanted:
            raise StorageQuotaExceeded(
                f"team {team.name!r} has {room / MIB:.1f} MiB left of its storage quota of "
                f"{(team.quota.storage or 0) // MIB} MiB (maxStorageMB); delete volumes or versions"
            )

    async def delete(self, reference: str) -> None:
        self._servers.drop((await self._volumes.delete(reference)).id)

    # A request for one of these must have come to the writer's process, if there is a writer.

    @asynccontextmanager
    async def reading(self, volume: VolumeRecord) -> AsyncIterator[VolumeFiles]:
        """Give the files as a running writer has them, and otherwise as last committed."""
        writer = None
        with suppress(Unavailable, NotFound):
            writer = await self._find_writer(volume)
        with _interruptions(volume):
            if writer and writer.record.visible_state == "running":
                machine = await self._migrator.reach(writer)
                yield machine.guest.volumes.files(writer.volumes.slot_of(volume.id))
                return
            if writer:  # If its node's stop paused it, it has yet to commit.
                await writer.commit_volume(volume.id, trio.current_time())
            async with self._servers.open(await self._refreshed(volume)) as server:
                yield server.machine.guest.volumes.files(SLOT)

    @asynccontextmanager
    async def writing(self, volume: VolumeRecord) -> AsyncIterator[tuple[VolumeFiles, float]]:
        """Give the files, and the bytes left of the quota. Commits if the block ends well."""
        _, room = await self._measure_room()  # With none, files can still be removed.
        files: VolumeFiles | None = None
        async with self._changing(volume, lambda: bool(files and files.may_have_changed)) as opened:
            files = opened.machine.guest.volumes.files(opened.slot)
            yield files, room

    async def grow(self, reference: str, size: int) -> None:
        volume = await self._volumes.find(reference)
        if size < (now := volume.newest.size):
            raise InvalidRequest(f"volume {volume.name!r} has {now // MIB} MiB, and cannot shrink")
        await self.require_room()
        async with self._changing(volume, lambda: True) as (machine, slot, writer):
            drive = machine.resources.disks.volumes
            step = partial(drive.grow_towards, machine.guest, slot, size)
            while True:  # At least once, which finishes a step that was cut short.
                await (writer.use_machine(machine, step) if writer else step())
                if drive.disks[slot].size == size:
                    break

    async def commit(self, volume: VolumeRecord) -> VolumeRecord:
        """Commit what the volume's writer has written, if it has one."""
        with _interruptions(volume):
            if writer := await self._find_writer(volume):
                return await writer.commit_volume(volume.id, trio.current_time())
        return await self._refreshed(volume)

    @asynccontextmanager
    async def _changing(
        self, volume: VolumeRecord, has_changed: Callable[[], bool]
    ) -> AsyncIterator[_Mounted]:
        self._manager.admission.require_running()
        if shortage := self._manager.host.disk_pressure.shortage():
            raise Busy(shortage)
        with _interruptions(volume):
            if (writer := await self._find_writer(volume)) is None:
                async with self._servers.open(await self._refreshed(volume)) as server:
                    try:
                        yield _Mounted(server.machine, SLOT)
                        await server.commit()
                    except BaseException:  # It may have what the store lacks.
                        server.is_reusable &= not has_changed()
                        raise
                return
            slot = writer.volumes.slot_of(volume.id)
            if writer.record.visible_state == "running":
                yield _Mounted(machine := await self._migrator.reach(writer), slot, writer)
                await writer.commit_volume(volume.id, trio.current_time(), machine)
                return
            async with self._editing.hold(writer.id):
                async with edit_pause(self._manager, writer) as copy:
                    yield _Mounted(copy, slot)
                await writer.commit_volume(volume.id, trio.current_time())

    async def _measure_room(self) -> tuple[Team, float]:
        team = await self._find_team(self.team)
        if team.quota.storage is None:
            return team, math.inf
        return team, max(0, team.quota.storage - (await self._usage.by_team(team.id))[team.id])

    async def _find_writer(self, volume: VolumeRecord) -> Sandbox | None:
        if (holder := await self.find_holder(volume)) is None:
            return None
        if holder.owner != self._manager.node_id or not self._manager.shard.has(holder.id):
            raise Unavailable(f"the writer of volume {volume.name!r} has just changed; try again")
        writer = await self._manager.find(holder.id)
        if writer.is_changing_machine:  # Or a call would meet a pause, and might undo it.
            await writer.commands.submit(trio.lowlevel.checkpoint)
        return writer

    async def _refreshed(self, volume: VolumeRecord) -> VolumeRecord:
        """Read a record again if it had a holder, which may have committed as it stopped."""
        return await self._volumes.find(volume.id) if volume.holder else volume


@contextmanager
def _interruptions(volume: VolumeRecord) -> Iterator[None]:
    """Report the loss of a guest as one to retry. The caller knows of no sandbox."""
    try:
        yield
    except (GuestGone, OwnershipLost, SandboxEnded) as error:
        raise Unavailable(
            f"the guest that had volume {volume.name!r} stopped during the call; try again"
        ) from error
