"""Puts idle guests to sleep, and frees memory in order of harm when the host runs low."""

import math
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import trio

from aenv.config import GIB, MIB
from aenv.errors import AenvError, Unavailable
from aenv.sandbox.disk_pressure import DiskPressure
from aenv.sandbox.memory_pressure import Claims, MemoryPressure
from aenv.sandbox.metrics import SleepMetrics
from aenv.sandbox.pager import Pager
from aenv.sandbox.sleeper import RETRY_DELAY, Result, Sleeper
from aenv.sandbox.vm_resources import VmResources

SAMPLE_INTERVAL, MIN_CHECK_INTERVAL = 1.0, 0.02
GROWTH_PER_CPU = 2 * GIB  # Bytes a second. The checks come faster than guests can fill the rest.
MAX_CONCURRENT_SLEEPS = 2
IDLE_WHEN_LOW = 1.0  # In place of `sleep_after`.
CHECK_SHARE = 10  # A check waits so many times the last one's CPU time, up to the usual interval.
MIN_GROWTH = MIB  # For a guest to be held.
RELEASE_INTERVAL, ROOM_TO_RUN = 0.25, 256 * MIB  # With so much more, one more runs again.
MAX_HOLD = 5.0  # Then a running guest gives way to the one that has been held longest.
CAPTURE_ROOM_TIMEOUT, CAPTURE_POLL_INTERVAL = 120.0, 0.1


class GuestMemory(NamedTuple):
    """What a process's guests hold, in bytes, and how many of them sleep or are held."""

    private_memory: int = 0
    returned_memory: int = 0
    asleep_memory: int = 0
    sleep_file_bytes: int = 0
    sleeping: int = 0
    held: int = 0


