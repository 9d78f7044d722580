"""How much of the host's memory many sandboxes take, with everything counted."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import trio
from e2b import Sandbox

from aenv.bench import workloads
from aenv.bench.cgroup import MemoryGroup, memory_group
from aenv.bench.context import Bench
from aenv.bench.node import Subject
from aenv.bench.procfs import programs_mib
from aenv.bench.rows import Row, Series
from aenv.bench.waiting import settled
from aenv.config import Config
from aenv.tasks import gather

SANDBOXES, GUEST_MIB, FILLED_MIB = 32, 2048, 256
READERS, SHARED_MIB = 16, 200
# Longer than the block server keeps a disk's pages.
STILL_FOR = 14.0
# The second is short, since some hosts drop any page that lies unused for a minute.
MEMORY_LIMIT, PAGE_CACHE_LIMIT = 180.0, 40.0

log = logging.getLogger(__name__)


async def overcommit(bench: Bench) -> list[Row]:
    count = bench.scaled(SANDBOXES)
    await bench.node.kill(await bench.node.create(memory_mb=GUEST_MIB))  # It boots the template.
    async with _metered_node(bench) as (node, group):

        async def work() -> Sandbox:
            sandbox = await node.create(memory_mb=GUEST_MIB)
            await node.run(sandbox, workloads.run_test_suite())
            return await node.run(sandbox, workloads.fill_and_free(FILLED_MIB))

        sandboxes = await gather([work] * count, at_once=len(os.sched_getaffinity(0)))
        await trio.sleep(Config().reclaim_after)  # Until then it could stand still, and fall later.
        used = await settled(group.used_mib, still_for=STILL_FOR, limit=MEMORY_LIMIT)
        page_cache = Series("aenv", [group.page_cache_mib()])
        # Whoever first read a program was charged for it, and that was seldom this node.
        used += programs_mib(node.processes())
        for sandbox in sandboxes:  # One that had died would have cost nothing.
            await node.kill(await node.run(sandbox))
    promised, host = Series("promised", [count * GUEST_MIB]), Series("all host memory", [used])
    title = f"RAM promised to {count} sandboxes of {GUEST_MIB >> 10} GiB that have done some work"
    return [
        Row(title, "MiB", promised, host, at_least=12),
        Row("page cache in that host memory", "MiB", page_cache),
    ]


async def shared_reads(bench: Bench) -> list[Row]:
    count = bench.scaled(READERS)
    async with bench.node.sandbox() as source:
        # Past the guest's page cache, so that the children have to go to their disks.
        options = f"bs=1M count={SHARED_MIB} iflag=fullblock oflag=direct conv=fsync"
        await bench.node.run(source, f"dd if=/dev/urandom of=shared {options}")
        snapshot = await bench.node.call(source.create_snapshot)
    async with _metered_node(bench) as (node, group):
        page_cache = partial(
            settled, group.page_cache_mib, still_for=STILL_FOR, limit=PAGE_CACHE_LIMIT
        )
        children = [await node.run(await node.create(snapshot.snapshot_id)) for _ in range(count)]
        before = await page_cache()
        await gather(partial(node.run, child, "cat shared > /dev/null") for child in children)
        after = await page_cache()
        await node.kill(*children)
    rise, read = Series("aenv", [after - before]), Series("read by each", [SHARED_MIB])
    title = f"rise of the host's page cache once {count} children have read the same file"
    return [
        Row(title, "MiB", rise, read, at_most=1.5),
        Row("all of the node's page cache by then", "MiB", Series("aenv", [after])),
    ]


@asynccontextmanager
async def _metered_node(bench: Bench) -> AsyncIterator[tuple[Subject, MemoryGroup]]:
    """A new one, which is charged for every page that it reads from the store."""
    if _host_pages_out_early():
        log.warning("this host runs DAMON, which may drop unused page cache and flatter this row")
    await trio.to_thread.run_sync(_evict, bench.node.home / "store")
    async with memory_group() as group, bench.second_node("metered", group.prefix) as node:
        yield node, group
        await node.stop()


def _host_pages_out_early() -> bool:
    watchers = Path("/sys/kernel/mm/damon/admin/kdamonds").glob("*/state")
    return any(state.read_text().strip() == "on" for state in watchers)


def _evict(folder: Path) -> None:
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
