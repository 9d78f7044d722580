"""Who gives way as the disk fills, in virtual time and on a disk of any size."""

from functools import partial
from unittest.mock import Mock

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from aenv.config import GIB, MIB
from aenv.storage.blocks import stalls
from aenv.storage.blocks.files import Files
from aenv.storage.blocks.memory_reclaimer import RECLAIM_INTERVAL, Reclaimer
from aenv.storage.blocks.stalls import MIN_ALLOWANCE, Stalls
from aenv.storage.layers import disk_space
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.disk_budget import Capacity, DiskBudget, Usage
from aenv.storage.layers.disk_space import DiskSpace
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.stack import Stack
from aenv.vm import linux

TIB = 1024 * GIB
STEP = MIB // 4


class Host:
    """Real overlays and a real cache, on a disk whose size is pretended."""

    def __init__(self, folder, total=160 * MIB, others=80 * MIB):
        self.total, self.others, self.folder = total, others, folder
        self.files, self.cache = Files(), FrameCache(folder / "cache", GIB)
        self.space = DiskSpace(self.cache, self.measure)
        self.stalls, self.stopped = Stalls(self.files, self.space), set()

    def measure(self):
        overlays = [x for file in self.files.by_name.values() for x in file.content.uncommitted]
        used = self.others + self.cache.used + sum(x.size - x.memory_size for x in overlays)
        return Capacity(self.total, max(0, self.total - used))

    def attach(self):
        return self.files.add(CowDisk(Stack(GIB), self.folder), owner=0, mode=0)

    async def write(self, file, limit):
        """Append until it must stall, and return how much that was."""
        for written in range(0, limit, STEP):
            if file.name in self.stopped or self.stalls.is_ahead_of_node(file.name):
                return written
            end = file.content.overlay.runs.end if file.content.overlay else 0
            await self.stalls.write(file.name, file.content, [(end, b"x" * STEP)])
        return limit

    async def exchange(self):
        self.stopped = await self.stalls.exchange(self.stopped)
        return self.stopped


@pytest.fixture
async def host(tmp_path, monkeypatch):
    async def run_at_once(function):
        await trio.lowlevel.checkpoint()
        return function()

    # The clock would jump while a thread works.
    monkeypatch.setattr(trio.to_thread, "run_sync", lambda *call, **_: run_at_once(partial(*call)))
    linux.mount_tmpfs(tmp_path, "size=200m")
    host = Host(tmp_path)
    yield host
    for name in list(host.files.by_name):
        host.files.remove(name)
    linux.unmount(tmp_path)


@pytest.mark.parametrize(
    ("total", "guest_memory", "reserve", "margin"),
    [
        (180 * MIB, GIB, 18 * MIB, 9 * MIB),
        (100 * GIB, 0, GIB, GIB),
        (4 * TIB, 300 * GIB, 301 * GIB, GIB),
    ],
)
def test_the_defaults_follow_the_disk_and_the_guests(total, guest_memory, reserve, margin):
    def shortage(free, **usage):
        return DiskBudget(Capacity(total, free), Usage(**usage), reserve).shortage()

    assert Capacity(total, 0).reserve(None, guest_memory) == reserve
    assert Capacity(total, 0).reserve(0, guest_memory) == 0
    assert shortage(reserve + margin) is None
    assert "disk_reserve" in shortage(reserve + margin - 1)
    assert shortage(0, cache_bytes=reserve + margin) is None
    assert shortage(reserve + margin, to_copy=1)
    assert "Input/output error" in shortage(total, error="Input/output error")


def test_the_cache_gives_up_inodes_before_starts_are_refused():
    def budget(free_inodes, files):
        usage = Usage(cache_bytes=files * MIB, cache_files=files)
        return DiskBudget(Capacity(TIB, TIB, 10_000, free_inodes), usage, GIB)

    assert (budget(500, 3000).cache_limit(), budget(500, 3000).shortage()) == (1500 * MIB, None)
    assert budget(500, 0).cache_limit() == 0
    assert "inodes" in budget(500, 0).shortage()


async def test_the_filler_stalls_first_and_with_room_for_its_commit(host, autojump_clock):
    filler, neighbour = host.attach(), host.attach()
    written = await host.write(filler, 100 * MIB)
    assert await host.exchange() == {filler.name}
    budget = host.space.budget
    assert budget.shortage()
    assert budget.capacity.free >= budget.reserve + written > 40 * MIB
    assert await host.write(neighbour, MIN_ALLOWANCE + STEP) == MIN_ALLOWANCE + STEP
    assert await host.write(neighbour, 100 * MIB) < 8 * MIB
    assert await host.exchange() == {filler.name, neighbour.name}

    host.files.remove(filler.name)
    assert await host.exchange() == set()
    assert await host.write(neighbour, 8 * MIB) == 8 * MIB


