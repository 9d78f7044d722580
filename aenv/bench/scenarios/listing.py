"""Whether a page of the list costs more when there are more sandboxes."""

import os
import shutil
import tempfile
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import trio
from e2b import Sandbox

from aenv.bench.context import BenchContext
from aenv.bench.node import BenchNode, run_node
from aenv.bench.rows import Row, Series, drop_warm_up
from aenv.bench.waiting import wait_until_idle
from aenv.errors import HostError
from aenv.ids import new_sandbox_id
from aenv.storage.records import SandboxRecord
from aenv.storage.stores.directory import MAX_THREADS, DirectoryStore
from aenv.storage.table import Table
from aenv.tasks import gather

FEW, TIMES_MORE = 1000, 10
PAGE = 100
PAGES_PER_ROUND = 5


async def listing(bench: BenchContext) -> list[Row]:
    few = max(PAGE, bench.scaled(FEW))
    many = few * TIMES_MORE
    times = {few: Series(f"among {few:,}"), many: Series("aenv")}
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=bench.node.home.parent)))
        async with run_node(folder / "seed", bench.environment) as seed:
            await seed.call((await seed.create()).pause)
            await seed.stop()
        nodes = {}
        for count in few, many:
            await _copy_home(seed.home, folder / str(count), count)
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


async def _copy_home(seed: Path, home: Path, count: int) -> None:
    """Copy a stopped node's home, with `count` copies of its one paused sandbox."""
    # Links will do, since a store replaces its files and never changes them.
    without_locks = shutil.ignore_patterns("lock", ".locks", "cache")
    copy = partial(shutil.copytree, seed, home, ignore=without_locks, copy_function=os.link)
    await trio.to_thread.run_sync(copy)
    records = Table(DirectoryStore(home / "store"), SandboxRecord)
    (real,) = (await records.read_all()).values()
    copies = (
        real.replace(id=new_sandbox_id(real.owner), started_at=real.started_at - age)
        for age in range(1, count)
    )
    await gather((partial(records.put, each.id, each) for each in copies), limit=MAX_THREADS)


async def _count(node: BenchNode) -> int:
    pages, count = Sandbox.list(limit=PAGE, **node.options), 0
    while pages.has_next:
        count += len(await node.call(pages.next_items))
    return count
