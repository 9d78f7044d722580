"""The task that owns one sandbox: it runs its commands, and acts on a crash or the deadline."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

import trio

from aenv import logs
from aenv.errors import AenvError, Damaged, GuestUnresponsive, Unavailable
from aenv.sandbox.sandbox import Sandbox
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.state import now
from aenv.storage.table import Row
from aenv.tasks import race

if TYPE_CHECKING:
    from aenv.sandbox.manager import SandboxManager

EXPIRY_RETRY_DELAY = 15.0

Work = Callable[[], Awaitable[None]]

log = logging.getLogger(__name__)


class Lifecycle:
    def __init__(self, manager: "SandboxManager", sandbox: Sandbox) -> None:
        self._manager = manager
        self._sandbox = sandbox
        self._next_sample = 0.0

    async def run(
        self, origin: Snapshot | None, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Own the sandbox until it ends or is parked. Only a new one has an `origin`."""
        sandbox, state = self._sandbox, self._sandbox.state
        sandbox.commands.task = trio.lowlevel.current_task()
        try:
            if origin is not None:
                with logs.context(sandbox=sandbox.id):
                    await sandbox.start(origin)
                del origin  # Or its VMM state would stay in memory through every pause.
            else:
                await self._manager.parked.unpark(sandbox.id)
            state.update(state.record)
            task_status.started()
            with logs.context(sandbox=sandbox.id, request=None):
                while state.record.state != "ended" and not sandbox.is_parked:
                    await self._step()
        finally:
            if sandbox.is_parked:
                sandbox.commands.close(lambda: Unavailable(f"sandbox {sandbox.id} is not loaded"))
            else:
                await self._close()

    async def _close(self) -> None:
        sandbox, state = self._sandbox, self._sandbox.state
        if state.record.state != "ended":
            state.record = state.record.replace(state="ended", end_reason="node_lost")
        if state.claim.may_be_stored:
            self._manager.parked.touch(sandbox.id)
        await sandbox.runtime.close_machine()
        sandbox.commits.set_sealed(None)
        sandbox.commands.close(state.gone_error)
        self._manager.admission.dismiss(sandbox.id)

    async def _step(self) -> None:
        sandbox, state = self._sandbox, self._sandbox.state
        try:
            work = await self._next_work()
            await work()
        except Exception:  # One sandbox's trouble must not end the others.
            log.exception("sandbox %s failed", sandbox.id)
            state.record = state.record.replace(state="ended", end_at=now(), end_reason="crashed")
            await sandbox.runtime.close_machine()
            sandbox.events.add("ended: crashed (by a fault of aenv's; see the node's log)", "error")
            self._manager.metrics.endings.labels("crashed").inc()
            state.update(state.record)
        finally:
            sandbox.runtime.is_changing = False
            self._manager.registry.update(sandbox)

    async def _next_work(self) -> Work:
        sandbox = self._sandbox
        with trio.CancelScope(deadline=sandbox.state.deadline) as sandbox.state.timer:
            await trio.lowlevel.checkpoint_if_cancelled()
            if not sandbox.commands:
                with sandbox.commands.until_next():
                    return await self._await_event()
            return sandbox.commands.run_next
        return self._expire

    async def _await_event(self) -> Work:
        sandbox = self._sandbox
        if sandbox.machine:
            interval = self._manager.config.metrics_interval
            after_start = trio.current_time() + sandbox.record.started_at - now() + interval
            self._next_sample = max(self._next_sample, after_start)
            with trio.move_on_at(self._next_sample):  # Most waits are shorter, and need no tasks.
                return await self._await_crash()
            return await race(self._await_crash, self._sample_forever)
        if sealed := sandbox.commits.sealed:
            return await self._await_loss(sealed)
        await trio.sleep(self._manager.parked.park_after)
        return self._park

    async def _park(self) -> None:
        """Move the sandbox to the index, unless it is wanted meanwhile."""
        sandbox, parked = self._sandbox, self._manager.parked
        if not sandbox.may_park or (version := sandbox.state.claim.version) is None:
            return
        await parked.park(Row(sandbox.record, version), sandbox.events.pack())
        if sandbox.may_park:
            sandbox.is_parked = True
            parked.touch(sandbox.id)
            self._manager.registry.remove(sandbox.id)
        else:
            await parked.unpark(sandbox.id)

    async def _await_crash(self) -> Work:
        return partial(
            self._sandbox.end, *await self._sandbox.runtime.running_machine.wait_for_end()
        )

    async def _await_loss(self, sealed: Snapshot) -> Work:
        await sealed.lost.wait()
        if self._manager.admission.is_stopping:  # It is in the outbox, or the stop reports it.
            await trio.sleep_forever()
        detail = "the block server ended before its pause's commit"
        return partial(self._sandbox.end, "crashed", detail)

    async def _sample_forever(self) -> Work:
        interval = self._manager.config.metrics_interval
        while True:
            await trio.sleep_until(self._next_sample)
            self._next_sample = trio.current_time() + interval
            await self._sandbox.measure()

    async def _expire(self) -> None:
        sandbox, action = self._sandbox, self._sandbox.record.settings.on_timeout
        if trio.current_time() < sandbox.state.deadline:
            return  # It was extended at the last moment.
        try:
            if sandbox.record.visible_state == "paused":
                await sandbox.end("timeout", "it stayed paused for longer than its retention")
            elif action == "kill":
                await sandbox.end("timeout")
            else:
                await self._force_pause(memory=action == "pause")
        except AenvError as error:
            sandbox.events.add(f"is past its deadline, and stays for now: {error}", "warn")
            sandbox.state.deadline = trio.current_time() + EXPIRY_RETRY_DELAY

    async def _force_pause(self, *, memory: bool) -> None:
        """Pause whatever the guest does, so that it cannot keep running past its deadline."""
        try:
            await self._sandbox.pause(memory=memory)
        except GuestUnresponsive as error:
            self._sandbox.events.add(f"is paused with its memory, because {error}", "warn")
            await self._force_pause(memory=True)
        except Damaged as error:
            await self._sandbox.end("crashed", str(error))
