"""Rollouts that work for a tenth of the time, and wait for a model for the rest."""

import statistics
import zlib
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

import trio
from e2b import RateLimitException, Sandbox, SandboxException

from aenv.bench import workloads
from aenv.bench.cgroup import MemoryCgroup, memory_cgroup
from aenv.bench.context import BenchContext
from aenv.bench.guest_memory import guest_memory_mib, require_fincore
from aenv.bench.node import BenchNode, run_node
from aenv.bench.release import FIRST_RELEASE
from aenv.bench.rows import Row, Series
from aenv.config import MIB, parse_size
from aenv.tasks import gather

ROLLOUTS, HELD_MIB = 32, 200
TURN, WORK = 100.0, 10.0  # Seconds. A turn's work is a command a second.
REWRITTEN_SHARE = 10  # Each command reads every page, and writes to one in so many.
SAMPLE_INTERVAL = 2.0
# The small cgroup has this for the node, and half of what each rollout holds.
NODE_MIB = 640


class Rollout:
    """A guest that holds memory, and a model of what that memory must be."""

    def __init__(self, node: BenchNode) -> None:
        self.wrong = 0
        self.has_ended = False
        self._node = node
        self._sandbox: Sandbox | None = None
        self._stamps = bytearray(HELD_MIB * MIB // 4096)
        self._rest: str | None = None
        self._commands = 0

    async def run(self, start: float, turns: int) -> None:
        for turn in range(turns):
            await trio.sleep_until(began := start + turn * TURN)
            await self.command(REWRITTEN_SHARE)
            while trio.current_time() + 1 < began + WORK:
                await trio.sleep(1)
                await self.command(REWRITTEN_SHARE)

    async def command(self, step: int) -> None:
        """Check a byte or two of every page, and then write to one page in `step`."""
        self._commands = value = self._commands % 255 + 1
        try:
            sandbox = self._sandbox = self._sandbox or await self._start()
            stamps, rest = (await self._node.output(sandbox, workloads.stamp(value, step))).split()
        except SandboxException:
            self.has_ended = True
            return
        self._rest = self._rest or rest
        self.wrong += (int(stamps), rest) != (zlib.crc32(self._stamps), self._rest)
        self._stamps[::step] = bytes([value]) * len(self._stamps[::step])

    async def _start(self) -> Sandbox:
        while True:
            try:
                sandbox = await self._node.create()
            except RateLimitException:
                await trio.sleep(1)
            else:
                return await self._node.run(sandbox, workloads.serve_stamps(HELD_MIB))


async def mean_memory(bench: BenchContext) -> list[Row]:
    require_fincore()
    count, sides = bench.scaled(ROLLOUTS), {"aenv": bench.environment}
    if other := bench.against:
        sides[other.commit] = other.environment(bench.environment)
    guests, everything, wrong = list[Series](), list[Series](), Series("aenv", [0])
    for label, environment in sides.items():
        async with _node_in_cgroup(bench, label, environment) as (node, group):
            rollouts, readings = [Rollout(node) for _ in range(count)], []
            async with trio.open_nursery() as nursery:
                start = _start_staggered(nursery, rollouts, turns=2)
                await trio.sleep_until(start + TURN)  # By then all have started.
                while trio.current_time() < start + 2 * TURN:
                    used = await trio.to_thread.run_sync(guest_memory_mib, node)
                    readings.append((used, group.used_mib()))
                    await trio.sleep(SAMPLE_INTERVAL)
        for series, values in zip((guests, everything), zip(*readings, strict=True), strict=True):
            series.append(Series(label, [statistics.mean(values)]))
        wrong.samples[0] += sum(each.wrong + each.has_ended for each in rollouts)
    target = 0.4 if FIRST_RELEASE in sides else None
    title = f"mean memory of {count} rollouts that work for a tenth of the time"
    promised = Series("promised", [count * parse_size(bench.environment["AENV_BASE_MEMORY"]) / MIB])
    return [
        Row(title, "MiB", *_pair(guests), at_most=target),
        Row("the same with the node and all its page cache", "MiB", *_pair(everything)),
        Row("RAM promised to them, over the first", "MiB", promised, guests[0]),
        Row("their wrong results", "count", wrong, at_most=0),
    ]


async def in_small_cgroup(bench: BenchContext) -> list[Row]:
    """After their turns, all wake at once and write to every page that they hold, twice."""
    count = bench.scaled(ROLLOUTS)
    limit, burst = NODE_MIB + count * HELD_MIB // 2, Series("aenv")
    async with _node_in_cgroup(bench, "small", bench.environment, limit) as (node, group):
        rollouts = [Rollout(node) for _ in range(count)]
        async with trio.open_nursery() as nursery:
            _start_staggered(nursery, rollouts, turns=2)
        for _ in range(2):
            await burst.time(gather(partial(each.command, 1) for each in rollouts))
        await gather(partial(each.command, REWRITTEN_SHARE) for each in rollouts)
        killed = max(group.oom_kills(), sum(each.has_ended for each in rollouts))
    title = f"killed, of {count} such rollouts in a cgroup of {limit} MiB"
    return [
        Row(title, "count", Series("aenv", [killed]), at_most=0),
        Row(
            "their wrong results",
            "count",
            Series("aenv", [sum(x.wrong for x in rollouts)]),
            at_most=0,
        ),
        Row("until all have rewritten their memory at once", "ms", burst),
    ]


def _pair(sides: list[Series]) -> tuple[Series, Series | None]:
    return sides[0], next(iter(sides[1:]), None)


def _start_staggered(nursery: trio.Nursery, rollouts: list[Rollout], turns: int) -> float:
    start = trio.current_time()
    for number, rollout in enumerate(rollouts):
        nursery.start_soon(rollout.run, start + number * TURN / len(rollouts), turns)
    return start


@asynccontextmanager
async def _node_in_cgroup(
    bench: BenchContext, name: str, environment: Mapping[str, str], limit_mib: int | None = None
) -> AsyncIterator[tuple[BenchNode, MemoryCgroup]]:
    with bench.temporary_folder() as folder:
        async with memory_cgroup() as group:
            if limit_mib:
                group.set_limit(limit_mib)
            async with run_node(folder / name, environment, group.prefix) as node:
                yield node, group
