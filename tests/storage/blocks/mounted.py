"""A real block server and its mount, without the rest of a node."""

import os
import random
from contextlib import asynccontextmanager

import trio

from aenv.config import MIB, Config
from aenv.sandbox.block_server import BlockServer
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.layer_store import LayerStore
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.stack import Stack
from aenv.storage.pins import Pins
from aenv.storage.records import StackRecord
from aenv.storage.stores.directory import DirectoryStore
from aenv.tasks import first_error
from aenv.vm.isolation.child_processes import open_launcher

WAIT_TIMEOUT = 30
CONTENT = random.Random(0).randbytes(8 * MIB)


@asynccontextmanager
async def open_blocks(home, **settings):
    home.mkdir(exist_ok=True)
    (home / "store").mkdir(exist_ok=True)
    async with open_launcher() as launcher:
        server = BlockServer(launcher, Config(home=home, **settings), 0o444)
        with first_error():
            async with trio.open_nursery() as nursery:
                await nursery.start(server.run)
                yield server
                nursery.cancel_scope.cancel()


async def commit_uncached(home):
    """Commit CONTENT with another cache, so that the home has it only in its store."""
    store, cache = DirectoryStore(home / "store"), FrameCache(home / "other-cache", 0)
    async with trio.open_nursery() as nursery:
        with Pins(disk := CowDisk(Stack(len(CONTENT)), home)):
            disk.write(0, CONTENT)
            layer_ids = await LayerStore(store, cache, home, nursery).commit(disk.seal())
    return StackRecord(size=len(CONTENT), layers=layer_ids)


async def read(file, start, end):
    """Read blocks in a thread, like all that touches the mount, since that may wait."""

    def pread():
        with file.path.open("rb", buffering=0) as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            return os.pread(opened.fileno(), (end - start) * BLOCK_SIZE, start * BLOCK_SIZE)

    return await trio.to_thread.run_sync(pread, abandon_on_cancel=True)


async def resident_blocks(path):
    command = ["fincore", "--noheadings", "--output=PAGES", path]
    return int((await trio.run_process(command, capture_stdout=True)).stdout)


async def is_tmpfs(folder):
    """Whether the folder is in memory, where pages cannot be dropped."""
    kind = await trio.run_process(["stat", "-fc%T", folder], capture_stdout=True)
    return kind.stdout == b"tmpfs\n"


async def until(condition):
    with trio.fail_after(WAIT_TIMEOUT):
        while not await condition():  # noqa: ASYNC110
            await trio.sleep(0.05)
