"""The block server's files, through the kernel."""

import errno
import mmap
import os
import random
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import trio

from aenv.config import MIB
from aenv.errors import Unavailable
from aenv.storage.blocks import page_cache
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.pins import Pins
from aenv.storage.records import StackRecord
from tests.storage.blocks.mounted import (
    CONTENT,
    commit_uncached,
    is_tmpfs,
    open_blocks,
    read,
    resident_blocks,
    until,
)

BLOCKS = len(CONTENT) // BLOCK_SIZE


def in_thread(call, *args):
    return trio.to_thread.run_sync(call, *args, abandon_on_cancel=True)


def write_randomly(path, model, rng, count):
    with path.open("r+b", buffering=0) as file:
        for _ in range(count):
            length = rng.choice([512, BLOCK_SIZE, 5 * BLOCK_SIZE, 300 * BLOCK_SIZE + 512])
            offset = rng.randrange(0, len(model) - length, 512)
            model[offset : offset + length] = content = rng.randbytes(length)
            os.pwrite(file.fileno(), content, offset)


def read_directly(path, offset, length):
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        buffer = mmap.mmap(-1, length)
        return buffer[: os.preadv(descriptor, [buffer], offset)]
    finally:
        os.close(descriptor)


def scratch_files(pid):
    found = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "/scratch/" in str(descriptor.readlink()):
                found.append(descriptor)
    return found


async def test_no_write_is_lost_while_pages_are_dropped(tmp_path, pins):
    record, rng, model = await commit_uncached(tmp_path), random.Random(0), bytearray(CONTENT)

    async def keep_dropping(path):
        while True:
            await trio.to_thread.run_sync(page_cache.drop, path)

    async with open_blocks(tmp_path) as server:
        stack, sealed = await (await server.client()).load(record, pins), []
        async with stack.attach(0) as disk:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(keep_dropping, disk.path)
                for _ in range(3):
                    await in_thread(write_randomly, disk.path, model, rng, 40)
                    sealed.append((await disk.seal(pins), bytes(model)))
                nursery.cancel_scope.cancel()
            for file, content in [(stack, CONTENT), *sealed, (disk, model)]:
                assert await in_thread(file.path.read_bytes) == content
            for offset, length in (512, 1024), (3584, 2 * MIB), (len(model) - 512, BLOCK_SIZE):
                found = await in_thread(read_directly, disk.path, offset, length)
                assert found == model[offset : offset + length]


async def test_files_cannot_be_listed_made_or_reshaped(tmp_path, pins):
    async with open_blocks(tmp_path) as server:
        client = await server.client()
        stack = await client.load(StackRecord(size=MIB, layers=()), pins)
        async with stack.attach(1234) as disk:
            path = disk.path
            for refused in [
                lambda: list(client.mount.iterdir()),
                lambda: (client.mount / "new").touch(),
                lambda: (client.mount / "\udcff").stat(),
                lambda: path.open("wb"),
                lambda: os.truncate(path, 2 * MIB),
                lambda: path.chmod(0o666),
                lambda: os.chown(path, 1, 1),
                path.unlink,
            ]:
                with pytest.raises(OSError):
                    await in_thread(refused)
            status = await in_thread(path.stat)
            assert (status.st_uid, status.st_mode, status.st_size) == (1234, 0o100600, MIB)
            assert (await in_thread(os.statvfs, path)).f_bsize == BLOCK_SIZE
        assert not await in_thread(path.exists)


@pytest.mark.parametrize("end", ["detach", "kill"])
async def test_a_read_that_waits_for_the_store_ends_with_its_file(tmp_path, end, pins):
    record = await commit_uncached(tmp_path)

    async def fail_to_read(disk):
        with pytest.raises(OSError) as caught:
            await read(disk, 0, 1)
        assert caught.value.errno in (errno.EIO, errno.ECONNABORTED, errno.ENOTCONN)

    async with open_blocks(tmp_path) as server:
        client = await server.client()
        stack = await client.load(record, pins)
        async with stack.attach(0) as disk, trio.open_nursery() as nursery:
            (tmp_path / "store").rename(tmp_path / "away")
            nursery.start_soon(fail_to_read, disk)
            await until(disk.working_set)
            if end == "detach":
                await disk.detach()
            else:
                server.process.signal(signal.SIGKILL)
                await client.ended.wait()
                with pytest.raises(Unavailable):
                    await stack.working_set()
        empty = await (await server.client()).load(StackRecord(size=MIB, layers=()), pins)
        assert await read(empty, 0, 1) == bytes(BLOCK_SIZE)


async def test_a_page_that_cannot_be_read_is_reported_under_its_reader(tmp_path, pins):
    record = await commit_uncached(tmp_path)
    async with open_blocks(tmp_path) as server:
        client, failed = await server.client(), []
        stack = await client.load(record, pins)
        (layer,) = (tmp_path / "store/layers").iterdir()
        layer.write_bytes(layer.read_bytes().replace(CONTENT[4 * MIB :][:64], bytes(64)))
        client.on_failed_page = {1234: failed.append, 0: lambda name: failed.append("root")}

        async def read_as_user(block):
            command = ["dd", f"if={stack.path}", f"bs={BLOCK_SIZE}", f"skip={block}", "count=1"]
            done = await trio.run_process(command, user=1234, capture_stdout=True, check=False)
            await client.statistics()  # Its reply follows any report.
            return done.stdout

        before = 4 * MIB // BLOCK_SIZE - 1  # The kernel reads ahead, into the damaged frame.
        assert await read_as_user(before) == CONTENT[4 * MIB - BLOCK_SIZE : 4 * MIB]
        assert failed == []
        assert await read_as_user(before + 1) == b""
        assert set(failed) == {stack.path.name}
        assert layer.name in await stack.fault()


async def test_memory_comes_back_from_cow_disks_but_not_from_stacks(tmp_path, pins):
    record, model = await commit_uncached(tmp_path), bytearray(CONTENT)
    async with open_blocks(tmp_path) as server:
        client = await server.client()
        stack = await client.load(record, pins)
        async with stack.attach(0) as disk:
            assert await read(stack, 0, BLOCKS) == await read(disk, 0, BLOCKS) == CONTENT
            await in_thread(write_randomly, disk.path, model, random.Random(0), 10)
            (overlay,) = scratch_files(server.process.pid)

            async def has_settled():
                decoded = (await client.statistics())["decoded_bytes"]
                if decoded or await resident_blocks(disk.path):
                    return False
                return await is_tmpfs(tmp_path) or not await resident_blocks(overlay)

            await until(has_settled)
            assert await resident_blocks(stack.path) > BLOCKS // 2  # The host may take a few.
            assert await read(disk, 0, BLOCKS) == model


async def test_a_release_closes_descriptors_and_drops_layers(tmp_path):
    record = await commit_uncached(tmp_path)
    async with open_blocks(tmp_path) as server:
        client = await server.client()
        with Pins() as pins:
            stack = await client.load(record, pins)
            async with stack.attach(0) as disk:
                for _ in range(2):
                    await in_thread(
                        write_randomly, disk.path, bytearray(CONTENT), random.Random(0), 5
                    )
                    sealed = await disk.seal(pins)
                    assert await sealed.preview()
            assert len(await client.held_layers()) == 3
            assert len(scratch_files(server.process.pid)) == 2
            await sealed.prefetch([(0, BLOCKS)], map_in=True)

        async def holds_nothing():
            return not (await client.held_layers() or scratch_files(server.process.pid))

        await until(holds_nothing)
        assert not client.ended.is_set()
