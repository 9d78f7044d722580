"""One guest's sleeps and wakes. A sleeping guest runs on, with its own memory on disk."""

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal

import trio

from aenv.config import MIB
from aenv.errors import AenvError, Busy
from aenv.sandbox.disk_pressure import DiskPressure
from aenv.sandbox.idleness import Idleness
from aenv.sandbox.metrics import SleepMetrics
from aenv.sandbox.pager import MemoryUse
from aenv.sandbox.vm_resources import VmResources

WAKE_GROWTH = 32 * MIB  # A quiet guest that has taken so much back is awake too.
# An idle guest's threads are runnable now and then, and a starved one's always.
RUNNABLE_SAMPLES = 3
RETRY_DELAY = 5.0

Result = Literal["asleep", "interrupted", "failed"]

log = logging.getLogger(__name__)


class Sleeper:
    def __init__(
        self,
        resources: VmResources,
        sleep_after: float,
        metrics: SleepMetrics,
        on_hold: Callable[[], None],
    ) -> None:
        self.is_asleep = False
        self.held_since: float | None = None  # While it must stand still, for want of memory.
        self.sleeps = self.wakes = 0
        self.sleep_seconds = self.wake_seconds = 0.0  # Spent in moving pages to disk, and back.
        self.pager = resources.pager
        self._resources, self._vm = resources, resources.vm
        self._metrics = metrics
        self._on_hold = on_hold
        self.idleness = Idleness(sleep_after, trio.current_time(), self._vm.process.cpu_seconds)
        self._attempt: trio.CancelScope | None = None
        self._attempt_ended = trio.Event()
        self._is_blocked = self._is_closed = False
        self._began_at = 0.0
        self._failed_at = -math.inf
        self._runnable, self._least_anonymous = 0, self.anonymous
        self._resident_asleep = 0

    @property
    def may_sleep(self) -> bool:
        return not (self.is_asleep or self.is_falling_asleep or self._is_blocked)

    @property
    def may_be_swapped(self) -> bool:
        """Whether it may sleep though it has work. After a failure that waits a while."""
        return self.may_sleep and trio.current_time() >= self._failed_at + RETRY_DELAY

    @property
    def may_hold(self) -> bool:
        return self.held_since is None and not self._is_blocked

    @property
    def has_ended(self) -> bool:
        return self._vm.process.ended.is_set()

    @property
    def is_falling_asleep(self) -> bool:
        return self._attempt is not None

    @property
    def anonymous(self) -> int:
        return self._vm.resident.anonymous

    @property
    def resident(self) -> int:
        return sum(self._vm.resident)

    def touch(self) -> None:
        """Note that the guest has work. That ends its sleep, or the move to disk."""
        if self.held_since is not None:
            return
        if self._attempt is not None:
            self._attempt.cancel()
        elif self.is_asleep:
            self.idleness.record_sleep(self._began_at, trio.current_time())
            self._wake()
        else:
            self.idleness.record_work(trio.current_time())

    def sample(self) -> None:
        """See whether it has been busy since the last call."""
        if self.is_falling_asleep:
            return
        is_busy = self.idleness.is_busy(trio.current_time(), self._vm.process.cpu_seconds)
        if is_busy or (self.is_asleep and self.resident > self._resident_asleep + WAKE_GROWTH):
            self.touch()

    def growth(self) -> int:
        """Return how much it has taken since `reset_growth` that only a sleep can free."""
        anonymous = self.anonymous
        self._least_anonymous = min(self._least_anonymous, anonymous)
        return anonymous - self._least_anonymous

    def reset_growth(self) -> None:
        self._least_anonymous = self.anonymous

    def is_waiting_to_run(self) -> bool:
        """Whether it has work, however little CPU a crowded host has given it."""
        self._runnable = self._runnable + 1 if self._vm.process.is_runnable else 0
        if self._runnable >= RUNNABLE_SAMPLES:
            self.touch()
        return self._runnable > 0

    def hold(self) -> None:
        self.touch()
        self.held_since = trio.current_time()
        self._metrics.holds.inc()
        self._on_hold()

    def release(self) -> None:
        if self.held_since is not None:
            self.held_since = None
            self.reset_growth()
            self._wake()
            self.touch()
            self._on_hold()

    @asynccontextmanager
    async def kept_awake(self) -> AsyncIterator[None]:
        """Let the guest run, and leave its mapping alone, as a capture needs."""
        self._is_blocked = True
        try:
            self.release()
            if self._attempt is not None:
                self._attempt.cancel()
                await self._attempt_ended.wait()
            yield
        finally:
            self._is_blocked = self._is_closed
            self._wake()

    def close(self) -> None:
        self._is_blocked = self._is_closed = True
        if self._attempt is not None:
            self._attempt.cancel()

    def start_sleep(
        self, nursery: trio.Nursery, disk: DiskPressure, then: Callable[[Result], None]
    ) -> None:
        self._attempt, self._attempt_ended = trio.CancelScope(), trio.Event()
        nursery.start_soon(self._sleep, self._attempt, disk, then)

    async def measure(self) -> MemoryUse:
        with suppress(AenvError, OSError):  # It has ended.
            await self.pager.measure()
            self.wake_seconds = await self.pager.waited()
        return self.pager.use

    def _wake(self) -> None:
        self.idleness.since = now = trio.current_time()
        if self.is_asleep:
            self.is_asleep = False
            self.wakes += 1
            self._metrics.wakes.inc()
            self._metrics.time_asleep.observe(now - self._began_at)

    async def _sleep(
        self, attempt: trio.CancelScope, disk: DiskPressure, then: Callable[[Result], None]
    ) -> None:
        began = trio.current_time()
        result: Result = "interrupted"
        was_idle = self.held_since is None
        try:
            with attempt:
                if await self._resources.waits_for_reads():
                    raise Busy("it is waiting for the store")
                self._metrics.written.inc(await self.pager.page_out(disk))
                await self.pager.measure()
                await trio.lowlevel.checkpoint_if_cancelled()
                result = "asleep"
        except Exception as error:  # One guest's trouble must not end the node.
            if not attempt.cancel_called:
                result, self._failed_at = "failed", trio.current_time()
                is_expected = isinstance(error, AenvError | OSError)
                level = logging.INFO if isinstance(error, Busy) else logging.WARNING
                log.log(level, "a guest stays awake: %s", error, exc_info=not is_expected)
        finally:
            self._attempt = None
            self._attempt_ended.set()
        now = trio.current_time()
        self._metrics.sleeps.labels(result).observe(now - began)
        self.sleep_seconds += now - began
        self.idleness.skip(now, self._vm.process.cpu_seconds)
        if result == "asleep":
            self.is_asleep, self._began_at, self._resident_asleep = True, began, self.resident
            self.sleeps += 1
        elif was_idle:
            self.idleness.record_sleep(now, now)
        then(result)
