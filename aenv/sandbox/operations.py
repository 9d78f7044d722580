"""What each order does to a sandbox. Only the sandbox's task calls these, one at a time."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import trio

from aenv.cluster.ownership import Claim, now
from aenv.config import Durability
from aenv.errors import (
    Conflict,
    GuestError,
    GuestUnresponsive,
    InvalidRequest,
    Unavailable,
    VmmError,
)
from aenv.sandbox import extension_params
from aenv.sandbox.egress import egress_of
from aenv.sandbox.event_log import EventLog
from aenv.sandbox.hooks import Cause, Hooks
from aenv.sandbox.lifecycle import next_state
from aenv.sandbox.machine import LaunchSpec, Machine
from aenv.sandbox.size import Size
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.state import SandboxState
from aenv.sandbox.surroundings import Surroundings
from aenv.storage.records import EndReason, SandboxRecord
from aenv.tasks import race, time_limit

COMMIT_LIMIT = 900.0
SHORTEST_WAKE = 300


class Operations:
    def __init__(
        self,
        around: Surroundings,
        record: SandboxRecord,
        claim: Claim,
        on_change: Callable[[], None],
        post: Callable[[Callable[[], Awaitable[None]]], None],
    ) -> None:
        """`post` gives the task an order that nobody waits for."""
        self.id = record.id
        self.standing = SandboxState(record, claim, on_change, self.close_machine)
        self.events = EventLog()
        self.machine: Machine | None = None
        self.is_changing_machine = False
        # What it is paused on while, for all that the store knows, it still runs here.
        self.sealed: Snapshot | None = None
        self._around = around
        self._post = post
        self._restoring = trio.CancelScope()
        self._captures = 0
        self._recorded_capture = 0  # The record names this capture, or something later.

    @property
    def record(self) -> SandboxRecord:
        return self.standing.record

    async def start(self, origin: Snapshot) -> None:
        began = trio.current_time()
        machine = self.machine = await self._restore(origin, "start")
        if origin.arrival is not None:
            # Until then, a snapshot of it would stand on layers that may never be stored.
            ending = await race(origin.arrival.wait, machine.wait_for_end)
            if ending is not None:
                raise Unavailable(f"sandbox {self.id} ended as it started: {ending[1]}")
        self._report("start", f"started from snapshot {origin.id}", machine, began)
        self.standing.record = self._running(self.record.settings.timeout)

    async def connect(self, timeout: int, reboot: bool, size: Size) -> bool:
        next_state(self.record, "connect")
        if self.record.state == "paused":
            await self._resume(timeout, reboot, size)
            return True
        if not size.fits(self.record.cpus, self.record.memory):
            raise InvalidRequest("a running sandbox cannot change its CPUs or memory")
        self.standing.become(self.record.replace(end_at=max(self.record.end_at, now() + timeout)))
        return False

    async def wake(self) -> Machine | None:
        if self.record.state == "paused" and self.record.settings.auto_resume:
            await self._resume(max(self.record.settings.timeout, SHORTEST_WAKE), False, Size())
        return self.machine

    async def rollback(self, snapshot: Snapshot, timeout: int | None) -> None:
        next_state(self.record, "rollback")
        self.is_changing_machine, began = True, trio.current_time()
        if self.record.state == "paused":
            async with self._leaving_pause():
                self.machine = await self._restore(snapshot, "rollback")
            record = self._running(self.record.settings.timeout if timeout is None else timeout)
        else:
            # First, so that a failure changes nothing.
            machine = await self._restore(snapshot, "rollback")
            await self.close_machine()
            self.machine = machine
            left = self.record.end_at - now() if timeout is None else timeout
            record = self._running(left).replace(started_at=self.record.started_at)
        self._report(
            "rollback", f"rolled back to snapshot {snapshot.id}", self.running_machine, began
        )
        if snapshot.is_committed:
            self._recorded_capture = self._captures
            self.standing.become(_naming(snapshot, record))
        else:
            self.standing.become(record)
            self._commit_behind(snapshot.original or snapshot)

    async def pause(
        self, memory: bool, require_responsive: bool, durability: Durability
    ) -> Snapshot:
        next_state(self.record, "pause")
        machine, snapshots = self._machine_to_capture(), self._around.snapshots
        began = trio.current_time()
        if require_responsive and not await machine.is_responsive():
            raise GuestUnresponsive(f"the guest of sandbox {self.id} does not answer")
        self.is_changing_machine = True
        async with machine.hold(memory=memory) as snapshot:
            if durability == "sealed" and not snapshots.commit_queue.is_full:
                self.sealed, self.machine = snapshot, None
                self.standing.become(self.record.replace(state="paused", end_at=now()))
                machine.close_in_background()
                self._commit_behind(snapshot)
            else:
                too_slow = Unavailable(f"the store took over {COMMIT_LIMIT:.0f} s for a pause")
                with time_limit(COMMIT_LIMIT, too_slow):
                    await snapshots.commit(snapshot)
                await self._record_pause(snapshot, now())
                await self.close_machine()
        self._report("pause", f"paused as snapshot {snapshot.id}", machine, began)
        if self.standing.claim.in_doubt and not self.sealed:
            raise Unavailable(f"sandbox {self.id} is paused, but the store has yet to record that")
        return snapshot

    async def capture(self, memory: bool, sealed: trio.MemorySendChannel[Snapshot]) -> None:
        next_state(self.record, "capture")
        machine, began = self._machine_to_capture(), trio.current_time()
        async with machine.hold(memory=memory) as snapshot:
            sealed.send_nowait(snapshot)
        self._commit_behind(snapshot)
        stall = machine.timing.seconds["stall"] * 1000
        what = f"captured as snapshot {snapshot.id}; it stood still for {stall:.1f} ms"
        self._report("capture", what, machine, began)

    async def configure(self, **changes: object) -> None:
        next_state(self.record, "configure")
        settings = self.record.settings.replace(**changes)
        if self._rests_in_store:
            self.standing.become(await self.standing.store(self.record.replace(settings=settings)))
            return
        if self.machine:
            await self.machine.set_egress(egress_of(settings.network))
        self.standing.become(self.record.replace(settings=settings))

    async def patch_extension_params(self, patch: dict[str, Any]) -> str:
        next_state(self.record, "configure")
        params = extension_params.patched(self.record.settings.extension_params, patch)
        if self.machine and self.machine.hooks:
            settings = self.record.settings.replace(extension_params=params)
            await self.machine.hooks.update(self.record.replace(settings=settings))
        await self.configure(extension_params=params)
        return params

    async def confirm(self) -> None:
        if self.sealed and self.sealed.is_committed:
            await self._record_pause(self.sealed, self.record.end_at)
        elif self._rests_in_store:
            await self.standing.confirm()

    async def abandon(self) -> None:
        if self._rests_in_store:
            await self.standing.confirm()
        else:
            await self.end("node_lost", "its node was cut off from the others for too long")

    async def end(self, reason: EndReason, detail: str | None = None) -> None:
        state = next_state(self.record, "end")
        record = self.record.replace(
            state=state, end_at=now(), end_reason=reason, end_detail=detail
        )
        expected = reason in ("killed", "timeout")
        if self._rests_in_store:
            record = await self.standing.store(record)
            self._around.snapshots.evict(record.snapshot_id)
        else:
            self.standing.record, self.sealed = record, None
            await self.close_machine()
            # The record of an accident keeps its last snapshot from the collector.
            if self.standing.claim.may_be_stored or not expected:
                await self.standing.store_patiently(record)
        what = f"ended: {reason}" + (f" ({detail})" if detail else "")
        self.events.note(what, "info" if expected else "error")
        self._around.metrics.endings.labels(reason).inc()
        self.standing.become(record)

    async def close_machine(self) -> None:
        machine, self.machine = self.machine, None
        if machine is not None:
            await machine.aclose()

    def abort(self) -> None:
        """For another task: make whatever order waits on a guest fail now."""
        self._restoring.cancel()
        if self.machine is not None:
            self.machine.abort()

    @property
    def running_machine(self) -> Machine:
        assert self.machine is not None
        return self.machine

    @property
    def _rests_in_store(self) -> bool:
        """So that another node could take it, and every change must go there first."""
        return self.machine is None and self.sealed is None

    async def _resume(self, timeout: int, reboot: bool, size: Size) -> None:
        snapshots, began = self._around.snapshots, trio.current_time()
        snapshot = self.sealed or await snapshots.load(self.record.snapshot_id)
        if snapshot.memory and not reboot and not size.fits(self.record.cpus, self.record.memory):
            raise InvalidRequest("CPUs and memory can change only with a reboot (`memory: false`)")
        async with self._leaving_pause():
            if snapshot.memory is None or reboot:
                snapshot = size.cold_boot(await self._write_out(snapshot))
            machine = self.machine = await self._restore(snapshot, "resume")
        snapshots.evict(snapshot.id)
        how = "resumed" if snapshot.memory else "resumed by a cold boot"
        self._report("resume", how, machine, began)
        self.standing.become(self._running(timeout))

    async def _write_out(self, snapshot: Snapshot) -> Snapshot:
        """Before RAM is dropped, let the guest save what it had not yet written to its disk."""
        if snapshot.memory is None:
            return snapshot
        try:
            async with aclosing(await self._restore(snapshot, "resume")) as machine:
                written_out = await machine.capture(memory=False)
            return replace(written_out, id=snapshot.id, original=snapshot)
        except (Conflict, GuestError, VmmError) as error:
            self.events.note(f"reboots as after a power cut, because {error}", "warn")
            return snapshot

    @asynccontextmanager
    async def _leaving_pause(self) -> AsyncIterator[None]:
        """The store says that it runs before it does, so that no other node can run it too."""
        self._around.admit(self.id)
        if self.sealed:
            yield
            self.sealed = None
            return
        paused = self.record
        running = paused.replace(state="running", epoch=paused.epoch + 1)
        try:
            running = await self.standing.store(running)
            yield
        except Exception:
            if not self.standing.overtaken:
                self.standing.record = paused.replace(epoch=running.epoch)
                await self.standing.store_patiently(self.record)
            raise
        self.standing.record = running

    async def _record_pause(self, snapshot: Snapshot, paused_at: float) -> None:
        paused = _naming(snapshot, self.record).replace(state="paused", end_at=paused_at)
        # No way back now: a write that seems to fail may land, and another node resume it.
        await self.standing.store_patiently(paused)
        self.sealed, self._recorded_capture = None, self._captures
        if self.standing.overtaken:
            raise self.standing.refusal()
        self.standing.become(paused)
        self._around.snapshots.keep(snapshot)

    def _commit_behind(self, snapshot: Snapshot) -> None:
        number = self._captures = self._captures + 1

        def is_newest() -> bool:
            is_recorded = self._recorded_capture >= number
            return self._captures == number and not is_recorded and self.record.state != "ended"

        note = partial(self._post, partial(self._note_commit, snapshot, number))
        self._around.snapshots.commit_in_background(snapshot, then=note, insist=is_newest)

    async def _note_commit(self, snapshot: Snapshot, number: int) -> None:
        if self.sealed is snapshot:
            await self._record_pause(snapshot, self.record.end_at)
        elif number > self._recorded_capture:
            self._recorded_capture = number
            self.standing.become(_naming(snapshot, self.record))

    def _report(self, operation: str, what: str, machine: Machine, began: float) -> None:
        self.events.note(what, **machine.timing.fields(operation))
        self._around.metrics.observe(operation, machine.timing, trio.current_time() - began)

    def _machine_to_capture(self) -> Machine:
        machine, params = self.running_machine, self.record.settings.extension_params
        machine.settings = machine.settings.replace(extension_params=params)
        return machine

    async def _restore(self, snapshot: Snapshot, cause: Cause) -> Machine:
        settings = self.record.settings
        identity = {
            "E2B_SANDBOX": "true",
            "E2B_SANDBOX_ID": self.id,
            "E2B_TEMPLATE_ID": settings.template_id,
        }
        hooks = Hooks(self._around.extension, cause, lambda: self.record)
        spec = LaunchSpec(self.id, identity, settings.env, egress_of(settings.network), hooks)
        with trio.CancelScope() as self._restoring:
            machine = await Machine.restore(self._around.host, snapshot, spec)
            hooks.is_ready = True
            return machine
        raise Unavailable(f"sandbox {self.id} was killed as it started")

    def _running(self, timeout: float) -> SandboxRecord:
        """The record of a sandbox that is ready just now."""
        guest, ready = self.running_machine.settings, now()
        size = {"cpus": guest.cpus, "memory": guest.memory}
        return self.record.replace(
            state="running", started_at=ready, end_at=ready + timeout, **size
        )


def _naming(snapshot: Snapshot, record: SandboxRecord) -> SandboxRecord:
    return record.replace(snapshot_id=snapshot.id, has_memory=snapshot.memory is not None)
