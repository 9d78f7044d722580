"""Gets a snapshot's disk ready to be read on its own."""

from contextlib import aclosing
from functools import partial

from aenv.sandbox.egress import OFFLINE
from aenv.sandbox.host import Host
from aenv.sandbox.machine import LaunchSpec, Machine
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.blocks.client import StackFile
from aenv.storage.pins import Pins
from aenv.storage.records import Build
from aenv.template.boot import TemplateBooter, supervise


def has_whole_disk(snapshot: Snapshot, build: Build) -> bool:
    """Whether its guest had written nothing to its RAM alone. A template's disk is synced."""
    return snapshot.memory is None or build.startup is not None


async def capture_whole_disk(booter: TemplateBooter, snapshot: Snapshot, pins: Pins) -> Snapshot:
    async with booter.open_machine(snapshot, LaunchSpec(network=OFFLINE)) as machine:
        return await supervise(machine, partial(machine.capture, pins, memory=False))


async def write_out_memory(host: Host, snapshot: Snapshot, pins: Pins) -> StackFile:
    """Give its whole root disk, from a machine that is not admitted. The caller bounds those."""
    spec = LaunchSpec(team=snapshot.team, network=OFFLINE)
    with Pins() as captured:
        machine = await Machine.restore(host, snapshot, spec)
        async with aclosing(machine), machine.hold(captured, memory=False) as whole:
            await machine.aclose()  # It need not go on.
        return pins.add(whole.disk)
