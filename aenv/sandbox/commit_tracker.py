"""Commits one sandbox's captures, and keeps its record in the store in step with them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aenv.config import Durability
from aenv.errors import Unavailable
from aenv.sandbox.command_queue import CommandQueue
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.snapshot_store import PauseChecks, SnapshotStore
from aenv.sandbox.state import SandboxState
from aenv.storage.pins import Pins
from aenv.storage.records import SandboxRecord
from aenv.tasks import gather, time_limit

COMMIT_TIMEOUT = 900.0
# While the store is unavailable, one sandbox's `sealed` calls may leave this many captures waiting.
MAX_UNCOMMITTED = 16
# A capture of the disks alone adds a layer too, and only committed layers are merged.
DISK_CAPTURES_PER_COMMIT = 8


class CommitTracker:
    """Its methods that change anything run on the sandbox's task, as parts of its commands."""

    def __init__(
        self, state: SandboxState, commands: CommandQueue, snapshots: SnapshotStore
    ) -> None:
        # The snapshot of a `sealed` pause, while the store still says that it runs here.
        self.sealed: Snapshot | None = None
        self._sealed_pins = Pins()
        self._state = state
        self._commands = commands
        self._snapshots = snapshots
        self._captures = self._disk_captures = 0
        self._recorded_capture = 0  # The record names this capture, or something later.

    @property
    def is_unrecorded(self) -> bool:
        """Whether the sandbox is paused while the store may say otherwise."""
        is_paused = self._state.record.state == "paused"
        return is_paused and bool(self.sealed or self._state.claim.in_doubt)

    @property
    def paused_record(self) -> SandboxRecord:
        """What the store must say of the sandbox, once its pause is committed."""
        record = self._state.record
        return _with_snapshot(record, self.sealed) if self.sealed else record

    def require_recorded(self) -> None:
        if self.is_unrecorded:
            raise Unavailable(
                f"sandbox {self._state.record.id} is paused, but the store has yet to record that"
            )

    def may_defer(self, durability: Durability) -> bool:
        """Whether the next capture may be acknowledged before its commit."""
        has_room = self._captures - self._recorded_capture < MAX_UNCOMMITTED
        return durability == "sealed" and has_room and not self._snapshots.commit_queue.is_full

    def set_sealed(self, snapshot: Snapshot | None) -> None:
        self.sealed = snapshot
        self._sealed_pins.replace(*filter(None, [snapshot]))

    async def commit_now(self, snapshot: Snapshot, checks: PauseChecks) -> None:
        """Commit a pause's snapshot. `record_pause` must follow."""
        too_slow = f"the store took over {COMMIT_TIMEOUT:.0f} s for a pause"
        try:
            with time_limit(COMMIT_TIMEOUT, Unavailable(too_slow)):
                await self._snapshots.commit_for_pause(snapshot, checks)
        except Unavailable:
            self.commit_in_background(snapshot)  # Its layers stay until they are committed.
            raise

    def commit_in_background(self, snapshot: Snapshot) -> None:
        number = self._captures = self._captures + 1

        def is_newest() -> bool:
            is_needed = self._recorded_capture < number and self._state.record.state != "ended"
            return self._captures == number and is_needed

        then = partial(self._commands.post, self._record_commit, snapshot, number)
        self._snapshots.commit_in_background(snapshot, then, should_retry=is_newest)

    def count_disk_capture(self, snapshot: Snapshot) -> None:
        """Now and then commit the layers of such a capture, which gets no manifest."""
        self._disk_captures += 1
        if self._disk_captures % DISK_CAPTURES_PER_COMMIT == 0:
            commit = partial(gather, [stack.commit for stack in snapshot.stacks])
            what = f"the disks of sandbox {self._state.record.id}"
            self._snapshots.commit_queue.add(what, snapshot, commit, should_retry=lambda: False)

    async def _record_commit(self, snapshot: Snapshot, number: int) -> None:
        if self.sealed is snapshot:
            await self.record_pause(self._state.record, snapshot)
        elif number > self._recorded_capture:
            self._recorded_capture = number
            self._state.update(_with_snapshot(self._state.record, snapshot))

    async def record_pause(self, paused: SandboxRecord, committed: Snapshot) -> None:
        state, paused = self._state, _with_snapshot(paused, committed)
        with Pins(committed):
            # No way back now: a write that seems to fail may land, and another node resume it.
            await state.try_to_save(paused)
            self.set_sealed(None)
            self._recorded_capture = self._captures
            if state.lost:
                raise state.gone_error()
            state.update(paused)
            self._snapshots.keep(committed)

    def record_rollback(self, running: SandboxRecord, snapshot: Snapshot) -> None:
        """Have the record name that snapshot, once it is committed, and no earlier capture."""
        if snapshot.is_committed:
            self._recorded_capture = self._captures
            self._state.update(_with_snapshot(running, snapshot))
        else:
            self._state.update(running)
            self.commit_in_background(snapshot.original or snapshot)

    @asynccontextmanager
    async def leaving_pause(self) -> AsyncIterator[None]:
        """Record that the sandbox runs before it does, so that no other node can run it too."""
        if self.sealed:
            yield
            self.set_sealed(None)
            return
        state, paused = self._state, self._state.record
        running = paused.replace(state="running", epoch=paused.epoch + 1)
        try:
            running = await state.save(running)
            yield
        except Exception:
            if not state.lost:
                state.record = paused.replace(epoch=running.epoch)
                await state.try_to_save(state.record)
            raise
        state.record = running


def _with_snapshot(record: SandboxRecord, snapshot: Snapshot) -> SandboxRecord:
    return record.replace(snapshot_id=snapshot.id, has_memory=snapshot.memory is not None)
