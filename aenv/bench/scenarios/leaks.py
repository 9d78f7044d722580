"""Whether a node grows as sandboxes come and go."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import trio

from aenv.bench.context import Bench
from aenv.bench.node import Subject
from aenv.bench.procfs import status_mib
from aenv.bench.rows import Row, Series
from aenv.bench.waiting import quiet
from aenv.config import KIB
from aenv.tasks import gather
from aenv.vm import linux
from aenv.vm.isolation.launcher import RUN_FOLDER

ROUNDS, WARM_UP, AT_ONCE = 1000, 300, 2
# For the pools to fill, idle threads to end, and the kernel to remove links.
REST = 12.0
# One arena of Python's allocator. The other counts are exact.
MEMORY_NOISE_MIB = 1


class Holdings(NamedTuple):
    memory_mib: float
    descriptors: int
    links: int
    disk_kib: float


async def leaks(bench: Bench) -> list[Row]:
    count = bench.scaled(ROUNDS)
    # On a node and a store of its own, where nothing left by other scenarios can shrink meanwhile.
    async with bench.second_node("churned", AENV_STORE="") as node:
        before = await _churn(node, bench.scaled(WARM_UP))
        after = await _churn(node, count)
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


async def _churn(node: Subject, rounds: int) -> Holdings:
    async def play_round() -> None:
        await node.kill(await node.run(await node.create()))

    await gather([play_round] * rounds, at_once=AT_ONCE)
    await trio.sleep(REST)
    await quiet(node)
    own = [node.pid, *node.block_server()]
    return Holdings(
        memory_mib=sum(status_mib(pid, kind) for pid in own for kind in ("RssAnon", "VmSwap")),
        descriptors=sum(len(_descriptors(pid)) for pid in node.processes()),
        links=_count_links(node.pid),
        disk_kib=_disk_bytes(node) / KIB,
    )


def _descriptors(pid: int) -> dict[Path, str]:
    """What each refers to."""
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found[path] = str(path.readlink())
    return found


def _count_links(pid: int) -> int:
    """In the node's network namespace, and in every other that it holds."""
    count = len(socket.if_nameindex())
    held = {name: path for path, name in _descriptors(pid).items() if name.startswith("net:")}
    for path in held.values():
        with path.open("rb") as namespace, linux.inside("net", namespace.fileno()):
            count += len(socket.if_nameindex())
    return count


def _disk_bytes(node: Subject) -> int:
    """Its home and store, its files that have no name, and its tmpfs."""
    paths = list(node.home.rglob("*"))
    for pid in node.pid, *node.block_server():
        paths += (path for path, name in _descriptors(pid).items() if name.endswith("(deleted)"))
    run = os.statvfs(f"/proc/{node.pid}/root{RUN_FOLDER}")
    used = (run.f_blocks - run.f_bfree) * run.f_frsize
    for path in paths:
        with suppress(FileNotFoundError):
            used += path.stat().st_blocks * 512
    return used
