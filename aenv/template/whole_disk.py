"""Gets a snapshot's disk ready to be read on its own."""

import time
from contextlib import aclosing
from functools import partial

from aenv.errors import GuestUnresponsive, Unavailable
from aenv.sandbox.egress import OFFLINE
from aenv.sandbox.host import Host
from aenv.sandbox.machine import LaunchSpec, Machine
from aenv.sandbox.sandbox import Sandbox
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.blocks.client import StackFile
from aenv.storage.ext4 import superblock
from aenv.storage.pins import Pins
from aenv.storage.records import Build
from aenv.tasks import in_thread
from aenv.template.boot import TemplateBooter, supervise

CLOCK_SLACK = 2.0  # A superblock has whole seconds.


def has_whole_disk(snapshot: Snapshot, build: Build) -> bool:
    """Whether its guest had written nothing to its RAM alone. A template's disk is synced."""
    return snapshot.memory is None or build.startup is not None


async def capture_whole_disk(booter: TemplateBooter, snapshot: Snapshot, pins: Pins) -> Snapshot:
    async with booter.open_machine(snapshot, LaunchSpec(network=OFFLINE)) as machine:
        return await supervise(machine, partial(machine.capture, pins, memory=False))


async def write_out_memory(host: Host, snapshot: Snapshot, pins: Pins) -> StackFile:
    """Give its whole root disk, from a machine that is not admitted. The caller bounds those."""
    spec, began = LaunchSpec(team=snapshot.team, network=OFFLINE), time.time()
    with Pins() as captured:
        machine = await Machine.restore(host, snapshot, spec)  # That sets its clock.
        async with aclosing(machine), machine.hold(captured, memory=False) as whole:
            await machine.aclose()  # It need not go on.
        await _require_frozen(whole.disk, began)
        return pins.add(whole.disk)


async def capture_checked(sandbox: Sandbox, pins: Pins) -> Snapshot:
    """Like `Sandbox.capture_disk`, but do not take the agent's word that it froze the disk."""
    began = time.time()
    if sandbox.machine:
        await sandbox.machine.is_responsive()  # That sets its clock.
    snapshot = await sandbox.capture_disk(pins)
    if snapshot.memory is None and snapshot.created_at >= began:
        await _require_frozen(snapshot.disk, began)
    return snapshot


async def _require_frozen(disk: StackFile, since: float) -> None:
    """A freeze ends with the kernel writing the time to the superblock."""

    def read() -> bytes:
        with disk.path.open("rb", buffering=0) as file:
            file.seek(superblock.OFFSET)
            return file.read(superblock.SIZE)

    try:
        written_at = superblock.last_write(await in_thread(read, abandon_on_cancel=True))
    except OSError as error:
        raise Unavailable(f"cannot read a disk: {await disk.fault() or error.strerror}") from error
    if (
        written_at is not None
        and not since - CLOCK_SLACK <= written_at <= time.time() + CLOCK_SLACK
    ):
        raise GuestUnresponsive(
            "the guest says that it wrote out its disk, and the disk shows that it did not; "
            "its agent, its clock or its root mount was tampered with"
        )
