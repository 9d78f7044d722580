"""Captures one sandbox's machine, and gives the snapshots its labels and its history."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from aenv.sandbox.commit_tracker import CommitTracker
from aenv.sandbox.history import Event
from aenv.sandbox.history_store import visible_history
from aenv.sandbox.machine import Machine
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.state import SandboxState
from aenv.storage.pins import Pins
from aenv.storage.records import SavedHistory

if TYPE_CHECKING:
    from aenv.sandbox.manager import SandboxManager


class Capturer:
    """Its methods run as parts of the sandbox's commands. No machine means that it is paused."""

    def __init__(
        self, manager: "SandboxManager", state: SandboxState, commits: CommitTracker
    ) -> None:
        self._snapshots = manager.snapshots
        self._histories = manager.histories
        self._state = state
        self._commits = commits

    @property
    def pause_id(self) -> str:
        return self._commits.paused_record.snapshot_id

    @asynccontextmanager
    async def hold(
        self, machine: Machine, pins: Pins, event: Event, *, memory: bool, volumes: Sequence[int]
    ) -> AsyncIterator[Snapshot]:
        """As `Machine.hold`. The snapshot's history ends with `event`."""
        record = self._state.record
        params = record.settings.extension_params
        machine.settings = machine.settings.replace(extension_params=params)
        async with machine.hold(pins, memory=memory, volumes=volumes) as snapshot:
            snapshot.metadata = record.settings.metadata
            if history := machine.history:
                snapshot.history = self._histories.with_event(
                    history.save(), record.id, event, snapshot_id=snapshot.id
                )
                if event == "captured":  # After any other, the machine goes on only if that failed.
                    history.add_event(event, snapshot_id=snapshot.id)
            yield snapshot

    async def capture_disk(self, machine: Machine | None, pins: Pins) -> Snapshot:
        if machine is None:
            return await self.open_pause(pins)
        machine.require_room_for_snapshot(memory=False)
        self._commits.count_disk_capture(snapshot := await machine.capture_disks(pins))
        return snapshot

    async def open_pause(self, pins: Pins) -> Snapshot:
        if sealed := self._commits.sealed:
            return pins.add(sealed)
        return await self._snapshots.load(self._state.record.snapshot_id, pins)

    async def read_history(self, machine: Machine | None) -> SavedHistory:
        if machine:
            return machine.history.save() if machine.history else SavedHistory()
        record = self._state.record
        if snapshot := self._commits.sealed or self._snapshots.find_open(record.snapshot_id):
            return visible_history(snapshot, record.settings.team)
        return await self._histories.of_snapshot(record.snapshot_id, record.settings.team)
