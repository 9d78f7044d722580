"""Whether what a volume holds adds to the cost of a start, a commit or a clone."""

import os
import shlex
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from e2b import Sandbox

from aenv.bench.context import BenchContext
from aenv.bench.node import BenchNode
from aenv.bench.registry import run_registry
from aenv.bench.rows import Row, Series, drop_warm_up
from aenv.bench.waiting import wait_until_idle
from aenv.config import KIB, MIB
from aenv.errors import HostError
from aenv.ids import new_id
from aenv.tasks import gather

LARGE_MIB, SMALL_MIB = 2048, 2
READERS, SHARED_MIB = 16, 200
TRANSFER_MIB = 256
TURNS = 3  # In each round, of what takes only a moment.
PATH = "/volume"

_READ = f"cd {PATH}/data && {{listing}} | head -{SHARED_MIB} | xargs cat > /dev/null"
# Inodes are numbered in the order in which their files were written. Names are not.
_LISTINGS = {"adjacent": "ls -i | sort -n | grep -o '[^ ]*$'", "scattered": "ls"}
_LOAD_PROGRAMS = "ls / | head | xargs echo | cat"  # So that fetching them is not counted.
_CHANGE = """
import os, random
os.chdir("{path}/data")
for name in random.sample(os.listdir(), {files}):
    with open(name, "r+b") as file:
        file.write(os.urandom((1 << 20) // {files}))
"""


async def costs(bench: BenchContext) -> list[Row]:
    mib = bench.scaled(LARGE_MIB)
    # From images, since the host fills a disk far faster than a guest does.
    with run_registry(bench.node.home.parent) as registry:
        large, small = [
            await _create(bench.node, image=registry.add_image(registry.add_layer(each)))
            for each in (mib, SMALL_MIB)
        ]
    amount = f"{mib >> 10} GiB" if mib == LARGE_MIB else f"{mib} MiB"
    return [
        *await _starts(bench, large, amount),
        *[await _shared_reads(bench, large, layout) for layout in _LISTINGS],
        *await _clones(bench, large, small, amount),
        await _commits(bench, large, amount, files=1),
        await _commits(bench, large, amount, files=128),
        *await _transfers(bench),
    ]


async def _starts(bench: BenchContext, volume: str, amount: str) -> list[Row]:
    node, plain = bench.node, Series("no volume")
    by_mode = {"rw": Series("aenv"), "ro": Series("aenv")}
    for _ in range(bench.rounds + 1):
        await wait_until_idle(node)
        await node.kill(await plain.time(node.create_and_run()))
        for mode, times in by_mode.items():
            await wait_until_idle(node)
            sandbox = await times.time(_start_with(node, f"{volume}:{mode}"))
            await node.kill(await node.run(sandbox, f"test -d {PATH}/data"))
    drop_warm_up(plain, *by_mode.values())
    title = f"create and a first command with a volume of {amount}"
    return [Row(f"{title}, {mode}", "ms", x, plain, at_most=1.25) for mode, x in by_mode.items()]


async def _shared_reads(bench: BenchContext, volume: str, layout: str) -> Row:
    read = _READ.format(listing=_LISTINGS[layout])

    async def fetched_by(readers: int) -> Series:
        async with bench.second_node("readers") as node:
            await node.kill(await node.run(await node.create(), _LOAD_PROGRAMS))
            await wait_until_idle(node)
            before, _ = await node.fetched_bytes()
            sandboxes = await gather([partial(_start_with, node, f"{volume}:ro")] * readers)
            await gather(partial(node.run, each, read) for each in sandboxes)
            after, _ = await node.fetched_bytes()
            await node.kill(*sandboxes)
            await node.stop()
        if (mib := (after - before) / MIB) < SHARED_MIB:
            raise HostError(
                f"a node with an empty cache read {SHARED_MIB} MiB by fetching {mib:.0f}"
            )
        return Series("aenv" if readers > 1 else "one sandbox", [mib])

    count = bench.scaled(READERS)
    title = f"fetched when {count} sandboxes read the same {SHARED_MIB} MiB of a volume, {layout}"
    return Row(title, "MiB", await fetched_by(count), await fetched_by(1), at_most=1.1)


