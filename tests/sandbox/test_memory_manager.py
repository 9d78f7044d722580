"""Who sleeps, who is held and who may start, on a simulated host in virtual time."""

from functools import partial

import pytest
import trio

from aenv.config import GIB, MIB
from aenv.errors import Busy, Unavailable
from aenv.sandbox.memory_manager import MemoryManager
from aenv.sandbox.memory_pressure import MemoryPressure, Reading
from aenv.sandbox.pager import MemoryUse
from aenv.tasks import gather
from aenv.vm.drivers.base import Resident

TOTAL, RESERVE = 10 * GIB, GIB
DISK_RATE, STEP = 500 * MIB, 0.01


class Guest:
    """It stands for its own VMM, process and pager too."""

    template_file, is_runnable = None, False

    def __init__(self, host, size):
        self.host, self.anonymous, self.asleep_bytes, self.cpu_seconds = host, size, 0, 0
        self.vm = self.process = self.pager = self
        self.attempts, self.ended = [], trio.Event()
        host.guests.append(self)
        self.sleeper = host.manager.add(self, lambda: None)

    resident = property(lambda self: Resident(self.anonymous, 0))
    disk_bytes = property(lambda self: self.asleep_bytes)
    use = property(lambda self: MemoryUse(self.anonymous, 0, self.asleep_bytes))

    async def waits_for_reads(self):
        return False

    async def measure(self):
        pass

    async def page_out(self, disk):
        self.attempts.append(trio.current_time())
        self.host.events.append(self)
        if self.host.is_disk_full:
            raise Busy("the disk is full")
        while part := min(self.anonymous, 32 * MIB):
            await trio.sleep(part / DISK_RATE)
            self.anonymous, self.asleep_bytes = self.anonymous - part, self.asleep_bytes + part
        return self.asleep_bytes

    async def work(self, seconds, cpus=1, growth=0):
        """`growth` is the bytes that it takes in all, first those that are asleep."""
        for _ in range(steps := round(seconds / STEP)):
            await trio.sleep(STEP)
            while self.sleeper.held_since is not None:  # noqa: ASYNC110
                await trio.sleep(STEP)
            self.cpu_seconds += STEP * cpus
            self.anonymous += growth // steps
            self.asleep_bytes = max(0, self.asleep_bytes - growth // steps)
            self.host.least = min(self.host.least, self.host.available)


class Host(MemoryPressure):
    def __init__(self, nursery, sleep_after):
        self.guests, self.events, self.others, self.least = [], [], 0, TOTAL
        self.is_disk_full = False
        super().__init__(RESERVE, 16 * MIB)
        self.manager = MemoryManager(sleep_after, self, None, lambda: self.events.append("spares"))
        nursery.start_soon(self.manager.run)

    @property
    def available(self):
        return TOTAL - self.others - sum(guest.anonymous for guest in self.guests)

    def _read(self):
        return Reading(TOTAL, self.available, 0, self.available, 0)


@pytest.fixture
def start_host(nursery, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    return lambda sleep_after=10: Host(nursery, sleep_after)


async def test_only_a_guest_that_has_been_idle_for_long_enough_sleeps(
    autojump_clock, start_host, nursery
):
    host = start_host()
    idle, busy, slow, starved, ticking, asked = (Guest(host, 100 * MIB) for _ in range(6))
    starved.is_runnable = True
    nursery.start_soon(busy.work, 100)
    nursery.start_soon(slow.work, 100, 0.2)
    for _ in range(20):
        asked.sleeper.touch()
        await ticking.work(0.2)
        await trio.sleep(4.8)
    assert [guest for guest in host.guests if guest.attempts] == [idle, ticking]
    assert 10 <= idle.attempts[0] <= 11
    assert (ticking.sleeper.sleeps, ticking.sleeper.wakes) == (1, 0)
    statistics = host.manager.statistics()
    assert (statistics.sleeping, statistics.asleep_memory) == (2, 200 * MIB)


async def test_a_guest_that_wakes_often_soon_stays_awake_until_its_waits_grow(
    autojump_clock, start_host
):
    guest = Guest(start_host(), 100 * MIB)
    for _ in range(30):
        await trio.sleep(13)
        await guest.work(2)
    assert len(guest.attempts) == 1
    for _ in range(5):
        await trio.sleep(60)
        await guest.work(2)
    assert (guest.sleeper.sleeps, guest.sleeper.wakes, guest.sleeper.idleness.patience) == (6, 6, 1)


async def test_a_request_or_a_capture_interrupts_the_move_to_disk(autojump_clock, start_host):
    host = start_host()
    asked, captured = Guest(host, 2 * GIB), Guest(host, 2 * GIB)
    await trio.sleep(12)
    asked.sleeper.touch()
    async with captured.sleeper.kept_awake():
        left = asked.anonymous, captured.anonymous
        await trio.sleep(15)
        assert left == (asked.anonymous, captured.anonymous) > (0, 0)
        await trio.sleep(100)
        assert len(captured.attempts) == 1


async def test_a_failure_is_tried_again_ever_more_rarely(autojump_clock, start_host):
    guest = Guest(host := start_host(), GIB)
    host.is_disk_full = True
    await trio.sleep(600)
    assert (len(guest.attempts), guest.sleeper.is_asleep) == (5, False)
    host.is_disk_full = False
    await trio.sleep(700)
    assert guest.sleeper.is_asleep


async def test_sleep_can_be_turned_off(autojump_clock, start_host):
    guest = Guest(host := start_host(0), 9 * GIB)
    await trio.sleep(1000)
    assert (guest.attempts, bool(host.shortage())) == ([], True)


async def test_spares_go_first_then_the_longest_idle_and_no_start_is_refused(
    autojump_clock, start_host
):
    host = start_host(3600)
    guests = [Guest(host, 400 * MIB) for _ in range(10)]
    for guest in (order := guests[3:] + guests[:3]):
        guest.sleeper.touch()
        await trio.sleep(2)
    while host.others < 6 * GIB:
        host.others += 50 * MIB
        await trio.sleep(1)
        assert host.shortage() is None
    slept = sorted((x for x in order if x.attempts), key=lambda guest: guest.attempts[0])
    assert host.events[0] == "spares"
    assert slept == order[: len(slept)]
    assert 3 < len(slept) < 10


async def test_starts_leave_room_for_wakes(autojump_clock, start_host):
    Guest(host := start_host(), 5 * GIB)
    await trio.sleep(30)
    host.others = TOTAL - RESERVE - 400 * MIB
    await trio.sleep(1)
    assert "512 MiB for sleeping guests" in host.shortage()


async def test_guests_that_all_wake_and_grow_take_turns_and_all_finish(autojump_clock, start_host):
    host, guests = start_host(), []
    for _ in range(8):
        guests.append(Guest(host, 3 * GIB))
        await trio.sleep(20)
    with trio.fail_after(600):
        async with trio.open_nursery() as nursery:
            for guest in guests:
                nursery.start_soon(guest.work, 3, 1, 3 * GIB)
    assert 0 < host.least < host.floor
    assert host.manager.statistics().held == 0


async def test_a_guest_that_spins_does_not_keep_a_held_one_waiting(
    autojump_clock, start_host, nursery
):
    spinning, growing = Guest(host := start_host(), 8 * GIB), Guest(host, 0)
    nursery.start_soon(spinning.work, 1000)
    with trio.fail_after(60):
        await growing.work(4, 1, 4 * GIB)
    assert host.least > 0


async def test_without_a_disk_a_guest_that_grows_waits_for_memory(
    autojump_clock, start_host, nursery
):
    guest = Guest(host := start_host(), 0)
    host.is_disk_full, host.others = True, 5 * GIB
    nursery.start_soon(guest.work, 8, 1, 8 * GIB)
    await trio.sleep(120)
    assert host.least > 0
    assert len(guest.attempts) < 30
    host.others = 0
    await trio.sleep(10)
    assert guest.anonymous > 7.9 * GIB


async def test_a_capture_waits_for_room_which_idle_guests_make(autojump_clock, start_host):
    idle = Guest(host := start_host(3600), 7 * GIB)
    async with host.manager.room_for_capture(4 * GIB, Guest(host, 0).sleeper):
        assert 4 * GIB < host.available < TOTAL
        assert host.claims.capturing == 4 * GIB
    assert (len(idle.attempts), host.claims.capturing) == (1, 0)
    with pytest.raises(Unavailable, match="a capture needs 10240 MiB"):
        async with host.manager.room_for_capture(TOTAL, idle.sleeper):
            pass


async def test_a_busy_guest_makes_room_for_its_own_capture(autojump_clock, start_host, nursery):
    busy = Guest(host := start_host(), 7 * GIB)
    nursery.start_soon(busy.work, 1000)
    with trio.fail_after(20):
        async with host.manager.room_for_capture(7 * GIB, busy.sleeper), busy.sleeper.kept_awake():
            assert (host.available > 7 * GIB, busy.sleeper.held_since) == (True, None)


@pytest.mark.parametrize("left_mib", range(700, 940, 30))
async def test_guests_that_grow_slowly_are_held_too(autojump_clock, start_host, nursery, left_mib):
    host = start_host(0)
    host.others = TOTAL - left_mib * MIB
    for _ in range(8):
        nursery.start_soon(Guest(host, 0).work, 10, 1, 300 * MIB)
    await trio.sleep(10)
    assert host.least > host.floor / 4


async def test_a_guest_that_needs_little_finishes_under_the_floor(autojump_clock, start_host):
    host = start_host()
    host.others = TOTAL - host.floor + 50 * MIB
    with trio.fail_after(30):
        await Guest(host, 0).work(1, 1, 100 * MIB)


async def test_on_a_full_disk_guests_that_do_not_grow_go_on(autojump_clock, start_host, nursery):
    host = start_host()
    steady = [Guest(host, 3 * GIB) for _ in range(3)]
    host.is_disk_full = True
    nursery.start_soon(Guest(host, 0).work, 2, 1, 2 * GIB)
    with trio.fail_after(31):
        await gather(partial(guest.work, 30) for guest in steady)
