"""One sandbox's machine, and the steps that start, replace, capture and end it."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import trio

from aenv.config import Durability
from aenv.errors import Damaged, InvalidRequest, NewerFormat, Unavailable
from aenv.sandbox.capturer import Capturer
from aenv.sandbox.commit_tracker import CommitTracker
from aenv.sandbox.event_log import EventLog
from aenv.sandbox.history import Event
from aenv.sandbox.machine import Machine
from aenv.sandbox.memory_reclaim import Reclaim
from aenv.sandbox.restorer import Restorer
from aenv.sandbox.snapshot import Size, Snapshot
from aenv.sandbox.state import EXPECTED_ENDS, SandboxState, now
from aenv.sandbox.volumes.writer import VolumeWriter
from aenv.storage.pins import Pins
from aenv.storage.records import EndReason, SandboxRecord, SavedHistory
from aenv.tasks import race

if TYPE_CHECKING:
    from aenv.sandbox.manager import SandboxManager


class Runtime:
    """Its steps run as parts of the sandbox's commands, which have checked that they may."""

    def __init__(
        self,
        manager: "SandboxManager",
        state: SandboxState,
        commits: CommitTracker,
        events: EventLog,
    ) -> None:
        self.machine: Machine | None = None
        self.is_changing = False  # Whether the present command may close or replace the machine.
        self.was_suspended = False  # Whether that is why it last lost its machine.
        self.restorer = Restorer(manager, state, events)
        self.capturer = Capturer(manager, state, commits)
        self.volumes = VolumeWriter(manager.volumes, state, self.capturer, events)
        self._id = state.record.id
        self._manager = manager
        self._snapshots = manager.snapshots
        self._state = state
        self._commits = commits
        self._events = events
        self._reclaim = Reclaim()

    @property
    def _record(self) -> SandboxRecord:
        return self._state.record

    @property
    def is_only_in_store(self) -> bool:
        """Whether another node could take it, so that every change must go to the store first."""
        return self.machine is None and self._commits.sealed is None

    @property
    def running_machine(self) -> Machine:
        assert self.machine is not None
        return self.machine

    def running_record(self, timeout: float) -> SandboxRecord:
        """Return the record of a sandbox that has just become ready."""
        guest, ready = self.running_machine.settings, now()
        times = {"started_at": ready, "end_at": ready + timeout}
        return self._record.replace(state="running", cpus=guest.cpus, memory=guest.memory, **times)

    async def start(self, origin: Snapshot) -> None:
        began = trio.current_time()
        async with self.volumes.holding():
            machine = self.machine = await self.restorer.restore(origin, "start")
        if origin.uploaded is not None:
            self._manager.registry.end_turn(self._id)
            # Until then, a snapshot of it would stand on layers that may never be stored.
            ending = await race(origin.uploaded.wait, machine.wait_for_end)
            if ending is not None:
                raise Unavailable(f"sandbox {self._id} ended as it started: {ending[1]}")
        self._report("start", f"started from snapshot {origin.id}", machine, began)
        self._state.record = self.running_record(self._record.settings.timeout)

    async def roll_back(self, snapshot: Snapshot, timeout: int | None) -> None:
        if self._record.state == "paused":
            self._manager.admission.admit(self._id)
        self.is_changing, self.was_suspended, began = True, False, trio.current_time()
        if self._record.state == "paused":
            async with self._commits.leaving_pause():
                self.machine = await self.restorer.restore(snapshot, "rollback")
            left: float = self._record.settings.timeout if timeout is None else timeout
            record = self.running_record(left)
        else:
            # Restore first, so that a failure changes nothing.
            machine = await self.restorer.restore(snapshot, "rollback")
            await self.close_machine()
            self.machine = machine
            left = self._record.end_at - now() if timeout is None else timeout
            record = self.running_record(left).replace(started_at=self._record.started_at)
        message = f"rolled back to snapshot {snapshot.id}"
        self._report("rollback", message, self.running_machine, began)
        self._commits.record_rollback(record, snapshot)

    async def resume(self, reboot: bool, size: Size) -> None:
        began, record = trio.current_time(), self._record
        self._manager.admission.admit(self._id)  # Before any work in the store.
        with Pins() as pins:
            snapshot = await self.capturer.open_pause(pins)
            if snapshot.memory and not reboot and not size.fits(record.cpus, record.memory):
                raise InvalidRequest(
                    "CPUs and memory can change only with a reboot (`memory: false`)"
                )
            self._manager.admission.require_accepting(self._id)
            async with self._commits.leaving_pause():
                if snapshot.memory is None or reboot:
                    snapshot = size.cold_boot(await self.restorer.sync_disks(snapshot, pins))
                machine = self.machine = await self.restorer.restore(snapshot, "resume")
        self._snapshots.evict([snapshot.id])
        message = "resumed" if snapshot.memory else "resumed by a cold boot"
        self._report("resume", message, machine, began)

    async def pause(
        self, pins: Pins, *, memory: bool, commit: bool, suspend: bool = False, keep: bool = False
    ) -> Snapshot:
        """With `keep`, its VMM may stay for a prompt resume."""
        began = trio.current_time()
        if commit:
            await self._manager.require_store(self._id)
        machine, self.is_changing = self.running_machine, True
        self.was_suspended = suspend

        def paused() -> SandboxRecord:
            if suspend:
                return self._record.replace(state="paused", suspended_run=self._record.started_at)
            return self._record.replace(state="paused", suspended_run=None, end_at=now())

        event: Event = "suspended" if suspend else "paused"
        hold = self.capturer.hold(machine, pins, event, memory=memory, volumes=self.volumes.slots)
        async with hold as snapshot:
            if commit:
                await self.volumes.commit_captured(snapshot)
                await self._commits.commit_now(snapshot, self._manager.pause_checks(self._state))
                await self._commits.record_pause(paused(), snapshot)
                if keep and machine.keep_stopped(snapshot):
                    self.machine = None
                await self.close_machine()
            else:
                self.machine = None
                self._commits.set_sealed(snapshot)
                self._state.update(paused())
                if not (keep and machine.keep_stopped(snapshot)):
                    machine.close_in_background()
        self._report("pause", f"{event} as snapshot {snapshot.id}", machine, began)
        if commit:
            self._commits.require_recorded()
        return snapshot

    async def capture(
        self,
        memory: bool,
        durability: Durability,
        volumes: bool,
        deliver: Callable[[Snapshot], None],
    ) -> None:
        slots = self.volumes.slots if volumes else []
        if slots or not self._commits.may_defer(durability):
            await self._manager.require_store(self._id)
            await self._snapshots.commit_queue.wait_for_room()
        machine, began = self.running_machine, trio.current_time()
        machine.require_room_for_snapshot(memory=memory)
        with Pins() as pins:
            hold = self.capturer.hold(machine, pins, "captured", memory=memory, volumes=slots)
            async with hold as snapshot:
                deliver(snapshot)
            self._commits.commit_in_background(snapshot)
            if slots:
                await self.volumes.commit_captured(snapshot)
        stall = machine.timing.seconds["stall"] * 1000
        message = f"captured as snapshot {snapshot.id}; it stood still for {stall:.1f} ms"
        self._report("capture", message, machine, began)

    async def end(self, reason: EndReason, detail: str | None, *, commit: bool) -> None:
        ended = self._record.replace(
            state="ended", end_at=now(), end_reason=reason, end_detail=detail
        )
        expected = reason in EXPECTED_ENDS
        if commit and reason != "node_lost":
            await self.volumes.commit_at_end(self.machine, may_wait=expected)
        self.was_suspended = False
        histories, history = self._manager.histories, SavedHistory(has_gap=True)
        if histories.keeps_ended:
            with suppress(Damaged, NewerFormat):  # Such a sandbox must still be able to end.
                history = await self.capturer.read_history(self.machine)
        if self.is_only_in_store:
            ended = await self._state.save(ended)
            self._snapshots.evict([ended.snapshot_id])
        else:
            self._state.record = ended
            if sealed := self._commits.sealed:
                self._manager.host.forget(sealed.id)
            self._commits.set_sealed(None)
            await self.close_machine()
            # After a crash, the record keeps its last snapshot from the garbage collector.
            if self._state.claim.may_be_stored or not expected:
                await self._state.try_to_save(ended)
        await self.volumes.release()
        message = f"ended: {reason}" + (f" ({detail})" if detail else "")
        self._events.add(message, "info" if expected else "error")
        self._manager.metrics.endings.labels(reason).inc()
        histories.add_ended(ended, history)
        self._state.update(ended)
        if self._state.claim.version and not self._state.claim.in_doubt:
            await histories.flush(self._id)  # Other nodes go by its record, and ask only the store.

    async def close_machine(self) -> None:
        machine, self.machine = self.machine, None
        if machine is not None:
            await machine.aclose()

    async def measure(self) -> None:
        machine, manager = self.machine, self._manager
        if machine and (sample := await self._events.sample(machine.guest, machine.settings.cpus)):
            if machine.sleeper and machine.sleeper.is_asleep:
                return  # Its cache is on disk already, and to drop it would wake it.
            is_short = manager.host.memory_pressure.shortage()
            idle_for = 0 if is_short else manager.config.reclaim_after
            await self._reclaim.consider(machine, sample, idle_for)

    def _report(self, operation: str, message: str, machine: Machine, began: float) -> None:
        self._events.add(message, **machine.timing.fields(operation))
        self._manager.metrics.observe(operation, machine.timing, trio.current_time() - began)