async def _clones(bench: BenchContext, large: str, small: str, amount: str) -> list[Row]:
    labels = {large: "aenv", small: f"{SMALL_MIB} MiB"}
    warm, cold = ({source: Series(label) for source, label in labels.items()} for _ in range(2))

    async def take_turns(node: BenchNode, series: dict[str, Series], turn: int) -> None:
        for source in (small, large) if turn % 2 else (large, small):
            clone = await series[source].time(_create(node, source=source))
            (await node.api.delete(f"/volumes/{clone}")).raise_for_status()

    await wait_until_idle(bench.node)
    for turn in range(TURNS * bench.rounds + 1):
        await take_turns(bench.node, warm, turn)
    drop_warm_up(*warm.values())
    blank = await _create(bench.node)
    for turn in range(bench.rounds):
        async with bench.second_node("cloning") as node:
            await _create(node, source=blank)  # A process's first call of any route is slow.
            await wait_until_idle(node)
            await take_turns(node, cold, turn)
            await node.stop()
    title = f"clone of a volume of {amount}"
    return [
        Row(title, "ms", warm[large], warm[small], at_most=1.5),
        Row(
            f"{title}, on a node that has not read it", "ms", cold[large], cold[small], at_most=1.5
        ),
    ]


async def _commits(bench: BenchContext, volume: str, amount: str, files: int) -> Row:
    node, stored = bench.node, Series("aenv")
    change = f"sudo python3 -c {shlex.quote(_CHANGE.format(path=PATH, files=files))}"
    for _ in range(bench.few_rounds):
        before = _stored_mib(node)
        writer = await node.run(await _start_with(node, volume), change)
        (await node.api.post(f"/volumes/{volume}/versions", json={})).raise_for_status()
        await wait_until_idle(node)
        stored.samples.append(_stored_mib(node) - before)
        await node.kill(writer)
    if min(stored.samples) < 1:
        raise HostError(f"a commit of 1 MiB of random bytes stored {min(stored.samples)} MiB")
    where = "one file" if files == 1 else f"{files} files"
    title = f"stored by a commit of 1 MiB in {where}, to a volume of {amount}"
    return Row(title, "MiB", stored, at_most=4)


async def _transfers(bench: BenchContext) -> list[Row]:
    node, mib = bench.node, bench.scaled(TRANSFER_MIB)
    url = f"/volumecontent/{await _create(node)}/file"
    small, uploads, downloads = Series("aenv"), Series("aenv"), Series("aenv")

    async def write(path: str, content: bytes | AsyncIterator[bytes]) -> None:
        (await node.api.put(url, params={"path": path}, content=content)).raise_for_status()

    async def noise() -> AsyncIterator[bytes]:
        for _ in range(mib):
            yield os.urandom(MIB)

    for turn in range(TURNS * bench.rounds + 1):
        await small.time(write(f"/small-{turn}", os.urandom(4 * KIB)))
    drop_warm_up(small)
    for turn in range(bench.few_rounds):
        began = time.perf_counter()
        await write(path := f"/large-{turn}", noise())
        uploads.samples.append(mib * MIB / 1e6 / (time.perf_counter() - began))
        began = time.perf_counter()
        async with node.api.stream("GET", url, params={"path": path}) as reply:
            size = sum([len(chunk) async for chunk in reply.raise_for_status().aiter_bytes()])
        downloads.samples.append(size / 1e6 / (time.perf_counter() - began))
    return [
        Row("write of 4 KiB to a volume, until committed", "ms", small),
        Row(f"upload of {mib} MiB to a volume, until committed", "MB/s", uploads),
        Row(f"download of {mib} MiB from a volume", "MB/s", downloads),
    ]


async def _create(node: BenchNode, **body: Any) -> str:
    await node.post("/volumes", name=(name := f"bench-{new_id()}"), **body)
    return name


async def _start_with(node: BenchNode, mount: str) -> Sandbox:
    return await node.create_and_run(volume_mounts={PATH: mount})


def _stored_mib(node: BenchNode) -> float:
    """Leave out what the node writes of itself, which changes all the time."""
    folders = (node.home / "store" / name for name in ("layers", "snapshots", "volumes"))
    return sum(path.stat().st_size for each in folders for path in each.rglob("*")) / MIB
