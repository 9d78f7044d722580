"""What can be done to one sandbox: start, pause, resume, capture, roll back and end."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

import trio

from aenv.config import Durability
from aenv.errors import (
    AenvError,
    Damaged,
    GuestGone,
    GuestUnresponsive,
    InvalidRequest,
    NewerFormat,
    SandboxEnded,
    Unavailable,
)
from aenv.sandbox.capturer import Capturer
from aenv.sandbox.command_queue import CommandQueue
from aenv.sandbox.commit_tracker import CommitTracker
from aenv.sandbox.event_log import EventLog
from aenv.sandbox.history import Event
from aenv.sandbox.hooks import patch_params
from aenv.sandbox.labels import LabelChanges, relabel
from aenv.sandbox.machine import Machine
from aenv.sandbox.memory_reclaim import Reclaim
from aenv.sandbox.protocols import Claim
from aenv.sandbox.restorer import Restorer
from aenv.sandbox.snapshot import SAME_SIZE, Size, Snapshot
from aenv.sandbox.start_queue import MustQueue
from aenv.sandbox.state import SandboxState, next_state, now
from aenv.sandbox.usage import Usage
from aenv.sandbox.volumes.writer import VolumeWriter
from aenv.storage.pins import Pins
from aenv.storage.records import EndReason, SandboxRecord, SavedHistory, VolumeRecord
from aenv.tasks import first_error, race

if TYPE_CHECKING:
    from aenv.sandbox.manager import SandboxManager

MIN_WAKE_TIMEOUT = 300
# A kill waits this long for the commands before it, and then ends the VMM under them.
KILL_TIMEOUT, ABORT_INTERVAL = 30.0, 0.1

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])


def command(method: Method) -> Method:
    """Make a method of `Sandbox` run on the sandbox's own task, after the commands before it."""

    @wraps(method)
    async def submit(self: "Sandbox", *arguments: object, **keywords: object) -> object:
        if self.is_parked:
            self = await self.bring_back()
        work = partial(method, self, **keywords)
        if self.commands.is_current_task:  # It is part of another command.
            return await work(*arguments)
        return await self.in_turn(partial(self.commands.submit, work, *arguments))

    return cast(Method, submit)


