"""Gets a snapshot's disk ready to be read on its own."""

from functools import partial

from aenv.sandbox.machine import LaunchSpec
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import Build
from aenv.template.boot import TemplateBooter, supervise
from aenv.vm.network.rules import EVERYWHERE, Egress


async def whole_disk(
    booter: TemplateBooter, snapshot: Snapshot, build: Build, pins: Pins
) -> Snapshot:
    """Return a snapshot whose disk lacks nothing that the guest had written only to its RAM."""
    if snapshot.memory is None or build.startup is not None:  # A template's disk is whole.
        return snapshot
    offline = LaunchSpec(egress=Egress(deny=(EVERYWHERE,)))
    async with booter.open_machine(snapshot, offline) as machine:
        return await supervise(machine, partial(machine.capture, pins, memory=False))
