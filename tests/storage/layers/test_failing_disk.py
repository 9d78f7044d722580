"""Overlays and commits on real file systems that are full, read-only, or lose writes."""

import os
import random
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import trio

from aenv.config import MIB
from aenv.errors import Damaged, Unavailable
from aenv.storage.layers import disk_space, layer_store
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.layer_store import LayerStore
from aenv.storage.layers.overlay import LostWrite
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.stack import Layer, Stack
from aenv.storage.pins import Pins
from aenv.vm import linux
from tests.storage.blocks.mounted import until
from tests.support.memory_store import MemoryStore
from tests.support.mounts import remount

BLOCKS = 600
SIZE = BLOCKS * BLOCK_SIZE
CONTENT = random.Random(0).randbytes(SIZE)


@pytest.fixture
def tmpfs(mount_tmpfs):
    return mount_tmpfs("16m")


@pytest.fixture
def thin_disk(tmpfs, tmp_path):
    """An ext4 that promises more than its device has. It learns that only at write-back."""
    (folder := tmp_path / "thin").mkdir()
    mkfs = ["mkfs.ext4", "-q", "-b4096", "-O^has_journal", tmpfs / "image", "128m"]
    subprocess.run(mkfs, check=True, capture_output=True)
    subprocess.run(["mount", "-o", "loop,errors=continue", tmpfs / "image", folder], check=True)
    with (tmpfs / "filler").open("wb", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(MIB))
    yield folder
    linux.unmount(folder)


def read(disk):
    return b"".join(disk.parts(0, BLOCKS))


def open_layers(store, scratch, nursery):
    return LayerStore(store, FrameCache(scratch / "cache", 0), scratch, nursery)


