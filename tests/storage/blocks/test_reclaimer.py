import math

import trio

from aenv.config import MIB
from aenv.storage.blocks.files import Files
from aenv.storage.blocks.memory_reclaimer import Reclaimer
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.frame_reader import FrameReader
from aenv.storage.layers.stack import Stack
from tests.support.memory_store import MemoryStore


async def test_only_used_disks_go_stale_and_then_it_sleeps(tmp_path, nursery, autojump_clock):
    files, stack = Files(), Stack(MIB)
    reclaimer = Reclaimer(files, FrameReader(MemoryStore(), FrameCache(tmp_path, MIB), nursery))
    nursery.start_soon(reclaimer.run)
    used, written, waiting, released, _ = (
        files.add(CowDisk(stack, tmp_path), owner=0, mode=0) for _ in range(5)
    )
    for file in used, waiting, released, files.add(stack, owner=0, mode=0):
        reclaimer.record_read(file)
    reclaimer.record_write(written)
    waiting.reads[trio.CancelScope()] = 0
    files.remove(released.name)
    assert set(await reclaimer.take_stale()) == {used.name, written.name}
    waiting.reads.clear()
    assert await reclaimer.take_stale() == [waiting.name]

    autojump_clock.autojump_threshold = 0.05  # Its threads take real time.
    await trio.sleep(60)
    assert trio.lowlevel.current_statistics().seconds_to_next_deadline == math.inf
