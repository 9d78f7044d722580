"""Machines that work on a disk from outside, so that the disk holds nothing of aenv's.

A build machine is Debian with `runner` waiting in it, and drives that it has never read. It is
booted once for each size. Every use restores that snapshot with other disks as those drives.
"""

import base64
import json
import math
import tarfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from aenv.build_plan import MAX_DRIVES_PER_STEP, Step
from aenv.config import GIB, MIB, Config
from aenv.errors import Busy, GuestError, GuestStalled, NotFound, TooLarge
from aenv.ids import derived_id
from aenv.retry import retry
from aenv.sandbox.disks import device_of
from aenv.sandbox.host import Host
from aenv.sandbox.machine import Machine
from aenv.sandbox.snapshot import Drive, Size, Snapshot
from aenv.storage.blocks.client import StackFile
from aenv.storage.pins import Pins
from aenv.storage.records import DriveMount, GuestSettings, StackRecord
from aenv.teams import DEFAULT_TEAM, TeamScoped
from aenv.template.boot import TemplateBooter, supervise
from aenv.template.builds.copy_archive import Placement, repack
from aenv.template.builds.runner.request import UPLOADS
from aenv.template.builds.uploads import Uploads
from aenv.template.guest_commands import TOOLS, Log, Transcript, unpack
from aenv.template.images.converter import ImageConverter
from aenv.template.snapshot_cache import SnapshotCache
from aenv.vm.assets import base
from aenv.vm.guest.processes import Channel, Command, Output

SCRATCH_SIZE = 64 * GIB
MAX_ANSWER_SIZE = 4096

_CODE_FOLDER = "opt/aenv"
_RUNNER = "aenv.template.builds.runner"
# All that the runner imports beyond the standard library.
_MODULES = (
    *(_RUNNER, "aenv.copy_rules", "aenv.errors", "aenv.vm.linux", "e2b_dockerfile_utils"),
    *("aenv.vm.guest.accounts", "aenv.vm.guest.text"),
    *("aenv.template.images.unpacker.changes", "aenv.template.images.unpacker.headers"),
)

OnOutput = Callable[[bytes], Awaitable[None]]
T = TypeVar("T")


class RunnerFailed(GuestError):
    """The runner gave a reason why it could not do what it was asked."""


class StepInputs(NamedTuple):
    stages: Mapping[int, StackFile]  # By their positions in the plan.
    caches: Mapping[str, StackFile]
    secrets: Mapping[str, bytes]


class StepResult(NamedTuple):
    disk: StackFile
    caches: dict[str, StackFile]
    answer: str


class BuildMachines(TeamScoped):
    def __init__(
        self,
        config: Config,
        host: Host,
        booter: TemplateBooter,
        images: ImageConverter,
        cache: SnapshotCache,
        uploads: Uploads,
    ) -> None:
        self._config = config
        self._host = host
        self._booter = booter
        self._images = images
        self._cache = cache
        self._uploads = uploads
        self._drive_size = max(config.max_image_size, base.SIZE)

    async def run_steps(
        self,
        steps: Sequence[Step],
        disk: StackFile,
        inputs: StepInputs,
        size: Size,
        pins: Pins,
        log: Log,
        on_output: OnOutput,
    ) -> StepResult:
        """Run steps, of which only the last may be a RUN."""
        devices = map(device_of, range(2, 2 + MAX_DRIVES_PER_STEP))
        request = {
            "steps": [step.model_dump() for step in steps],
            "stages": [(number, next(devices)) for number in inputs.stages],
            "caches": [(name, next(devices)) for name in inputs.caches],
            "secrets": [(k, base64.b64encode(v).decode()) for k, v in inputs.secrets.items()],
        }
        disks = [disk, *inputs.stages.values(), *inputs.caches.values()]
        async with self._open(disks, size, log) as machine:
            for digest in {x for step in steps for x in step.sources if isinstance(x, str)}:
                await supervise(machine, partial(self._send_upload, machine, digest))
            answer = await _ask(machine, "steps", on_output, **request)
            sealed, *others = (await _seal(machine, pins, log))[: len(disks)]
        caches = dict(zip(inputs.caches, others[len(inputs.stages) :], strict=True))
        return StepResult(sealed, caches, answer)

    async def grow(self, snapshot: Snapshot, size: int, pins: Pins, log: Log) -> Snapshot:
        """Give a disk that a guest has written a larger size. The host never reads such a disk."""

        async def create() -> Snapshot:
            async with self._open([await snapshot.disk.grow(size, pins)], Size(), log) as machine:
                await _ask(machine, "resize", _discard, size=size)
                disk, *_ = await _seal(machine, pins, log)
            return Snapshot(guest=snapshot.guest, disk=disk, drives=snapshot.drives, memory=None)

        return await self._cache.get_or_create(repr(("grown", snapshot.id, size)), create, pins)

    async def archive(self, disk: StackFile, on_output: OnOutput) -> None:
        """Stream the files of a disk as a tar archive."""
        async with self._open([disk], Size(), None) as machine:
            await _ask(machine, "archive", on_output)

    @asynccontextmanager
    async def _open(
        self, disks: Sequence[StackFile], size: Size, log: Log | None
    ) -> AsyncIterator[Machine]:
        """Restore a machine with these disks. With a log to say so in, it waits for room."""
        if any(disk.size > self._drive_size for disk in disks):
            limit = self._drive_size // MIB
            raise TooLarge(f"a disk can have at most {limit} MiB (see max_image_size)")
        async with AsyncExitStack() as exits:
            pins = exits.enter_context(Pins())

            async def restore() -> Machine:
                booted = await self._booted(size, pins, log)
                scratch, *spare = booted.drives
                used = map(Drive, (drive.mount for drive in spare), disks)
                drives = (scratch, *used, *spare[len(disks) :])
                view = replace(booted, drives=drives, original=booted)
                return await exits.enter_async_context(self._booter.open_machine(view))

            yield await (wait_for_room(restore, log) if log else restore())

    async def _booted(self, size: Size, pins: Pins, log: Log | None) -> Snapshot:
        config, host = self._config, self._host
        cpus = max(size.cpus or 0, config.base_cpus)
        guest = GuestSettings(cpus=cpus, memory=max(size.memory or 0, config.build_memory))

        async def boot() -> Snapshot:
            if log:
                log("Booting the build machine, which later builds reuse")
            with Pins() as temporary:
                cold = await self._disks_to_boot(guest, temporary)
                async with self._booter.open_machine(cold) as machine:
                    await supervise(machine, partial(_start_runner, machine))
                    return await machine.capture(pins)

        inputs = guest, self._drive_size, host.platform, host.assets.revision, _code_id()
        shared = self._cache.of(DEFAULT_TEAM)  # It holds nothing of any team's.
        return await shared.recall_or_create(repr(("build machine", inputs)), boot, pins)

    async def _disks_to_boot(self, guest: GuestSettings, pins: Pins) -> Snapshot:
        blocks = await self._host.blocks.client()
        scratch = await self._images.open_empty(
            min(SCRATCH_SIZE, self._config.max_image_size), pins
        )
        unread = await blocks.load(StackRecord(size=self._drive_size, layers=()), pins)
        stacks = enumerate([scratch.disk, *[unread] * (1 + MAX_DRIVES_PER_STEP)])
        drives = [Drive(DriveMount(id=str(n), path="", read_only=False), x) for n, x in stacks]
        disk = await blocks.import_image(self._host.assets.base, pins)
        return Snapshot(guest=guest, disk=disk, drives=tuple(drives), memory=None)

    async def _send_upload(self, machine: Machine, digest: str) -> None:
        placement = Placement(PurePosixPath(), PurePosixPath(UPLOADS, digest), 0, 0, None)
        await unpack(machine.guest, repack(await self._uploads.open(digest), placement))