async def stored(store, layer_ids, scratch, nursery):
    layers = open_layers(store, scratch, nursery)
    with Pins() as pins:
        stack = await layers.load(SIZE, layer_ids, pins)
        return b"".join(await layers.frames.resolve(stack.parts(0, BLOCKS)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [("size=64k", "No space"), ("nr_inodes=1", "No space"), ("ro", "Read-only")],
)
async def test_writes_wait_in_memory_and_commit_from_there(
    tmpfs, nursery, pins, monkeypatch, options, cause
):
    monkeypatch.setattr(layer_store, "MAX_SPOOL_IN_MEMORY", 1)
    remount(tmpfs, options)
    store, disk = MemoryStore(), pins.add(CowDisk(Stack(SIZE), tmpfs))
    for block in range(0, BLOCKS, 10):
        overlay = disk.write(block, CONTENT[block * BLOCK_SIZE : (block + 10) * BLOCK_SIZE])
    assert not await overlay.write_out()
    assert cause in overlay.error
    assert read(disk) == CONTENT
    pins.add(overlay)
    layer_ids = await open_layers(store, tmpfs, nursery).commit(disk.seal())
    assert await stored(store, layer_ids, tmpfs, nursery) == CONTENT

    remount(tmpfs, "rw,size=16m,nr_inodes=100")
    assert await overlay.write_out()
    assert (overlay.error, overlay.memory_size, overlay.read(0, BLOCKS)) == (None, 0, CONTENT)


@pytest.mark.parametrize("seed", range(3))
async def test_an_overlay_matches_its_model_as_room_comes_and_goes(tmpfs, nursery, pins, seed):
    rng, model = random.Random(seed), bytearray(SIZE)
    disk, written = pins.add(CowDisk(Stack(SIZE), tmpfs)), set()
    with (tmpfs / "filler").open("wb", buffering=0) as filler:
        for step in range(60):
            start = rng.randrange(BLOCKS)
            end = min(BLOCKS, start + rng.choice([1, 3, 40, 300]))
            content = rng.randbytes((end - start) * BLOCK_SIZE)
            model[start * BLOCK_SIZE : end * BLOCK_SIZE] = content
            overlay = disk.write(start, content, to_memory=rng.random() < 0.2)
            written.update(range(start, end))
            if step % 10 == 0:
                filler.truncate(0)
            elif step % 10 == 2:
                with suppress(OSError):
                    os.pwrite(filler.fileno(), bytes(16 * MIB), 0)
            if rng.random() < 0.5:
                nursery.start_soon(overlay.write_out)  # Later writes come while it syncs.
            if rng.random() < 0.5:
                await overlay.sync()
            assert read(disk) == model
    assert overlay.size == len(written) * BLOCK_SIZE
    await overlay.sync()


async def test_blocks_whose_write_back_fails_are_taken_back(thin_disk, tmpfs, pins):
    disk = pins.add(CowDisk(Stack(SIZE), thin_disk))
    overlay = disk.write(0, CONTENT)
    assert (overlay.error, overlay.memory_size) == (None, 0)
    await overlay.sync(drop_pages=True)
    assert overlay.error
    assert not await overlay.write_out()
    overlay.drop_pages()
    assert (overlay.memory_size, read(disk)) == (SIZE, CONTENT)

    (tmpfs / "filler").unlink()
    assert await overlay.write_out()
    overlay.drop_pages()
    assert (overlay.memory_size, read(disk)) == (0, CONTENT)


async def test_a_failed_write_back_refuses_starts_until_the_disk_recovers(
    thin_disk, tmpfs, pins, monkeypatch
):
    monkeypatch.setattr(disk_space, "SYNC_INTERVAL", 0.05)
    monkeypatch.setattr(disk_space, "MEASURE_INTERVAL", 0.05)
    space = disk_space.DiskSpace.of(thin_disk, FrameCache(thin_disk / "cache", 0))
    disk = pins.add(CowDisk(Stack(SIZE), thin_disk))
    space.record_write(disk.write(0, CONTENT), SIZE)

    async def has_in_memory(size):
        return space.budget.usage.in_memory == size

    async with trio.open_nursery() as running:
        running.start_soon(space.run)
        await until(partial(has_in_memory, SIZE))
        assert "takes no writes" in space.budget.shortage()
        (tmpfs / "filler").unlink()
        await until(partial(has_in_memory, 0))
        running.cancel_scope.cancel()
    disk.overlay.drop_pages()
    assert (space.budget.shortage(), read(disk)) == (None, CONTENT)


async def test_a_write_that_the_kernel_has_dropped_is_an_error_and_never_zeros(
    thin_disk, tmp_path, nursery, pins
):
    disk = pins.add(CowDisk(Stack(SIZE), thin_disk))
    overlay = disk.write(0, CONTENT)
    subprocess.run(["sync", "--file-system", thin_disk], check=False, capture_output=True)  # noqa: ASYNC221
    overlay.drop_pages()  # As memory pressure would, before the overlay's own sync.
    with pytest.raises(OSError, match=r"\[Errno 5\]"):
        read(disk)
    with pytest.raises((Damaged, Unavailable), match="cannot pack"):
        await open_layers(MemoryStore(), tmp_path, nursery).commit(disk.seal())


@pytest.mark.parametrize("returned", [bytes(BLOCK_SIZE), b"stale..." * 512], ids=["zeros", "stale"])
async def test_other_bytes_from_the_disk_are_an_error_until_the_block_is_rewritten(
    tmpfs, nursery, pins, returned
):
    store, disk = MemoryStore(), pins.add(CowDisk(Stack(SIZE), tmpfs))
    disk.write(0, b"stale..." * (SIZE // 8))
    overlay = disk.write(0, CONTENT)
    (descriptor,) = unnamed_files(tmpfs)
    os.pwrite(descriptor, returned, 300 * BLOCK_SIZE)
    with pytest.raises(LostWrite):
        read(disk)
    with pytest.raises(Damaged, match="lost a write"):
        await open_layers(store, tmpfs, nursery).commit(Stack(SIZE).push(Layer(overlay)))
    disk.write(300, CONTENT[300 * BLOCK_SIZE : 301 * BLOCK_SIZE])
    layer_ids = await open_layers(store, tmpfs, nursery).commit(disk.seal())
    assert await stored(store, layer_ids, tmpfs, nursery) == CONTENT


async def test_a_damaged_spool_never_reaches_the_store(tmpfs, nursery, pins, monkeypatch):
    monkeypatch.setattr(layer_store, "MAX_SPOOL_IN_MEMORY", 1)
    store, disk = MemoryStore(), pins.add(CowDisk(Stack(SIZE), tmpfs))
    layers = LayerStore(store, FrameCache(tmpfs / "cache", 16 * MIB), tmpfs, nursery)
    disk.write(0, CONTENT)
    before = unnamed_files(tmpfs)
    await layers.preview(stack := disk.seal())
    (spool,) = unnamed_files(tmpfs) - before
    os.pwrite(spool, bytes(BLOCK_SIZE), SIZE // 2)
    layer_ids = await layers.commit(stack)
    assert await stored(store, layer_ids, tmpfs / "other", nursery) == CONTENT


async def test_a_commit_to_the_same_disk_takes_only_the_room_that_it_had_claimed(
    tmpfs, nursery, pins
):
    spare, disk = [], pins.add(CowDisk(Stack(SIZE), tmpfs))

    class Store:
        async def put(self, key, chunks):
            with (tmpfs / "copy").open("wb", buffering=0) as file:
                for chunk in chunks:
                    spare.append(layers.space.refresh().spare)
                    file.write(chunk)

    layers = open_layers(Store(), tmpfs, nursery)
    layers.space.record_write(disk.write(0, CONTENT), SIZE)
    await layers.commit(disk.seal())
    assert len(spare) > 2
    assert max(spare) - min(spare) <= 2 * BLOCK_SIZE


def unnamed_files(folder):
    links = Path("/proc/self/fd").iterdir()
    return {int(x.name) for x in links if x.exists() and x.readlink().parent == folder}
