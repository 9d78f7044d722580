"""One sandbox. Its task owns its machine, and carries out one order at a time."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import trio

from aenv import logs
from aenv.cluster.ownership import Claim, now
from aenv.config import Durability
from aenv.errors import AenvError, Damaged, GuestGone, GuestUnresponsive, SandboxEnded, Unavailable
from aenv.sandbox.command_queue import CommandQueue
from aenv.sandbox.lifecycle import next_state
from aenv.sandbox.machine import Machine
from aenv.sandbox.operations import Operations
from aenv.sandbox.reclaim import Reclaim
from aenv.sandbox.size import Size
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.surroundings import Surroundings
from aenv.sandbox.timing import BACKGROUND_DELAY
from aenv.storage.records import SandboxRecord
from aenv.tasks import first_error, race

EXPIRY_RETRY = 15.0
# A kill waits this long for the orders before it, and then ends the VMM under them.
KILL_PATIENCE, ABORT_EVERY = 30.0, 0.1

Work = Callable[[], Awaitable[None]]

log = logging.getLogger(__name__)


class Sandbox:
    def __init__(
        self,
        around: Surroundings,
        record: SandboxRecord,
        claim: Claim,
        on_change: Callable[["Sandbox"], None],
    ) -> None:
        self.id = record.id
        self.claim = claim
        self._around = around
        self._on_change = on_change
        self._orders = CommandQueue()
        self._do = Operations(around, record, claim, self._note_change, self._orders.post)
        self._standing = self._do.standing
        self.events = self._do.events
        self._reclaim = Reclaim()
        self._next_sample = 0.0
        self._waiting = trio.CancelScope()

    @property
    def record(self) -> SandboxRecord:
        return self._standing.record

    @property
    def is_elsewhere(self) -> bool:
        """Another node has overtaken this one, and knows its state."""
        return self._standing.overtaken is not None

    @property
    def is_unrecorded(self) -> bool:
        """It is paused, while the store may say otherwise."""
        return self.record.state == "paused" and bool(self._do.sealed or self.claim.in_doubt)

    # What requests call.

    async def connect(
        self, timeout: int, *, reboot: bool = False, size: Size | None = None
    ) -> bool:
        """Make it run for at least `timeout` more seconds. Says whether it was paused."""
        return await self._orders.give(partial(self._do.connect, timeout, reboot, size or Size()))

    async def pause(
        self,
        *,
        memory: bool = True,
        require_responsive: bool = False,
        durability: Durability = "committed",
        expect_resume: bool = False,
    ) -> None:
        order = partial(self._do.pause, memory, require_responsive, durability)
        try:
            snapshot = await self._orders.give(order)
        except GuestUnresponsive as error:  # To the SDKs, a conflict here means "already paused".
            raise Unavailable(str(error)) from error
        host = self._around.host
        if (
            expect_resume
            and self._around.snapshots.can_keep_more
            and not host.memory_pressure.shortage()
        ):
            host.background.start_soon(_warm, snapshot)

    async def kill(self) -> None:
        async def lose_patience() -> None:
            await trio.sleep(KILL_PATIENCE)
            while True:  # The next order may start another machine.
                self._do.abort()
                await trio.sleep(ABORT_EVERY)

        await race(partial(self._orders.give, partial(self._do.end, "killed")), lose_patience)

    async def rollback(self, snapshot: Snapshot, timeout: int | None) -> None:
        await self._orders.give(partial(self._do.rollback, snapshot, timeout))

    async def configure(self, **settings: object) -> None:
        await self._orders.give(partial(self._do.configure, **settings))

    async def patch_extension_params(self, patch: dict[str, Any]) -> str:
        return await self._orders.give(partial(self._do.patch_extension_params, patch))

    async def confirm(self) -> None:
        """If it is paused: have the store say so, or let go of it if another node has taken it."""
        with suppress(AenvError):
            await self._orders.give(self._do.confirm)

    async def commit_pause(self) -> None:
        """After a `sealed` pause: wait until another node could resume it."""
        if sealed := self._do.sealed:
            await self._around.snapshots.commit(sealed)
            await self.confirm()

    async def abandon(self) -> None:
        with suppress(AenvError):
            await self._orders.give(self._do.abandon)

    async def set_timeout(self, seconds: float, *, only_later: bool = False) -> None:
        if self._do.is_changing_machine:  # A pause has begun, which this could no longer prevent.
            await self._orders.give(trio.lowlevel.checkpoint)
        next_state(self.record, "set_timeout")
        end_at = now() + seconds
        if not only_later or end_at > self.record.end_at:
            self._standing.become(self.record.replace(end_at=end_at))

    async def capture(self, *, memory: bool = True) -> Snapshot:
        """Returns once it runs again. The snapshot is committed behind."""
        async with self.capturing(memory=memory) as snapshot:
            return snapshot

    @asynccontextmanager
    async def capturing(self, *, memory: bool = True) -> AsyncIterator[Snapshot]:
        """The body begins as soon as the snapshot is sealed, while the source gets going again."""
        sender, sealed = trio.open_memory_channel[Snapshot](1)
        with first_error():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._orders.give, partial(self._do.capture, memory, sender))
                yield await sealed.receive()

    async def reach(self) -> Machine:
        """For traffic to the guest, which may wake it."""
        if self._do.machine is not None and not self._do.is_changing_machine:
            return self._do.machine
        with suppress(SandboxEnded):
            if machine := await self._orders.give(self._do.wake):
                return machine
        raise GuestGone("The sandbox was not found")

    async def measure(self) -> None:
        if (machine := self._do.machine) is None:
            return
        if sample := await self.events.sample(machine.guest, machine.settings.cpus):
            is_short = self._around.host.memory_pressure.shortage()
            patience = 0 if is_short else self._around.config.reclaim_after
            await self._reclaim.consider(machine, sample, patience)

    # The task.

    async def run(
        self, origin: Snapshot | None, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """A new sandbox starts from `origin`. A paused one has none."""
        try:
            if origin is not None:
                with logs.about(sandbox=self.id):
                    await self._do.start(origin)
                del origin
            self._standing.become(self.record)
            task_status.started()
            with logs.about(sandbox=self.id, request=None):
                while self.record.state != "ended":
                    await self._take_turn()
        finally:
            if self.record.state != "ended":
                self._standing.record = self.record.replace(state="ended", end_reason="node_lost")
            await self._do.close_machine()
            self._do.sealed = None
            self._orders.close(self._standing.refusal)

    def _note_change(self) -> None:
        self._waiting.deadline = self._standing.deadline
        self._on_change(self)

    async def _take_turn(self) -> None:
        try:
            work = await self._next_work()
            await work()
        except Exception:  # One sandbox's trouble must not end the others.
            log.exception("sandbox %s failed", self.id)
            self._standing.record = self.record.replace(
                state="ended", end_at=now(), end_reason="crashed"
            )
            await self._do.close_machine()
            self.events.note("ended: crashed (by a fault of aenv's; see the node's log)", "error")
            self._around.metrics.endings.labels("crashed").inc()
            self._standing.become(self.record)
        finally:
            self._do.is_changing_machine = False
            self._on_change(self)

    async def _next_work(self) -> Work:
        with trio.CancelScope(deadline=self._standing.deadline) as self._waiting:
            await trio.lowlevel.checkpoint_if_cancelled()
            if self._orders.any_waiting:
                return self._orders.carry_out_next
            if self._do.machine:
                return await race(self._await_order, self._await_crash, self._sample_forever)
            if self._do.sealed:
                return await race(self._await_order, partial(self._await_loss, self._do.sealed))
            return await self._await_order()
        return self._expire

    async def _await_order(self) -> Work:
        await self._orders.wait()
        return self._orders.carry_out_next

    async def _await_crash(self) -> Work:
        return partial(self._do.end, *await self._do.running_machine.wait_for_end())

    async def _await_loss(self, sealed: Snapshot) -> Work:
        await sealed.disk.client.ended.wait()
        return partial(self._do.end, "crashed", "the block server ended before its pause's commit")

    async def _sample_forever(self) -> Work:
        interval = self._around.config.metrics_interval
        just_started = trio.current_time() + self.record.started_at - now() + interval
        self._next_sample = max(self._next_sample, just_started)
        while True:
            await trio.sleep_until(self._next_sample)
            self._next_sample = trio.current_time() + interval
            await self.measure()

    async def _expire(self) -> None:
        if trio.current_time() < self._standing.deadline:
            return  # It was extended at the last moment.
        action = self.record.settings.on_timeout
        try:
            if self.record.state == "paused":
                await self._do.end("timeout", "it stayed paused for longer than its retention")
            elif action == "kill":
                await self._do.end("timeout")
            else:
                await self._pause_somehow(memory=action == "pause")
        except AenvError as error:
            self.events.note(f"is past its deadline, and stays for now: {error}", "warn")
            self._standing.deadline = trio.current_time() + EXPIRY_RETRY

    async def _pause_somehow(self, *, memory: bool) -> None:
        """Nothing that the guest does may keep it running past its deadline."""
        try:
            await self._do.pause(memory, require_responsive=False, durability="committed")
        except GuestUnresponsive as error:
            self.events.note(f"is paused with its memory, because {error}", "warn")
            await self._pause_somehow(memory=True)
        except Damaged as error:
            await self._do.end("crashed", str(error))


async def _warm(snapshot: Snapshot) -> None:
    """Its RAM is a new file, whose pages a resume would otherwise have to wait for."""
    await trio.sleep(BACKGROUND_DELAY)
    with suppress(AenvError):
        await snapshot.prefetch()
