"""Gets a snapshot's disk ready to be read on its own."""

from functools import partial

from aenv.sandbox.egress import OFFLINE
from aenv.sandbox.machine import LaunchSpec
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import Build
from aenv.template.boot import TemplateBooter, supervise


def has_whole_disk(snapshot: Snapshot, build: Build) -> bool:
    """Whether its guest had written nothing to its RAM alone. A template's disk is synced."""
    return snapshot.memory is None or build.startup is not None


async def capture_whole_disk(booter: TemplateBooter, snapshot: Snapshot, pins: Pins) -> Snapshot:
    async with booter.open_machine(snapshot, LaunchSpec(network=OFFLINE)) as machine:
        return await supervise(machine, partial(machine.capture, pins, memory=False))