@pytest.mark.parametrize(("free", "limit"), [(2, 0), (2.5, 0.5), (3, 1), (4, 1), (10, 7)])
def test_the_cache_has_room_whenever_starts_do(free, limit):
    assert DiskBudget(Capacity(250 * GIB, free * GIB), Usage(), GIB).cache_limit() == limit * GIB


async def test_with_the_store_elsewhere_a_guest_may_fill_all_that_is_spare(host):
    host.space.holds_store = False
    assert 56 * MIB <= await host.write(host.attach(), 100 * MIB) <= 60 * MIB


async def test_there_is_no_allowance_once_too_much_is_in_memory(host, monkeypatch):
    monkeypatch.setattr(stalls, "MAX_IN_MEMORY", MIN_ALLOWANCE)
    host.others = host.total
    host.space.refresh()
    written = [await host.write(host.attach(), 100 * MIB) for _ in range(3)]
    assert written == [MIN_ALLOWANCE + STEP, STEP, STEP]


async def test_unsynced_writes_are_bounded(host, nursery, monkeypatch, autojump_clock):
    monkeypatch.setattr(disk_space, "SYNC_SIZE", MIB)
    monkeypatch.setattr(disk_space, "MAX_UNSYNCED", 2 * MIB)
    file = host.attach()
    await host.write(file, 3 * MIB)
    assert host.stalls.must_wait(file.name, file.content)
    await host.stalls.wait(file.name, file.content)
    await host.write(file, 2 * MIB)
    assert not host.stalls.must_wait(file.name, file.content)
    nursery.start_soon(host.space.run)
    await trio.sleep(1)
    assert file.content.overlay.unsynced_size == 0


async def test_a_slow_sync_does_not_hold_up_the_reclaimer(host, nursery, autojump_clock):
    frames, file = Mock(), host.attach()
    await host.write(file, STEP)

    async def sync(drop_pages):
        await trio.sleep_forever()

    file.content.overlay.sync = sync
    reclaimer = Reclaimer(host.files, frames)
    reclaimer.record_write(file)
    nursery.start_soon(reclaimer.run)
    await trio.sleep(10.5 * RECLAIM_INTERVAL)
    assert frames.evict_decoded.call_count == 10


async def test_the_cache_goes_before_any_guest_stalls(host, nursery, autojump_clock):
    for number in range(100):
        host.cache.put(bytes([number]) * 32, bytes(MIB))
    assert host.cache.used == 48 * MIB  # What is free, less the reserve and two margins.
    nursery.start_soon(host.space.run)
    file = host.attach()
    while await host.write(file, 4 * MIB) == 4 * MIB:  # noqa: ASYNC110
        await trio.sleep(1)
    assert (host.cache.used, list((host.folder / "cache").iterdir())) == (0, [])
    assert file.content.overlay.size >= 28 * MIB


async def test_the_node_hears_nothing_while_idle_and_at_once_of_a_cache_that_has_gone(
    host, nursery, autojump_clock
):
    host.cache.put(bytes(32), bytes(MIB))
    nursery.start_soon(host.space.run)
    await host.exchange()
    with trio.move_on_after(60.25) as idle:
        await host.exchange()
    assert idle.cancelled_caught
    host.others = host.total
    with trio.fail_after(disk_space.MEASURE_INTERVAL):
        await host.exchange()
    assert host.space.budget.usage.cache_bytes == 0


async def test_on_a_disk_that_others_fill_memory_is_bounded_and_comes_back(
    host, nursery, autojump_clock
):
    nursery.start_soon(host.space.run)
    heavy, light = host.attach(), host.attach()
    host.others = host.total
    await trio.sleep(1)
    assert await host.write(heavy, 100 * MIB) == MIN_ALLOWANCE + STEP
    for _ in range(1000):
        await host.stalls.write(light.name, light.content, [(0, b"y" * BLOCK_SIZE)])
    await trio.sleep(60)
    assert await host.exchange() == {heavy.name}
    assert host.space.budget.usage.in_memory == MIN_ALLOWANCE + STEP + BLOCK_SIZE

    host.others = 0
    with trio.fail_after(600):
        while await host.exchange() or host.space.budget.usage.in_memory:
            pass
    assert light.content.parts(0, 1) == [b"y" * BLOCK_SIZE]


async def test_a_stalled_disks_replies_wait_only_until_the_node_has_acted(
    host, nursery, autojump_clock
):
    file, replied = host.attach(), trio.Event()
    await host.write(file, 100 * MIB)

    async def reply():
        await host.stalls.wait_for_node(file.name)
        replied.set()

    nursery.start_soon(reply)
    await host.exchange()
    await wait_all_tasks_blocked()
    assert not replied.is_set()
    await host.exchange()
    assert replied.is_set()
