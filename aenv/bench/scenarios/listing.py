"""Whether a page of the list, or a node's start, costs more when there are more sandboxes."""

import os
import shutil
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import trio
from e2b import Sandbox

from aenv.bench.context import BenchContext
from aenv.bench.node import BenchNode, run_node
from aenv.bench.procfs import status_mib
from aenv.bench.rows import Row, Series, drop_warm_up
from aenv.bench.waiting import wait_until_idle
from aenv.cluster.reconciler import STAMP_MARGIN
from aenv.errors import HostError
from aenv.ids import new_sandbox_id
from aenv.storage.records import SandboxRecord
from aenv.storage.stores.directory import DirectoryStore
from aenv.storage.table import Table, encode

FEW, TIMES_MORE = 1000, 10
PAGE = 100
PAGES_PER_ROUND = 5
MANY_PAUSED = 100_000


async def listing(bench: BenchContext) -> list[Row]:
    few = max(PAGE, bench.scaled(FEW))
    many = few * TIMES_MORE
    times = {few: Series(f"among {few:,}"), many: Series("aenv")}
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(bench.temporary_folder())
        seed = await _make_seed(bench, folder)
        nodes = {}
        for count in few, many:
            await _copy_home(seed, folder / str(count), count)
            start = run_node(folder / str(count), bench.environment)
            nodes[count] = await stack.enter_async_context(start)
            if (listed := await _count(nodes[count])) != count:
                raise HostError(f"a node lists {listed} of its {count} sandboxes")
        await wait_until_idle(bench.node, *nodes.values())
        for _ in range(PAGES_PER_ROUND * bench.rounds + 1):
            for count, node in nodes.items():
                pages = Sandbox.list(limit=PAGE, **node.options)
                await times[count].time(node.call(pages.next_items))
    drop_warm_up(*times.values())
    title = f"one page of a list among {many:,} paused sandboxes"
    return [Row(title, "ms", times[many], times[few], at_most=2)]


async def paused(bench: BenchContext) -> list[Row]:
    many = bench.scaled(MANY_PAUSED)
    starts = {0: Series("with none"), many: Series("aenv")}
    memory = {0: Series("with none"), many: Series("aenv")}
    first_lists = {0: Series("with none"), many: Series("aenv")}
    with bench.temporary_folder() as folder:
        seed = await _make_seed(bench, folder)
        for count in starts:
            await _copy_home(seed, folder / str(count), count)
        await trio.sleep(STAMP_MARGIN)
        for _ in range(bench.few_rounds + 1):  # The first start finds no index.
            for count in starts:
                await wait_until_idle(bench.node)
                began = time.perf_counter()
                async with run_node(folder / str(count), bench.environment) as node:
                    starts[count].samples.append((time.perf_counter() - began) * 1000)
                    reply = await node.api.get("/v2/sandboxes", params={"limit": PAGE})
                    first_lists[count].samples.append((time.perf_counter() - began) * 1000)
                    counted = f'aenv_sandboxes{{state="paused"}} {count}.0'
                    is_whole = len(reply.raise_for_status().json()) == min(count, PAGE)
                    if not is_whole or counted not in (await node.api.get("/metrics")).text:
                        raise HostError(f"a node does not report its {count} paused sandboxes")
                    await wait_until_idle(node)
                    own = set(node.processes()) - node.vmms().keys()
                    memory[count].samples.append(sum(status_mib(x, "VmRSS") for x in own))
                    await node.stop()
    migration = Series("aenv", first_lists[many].samples[:1])
    drop_warm_up(*starts.values(), *memory.values(), *first_lists.values())
    among = f"with {many:,} paused sandboxes"
    return [
        Row(f"start of a node {among}", "ms", starts[many], starts[0], at_most=1.5),
        Row(f"memory of a node {among}", "MiB", memory[many], memory[0], at_most=1.5),
        Row(f"from start to first list {among}", "ms", first_lists[many], first_lists[0]),
        Row(f"from start to first list {among} and no index", "ms", migration),
    ]


async def _make_seed(bench: BenchContext, folder: Path) -> Path:
    """Make the home of a stopped node that has one paused sandbox."""
    async with run_node(folder / "seed", bench.environment) as seed:
        await seed.call((await seed.create()).pause)
        await seed.stop()
    return seed.home


async def _copy_home(seed: Path, home: Path, count: int) -> None:
    """Copy a stopped node's home, with `count` copies of its one paused sandbox."""
    # Links will do, since a store replaces its files and never changes them.
    without_locks = shutil.ignore_patterns("lock", ".locks", "cache", "index")
    copy = partial(shutil.copytree, seed, home, ignore=without_locks, copy_function=os.link)
    await trio.to_thread.run_sync(copy)
    records = Table(DirectoryStore(home / "store"), SandboxRecord)
    (real,) = (await records.read_all()).values()
    await records.delete(real.id)

    def write_copies() -> None:  # Not through the store, which would sync each.
        for age in range(count):
            each = real.replace(id=new_sandbox_id(real.owner), started_at=real.started_at - age)
            (home / "store" / each.folder / each.id).write_bytes(encode(each))

    await trio.to_thread.run_sync(write_copies)


async def _count(node: BenchNode) -> int:
    pages, count = Sandbox.list(limit=PAGE, **node.options), 0
    while pages.has_next:
        count += len(await node.call(pages.next_items))
    return count
