"""A stack read through its layers' own files is the same stack."""

import random
from array import array

import pytest

from aenv.config import MIB
from aenv.storage.layers import layout
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.layer_store import LayerStore
from aenv.storage.layers.layout import Layout, plan_layout
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.stack import Stack
from tests.support.memory_store import MemoryStore

BLOCKS = 700


@pytest.mark.parametrize("max_extents", [4096, 20])
@pytest.mark.parametrize("seed", range(3))
async def test_every_block_is_found_through_commits_and_merges(
    tmp_path, nursery, pins, monkeypatch, seed, max_extents
):
    monkeypatch.setattr(layout, "MAX_EXTENTS", max_extents)
    rng, model = random.Random(seed), bytearray(BLOCKS * BLOCK_SIZE)
    layers = LayerStore(MemoryStore(), FrameCache(tmp_path / "cache", 64 * MIB), tmp_path, nursery)
    disk = pins.add(CowDisk(Stack(len(model)), tmp_path))
    for _ in range(24):
        for _ in range(5):
            start = rng.randrange(BLOCKS - 40)
            content = rng.choice([bytes, rng.randbytes])(rng.choice([1, 2, 40]) * BLOCK_SIZE)
            disk.write(start, content)
            model[start * BLOCK_SIZE : start * BLOCK_SIZE + len(content)] = content
        stack = pins.add(disk.seal())
        if rng.random() < 0.6:
            await layers.commit(stack)
        upper, extents = plan_layout(stack)
        assert len(extents) // 16 <= max_extents
        files = [stack, Stack(stack.size).push(stack.layers[0]), *upper]
        found, numbers = [], array("I", extents)
        for start, end, file, place in zip(*[iter(numbers)] * 4, strict=True):
            found += await layers.frames.resolve(files[file].parts(place, place + end - start))
        assert b"".join(found) == model
        assert (0 in numbers[2::4]) <= (max_extents == 20)


def test_runs_of_a_stack_are_translated_to_its_files():
    extents = array("I", [0, 10, 1, 0, 10, 14, 2, 3, 14, 99, 1, 14]).tobytes()
    found = Layout(["all", "lowest", "upper"], extents).locate([(12, 20), (5, 11)])
    assert found == {"upper": [(5, 7), (3, 4)], "lowest": [(14, 20), (5, 10)]}
