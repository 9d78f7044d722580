"""Restores machines for one sandbox, with its identity, variables, egress rules and hooks."""

from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import trio

from aenv.errors import Busy, Conflict, GuestError, GuestStalled, Unavailable, VmmError
from aenv.sandbox.event_log import EventLog
from aenv.sandbox.history import Event, History
from aenv.sandbox.hooks import Cause, Hooks
from aenv.sandbox.machine import LaunchSpec, Machine
from aenv.sandbox.snapshot import Snapshot, VolumeView
from aenv.sandbox.state import SandboxState
from aenv.storage.pins import Pins
from aenv.tasks import gather

if TYPE_CHECKING:
    from aenv.sandbox.manager import SandboxManager


class Restorer:
    def __init__(self, manager: "SandboxManager", state: SandboxState, events: EventLog) -> None:
        self._manager = manager
        self._state = state
        self._events = events
        self._restoring = trio.CancelScope()
        self._abort_message = ""

    async def restore(self, snapshot: Snapshot, cause: Cause) -> Machine:
        sandbox_id, settings = self._state.record.id, self._state.record.settings
        identity = {
            "E2B_SANDBOX": "true",
            "E2B_SANDBOX_ID": sandbox_id,
            "E2B_TEMPLATE_ID": settings.template_id,
        }
        hooks = Hooks(self._manager.hook_client, cause, lambda: self._state.record)
        spec = LaunchSpec(
            sandbox_id=sandbox_id,
            team=settings.team,
            identity=identity,
            env=settings.env,
            network=settings.network,
            egress_services=self._manager.egress.of(settings.team),
            hooks=hooks,
            history=self._history_from(snapshot, cause),
            warn=self._events.warn,
        )
        with trio.CancelScope() as self._restoring, Pins() as pins:
            if slots := range(len(snapshot.volumes), len(settings.volumes)):
                views = await gather(partial(self._open_volume, slot, pins) for slot in slots)
                spec = replace(spec, volumes=tuple(views))
            machine = await Machine.restore(self._manager.host, snapshot, spec)
            hooks.is_ready = True
            return machine
        raise Unavailable(self._abort_message)

    async def _open_volume(self, slot: int, pins: Pins) -> VolumeView:
        """Open a volume as it was when the sandbox began."""
        record = self._state.record
        mount = record.settings.volumes[slot]
        if mount.snapshot_id:
            return VolumeView(mount, await self._manager.volumes.open(mount.snapshot_id, pins))
        origin = await self._manager.snapshots.load(record.parent_snapshot_id, pins)
        return origin.volumes[slot]

    def _history_from(self, snapshot: Snapshot, cause: Cause) -> History | None:
        record = self._state.record
        if history := self._manager.histories.continue_from(snapshot, record):
            start: Event = "forked" if record.parent_sandbox_id else "started"
            events: dict[Cause, Event] = {"resume": "resumed", "rollback": "rolled_back"}
            history.add_event(events.get(cause, start), snapshot_id=snapshot.id)
        return history

    def abort(self, message: str) -> None:
        """Fail the restore that is under way, if there is one."""
        self._abort_message = message
        self._restoring.cancel()

    async def sync_disks(self, snapshot: Snapshot, pins: Pins) -> Snapshot:
        """Run the guest once more before its RAM is dropped, to save its unwritten data."""
        if snapshot.memory is None:
            return snapshot
        try:
            async with aclosing(await self.restore(snapshot, "resume")) as machine:
                synced = await machine.capture(pins, memory=False)
            return replace(synced, id=snapshot.id, original=snapshot)
        except GuestStalled as error:  # It stays paused, with all that it has yet to write.
            raise Busy(str(error)) from error
        except (Conflict, GuestError, VmmError) as error:
            self._events.add(f"reboots as after a power cut, because {error}", "warn")
            return snapshot