class Sandbox:
    """A running or paused sandbox. Its task, in `lifecycle`, owns its machine."""

    def __init__(self, manager: "SandboxManager", record: SandboxRecord, claim: Claim) -> None:
        self.id = record.id
        on_change = partial(manager.registry.update, self)
        self.state = SandboxState(record, claim, on_change, self.close_machine)
        self.commands = CommandQueue()
        self.commits = CommitTracker(self.state, self.commands, manager.snapshots)
        self.events = EventLog()
        self.machine: Machine | None = None
        self.is_changing_machine = False
        self.was_suspended = False  # Whether that is why it last lost its machine.
        self.is_parked = False  # If so, this object has no task, and passes its commands on.
        self._successor: Sandbox | None = None
        self._manager = manager
        self._snapshots = manager.snapshots
        self._reclaim = Reclaim()
        self._restorer = Restorer(manager, self.state, self.events)
        self._capturer = Capturer(manager, self.state, self.commits)
        self.volumes = VolumeWriter(manager.volumes, self.state, self._capturer, self.events)

    @property
    def record(self) -> SandboxRecord:
        return self._successor.record if self._successor else self.state.record

    @property
    def may_park(self) -> bool:
        """Whether its record in the store says all there is, and nothing waits for it."""
        is_at_rest = self.record.visible_state == "paused" and not self.commits.is_unrecorded
        return is_at_rest and not self.commands and self.id not in self._manager.admission.queue

    async def bring_back(self) -> "Sandbox":
        """Find the object that has taken over from this parked one."""
        self._successor = await self._manager.find(self.id)
        return self._successor

    @property
    def running_machine(self) -> Machine:
        assert self.machine is not None
        return self.machine

    async def in_turn(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Submit a command, and again when its turn has come if it must queue to start a machine.

        The caller waits, and not the sandbox's task, so that it holds up no other command.
        """
        with suppress(MustQueue):
            return await attempt()
        while True:
            async with self._manager.admission.turn(self.id, self.record.settings.team):
                with suppress(MustQueue):  # Another request used the turn, and failed.
                    return await attempt()

    # Start and resume.

    @command
    async def start(self, origin: Snapshot) -> None:
        began = trio.current_time()
        async with self.volumes.holding():
            machine = self.machine = await self._restorer.restore(origin, "start")
        if origin.uploaded is not None:
            self._manager.registry.end_turn(self.id)
            # Until then, a snapshot of it would stand on layers that may never be stored.
            ending = await race(origin.uploaded.wait, machine.wait_for_end)
            if ending is not None:
                raise Unavailable(f"sandbox {self.id} ended as it started: {ending[1]}")
        self._report("start", f"started from snapshot {origin.id}", machine, began)
        self.state.record = self._running_record(self.record.settings.timeout)

    @command
    async def connect(self, timeout: int, *, reboot: bool = False, size: Size = SAME_SIZE) -> bool:
        """Make it run for at least `timeout` more seconds. Returns whether it was paused."""
        next_state(self.record, "connect")
        if self.record.visible_state == "paused":
            async with self._claim_quota(size.usage_after(self.record)):
                await self._resume(reboot, size)
                self.state.update(self._running_record(timeout))
            return True
        if not size.fits(self.record.cpus, self.record.memory):
            raise InvalidRequest("a running sandbox cannot change its CPUs or memory")
        await self.set_timeout(timeout, only_later=True)
        await self.resume_suspended()
        return False

    @command
    async def resume_suspended(self) -> None:
        """If it is suspended, let it run on with its times as they were."""
        if self.record.is_suspended:
            await self._resume(False, SAME_SIZE)
            self.state.update(self.record.replace(state="running", suspended_run=None))

    @command
    async def leave_paused(self, reason: str) -> None:
        """If it is suspended, make that an ordinary pause."""
        if self.record.is_suspended:
            await self._change(suspended_run=None, end_at=now())
            self.events.add(f"stays paused, because {reason}", "warn")

    async def reach(self) -> Machine:
        """Return its machine, for traffic to the guest. That may resume it."""
        if self.machine is not None and not self.is_changing_machine:
            if self.machine.sleeper:
                self.machine.sleeper.touch()
            return self.machine
        with suppress(SandboxEnded):
            if machine := await self._wake():
                return machine
        raise GuestGone("The sandbox was not found")

    @command
    async def _wake(self) -> Machine | None:
        await self.resume_suspended()
        if self.record.state == "paused" and self.record.settings.auto_resume:
            await self.connect(max(self.record.settings.timeout, MIN_WAKE_TIMEOUT))
        return self.machine

    @command
    async def rollback(self, snapshot: Snapshot, /, timeout: int | None) -> None:
        next_state(self.record, "rollback")
        await self.resume_suspended()
        async with self._claim_quota(snapshot.usage):
            await self.volumes.commit_all(self.machine)  # What it leaves behind stays as a version.
            await self._roll_back(snapshot, timeout)

    async def _roll_back(self, snapshot: Snapshot, timeout: int | None) -> None:
        if self.record.state == "paused":
            self._manager.admission.admit(self.id)
        self.is_changing_machine, self.was_suspended, began = True, False, trio.current_time()
        if self.record.state == "paused":
            async with self.commits.leaving_pause():
                self.machine = await self._restorer.restore(snapshot, "rollback")
            left: float = self.record.settings.timeout if timeout is None else timeout
            record = self._running_record(left)
        else:
            # Restore first, so that a failure changes nothing.
            machine = await self._restorer.restore(snapshot, "rollback")
            await self.close_machine()
            self.machine = machine
            left = self.record.end_at - now() if timeout is None else timeout
            record = self._running_record(left).replace(started_at=self.record.started_at)
        message = f"rolled back to snapshot {snapshot.id}"
        self._report("rollback", message, self.running_machine, began)
        self.commits.record_rollback(record, snapshot)

    async def _resume(self, reboot: bool, size: Size) -> None:
        began, record = trio.current_time(), self.record
        self._manager.admission.admit(self.id)  # Before any work in the store.
        with Pins() as pins:
            snapshot = await self._capturer.open_pause(pins)
            if snapshot.memory and not reboot and not size.fits(record.cpus, record.memory):
                raise InvalidRequest(
                    "CPUs and memory can change only with a reboot (`memory: false`)"
                )
            self._manager.admission.require_accepting(self.id)
            async with self.commits.leaving_pause():
                if snapshot.memory is None or reboot:
                    snapshot = size.cold_boot(await self._restorer.sync_disks(snapshot, pins))
                machine = self.machine = await self._restorer.restore(snapshot, "resume")
        self._snapshots.evict([snapshot.id])
        message = "resumed" if snapshot.memory else "resumed by a cold boot"
        self._report("resume", message, machine, began)

    def _claim_quota(self, usage: Usage) -> AbstractAsyncContextManager[None]:
        return self._manager.admission.claim_quota(self.record.settings.team, self.id, usage)

    def _running_record(self, timeout: float) -> SandboxRecord:
        """Return the record of a sandbox that has just become ready."""
        guest, ready = self.running_machine.settings, now()
        times = {"started_at": ready, "end_at": ready + timeout}
        return self.record.replace(state="running", cpus=guest.cpus, memory=guest.memory, **times)

    # Pause and capture.

    @command
    async def pause(
        self,
        *,
        memory: bool = True,
        require_responsive: bool = False,
        durability: Durability = "committed",
        expect_resume: bool = False,
    ) -> None:
        next_state(self.record, "pause")
        if self.record.is_suspended and memory:
            await self._change(suspended_run=None, end_at=now())
            await self.commit_pause()
            await self.volumes.commit_all(self.machine)
            return
        await self.resume_suspended()
        if require_responsive and not await self.running_machine.is_responsive():
            raise GuestUnresponsive(f"the guest of sandbox {self.id} does not answer")
        commit = bool(self.volumes.slots) or not self.commits.may_defer(durability)
        with Pins() as pins:
            snapshot = await self._pause(pins, memory=memory, commit=commit, keep=expect_resume)
            if not commit:
                self.commits.commit_in_background(snapshot)
            host = self._manager.host
            must_restore = expect_resume and snapshot not in host.stopped
            if must_restore and self._snapshots.has_room and not host.memory_pressure.shortage():
                host.prefetch_in_background(snapshot)

    @command
    async def suspend(self, *, commit: bool) -> None:
        """If it runs, pause it unseen by its user. Without `commit`, `commit_pause` must follow."""
        if self.record.state == "running":
            with Pins() as pins:
                await self._pause(pins, memory=True, commit=commit, suspend=True)

    async def _pause(
        self, pins: Pins, *, memory: bool, commit: bool, suspend: bool = False, keep: bool = False
    ) -> Snapshot:
        """With `keep`, its VMM may stay for a prompt resume."""
        began = trio.current_time()
        if commit:
            await self._manager.require_store(self.id)
        machine, self.is_changing_machine = self.running_machine, True
        self.was_suspended = suspend

        def paused() -> SandboxRecord:
            if suspend:
                return self.record.replace(state="paused", suspended_run=self.record.started_at)
            return self.record.replace(state="paused", suspended_run=None, end_at=now())

        event: Event = "suspended" if suspend else "paused"
        hold = self._capturer.hold(machine, pins, event, memory=memory, volumes=self.volumes.slots)
        async with hold as snapshot:
            if commit:
                await self.volumes.commit_captured(snapshot)
                await self.commits.commit_now(snapshot, self._manager.pause_checks(self))
                await self.commits.record_pause(paused(), snapshot)
                if keep and machine.keep_stopped(snapshot):
                    self.machine = None
                await self.close_machine()
            else:
                self.machine = None
                self.commits.set_sealed(snapshot)
                self.state.update(paused())
                if not (keep and machine.keep_stopped(snapshot)):
                    machine.close_in_background()
        self._report("pause", f"{event} as snapshot {snapshot.id}", machine, began)
        if commit:
            self.commits.require_recorded()
        return snapshot

    @asynccontextmanager
    async def capturing(
        self, *, memory: bool = True, durability: Durability = "committed", volumes: bool = False
    ) -> AsyncIterator[Snapshot]:
        """Capture it and let it go on. The body starts as soon as the snapshot is sealed.

        The block ends only once the guest runs again. The commit goes on in the background.
        Only a `sealed` capture is taken while the store is unavailable. With `volumes`, the block
        ends once those that it writes are committed too.
        """
        sender, sealed = trio.open_memory_channel[Snapshot](1)

        def deliver(snapshot: Snapshot) -> None:
            if not pins.is_closed:  # The caller may have hung up.
                sender.send_nowait(pins.add(snapshot))

        with Pins() as pins, first_error():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._capture, memory, durability, volumes, deliver)
                yield await sealed.receive()

    async def capture(
        self, pins: Pins, *, memory: bool = True, durability: Durability = "committed"
    ) -> Snapshot:
        async with self.capturing(memory=memory, durability=durability, volumes=True) as snapshot:
            return pins.add(snapshot)

    @command
    async def _capture(
        self,
        memory: bool,
        durability: Durability,
        volumes: bool,
        deliver: Callable[[Snapshot], None],
    ) -> None:
        next_state(self.record, "capture")
        await self.resume_suspended()
        slots = self.volumes.slots if volumes else []
        if slots or not self.commits.may_defer(durability):
            await self._manager.require_store(self.id)
            await self._snapshots.commit_queue.wait_for_room()
        machine, began = self.running_machine, trio.current_time()
        machine.require_room_for_snapshot(memory=memory)
        with Pins() as pins:
            hold = self._capturer.hold(machine, pins, "captured", memory=memory, volumes=slots)
            async with hold as snapshot:
                deliver(snapshot)
            self.commits.commit_in_background(snapshot)
            if slots:
                await self.volumes.commit_captured(snapshot)
        stall = machine.timing.seconds["stall"] * 1000
        message = f"captured as snapshot {snapshot.id}; it stood still for {stall:.1f} ms"
        self._report("capture", message, machine, began)

    async def capture_disk(self, pins: Pins) -> Snapshot:
        """Return its disks as they are now, and leave no trace in its lineage.

        If it is paused, that is the pause's snapshot, whose memory may hold further writes.
        """
        return await self._capture_disk(lambda found: found if pins.is_closed else pins.add(found))

    @command
    async def _capture_disk(self, deliver: Callable[[Snapshot], Snapshot]) -> Snapshot:
        with Pins() as pins:
            return deliver(await self._capturer.capture_disk(self.machine, pins))

    async def commit_pause(self) -> None:
        """Wait until another node could resume it, which a `sealed` pause does not."""
        if sealed := self.commits.sealed:
            with Pins(sealed):
                await self._snapshots.commit(sealed)
        if self.commits.is_unrecorded:
            await self.confirm()
        self.commits.require_recorded()

    async def confirm(self) -> None:
        """Make the store say that it is paused, if it is. Give it up if another node has it."""
        with suppress(AenvError):
            await (self._manager.confirm(self.id) if self.is_parked else self._confirm())

    @command
    async def _confirm(self) -> None:
        if (sealed := self.commits.sealed) and sealed.is_committed:
            await self.commits.record_pause(self.record, sealed)
        elif self._is_only_in_store:
            await self.state.confirm()

    @property
    def _is_only_in_store(self) -> bool:
        """Whether another node could take it, so that every change must go to the store first."""
        return self.machine is None and self.commits.sealed is None

    # Volumes.

    @command
    async def commit_volume(
        self, volume_id: str, until: float, written_in: Machine | None = None
    ) -> VolumeRecord:
        """Commit what it had written to one of its volumes by that time of Trio's clock."""
        if written_in:
            self._require_machine(written_in)
        return await self.volumes.commit_one(self.machine, self.volumes.slot_of(volume_id), until)

    @command
    async def use_machine(self, machine: Machine, work: Callable[[], Awaitable[None]]) -> None:
        """Do something in its guest that no capture may interrupt."""
        self._require_machine(machine)
        await work()

    def _require_machine(self, machine: Machine) -> None:
        if machine is not self.machine:
            raise GuestGone(f"sandbox {self.id} was paused or rolled back")

    @command
    async def replace_pause(self, old_id: str, changed: Snapshot, /) -> None:
        """Have it resume from a copy of its pause, in which a volume was changed."""
        if self.record.visible_state != "paused" or self.record.snapshot_id != old_id:
            raise Unavailable(f"sandbox {self.id} resumed during a change to its volume; try again")
        await self._snapshots.commit(changed)
        await self._change(snapshot_id=changed.id)
        self._snapshots.evict([old_id])
        self._snapshots.keep(changed)

    # Settings and metrics.

    async def set_timeout(self, seconds: float, *, only_later: bool = False) -> None:
        if self.machine is None or self.is_changing_machine:
            await self._set_deadline_in_order(seconds, only_later)
        else:  # It does not queue behind a capture, during which the deadline could pass.
            await self._set_deadline(seconds, only_later)

    async def _set_deadline(self, seconds: float, only_later: bool) -> None:
        next_state(self.record, "set_timeout")
        end_at = now() + seconds
        if not only_later or end_at > self.record.end_at:
            await self._change(end_at=end_at)

    _set_deadline_in_order = command(_set_deadline)

    @command
    async def configure(self, **changes: object) -> None:
        next_state(self.record, "configure")
        settings = self.record.settings.replace(**changes)
        if self.machine and "network" in changes:
            await self.machine.set_network(settings.network)
        await self._change(settings=settings)

    @command
    async def relabel(self, changes: LabelChanges) -> SandboxRecord:
        await self.configure(metadata=relabel(self.record.settings, changes).metadata)
        return self.record

    async def _change(self, **changes: object) -> None:
        """Change its record, first in the store if another node could take it from there."""
        self._require_not_in_outbox()
        record = self.record.replace(**changes)
        self.state.update(await self.state.save(record) if self._is_only_in_store else record)

    def _require_not_in_outbox(self) -> None:
        """Refuse a change that the next start would undo, as it commits the outbox."""
        if self.commits.sealed and self._manager.admission.is_stopping:
            raise Unavailable("the node is stopping")

    @command
    async def patch_extension_params(self, patch: dict[str, Any]) -> str:
        next_state(self.record, "configure")
        params = patch_params(self.record.settings.extension_params, patch)
        if self.machine and self.machine.hooks:
            settings = self.record.settings.replace(extension_params=params)
            await self.machine.hooks.update(self.record.replace(settings=settings))
        await self.configure(extension_params=params)
        return params

    async def read_history(self) -> SavedHistory:
        if self.machine:  # It does not queue behind a capture.
            return await self._capturer.read_history(self.machine)
        return await self._read_history_in_order()

    @command
    async def _read_history_in_order(self) -> SavedHistory:
        return await self._capturer.read_history(self.machine)

    async def measure(self) -> None:
        """Sample the guest's load, and reclaim its page cache if it has been idle."""
        machine, manager = self.machine, self._manager
        if machine and (sample := await self.events.sample(machine.guest, machine.settings.cpus)):
            if machine.sleeper and machine.sleeper.is_asleep:
                return  # Its cache is on disk already, and to drop it would wake it.
            is_short = manager.host.memory_pressure.shortage()
            idle_for = 0 if is_short else manager.config.reclaim_after
            await self._reclaim.consider(machine, sample, idle_for)

    def _report(self, operation: str, message: str, machine: Machine, began: float) -> None:
        self.events.add(message, **machine.timing.fields(operation))
        self._manager.metrics.observe(operation, machine.timing, trio.current_time() - began)

    # End.

    async def kill(self, *, discard_writes: bool = False) -> None:
        """With `discard_writes`, its volumes stay as last committed."""
        end = partial(self.end, "killed", commit=not discard_writes)
        if self.is_parked:
            await (await self.bring_back()).kill(discard_writes=discard_writes)
        elif self.commands.is_idle and self.state.deadline > trio.current_time() + KILL_TIMEOUT:
            await end()  # Nothing can come before it.
        elif self.volumes.slots and not discard_writes:
            await end()  # Its memory holds writes that it has yet to commit.
        else:
            await race(end, partial(self._abort_commands, after=KILL_TIMEOUT))

    async def abandon(self) -> None:
        """End it if it runs, because this node's lease was revoked."""
        if not self.is_parked:
            await race(self._abandon, partial(self._abort_commands, after=ABORT_INTERVAL))

    @command
    async def _abandon(self) -> None:
        if self._is_only_in_store:
            await self.state.confirm()
        else:
            await self.end("node_lost", "its node was cut off from the others for too long")

    def abort_restore(self, message: str) -> None:
        """Fail a start, resume or rollback that is under way. That leaves it as it was before."""
        self._restorer.abort(message)

    async def _abort_commands(self, *, after: float) -> None:
        await trio.sleep(after)
        while True:  # The next command may start another machine.
            self.abort_restore(f"sandbox {self.id} was killed as it started")
            if self.machine is not None:
                self.machine.abort()
            await trio.sleep(ABORT_INTERVAL)

    @command
    async def end(
        self, reason: EndReason, detail: str | None = None, *, commit: bool = True
    ) -> None:
        state = next_state(self.record, "end")
        ended = self.record.replace(state=state, end_at=now(), end_reason=reason, end_detail=detail)
        expected = reason in ("killed", "timeout")
        if expected:
            self._require_not_in_outbox()
        if commit and reason != "node_lost":
            await self.volumes.commit_at_end(self.machine, may_wait=expected)
        self.was_suspended = False
        histories, history = self._manager.histories, SavedHistory(has_gap=True)
        if histories.keeps_ended:
            with suppress(Damaged, NewerFormat):  # Such a sandbox must still be able to end.
                history = await self._capturer.read_history(self.machine)
        if self._is_only_in_store:
            ended = await self.state.save(ended)
            self._snapshots.evict([ended.snapshot_id])
        else:
            self.state.record = ended
            if sealed := self.commits.sealed:
                self._manager.host.forget(sealed.id)
            self.commits.set_sealed(None)
            await self.close_machine()
            # After a crash, the record keeps its last snapshot from the garbage collector.
            if self.state.claim.may_be_stored or not expected:
                await self.state.try_to_save(ended)
        await self.volumes.release()
        message = f"ended: {reason}" + (f" ({detail})" if detail else "")
        self.events.add(message, "info" if expected else "error")
        self._manager.metrics.endings.labels(reason).inc()
        histories.add_ended(ended, history)
        self.state.update(ended)
        if self.state.claim.version and not self.state.claim.in_doubt:
            await histories.flush(self.id)  # Other nodes go by its record, and ask only the store.

    async def close_machine(self) -> None:
        machine, self.machine = self.machine, None
        if machine is not None:
            await machine.aclose()
