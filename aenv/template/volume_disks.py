"""Makes what volumes begin as, and the machine that serves their content.

The host's e2fsprogs run only here, on file systems that no guest has had.
"""

from collections.abc import Sequence
from contextlib import aclosing

from aenv.config import GIB, KIB, MIB, Config
from aenv.errors import HostError, InvalidRequest
from aenv.fair_queue import FairLimiter
from aenv.sandbox.egress import OFFLINE
from aenv.sandbox.host import Host
from aenv.sandbox.machine import LaunchSpec, Machine
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.blocks.client import StackFile
from aenv.storage.pins import Pins
from aenv.storage.records import GuestSettings, StackRecord
from aenv.teams import DEFAULT_TEAM, TeamScoped
from aenv.template.boot import NO_COMMANDS, TemplateBooter
from aenv.template.images.converter import ImageConverter
from aenv.template.images.disk_programs import run_on_disk
from aenv.template.images.unpacker.disk import ENVIRONMENT, GROUP_SIZE
from aenv.template.snapshot_cache import SnapshotCache

SERVER = GuestSettings(cpus=1, memory=256 * MIB, user="root")
SERVER_DISK_SIZE = 16 * MIB
MAX_CONCURRENT_FORMATS = 4
# Whatever was written to the journal stays in the store, so it is far smaller than mkfs would make.
MIN_JOURNAL_SIZE, MAX_JOURNAL_SIZE = 4 * MIB, 32 * MIB
BYTES_PER_INODE = 16 * KIB
# Part of the cache's keys. Change it when a volume would be made differently.
RECIPE = "volume 1"

# All are named, since the host's defaults vary. With meta_bg, growing moves nothing.
_FEATURES = (
    "none,has_journal,meta_bg,64bit,flex_bg,sparse_super,metadata_csum,extent,"
    "dir_index,dir_nlink,filetype,large_file,huge_file,ext_attr,extra_isize"
)
_ENV = "env", "-i", *(f"{name}={value}" for name, value in ENVIRONMENT.items())
_OPEN_ROOT = "debugfs", "-w", "-R", "set_inode_field / mode 040777"

Command = Sequence[str]  # Without its last argument, the disk.


class VolumeDisks(TeamScoped):
    def __init__(
        self,
        config: Config,
        host: Host,
        images: ImageConverter,
        booter: TemplateBooter,
        cache: SnapshotCache,
    ) -> None:
        self._config = config
        self._host = host
        self._images = images
        self._booter = booter
        self._cache = cache
        self._formats = FairLimiter(MAX_CONCURRENT_FORMATS)

    async def blank(self, size: int, pins: Pins) -> Snapshot:
        """Return a committed snapshot whose disk is an empty volume."""
        with Pins() as temporary:
            blocks = await self._host.blocks.client()
            nothing = await blocks.load(StackRecord(size=0, layers=()), temporary)
            commands = _format(size), ("debugfs", "-w", "-R", "rmdir lost+found"), _OPEN_ROOT
            return await self._get_or_make(f"blank {size}", nothing, size, commands, pins)

    async def from_image(self, reference: str, size: int | None, pins: Pins) -> Snapshot:
        """Return a committed snapshot whose disk is a volume with an image's files."""
        with Pins() as temporary:
            image = await self._images.open_files(reference, temporary)
            needed = image.disk.size + 2 * MAX_JOURNAL_SIZE  # It may take half of what is free.
            if size is None:
                size = max(self._config.volume_size, -(-(needed + needed // 4) // GIB) * GIB)
            elif size < needed:
                raise InvalidRequest(
                    f"image {reference.strip()}: it needs a volume of at least {needed // MIB} MiB"
                )
            commands = ("resize2fs", "-f"), ("tune2fs", *_journal(size)), _OPEN_ROOT
            return await self._get_or_make(f"{image.id} {size}", image.disk, size, commands, pins)

    async def open_server(self, pins: Pins) -> Snapshot:
        """Return the booted machine in which volumes are mounted for content calls.

        It has only the agent and the tools drive, so all teams share it. It takes no quota, and
        no place among the node's sandboxes.
        """
        host, shared = self._host, self.of(DEFAULT_TEAM)

        async def boot() -> Snapshot:
            with Pins() as temporary:
                root = await shared.blank(SERVER_DISK_SIZE, temporary)
                cold = Snapshot(guest=SERVER, disk=root.disk, memory=None)
                machine = await Machine.restore(host, cold, LaunchSpec(network=OFFLINE))
                async with aclosing(machine):
                    return await self._booter.finalize(machine, pins, NO_COMMANDS, None)

        key = f"{RECIPE} server {SERVER!r} {host.platform!r} {host.assets.revision}"
        return await shared._cache.recall_or_create(key, boot, pins)

    async def _get_or_make(
        self, name: str, base: StackFile, size: int, commands: Sequence[Command], pins: Pins
    ) -> Snapshot:
        """Grow `base` to the size, and run the commands on it, unless the cache has the result."""
        with Pins() as temporary:

            async def create() -> Snapshot:
                grown = await base.grow(size, temporary)
                async with self._formats.hold(self.team), grown.attach(owner=0) as disk:
                    for command in commands:
                        argv = *_ENV, *command, str(disk.path)
                        child = await run_on_disk(self._host.launcher, disk, argv)
                        if child.returncode:
                            raise HostError(f"{command[0]} failed: {child.output.strip()}")
                    return Snapshot(guest=SERVER, disk=await disk.seal(temporary), memory=None)

            return await self._cache.get_or_create(f"{RECIPE} {name}", create, pins)


def _format(size: int) -> Command:
    inodes = max(size, GROUP_SIZE) // BYTES_PER_INODE  # Groups that are added later have as many.
    layout = "-b", "4096", "-I", "256", "-N", str(inodes), "-m", "0", "-O", _FEATURES
    lazily = "-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard"  # The disk reads as zeros.
    return "mkfs.ext4", "-q", "-F", *layout, *_journal(size), *lazily


def _journal(size: int) -> tuple[str, str]:
    return "-J", f"size={min(max(size // 64, MIN_JOURNAL_SIZE), MAX_JOURNAL_SIZE) // MIB}"