class MemoryManager:
    def __init__(
        self,
        sleep_after: float,
        pressure: MemoryPressure,
        disk: DiskPressure,
        drop_spares: Callable[[], None],
    ) -> None:
        self.metrics = SleepMetrics()
        self._sleep_after = sleep_after
        self._pressure = pressure
        self._disk = disk
        self._drop_spares = drop_spares
        self._guests: dict[Sleeper, None] = {}
        self._held: dict[Sleeper, None] = {}  # In the order in which they will run again.
        self._falling_asleep = 0
        self._asleep = self._capturing = 0  # Bytes.
        self._waiting_captures: list[int] = []
        self._giving_way: Sleeper | None = None
        self._sampled_at = self._released_at = self._give_way_at = -math.inf
        self._check_seconds = 0.0
        self._has_turn_free = False
        self._changed = trio.Event()
        self._nursery: trio.Nursery

    def add(self, resources: VmResources, on_hold: Callable[[], None]) -> Sleeper:
        """Watch a guest that has started. `on_hold` is called as it is held or released."""
        if not self._guests:
            self._changed.set()
        self._guests[guest := Sleeper(resources, self._sleep_after, self.metrics, on_hold)] = None
        return guest

    def remove(self, guest: Sleeper) -> None:
        guest.close()
        self._guests.pop(guest, None)
        self._held.pop(guest, None)

    def statistics(self) -> GuestMemory:
        def of(guest: Sleeper) -> GuestMemory:
            use, is_held = guest.pager.use, guest.held_since is not None
            sizes = use.private, use.returned, use.asleep, guest.pager.disk_bytes
            return GuestMemory(*sizes, guest.is_asleep, is_held)

        return GuestMemory(*map(sum, zip(*map(of, self._guests), strict=True)))

    @asynccontextmanager
    async def room_for_capture(self, size: int, guest: Sleeper) -> AsyncIterator[None]:
        """Wait until there is memory for a capture's copy of so many of the guest's bytes."""
        if not self._claim_for_capture(size):
            self._waiting_captures.append(size)
            try:
                await self._wait_for_room(size, guest)
            except BaseException:
                guest.release()
                raise
            finally:
                self._waiting_captures.remove(size)
        try:
            yield
        finally:
            self._capturing -= size
            self._publish()

    async def _wait_for_room(self, size: int, guest: Sleeper) -> None:
        """Idle guests make room first, and then this one. The capture releases it."""
        began = trio.current_time()
        while not self._claim_for_capture(size):
            waited = trio.current_time() - began
            if waited > CAPTURE_ROOM_TIMEOUT or guest.has_ended:
                raise Unavailable(
                    f"the node is short of memory: a capture needs {size // MIB} MiB of it"
                )
            if waited > MAX_HOLD and self._sleep_after and guest.may_be_swapped:
                self._held.pop(guest, None)
                guest.hold()
                self._start_sleep(guest)
            self._changed.set()
            await trio.sleep(CAPTURE_POLL_INTERVAL)

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            while True:
                if not self._guests:
                    await self._wait_for_change()
                with trio.move_on_after(self._check_interval):
                    await self._wait_for_change()
                began = time.thread_time()
                self._check()
                self._check_seconds = time.thread_time() - began

    async def _wait_for_change(self) -> None:
        await self._changed.wait()
        self._changed = trio.Event()

    @property
    def _check_interval(self) -> float:
        left = self._pressure.last_reading.available - self._pressure.floor
        seconds = left / (GROWTH_PER_CPU * len(os.sched_getaffinity(0)))
        longest = RELEASE_INTERVAL if self._held else SAMPLE_INTERVAL
        return min(max(seconds, MIN_CHECK_INTERVAL, CHECK_SHARE * self._check_seconds), longest)

    def _check(self) -> None:
        pressure, now = self._pressure, trio.current_time()
        available = pressure.refresh().available
        self._held = {guest: None for guest in self._held if guest.held_since is not None}
        if available < pressure.floor:
            self._hold_growing()
        if is_sampled := now >= self._sampled_at + SAMPLE_INTERVAL * 0.9 or not self._guests:
            self._sampled_at = now
            self._sample(available)
        wanted = max(self._waiting_captures, default=0)
        is_low = bool(self._held) or pressure.is_low(wanted)
        if is_low:
            self._drop_spares()
        if self._sleep_after and (is_sampled or self._has_turn_free or self._held):
            self._start_sleeps(is_low, available)
        if self._held and now >= self._released_at + RELEASE_INTERVAL:
            self._release_next(available)

    def _sample(self, available: int) -> None:
        for guest in self._guests:
            guest.sample()
            if available >= self._pressure.floor:
                guest.reset_growth()
        self._asleep = sum(x.pager.use.asleep for x in self._guests if x.sleeps)
        self._publish()

    def _start_sleeps(self, is_low: bool, available: int) -> None:
        self._has_turn_free = False
        candidates = self._candidates(is_low, available)
        while self._falling_asleep < MAX_CONCURRENT_SLEEPS and (guest := next(candidates, None)):
            self._start_sleep(guest)

    def _start_sleep(self, guest: Sleeper) -> None:
        self._falling_asleep += 1
        guest.start_sleep(self._nursery, self._disk, partial(self._end_turn, guest))

    def _end_turn(self, guest: Sleeper, result: Result) -> None:
        if guest is self._giving_way:
            self._giving_way = None
            if result == "failed":  # To hold it would free nothing, while it may yet finish.
                self._give_way_at = trio.current_time() + RETRY_DELAY
                guest.release()
        if result == "asleep" and guest.held_since is None:
            self._nursery.start_soon(self._trim_template, guest.pager)
        self._falling_asleep -= 1
        self._has_turn_free = True
        self._changed.set()

    async def _trim_template(self, pager: Pager) -> None:
        """A first write to a page caches the template's, which helps only guests that are awake."""
        relatives = [x for x in self._guests if x.pager.template_file == pager.template_file]
        if pager.template_file and all(guest.is_asleep for guest in relatives):
            with suppress(AenvError, OSError):  # It has ended.
                await pager.stack.drop_unused_template_pages()

    def _candidates(self, is_low: bool, available: int) -> Iterator[Sleeper]:
        """Yield the guests that should sleep, those that will mind least first."""
        now = trio.current_time()
        after = min(self._sleep_after, IDLE_WHEN_LOW) if is_low else self._sleep_after
        idle = [x for x in self._guests if x.may_sleep and now - x.idleness.since >= after]
        for guest in sorted(idle, key=lambda each: each.idleness.since):
            # However soon it may wake, that is better than to swap one that has work.
            is_due = guest.idleness.is_due(now, after) or (self._held and guest.may_be_swapped)
            if is_due and guest.held_since is None and not guest.is_waiting_to_run():
                yield guest
        if not self._held or available >= self._enough:
            return
        first, *others = self._held
        yield from (guest for guest in reversed(others) if guest.may_be_swapped)
        if self._falling_asleep:
            return
        running = [x for x in self._guests if x.may_sleep and x.may_hold]
        if running and now > max((first.held_since or now) + MAX_HOLD, self._give_way_at):
            self._giving_way = largest = max(running, key=lambda each: each.resident)
            self._hold(largest)
            yield largest
        elif available < self._pressure.floor and first.may_be_swapped:
            yield first

    @property
    def _enough(self) -> int:
        """With so much available, a held guest will get some work done before the next hold."""
        return 2 * self._pressure.floor

    def _hold_growing(self) -> None:
        for guest in self._guests:
            if guest.growth() >= MIN_GROWTH and guest.may_hold:
                self._hold(guest)

    def _hold(self, guest: Sleeper) -> None:
        self._held[guest] = None
        guest.hold()

    def _release_next(self, available: int) -> None:
        """If no more can be freed, guests get half of the floor too: one may yet finish."""
        if available >= (self._enough if self._falling_asleep else self._pressure.floor // 2):
            self._released_at = trio.current_time()
            for guest in list(self._held)[: 1 + max(0, available - self._enough) // ROOM_TO_RUN]:
                del self._held[guest]
                guest.release()

    def _claim_for_capture(self, size: int) -> bool:
        """Other workers count the claim before it is checked, so two cannot take the same room."""
        self._capturing += size
        if not size:
            return True
        self._publish()
        left = self._pressure.refresh().available - self._pressure.claims.capturing
        if not (has_room := left >= self._pressure.floor // 2):
            self._capturing -= size
            self._publish()
        return has_room

    def _publish(self) -> None:
        self._pressure.publish(Claims(self._asleep, self._capturing))
