"""Whether a node grows as sandboxes come and go."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import trio

from aenv.bench.context import BenchContext
from aenv.bench.node import BenchNode
from aenv.bench.procfs import status_mib
from aenv.bench.rows import Row, Series
from aenv.bench.waiting import wait_until_idle
from aenv.config import KIB
from aenv.tasks import gather
from aenv.vm import linux
from aenv.vm.isolation.child_processes import RUN_FOLDER
from aenv.vm.network.slots import SURPLUS_KEPT_FOR

ROUNDS, WARM_UP, MAX_CONCURRENT_ROUNDS = 1000, 300, 2
# For the pools to fill, idle threads to end, and the kernel to remove links.
CLEANUP_DELAY = 12.0
# One arena of Python's allocator. The other counts are exact.
MEMORY_NOISE_MIB = 1


class ResourceUsage(NamedTuple):
    memory_mib: float
    descriptors: int
    links: int
    disk_kib: float


async def leaks(bench: BenchContext) -> list[Row]:
    count = bench.scaled(ROUNDS)
    # On a node and a store of its own, where nothing left by other scenarios can shrink meanwhile.
    async with bench.second_node("churned", AENV_STORE="") as node:
        before = await _churn(node, bench.scaled(WARM_UP))
        after = await _churn(node, count)
        if after.links > before.links:  # They may be network slots, kept for the next burst.
            await trio.sleep(1.25 * SURPLUS_KEPT_FOR)
            after = await _churn(node, 0)
    memory, descriptors, links, disk = (
        Series("aenv", [now - then]) for now, then in zip(after, before, strict=True)
    )
    title = f"growth in {count:,} rounds of create, run, kill"
    return [
        Row(f"{title}: memory", "MiB", memory, at_most=MEMORY_NOISE_MIB),
        Row(f"{title}: descriptors", "count", descriptors, at_most=0),
        Row(f"{title}: links", "count", links, at_most=0),
        Row(f"{title}: disk", "KiB", disk, at_most=0),
    ]


async def _churn(node: BenchNode, rounds: int) -> ResourceUsage:
    async def run_round() -> None:
        await node.kill(await node.create_and_run())

    await gather([run_round] * rounds, limit=MAX_CONCURRENT_ROUNDS)
    await trio.sleep(CLEANUP_DELAY)
    await wait_until_idle(node)
    own = [*node.workers(), *node.block_server()]
    return ResourceUsage(
        memory_mib=sum(status_mib(pid, kind) for pid in own for kind in ("RssAnon", "VmSwap")),
        descriptors=sum(len(_descriptors(pid)) for pid in node.processes()),
        links=_count_links({node.pid, *node.workers()}),
        disk_kib=_disk_bytes(node) / KIB,
    )


def _descriptors(pid: int) -> dict[Path, str]:
    """Map each descriptor of a process to what it refers to."""
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found[path] = str(path.readlink())
    return found


def _count_links(pids: set[int]) -> int:
    """Count the links in the node's network namespace, and in every other that it holds."""
    count = len(socket.if_nameindex())
    descriptors = (each for pid in pids for each in _descriptors(pid).items())
    held = {name: path for path, name in descriptors if name.startswith("net:")}
    for path in held.values():
        with path.open("rb") as namespace, linux.inside("net", namespace.fileno()):
            count += len(socket.if_nameindex())
    return count


def _disk_bytes(node: BenchNode) -> int:
    """The space used by a node's home and store, its unlinked files, and its tmpfs."""
    paths = list(node.home.rglob("*"))
    for pid in *node.workers(), *node.block_server():
        paths += (path for path, name in _descriptors(pid).items() if name.endswith("(deleted)"))
    run = os.statvfs(f"/proc/{node.pid}/root{RUN_FOLDER}")
    used = (run.f_blocks - run.f_bfree) * run.f_frsize
    for path in paths:
        with suppress(FileNotFoundError):
            used += path.stat().st_blocks * 512
    return used
