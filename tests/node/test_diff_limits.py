"""What a node keeps for its diffs, how many it makes at once, and what their readers may do."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import trio
import trio.testing

from aenv.node.diffs import disk_cache
from aenv.node.diffs.disk_cache import KEEP_FOR, DiskCache, Segment, WholeDisk
from aenv.sandbox.team_slots import Slots
from aenv.storage.pins import Pinnable, Pins


def add_disk(cache, name, released, *shared, index_size=0):
    stack = Pinnable()
    stack.client = SimpleNamespace(ended=trio.Event())
    with Pins(disk := WholeDisk("team", stack), segment := Segment()):
        stack.on_release(lambda: released.append(name))
        os.truncate(segment.descriptor, index_size)
        disk.set_index(*shared, segment)
        return cache.put(name, disk)


def is_kept(cache, name):
    with Pins() as pins:
        return cache.get(name, pins) is not None


async def test_a_disk_is_released_some_time_after_its_last_use(nursery, autojump_clock):
    cache, released = DiskCache(nursery), []
    for name in "used", "unused":
        add_disk(cache, name, released)
    await trio.sleep(KEEP_FOR - 1)
    assert is_kept(cache, "used")
    await trio.sleep(2)
    assert released == ["unused"]
    await trio.sleep(KEEP_FOR)
    assert released == ["unused", "used"]


async def test_the_cache_is_bounded_and_counts_a_shared_segment_once(nursery, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_INDEX_SIZE", 100)
    monkeypatch.setattr(disk_cache, "MAX_DISKS", 3)
    cache, released = DiskCache(nursery), []
    shared = add_disk(cache, "a", released, index_size=90).index
    for name in "bcd":
        add_disk(cache, name, released, *shared, index_size=1)
    assert released == ["a"]
    last = add_disk(cache, "e", released, index_size=20)
    assert released == ["a", "b", "c", "d"]
    assert (cache.indexed("team"), cache.indexed("another")) == ([last], [])

    last.stack.client.ended.set()  # Its block server has taken it along.
    assert not is_kept(cache, "e")
    assert cache.indexed("team") == []


async def test_one_team_cannot_take_all_slots(nursery):
    slots, holders = Slots(4), []

    async def hold(team):
        async with slots.hold(team):
            holders.append(team)
            await trio.sleep_forever()

    for team in "aaaaabbbc":
        nursery.start_soon(hold, team)
        await trio.testing.wait_all_tasks_blocked()
    assert holders == [*"aabb"]


CONFINED = """
import os, socket
from aenv.vm.isolation.confinement import confine_self
confine_self(memory=1 << 28, cpu_seconds=1)
for attempt in lambda: open("/dev/null"), socket.socketpair, os.fork, lambda: bytes(1 << 28):
    try:
        attempt()
    except (PermissionError, MemoryError) as error:
        print(type(error).__name__, flush=True)
while True:
    pass
"""


def test_a_confined_process_can_only_compute_and_not_for_ever():
    done = subprocess.run([sys.executable, "-c", CONFINED], capture_output=True, text=True)
    assert done.stdout.split() == [*["PermissionError"] * 3, "MemoryError"], done.stderr
    assert done.returncode == -signal.SIGXCPU
