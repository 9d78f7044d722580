"""How long a page fault takes while the block server works for another guest.

Run as a program, it is the probe. That is a process of its own, as a VMM is.
"""

import mmap
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from aenv.bench.context import BenchContext
from aenv.bench.noise import fill, half_random
from aenv.bench.probes import probing, report
from aenv.bench.rows import Row, Series
from aenv.config import MIB
from aenv.storage.blocks.client import BlockClient, StackFile
from aenv.storage.layers.format import FRAME_SIZE
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.layer_store import LayerStore
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.sparse_file import SparseFile
from aenv.storage.layers.stack import Layer, Stack
from aenv.storage.pins import Pins
from aenv.storage.records import StackRecord
from aenv.storage.stores.directory import DirectoryStore

# Twice what the block server keeps decoded, so that most faults have to decode their frame.
RAM_SIZE = 256 * MIB
CAPTURED_RAM, CAPTURED_DISK, FETCHED = 256 * MIB, 64 * MIB, 256 * MIB
INTERVAL_MS = 2
QUIET_TIME = 1.5


async def faults(bench: BenchContext) -> list[Row]:
    blocks, home = await bench.host.blocks.client(), bench.host.blocks.home
    quiet, captured, fetching = Series("quiet node"), Series("aenv"), Series("aenv")
    with Pins() as pins, tempfile.NamedTemporaryFile(dir=home) as file:
        await trio.to_thread.run_sync(fill, image := Path(file.name), RAM_SIZE)
        ram = await blocks.import_image(image, pins)
        await ram.commit()
        for _ in range(bench.rounds):
            async with _probe(ram, quiet):
                await trio.sleep(QUIET_TIME)
            await _during_capture(blocks, home, ram, captured)
            await _during_fetch(blocks, home, ram, fetching)
    title = "p99 of a cached page fault while another guest"
    return [
        Row(f"{title} is captured", "ms", captured, quiet, at_most=2),
        Row(f"{title} fetches", "ms", fetching, quiet, at_most=2),
    ]


async def _during_capture(blocks: BlockClient, home: Path, ram: StackFile, p99: Series) -> None:
    """Do the block server's part of a capture: flush and seal a disk, add RAM, commit both."""
    with Pins() as pins, tempfile.NamedTemporaryFile(dir=home) as changed_pages:
        await trio.to_thread.run_sync(fill, Path(changed_pages.name), CAPTURED_RAM)
        empty = await blocks.load(StackRecord(size=CAPTURED_RAM, layers=()), pins)
        async with empty.attach(os.getuid()) as disk:
            content = await trio.to_thread.run_sync(half_random, CAPTURED_DISK)
            async with await trio.open_file(disk.path, "r+b") as written, _probe(ram, p99):
                await written.write(content)
                sealed = await disk.seal(pins)
                extended = await empty.extend(Path(changed_pages.name), pins)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(sealed.commit)
                    nursery.start_soon(extended.commit)


async def _during_fetch(blocks: BlockClient, home: Path, ram: StackFile, p99: Series) -> None:
    """Prefetch the start of a stack that only the store has, and read all of it."""
    with Pins() as pins:
        stack = await blocks.load(await _store_uncached(home), pins)
        async with _probe(ram, p99):
            await stack.prefetch([(0, FETCHED // BLOCK_SIZE)], map_in=True)
            await trio.run_process(["cat", stack.path], stdout=subprocess.DEVNULL)


async def _store_uncached(home: Path) -> StackRecord:
    with Pins() as pins, tempfile.TemporaryDirectory(dir=home) as name:
        (image := Path(name, "image")).touch()
        await trio.to_thread.run_sync(fill, image, FETCHED)
        stack = pins.add(Stack(FETCHED).push(Layer(SparseFile.open(image))))
        async with trio.open_nursery() as nursery:
            no_cache = FrameCache(Path(name, "cache"), 0)
            layers = LayerStore(DirectoryStore(home / "store"), no_cache, Path(name), nursery)
            layer_ids = await layers.commit(stack)
        return StackRecord(size=FETCHED, layers=tuple(layer_ids))


@asynccontextmanager
async def _probe(ram: StackFile, p99: Series) -> AsyncIterator[None]:
    """Add a sample for the faults that are made while the body runs."""
    await trio.to_thread.run_sync(os.sync)
    async with probing("page faults", __name__, ram.path) as waits:
        yield
    p99.samples.append(Series("waits", waits).percentile(99))


def _fault_until_input_ends(path: str) -> None:
    """Touch one frame after another in random order, and print how long each took."""
    descriptor = os.open(path, os.O_RDONLY)
    ram = mmap.mmap(descriptor, RAM_SIZE, mmap.MAP_PRIVATE)
    ram.madvise(mmap.MADV_RANDOM)  # Or the kernel would read ahead at first, and then give up.
    offsets = list(range(0, RAM_SIZE, FRAME_SIZE))
    random.shuffle(offsets)

    def drop_pages() -> None:
        ram.madvise(mmap.MADV_DONTNEED)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def fault_forever() -> Iterator[float]:
        while True:
            for offset in offsets:
                start = time.perf_counter()
                ram[offset]
                yield (time.perf_counter() - start) * 1000
            drop_pages()

    drop_pages()
    report(fault_forever(), INTERVAL_MS)


if __name__ == "__main__":
    _fault_until_input_ends(sys.argv[1])
