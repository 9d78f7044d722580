"""How much of the host's memory sandboxes and transfers take, with everything counted.

Where guests are measured, sleep is off: it would hide what they fail to share or to give back.
"""

import io
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import IO, cast

import trio
from e2b import Sandbox

from aenv.bench import workloads
from aenv.bench.cgroup import MemoryCgroup, memory_cgroup
from aenv.bench.context import BenchContext
from aenv.bench.host_facts import pages_out_early
from aenv.bench.node import NO_SLEEP, SDK_TIMEOUT, BenchNode
from aenv.bench.procfs import drop_page_cache, private_guest_mib, programs_mib, status_mib
from aenv.bench.rows import Row, Series
from aenv.bench.waiting import read_when_stable
from aenv.config import GIB, MIB, Config
from aenv.errors import GuestError
from aenv.tasks import gather

IDLE_CHILDREN = 4
IDLE_SECONDS = 10
SANDBOXES, GUEST_MIB, FILLED_MIB = 32, 2048, 256
MAX_FILLING = 4  # Guests at once, which bounds the memory that a large host needs.
READERS, SHARED_MIB = 16, 200
# Longer than the block server keeps a disk's pages.
STABLE_FOR = 14.0
# The second is short, since some hosts drop any page that lies unused for a minute.
MEMORY_TIMEOUT, PAGE_CACHE_TIMEOUT = 180.0, 40.0

log = logging.getLogger(__name__)


async def idle_children(bench: BenchContext) -> list[Row]:
    async with bench.second_node("idle", **NO_SLEEP) as node:
        async with node.sandbox() as source:
            children = await node.fork(source, IDLE_CHILDREN)
        await trio.sleep(IDLE_SECONDS)
        vmm_of = {sandbox_id: pid for pid, sandbox_id in node.vmms().items()}
        private = Series("aenv", [private_guest_mib(vmm_of[x.sandbox_id]) for x in children])
        await node.kill(*children)
        await node.stop()
    return [Row("private guest RAM of an idle child", "MiB", private, at_most=8)]


async def transfers(bench: BenchContext) -> list[Row]:
    """Measure each transfer on a new node, whose heap no earlier one has grown."""
    rows = []
    for name, transfer in ("upload", _upload), ("download", _download), ("output", _output):
        async with bench.second_node(name) as node, node.sandbox() as sandbox:
            if transfer is not _upload:
                await node.run(sandbox, f"yes | head -c {GIB} > big")
            pids = [*node.workers(), *node.block_server()]
            before = sum(status_mib(pid, "VmRSS") for pid in pids)
            for pid in pids:
                await trio.Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
            if (moved := await node.call(transfer, sandbox)) != GIB:
                raise GuestError(f"the {name} moved {moved} bytes, not {GIB}")
            rise = Series("aenv", [sum(status_mib(pid, "VmHWM") for pid in pids) - before])
        rows.append(Row(f"rise of the node's memory in a 1 GiB {name}", "MiB", rise, at_most=64))
    return rows


class _Filler(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._left = size

    def read(self, size: int = -1) -> bytes:
        size = min(self._left, MIB if size < 0 else size)
        self._left -= size
        return b"x" * size


def _upload(sandbox: Sandbox) -> int:
    sandbox.files.write("big", cast(IO[bytes], _Filler(GIB)), use_octet_stream=True)
    return sandbox.files.get_info("big").size


def _download(sandbox: Sandbox) -> int:
    return sum(map(len, sandbox.files.read("big", format="stream")))


def _output(sandbox: Sandbox) -> int:
    return len(sandbox.commands.run("cat big", timeout=SDK_TIMEOUT).stdout)


async def overcommit(bench: BenchContext) -> list[Row]:
    count = bench.scaled(SANDBOXES)
    await bench.node.kill(await bench.node.create(memory_mb=GUEST_MIB))  # It boots the template.
    async with node_in_cgroup(bench, **NO_SLEEP) as (node, group):

        async def work() -> Sandbox:
            sandbox = await node.create(memory_mb=GUEST_MIB)
            await node.run(sandbox, workloads.run_test_suite())
            return await node.run(sandbox, workloads.fill_and_free(FILLED_MIB))

        sandboxes = await gather([work] * count, limit=min(bench.room().cpus, MAX_FILLING))
        await trio.sleep(Config().reclaim_after)  # Until then it could be stable, and fall later.
        used = await read_when_stable(group.used_mib, STABLE_FOR, MEMORY_TIMEOUT)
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


async def shared_reads(bench: BenchContext) -> list[Row]:
    count = bench.scaled(READERS)
    async with bench.node.sandbox() as source:
        # Past the guest's page cache, so that the children have to go to their disks.
        options = f"bs=1M count={SHARED_MIB} iflag=fullblock oflag=direct conv=fsync"
        await bench.node.run(source, f"dd if=/dev/urandom of=shared {options}")
        snapshot = await bench.node.call(source.create_snapshot)
    async with node_in_cgroup(bench, **NO_SLEEP) as (node, group):
        children = [await node.create_and_run(snapshot.snapshot_id) for _ in range(count)]
        before = await read_when_stable(group.page_cache_mib, STABLE_FOR, PAGE_CACHE_TIMEOUT)
        await gather(partial(node.run, child, "cat shared > /dev/null") for child in children)
        after = await read_when_stable(group.page_cache_mib, STABLE_FOR, PAGE_CACHE_TIMEOUT)
        await node.kill(*children)
    rise, read = Series("aenv", [after - before]), Series("read by each", [SHARED_MIB])
    title = f"rise of the host's page cache once {count} children have read the same file"
    return [
        Row(title, "MiB", rise, read, at_most=1.5),
        Row("all of the node's page cache by then", "MiB", Series("aenv", [after])),
    ]


@asynccontextmanager
async def node_in_cgroup(
    bench: BenchContext, **settings: str
) -> AsyncIterator[tuple[BenchNode, MemoryCgroup]]:
    """Run a new node in a cgroup, which is charged for every page that it reads from the store."""
    if pages_out_early():
        log.warning("this host runs DAMON, which may drop unused page cache and flatter this row")
    await trio.to_thread.run_sync(drop_page_cache, bench.node.home / "store")
    async with (
        memory_cgroup() as group,
        bench.second_node("metered", group.prefix, **settings) as node,
    ):
        yield node, group
        await node.stop()