async def wait_for_room(call: Callable[[], Awaitable[T]], log: Log) -> T:
    """Call until the node has room for it. `build_timeout` bounds the wait."""
    return await retry(
        call,
        math.inf,
        lambda error: isinstance(error, Busy | GuestStalled),
        on_first_retry=lambda error: log(f"Waiting for room: {error}"),
    )


async def _start_runner(machine: Machine) -> None:
    guest = machine.guest
    await unpack(guest, iter([_code()]))
    await guest.run([f"{TOOLS}/modprobe", "overlay"])
    root = (await guest.files.accounts()).user("root")
    argv = ["/usr/bin/python3", "-S", "-X", "utf8", "-m", _RUNNER, device_of(0)]
    command = Command(argv, root, cwd=f"/{_CODE_FOLDER}", stdin=True)
    async with guest.processes.start(command) as runner:
        if (first := await runner.next_event()) != Output(Channel.STDOUT, b"ready\n"):
            await (output := Transcript()).record(runner)
            raise GuestError(f"the build machine did not start: {first}{output.tail}")


async def _ask(machine: Machine, action: str, on_output: OnOutput, **fields: object) -> str:
    """Have the runner serve a request, and return its answer."""
    request = json.dumps({"action": action, "root": device_of(1), **fields})
    processes, answer = machine.guest.processes, bytearray()

    async def converse() -> int:
        try:
            (pid,) = await processes.labels()
        except ValueError:
            raise NotFound("the build machine has no runner") from None
        async with processes.follow(pid) as runner:
            await processes.write(pid, f"{request}\n".encode(), terminal=False)
            while isinstance(event := await runner.next_event(), Output):
                if event.channel is Channel.STDOUT:
                    await on_output(event.data)
                else:
                    answer.extend(event.data)
                    del answer[:-MAX_ANSWER_SIZE]
        return event.code

    code = await supervise(machine, converse)
    text = " ".join(answer.decode(errors="replace").split())
    if code:
        raise RunnerFailed(text or f"the runner ended with {code}, as for want of memory")
    return text


async def _seal(machine: Machine, pins: Pins, log: Log) -> list[StackFile]:
    """Capture the machine's disks, and return those that it was given."""
    with Pins() as temporary:
        capture = partial(machine.capture, temporary, memory=False)
        captured = await supervise(machine, partial(wait_for_room, capture, log))
        return [pins.add(drive.stack) for drive in captured.drives[1:]]


async def _discard(data: bytes) -> None:
    """Drop output."""


@cache
def _code_id() -> str:
    return derived_id(_code())


@cache
def _code() -> bytes:
    """Pack the runner's modules. Their parents, which would import much more, stay empty."""

    def members() -> Iterator[bytes]:
        for module in _MODULES:
            spec = find_spec(module)
            assert spec and spec.origin
            path, name = Path(spec.origin), module.replace(".", "/")
            files = {f"{name}.py": path}
            if spec.submodule_search_locations:
                files = {f"{name}/{x.name}": x for x in sorted(path.parent.glob("*.py"))}
            for member, file in files.items():
                entry, content = tarfile.TarInfo(f"{_CODE_FOLDER}/{member}"), file.read_bytes()
                entry.size = len(content)
                yield entry.tobuf(tarfile.GNU_FORMAT) + content
                yield bytes(-entry.size % tarfile.BLOCKSIZE)

    return b"".join(members()) + bytes(2 * tarfile.BLOCKSIZE)
