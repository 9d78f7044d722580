"""The commands of one sandbox: their order, and when each is allowed. `runtime` has their steps."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

import trio

from aenv.config import Durability
from aenv.errors import (
    AenvError,
    GuestGone,
    GuestUnresponsive,
    InvalidRequest,
    SandboxEnded,
    Unavailable,
)
from aenv.sandbox.command_queue import CommandQueue
from aenv.sandbox.commit_tracker import CommitTracker
from aenv.sandbox.event_log import EventLog
from aenv.sandbox.hooks import patch_params
from aenv.sandbox.labels import LabelChanges, relabel
from aenv.sandbox.machine import Machine
from aenv.sandbox.protocols import Claim
from aenv.sandbox.runtime import Runtime
from aenv.sandbox.snapshot import SAME_SIZE, Size, Snapshot
from aenv.sandbox.start_queue import MustQueue
from aenv.sandbox.state import EXPECTED_ENDS, SandboxState, next_state, now
from aenv.sandbox.usage import Usage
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
        self.state = SandboxState(record, claim, on_change, lambda: self.runtime.close_machine())
        self.commands = CommandQueue()
        self.commits = CommitTracker(self.state, self.commands, manager.snapshots)
        self.events = EventLog()
        self.runtime = Runtime(manager, self.state, self.commits, self.events)
        self.volumes = self.runtime.volumes
        self.is_parked = False  # If so, this object has no task, and passes its commands on.
        self._successor: Sandbox | None = None
        self._manager = manager
        self._snapshots = manager.snapshots
        self._capturer = self.runtime.capturer

    @property
    def record(self) -> SandboxRecord:
        return self._successor.record if self._successor else self.state.record

    @property
    def machine(self) -> Machine | None:
        return self.runtime.machine

    @property
    def is_changing_machine(self) -> bool:
        return self.runtime.is_changing

    @property
    def was_suspended(self) -> bool:
        return self.runtime.was_suspended

    @property
    def may_park(self) -> bool:
        """Whether its record in the store says all there is, and nothing waits for it."""
        is_at_rest = self.record.visible_state == "paused" and not self.commits.is_unrecorded
        return is_at_rest and not self.commands and self.id not in self._manager.admission.queue

    async def bring_back(self) -> "Sandbox":
        """Find the object that has taken over from this parked one."""
        self._successor = await self._manager.find(self.id)
        return self._successor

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
        await self.runtime.start(origin)

    @command
    async def connect(self, timeout: int, *, reboot: bool = False, size: Size = SAME_SIZE) -> bool:
        """Make it run for at least `timeout` more seconds. Returns whether it was paused."""
        next_state(self.record, "connect")
        if self.record.visible_state == "paused":
            async with self._claim_quota(size.usage_after(self.record)):
                await self.runtime.resume(reboot, size)
                self.state.update(self.runtime.running_record(timeout))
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
            await self.runtime.resume(False, SAME_SIZE)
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
            await self.runtime.roll_back(snapshot, timeout)

    def _claim_quota(self, usage: Usage) -> AbstractAsyncContextManager[None]:
        return self._manager.admission.claim_quota(self.record.settings.team, self.id, usage)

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
        if require_responsive and not await self.runtime.running_machine.is_responsive():
            raise GuestUnresponsive(f"the guest of sandbox {self.id} does not answer")
        commit = bool(self.volumes.slots) or not self.commits.may_defer(durability)
        with Pins() as pins:
            snapshot = await self.runtime.pause(
                pins, memory=memory, commit=commit, keep=expect_resume
            )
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
                await self.runtime.pause(pins, memory=True, commit=commit, suspend=True)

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
        await self.runtime.capture(memory, durability, volumes, deliver)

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
        elif self.runtime.is_only_in_store:
            await self.state.confirm()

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
        self.state.update(
            await self.state.save(record) if self.runtime.is_only_in_store else record
        )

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
        await self.runtime.measure()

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
        if self.runtime.is_only_in_store:
            await self.state.confirm()
        else:
            await self.end("node_lost", "its node was cut off from the others for too long")

    def abort_restore(self, message: str) -> None:
        """Fail a start, resume or rollback that is under way. That leaves it as it was before."""
        self.runtime.restorer.abort(message)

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
        next_state(self.record, "end")
        if reason in EXPECTED_ENDS:
            self._require_not_in_outbox()
        await self.runtime.end(reason, detail, commit=commit)
