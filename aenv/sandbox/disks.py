"""The disks of one machine: its root, any attached drives, and its volumes."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

from aenv.errors import InvalidRequest
from aenv.sandbox.freezer import Freeze
from aenv.sandbox.snapshot import Drive, Snapshot, VolumeView
from aenv.sandbox.volumes import drive as volume_drive
from aenv.sandbox.volumes.drive import VolumeDrive
from aenv.storage.blocks.client import CowDiskFile, StackFile, WritableFile
from aenv.storage.pins import Pins
from aenv.tasks import gather
from aenv.vm.drivers.base import Disk
from aenv.vm.guest import Guest

MAX_DRIVES = 12  # Firecracker has 19 interrupt lines for all its devices.

# A drive is mounted here first, so that it can be frozen whatever the guest does to its path.
_PRIVATE_MOUNTS = "/dev/.drives"
_MOUNT = """
    export PATH=/.aenv/bin
    mkdir -p "$2" "$4" && mount -t ext4 -o "$3" "$1" "$2" && mount -o bind "$2/$5" "$4"
"""


def device_of(number: int) -> str:
    """The guest's name for a drive. The root disk and the tools come before the drives."""
    return f"/dev/vd{ascii_lowercase[2 + number]}"


def has_volume_drive(snapshot: Snapshot) -> bool:
    return any(drive.mount == volume_drive.MOUNT for drive in snapshot.drives)


class SealedDisks(NamedTuple):
    root: StackFile
    drives: tuple[Drive, ...]
    volumes: tuple[VolumeView, ...]


class Disks:
    def __init__(self, origin: Snapshot) -> None:
        self._origin = origin
        self._drives = [x for x in origin.drives if x.mount != volume_drive.MOUNT]
        self._attachments = AsyncExitStack()
        # By position among the drives. Read-only ones need no overlay, and so share one page cache.
        self._writable: dict[int, CowDiskFile] = {}
        self._root: CowDiskFile
        self._volumes: VolumeDrive | None = None  # It follows the other drives.

    async def attach(self, owner: int) -> None:
        origin, count = self._origin, len(self._drives)
        if count > MAX_DRIVES:
            raise InvalidRequest(f"a sandbox can have at most {MAX_DRIVES} further drives")
        enter = self._attachments.enter_async_context
        self._root = await enter(origin.disk.attach(owner))
        for number, drive in enumerate(self._drives):
            if not drive.mount.read_only:
                self._writable[number] = await enter(drive.stack.attach(owner))
        if has_volume_drive(origin) if origin.memory else count < MAX_DRIVES:
            self._volumes = await enter(
                VolumeDrive.attach(origin.disk.client, device_of(count), owner)
            )
        await self.add_volumes(origin.volumes)

    async def detach(self) -> None:
        await self._attachments.aclose()

    @property
    def volumes(self) -> VolumeDrive:
        if self._volumes is not None:
            return self._volumes
        if len(self._drives) == MAX_DRIVES:
            raise InvalidRequest(f"a sandbox with volumes can have at most {MAX_DRIVES - 1} drives")
        raise InvalidRequest(
            f"snapshot {self._origin.id} holds live processes in a machine of an earlier release, "
            "which cannot mount volumes; take a snapshot of it without memory, and start from that"
        )

    async def add_volumes(self, views: Sequence[VolumeView]) -> None:
        if views:
            await self.volumes.bind(views)

    @property
    def root_path(self) -> Path:
        return self._root.path

    @property
    def drive_paths(self) -> tuple[Disk, ...]:
        drives = (
            Disk(self._writable.get(number, drive.stack).path, drive.mount.read_only)
            for number, drive in enumerate(self._drives)
        )
        return *drives, *([Disk(self._volumes.file.path, False)] if self._volumes else [])

    @property
    def is_stalled(self) -> bool:
        return any(disk.is_stalled for disk in self._stalling_disks())

    def watch_stalls(self, callback: Callable[[], None]) -> None:
        for disk in self._stalling_disks():
            disk.watch_stalls(callback)

    def freezes(self, guest: Guest) -> list[Freeze]:
        """List what makes every disk whole without the guest's RAM."""
        slots = self._volumes.writable_slots if self._volumes else []
        mounted = (number for number in self._writable if self._drives[number].mount.path)
        paths = *(f"{_PRIVATE_MOUNTS}/{number}" for number in mounted), "/"
        return [*volume_freezes(guest, slots), *(partial(guest.frozen, path) for path in paths)]

    async def mount_drives(self, guest: Guest) -> None:
        for number, drive in enumerate(self._drives):
            mount, device = drive.mount, device_of(number)
            if not mount.path:
                continue
            options = "ro" if mount.read_only else "noinit_itable"
            private = f"{_PRIVATE_MOUNTS}/{number}"
            arguments = device, private, options, mount.path, mount.sub_path or ""
            result = await guest.run(["/.aenv/bin/bash", "-c", _MOUNT, "mount", *arguments])
            if result.exit_code:
                reason = result.stderr.decode(errors="replace").strip()[:500]
                raise InvalidRequest(f"cannot mount drive {mount.id!r} at {mount.path}: {reason}")

    def volume_mounts(self, guest: Guest, first_slot: int) -> Callable[[], Awaitable[None]] | None:
        """Return the call that mounts the volumes from that slot on, if there are any."""
        if self._volumes and first_slot < len(self._volumes.disks):
            return partial(self._volumes.mount, guest, first_slot)
        return None

    async def flush(self) -> None:
        await gather(disk.flush for disk in self._cow_disks())
        if self._volumes:
            await self._volumes.flush()

    async def seal(self, pins: Pins, *, with_memory: bool) -> SealedDisks:
        root, *others = await gather(partial(disk.seal, pins) for disk in self._cow_disks())
        sealed = dict(zip(self._writable, others, strict=True))
        drives = [Drive(x.mount, sealed.get(n, x.stack)) for n, x in enumerate(self._drives)]
        views = await self._volumes.seal(pins) if self._volumes else []
        if self._volumes and with_memory:  # A boot adds it by itself.
            drives.append(
                Drive(volume_drive.MOUNT, await root.client.load(volume_drive.STACK, pins))
            )
        return SealedDisks(root, tuple(drives), tuple(views))

    async def fault(self) -> str | None:
        return next(filter(None, await gather(each.fault for each in self.files())), None)

    def files(self) -> list[StackFile | WritableFile]:
        shared = (drive.stack for drive in self._drives if drive.mount.read_only)
        return [*self._cow_disks(), *shared, *([self._volumes.file] if self._volumes else [])]

    def _cow_disks(self) -> list[CowDiskFile]:
        return [self._root, *self._writable.values()]

    def _stalling_disks(self) -> list[CowDiskFile]:
        return [*self._cow_disks(), *(self._volumes.disks if self._volumes else [])]


def volume_freezes(guest: Guest, slots: Sequence[int]) -> list[Freeze]:
    return [partial(guest.volumes.frozen, slot) for slot in slots]
