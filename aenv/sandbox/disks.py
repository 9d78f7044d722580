"""The disks of one machine: its root, and any further drives."""

from contextlib import AsyncExitStack
from pathlib import Path
from string import ascii_lowercase

from aenv.errors import InvalidRequest
from aenv.sandbox.snapshot import Drive, Snapshot
from aenv.storage.blocks.client import CowDiskFile, StackFile
from aenv.tasks import gather
from aenv.vm.drivers.base import Disk
from aenv.vm.guest import Guest

MAX_DRIVES = 12  # Firecracker has 19 interrupt lines for all its devices.

# A drive is mounted here first, so that it can be frozen whatever the guest does to its path.
_HIDDEN = "/dev/.drives"
_MOUNT = """
    export PATH=/.aenv/bin
    mkdir -p "$2" "$4" && mount -t ext4 -o "$3" "$1" "$2" && mount -o bind "$2/$5" "$4"
"""


class Disks:
    def __init__(self, origin: Snapshot) -> None:
        self._origin = origin
        self._attachments = AsyncExitStack()
        # By position among the drives. Read-only ones need no top, and so share one page cache.
        self._tops: dict[int, CowDiskFile] = {}
        self._root: CowDiskFile

    async def attach(self, owner: int) -> None:
        if len(self._origin.drives) > MAX_DRIVES:
            raise InvalidRequest(f"a sandbox can have at most {MAX_DRIVES} further drives")
        enter = self._attachments.enter_async_context
        self._root = await enter(self._origin.disk.attach(owner))
        for number, drive in enumerate(self._origin.drives):
            if not drive.mount.read_only:
                self._tops[number] = await enter(drive.stack.attach(owner))

    async def detach(self) -> None:
        await self._attachments.aclose()

    @property
    def root_path(self) -> Path:
        return self._root.path

    @property
    def drive_paths(self) -> tuple[Disk, ...]:
        return tuple(
            Disk(self._tops.get(number, drive.stack).path, drive.mount.read_only)
            for number, drive in enumerate(self._origin.drives)
        )

    def writable_mounts(self) -> list[str]:
        return [*(f"{_HIDDEN}/{number}" for number in self._tops), "/"]

    async def mount_drives(self, guest: Guest) -> None:
        for number, drive in enumerate(self._origin.drives):
            mount, device = drive.mount, f"/dev/vd{ascii_lowercase[2 + number]}"
            options = "ro" if mount.read_only else "noinit_itable"
            arguments = device, f"{_HIDDEN}/{number}", options, mount.path, mount.sub_path or ""
            result = await guest.run(["/.aenv/bin/bash", "-c", _MOUNT, "mount", *arguments])
            if result.exit_code:
                reason = result.stderr.decode(errors="replace").strip()[:500]
                raise InvalidRequest(f"cannot mount drive {mount.id!r} at {mount.path}: {reason}")

    async def flush(self) -> None:
        await gather(volume.flush for volume in self._volumes())

    async def seal(self) -> tuple[StackFile, tuple[Drive, ...]]:
        root, *others = await gather(volume.seal for volume in self._volumes())
        sealed = dict(zip(self._tops, others, strict=True))
        drives = enumerate(self._origin.drives)
        return root, tuple(Drive(each.mount, sealed.get(n, each.stack)) for n, each in drives)

    async def fault(self) -> str | None:
        return next(filter(None, await gather(each.fault for each in self.files())), None)

    def files(self) -> list[StackFile | CowDiskFile]:
        shared = (drive.stack for drive in self._origin.drives if drive.mount.read_only)
        return [*self._volumes(), *shared]

    def _volumes(self) -> list[CowDiskFile]:
        return [self._root, *self._tops.values()]
