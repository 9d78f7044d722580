"""Changes a volume whose writer is paused.

That guest's memory caches the file system, so only it can make the change. An offline copy of it
does, and the copy's capture becomes the sandbox's pause. Until then the sandbox is as it was.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import trio

from aenv.errors import Unavailable
from aenv.sandbox.egress import OFFLINE
from aenv.sandbox.machine import LaunchSpec, Machine
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.sandbox import Sandbox
from aenv.storage.pins import Pins
from aenv.tasks import first_error


@asynccontextmanager
async def edit_pause(manager: SandboxManager, sandbox: Sandbox) -> AsyncIterator[Machine]:
    team = sandbox.record.settings.team
    with Pins() as pins:
        paused = await sandbox.capture_disk(pins)
        if paused.id != sandbox.record.snapshot_id:
            raise Unavailable(f"sandbox {sandbox.id} has just resumed; try again")
        async with manager.admission.reserve(team):
            spec = LaunchSpec(team=team, network=OFFLINE)
            async with aclosing(await Machine.restore(manager.host, paused, spec)) as machine:
                async with _failing_at_end(machine), machine.guest.commands_frozen():
                    yield machine
                has_memory, slots = paused.memory is not None, sandbox.volumes.slots
                async with machine.hold(pins, memory=has_memory, volumes=slots) as changed:
                    await machine.aclose()
        changed.sandbox_id, changed.parent = sandbox.id, paused.parent
        changed.metadata, changed.history = paused.metadata, paused.history
        await sandbox.replace_pause(paused.id, changed)


@asynccontextmanager
async def _failing_at_end(machine: Machine) -> AsyncIterator[None]:
    """Fail the calls to a guest that dies, since it would never answer them."""

    async def watch() -> None:
        await machine.wait_for_end()
        machine.guest.close()

    with first_error():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            yield
            nursery.cancel_scope.cancel()
