"""The disks of one machine: its root, and any attached drives."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from string import ascii_lowercase

from aenv.errors import InvalidRequest
from aenv.sandbox.snapshot import Drive, Snapshot
from aenv.storage.blocks.client import CowDiskFile, StackFile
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


class Disks:
    def __init__(self, origin: Snapshot) -> None:
        self._origin = origin
        self._attachments = AsyncExitStack()
        # By position among the drives. Read-only ones need no overlay, and so share one page cache.
        self._writable: dict[int, CowDiskFile] = {}
        self._root: CowDiskFile

    async def attach(self, owner: int) -> None:
        if len(self._origin.drives) > MAX_DRIVES:
            raise InvalidRequest(f"a sandbox can have at most {MAX_DRIVES} further drives")
        enter = self._attachments.enter_async_context
        self._root = await enter(self._origin.disk.attach(owner))
        for number, drive in enumerate(self._origin.drives):
            if not drive.mount.read_only:
                self._writable[number] = await enter(drive.stack.attach(owner))

    async def detach(self) -> None:
        await self._attachments.aclose()

    @property
    def root_path(self) -> Path:
        return self._root.path

    @property
    def drive_paths(self) -> tuple[Disk, ...]:
        return tuple(
            Disk(self._writable.get(number, drive.stack).path, drive.mount.read_only)
            for number, drive in enumerate(self._origin.drives)
        )

    @property
    def is_stalled(self) -> bool:
        return any(disk.is_stalled for disk in self._cow_disks())

    def watch_stalls(self, callback: Callable[[], None]) -> None:
        for disk in self._cow_disks():
            disk.watch_stalls(callback)

    def writable_mounts(self) -> list[str]:
        mounted = (number for number in self._writable if self._origin.drives[number].mount.path)
        return [*(f"{_PRIVATE_MOUNTS}/{number}" for number in mounted), "/"]

    async def mount_drives(self, guest: Guest) -> None:
        for number, drive in enumerate(self._origin.drives):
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

    async def flush(self) -> None:
        await gather(disk.flush for disk in self._cow_disks())

    async def seal(self, pins: Pins) -> tuple[StackFile, tuple[Drive, ...]]:
        root, *others = await gather(partial(disk.seal, pins) for disk in self._cow_disks())
        sealed = dict(zip(self._writable, others, strict=True))
        drives = enumerate(self._origin.drives)
        return root, tuple(Drive(each.mount, sealed.get(n, each.stack)) for n, each in drives)

    async def fault(self) -> str | None:
        return next(filter(None, await gather(each.fault for each in self.files())), None)

    def files(self) -> list[StackFile | CowDiskFile]:
        shared = (drive.stack for drive in self._origin.drives if drive.mount.read_only)
        return [*self._cow_disks(), *shared]

    def _cow_disks(self) -> list[CowDiskFile]:
        return [self._root, *self._writable.values()]
