"""The block server's files, through the kernel."""

import errno
import mmap
import os
import random
import signal
from pathlib import Path

import pytest
import trio

from aenv.config import MIB
from aenv.errors import Unavailable
from aenv.storage.blocks import page_cache
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.records import StackRecord
from tests.storage.blocks.mounted import (
    CONTENT,
    commit_and_forget,
    is_tmpfs,
    open_blocks,
    read,
    resident_blocks,
    until,
)

BLOCKS = len(CONTENT) // BLOCK_SIZE


def in_thread(call, *args):
    return trio.to_thread.run_sync(call, *args, abandon_on_cancel=True)


def scribble(path, model, rng, count):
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


def find_top(pid):
    descriptors = Path(f"/proc/{pid}/fd").iterdir()
    return next(each for each in descriptors if "/scratch/" in str(each.readlink()))


async def test_no_write_is_lost_while_pages_are_dropped(tmp_path, pins):
    record, rng, model = await commit_and_forget(tmp_path), random.Random(0), bytearray(CONTENT)

    async def keep_dropping(path):
        while True:
            await trio.to_thread.run_sync(page_cache.drop, path)

    async with open_blocks(tmp_path) as server:
        stack, sealed = await (await server.client()).load(record, pins), []
        async with stack.attach(0) as volume:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(keep_dropping, volume.path)
                for _ in range(3):
                    await in_thread(scribble, volume.path, model, rng, 40)
                    sealed.append((await volume.seal(pins), bytes(model)))
                nursery.cancel_scope.cancel()
            for file, content in [(stack, CONTENT), *sealed, (volume, model)]:
                assert await in_thread(file.path.read_bytes) == content
            for offset, length in (512, 1024), (3584, 2 * MIB), (len(model) - 512, BLOCK_SIZE):
                found = await in_thread(read_directly, volume.path, offset, length)
                assert found == model[offset : offset + length]


async def test_files_cannot_be_listed_made_or_reshaped(tmp_path, pins):
    async with open_blocks(tmp_path) as server:
        client = await server.client()
        stack = await client.load(StackRecord(size=MIB, layers=()), pins)
        async with stack.attach(1234) as volume:
            path = volume.path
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
    record = await commit_and_forget(tmp_path)

    async def fail_to_read(volume):
        with pytest.raises(OSError) as caught:
            await read(volume, 0, 1)
        assert caught.value.errno in (errno.EIO, errno.ECONNABORTED, errno.ENOTCONN)

    async with open_blocks(tmp_path) as server:
        client = await server.client()
        stack = await client.load(record, pins)
        async with stack.attach(0) as volume, trio.open_nursery() as nursery:
            (tmp_path / "store").rename(tmp_path / "away")
            nursery.start_soon(fail_to_read, volume)
            await until(volume.working_set)
            if end == "detach":
                await volume.detach()
            else:
                server.process.signal(signal.SIGKILL)
                await client.ended.wait()
                with pytest.raises(Unavailable):
                    await stack.working_set()
        empty = await (await server.client()).load(StackRecord(size=MIB, layers=()), pins)
        assert await read(empty, 0, 1) == bytes(BLOCK_SIZE)


async def test_memory_comes_back_from_volumes_but_not_from_stacks(tmp_path, pins):
    record, model = await commit_and_forget(tmp_path), bytearray(CONTENT)
    async with open_blocks(tmp_path) as server:
        client = await server.client()
        stack = await client.load(record, pins)
        async with stack.attach(0) as volume:
            assert await read(stack, 0, BLOCKS) == await read(volume, 0, BLOCKS) == CONTENT
            await in_thread(scribble, volume.path, model, random.Random(0), 10)
            top = find_top(server.process.pid)

            async def has_settled():
                decoded = (await client.statistics())["decoded_bytes"]
                if decoded or await resident_blocks(volume.path):
                    return False
                return await is_tmpfs(tmp_path) or not await resident_blocks(top)

            await until(has_settled)
            assert await resident_blocks(stack.path) > BLOCKS // 2  # The host may take a few.
            assert await read(volume, 0, BLOCKS) == model
