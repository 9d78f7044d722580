"""Working sets: how they are recorded, and loaded ahead of readers."""

import sys

import pytest
import trio

from aenv.config import GIB, MIB
from aenv.storage.blocks import page_cache
from aenv.storage.layers import working_set
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.format import FRAME_BLOCKS, FRAME_SIZE
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.layer_store import LayerStore
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.stack import Stack
from aenv.storage.layers.working_set import WorkingSet, coalesce
from tests.storage.blocks.mounted import (
    CONTENT,
    commit_uncached,
    open_blocks,
    read,
    resident_blocks,
    until,
)
from tests.support.memory_store import MemoryStore

FRAMES = len(CONTENT) // FRAME_SIZE


def blocks(start, end):
    return CONTENT[start * BLOCK_SIZE : end * BLOCK_SIZE]


def test_a_working_set_keeps_each_block_once_in_the_order_of_first_use():
    first = WorkingSet()
    first.add([(50, 60), (60, 62), (0, 4), (48, 70)])
    second = first.copy()
    second.add([(2, 6)])
    assert first.runs() == [(50, 62), (0, 4), (48, 50), (62, 70)]
    assert second.runs() == [*first.runs(), (4, 6)]


def test_a_working_set_is_bounded_in_blocks_and_in_runs():
    large, scattered = WorkingSet(), WorkingSet()
    large.add([(0, 1 << 40), (1 << 41, 1 << 42)])
    for block in range(0, 4 * working_set.MAX_RUNS, 2):
        scattered.add([(block, block + 1)])
    assert large.runs() == [(0, working_set.MAX_BLOCKS)]
    assert len(scattered.runs()) == working_set.MAX_RUNS


def test_near_runs_are_loaded_together_at_the_place_of_the_first():
    runs = [(100, 101), (50, 60), (0, 2), (109, 110), (119, 120), (52, 54), (48, 50)]
    assert coalesce(runs) == [(100, 110), (48, 60), (0, 2), (119, 120)]


async def test_a_trace_has_only_what_was_touched_and_its_reader_sees_no_error(tmp_path, pins):
    record = await commit_uncached(tmp_path)
    script = """if True:
        import mmap, os, sys
        descriptor = os.open(sys.argv[1], os.O_RDONLY)
        ram = mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE)
        for block in 1000, 1012, 1002, 20:
            sys.stdout.buffer.write(ram[block * 4096 : (block + 1) * 4096])
        sys.stdout.buffer.write(os.pread(descriptor, 40 * 4096, 500 * 4096))
    """
    async with open_blocks(tmp_path) as server:
        stack = await (await server.client()).load(record, pins)
        traced = await stack.trace(pins)
        command = [sys.executable, "-c", script, traced.path]
        touched = (1000, 1001), (1012, 1013), (1002, 1003), (20, 21), (500, 540)
        result = await trio.run_process(command, capture_stdout=True)
        assert result.stdout == b"".join(blocks(*run) for run in touched)
        assert await traced.working_set() == ((1000, 1003), (1012, 1013), (20, 21), (500, 540))
        assert (await traced.fault(), await stack.working_set()) == (None, ())


@pytest.fixture
async def cold(tmp_path, nursery, pins):
    """A store, and a function to load its one stack on a node that has none of it."""
    store, disk = MemoryStore(), pins.add(CowDisk(Stack(len(CONTENT)), tmp_path))
    disk.write(0, CONTENT)
    writer = LayerStore(store, FrameCache(tmp_path / "writer", GIB), tmp_path, nursery)
    layer_ids = await writer.commit(disk.seal())

    async def load(cache_size):
        layers = LayerStore(store, FrameCache(tmp_path / "reader", cache_size), tmp_path, nursery)
        stack = await layers.load(len(CONTENT), layer_ids, pins)
        store.reads = 0
        return layers, stack

    return store, load


async def test_neighbours_come_in_one_request_which_readers_share(cold):
    store, load = cold
    layers, stack = await load(GIB)
    frames = [stack.layers[0].body.frame(number) for number in (41, 3, 40, 1, 2, 42, 60)]
    await layers.frames.load(frames[:-1])
    assert store.reads == 2
    async with trio.open_nursery() as nursery:
        nursery.start_soon(layers.frames.load, frames)
        nursery.start_soon(layers.frames.load, frames)
        nursery.start_soon(layers.frames.resolve, stack.parts(60 * FRAME_BLOCKS, 61 * FRAME_BLOCKS))
    assert store.reads == 3
    assert all(frame in layers.cache for frame in frames)


async def test_a_small_cache_gets_only_the_first_of_a_working_set(cold):
    layers, stack = await cold[1](2 * MIB)
    frames = [stack.layers[0].body.frame(number) for number in reversed(range(FRAMES))]
    await layers.frames.load(frames)
    assert frames[0] in layers.cache
    assert layers.frames.fetched_bytes <= MIB // 2


async def test_prefetched_pages_are_mapped_in_and_inherited(tmp_path, pins):
    record = await commit_uncached(tmp_path)
    async with open_blocks(tmp_path) as server:
        stack = await (await server.client()).load(record, pins)
        last = len(CONTENT) // BLOCK_SIZE
        bad = (9, 9), (30, 20), (-5, 2), (last - 1, 1 << 70), (last + 5, last + 9)
        await stack.prefetch(((1000, 1100), *bad, (1050, 1060)), map_in=True)
        expected = (1000, 1100), (0, 2), (last - 1, last)
        assert await stack.working_set() == expected

        async def is_mapped_in():
            return await resident_blocks(stack.path) == 103

        await until(is_mapped_in)
        assert await read(stack, 1000, 1100) == blocks(1000, 1100)
        assert await read(stack, 500, 503) == blocks(500, 503)
        with (tmp_path / "changes").open("wb") as changes:
            changes.seek(700 * BLOCK_SIZE)
            changes.write(b"x" * BLOCK_SIZE)
        extended = await stack.extend(tmp_path / "changes", pins)
        assert await extended.working_set() == (*expected, (500, 503), (700, 701))
        async with extended.attach(0) as disk:
            await read(disk, 7, 9)
            assert await disk.working_set() == ((7, 9),)


async def test_a_prefetch_that_fails_leaves_no_trace(tmp_path, pins):
    record = await commit_uncached(tmp_path)
    async with open_blocks(tmp_path) as server:
        client = await server.client()
        stack = await client.load(record, pins)
        (tmp_path / "store").rename(tmp_path / "away")
        runs = await client.call("prefetch", stack.path.name, [(0, 100)])
        await trio.to_thread.run_sync(page_cache.fill, stack.path, runs)
        assert await stack.working_set() == ()
        assert await stack.fault() is None
        (tmp_path / "away").rename(tmp_path / "store")
        assert await read(stack, 0, 100) == blocks(0, 100)
        assert await stack.fault() is None
