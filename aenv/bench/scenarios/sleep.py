"""What guests share after a resume, and what a sleep saves and costs."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

import trio
from e2b import Sandbox

from aenv.bench import workloads
from aenv.bench.context import BenchContext
from aenv.bench.guest_memory import guest_memory_mib, require_fincore
from aenv.bench.node import LIFETIME, NO_SLEEP, BenchNode, run_node
from aenv.bench.procfs import cpu_ms, written_mib
from aenv.bench.rows import Row, Series
from aenv.bench.waiting import read_when_stable, wait_until_idle
from aenv.errors import GuestError, HostError
from aenv.tasks import time_limit

GUESTS, HELD_MIB = 6, 200
STABLE_FOR, STABLE_TIMEOUT = 6.0, 40.0
SLEEP_AFTER, SLEEP_TIMEOUT = 3, 900.0
# Two of the node's load samples, each of which brings some pages back.
SETTLE_TIME = 12.0


async def resumed(bench: BenchContext) -> list[Row]:
    """Sleep is off, or it would hide what is not shared."""
    require_fincore()
    home = bench.node.home.with_name("resumed")
    environment = {**bench.environment, **NO_SLEEP, "AENV_POOL_SIZE": "0"}

    async def start_and_measure(node: BenchNode, sandboxes: list[Sandbox]) -> list[float]:
        for sandbox in sandboxes:
            await _require_sum(node, sandbox, expected)
        return [await read_when_stable(partial(guest_memory_mib, node), STABLE_FOR, STABLE_TIMEOUT)]

    async with run_node(home, environment) as node:
        async with node.sandbox() as source:
            await node.run(source, workloads.serve_noise(HELD_MIB))
            expected = await node.output(source, workloads.READ_NOISE)
            snapshot = await node.call(source.create_snapshot)
        await node.stop()
    async with run_node(home, environment) as node:
        sandboxes = [await node.create(snapshot.snapshot_id) for _ in range(GUESTS)]
        fresh = Series("fresh", await start_and_measure(node, sandboxes))
        for sandbox in sandboxes:
            await node.call(sandbox.pause)
        await node.stop()
    async with run_node(home, environment) as node:
        sandboxes = [await node.connect(each.sandbox_id) for each in sandboxes]
        after = Series("aenv", await start_and_measure(node, sandboxes))
    title = f"{GUESTS} guests that read {HELD_MIB} MiB, after a pause, a restart and a resume"
    return [Row(title, "MiB", after, fresh, at_most=1.25)]


async def asleep(bench: BenchContext) -> list[Row]:
    """Each guest is alone on a new node, and runs the same program."""
    require_fincore()
    used = {HELD_MIB: Series("aenv"), 0: Series("empty")}
    for _ in range(bench.few_rounds):
        for mib, series in used.items():
            async with _node(bench) as node, node.sandbox() as sandbox:
                await node.run(sandbox, workloads.serve_noise(mib))
                await until_asleep(node, sandbox)
                await trio.sleep(SETTLE_TIME)
                series.samples.append(guest_memory_mib(node))
    more = Series("aenv", [x - y for x, y in zip(*(x.samples for x in used.values()), strict=True)])
    return [
        Row(
            f"a sleeping guest that holds {HELD_MIB} MiB, above an empty one",
            "MiB",
            more,
            at_most=20,
        ),
        Row("all that the first takes, with the template's pages", "MiB", used[HELD_MIB], used[0]),
    ]


async def wake(bench: BenchContext) -> list[Row]:
    costs = defaultdict[str, Series](lambda: Series("aenv"))
    resumes = defaultdict[str, Series](lambda: Series("a resume and the same"))
    commands = {"a first command": "true", "one that reads all of it": workloads.READ_NOISE}
    async with _node(bench) as node:
        for _ in range(bench.few_rounds):
            for name, command in commands.items():
                sandbox, expected = await _filled(node)
                cpu, written = _cpu_and_writes(node)
                await until_asleep(node, sandbox)
                await wait_until_idle(node)
                costs["sleep"].samples.append((after_sleep := _cpu_and_writes(node))[0] - cpu)
                costs["writes"].samples.append(after_sleep[1] - written)
                await costs[name].time(node.run(sandbox, command))
                costs[f"CPU of {name}"].samples.append(_cpu_and_writes(node)[0] - after_sleep[0])
                await _require_sum(node, sandbox, expected)
                await node.call(sandbox.pause)
                await wait_until_idle(node)
                await resumes[name].time(_resume_and_run(node, sandbox, command))
                await node.kill(sandbox)
    first, reading = commands
    return [
        Row(
            f"{first} after a sleep of {HELD_MIB} MiB",
            "ms",
            costs[first],
            resumes[first],
            at_most=1.5,
        ),
        Row(reading, "ms", costs[reading], resumes[reading]),
        Row("the node's CPU for that sleep", "ms", costs["sleep"]),
        Row("its writes to disk", "MiB", costs["writes"]),
        *(Row(f"the node's CPU for {x}", "ms", costs[f"CPU of {x}"]) for x in commands),
    ]


async def captures(bench: BenchContext) -> list[Row]:
    operations: dict[str, Callable[[Sandbox], object]] = {
        "pause": Sandbox.pause,
        "fork": lambda sandbox: sandbox.fork(timeout=LIFETIME),
        "kill": Sandbox.kill,
    }
    rows = [
        Row(
            f"{x} of a sleeping guest that holds {HELD_MIB} MiB",
            "ms",
            Series("aenv"),
            Series("awake"),
            at_most=1,
        )
        for x in operations
    ]
    async with _node(bench) as node:
        for _ in range(bench.few_rounds):
            for row, operation in zip(rows, operations.values(), strict=True):
                for series in filter(None, (row.measured, row.baseline)):
                    sandbox, _ = await _filled(node)
                    if series is row.measured:
                        await until_asleep(node, sandbox)
                    result = await series.time(node.call(operation, sandbox))
                    await wait_until_idle(node)
                    await node.kill(sandbox, *(result if isinstance(result, list) else ()))
    return rows


async def until_asleep(node: BenchNode, sandbox: Sandbox) -> None:
    path = f"/sandboxes/{sandbox.sandbox_id}/memory"
    with time_limit(SLEEP_TIMEOUT, HostError("an idle guest did not go to sleep")):
        await trio.sleep(SLEEP_AFTER)
        while not (await node.api.get(path)).raise_for_status().json()["asleep"]:  # noqa: ASYNC110
            await trio.sleep(1)


@asynccontextmanager
async def _node(bench: BenchContext) -> AsyncIterator[BenchNode]:
    """It keeps no stopped VMM, as after a pause that is as long as a wait for a model."""
    settings = {"AENV_SLEEP_AFTER": f"{SLEEP_AFTER}s", "AENV_KEEP_STOPPED": "0s"}
    async with bench.second_node("sleeping", (), AENV_POOL_SIZE="0", **settings) as node:
        yield node
        await node.stop()


async def _filled(node: BenchNode) -> tuple[Sandbox, str]:
    """Start a guest that holds random bytes, and return their checksum too."""
    sandbox = await node.run(await node.create(), workloads.serve_noise(HELD_MIB))
    return sandbox, await node.output(sandbox, workloads.READ_NOISE)


async def _require_sum(node: BenchNode, sandbox: Sandbox, expected: str) -> None:
    if await node.output(sandbox, workloads.READ_NOISE) != expected:
        raise GuestError(f"the memory of sandbox {sandbox.sandbox_id} has changed")


async def _resume_and_run(node: BenchNode, sandbox: Sandbox, command: str) -> None:
    await node.run(await node.connect(sandbox.sandbox_id), command)


def _cpu_and_writes(node: BenchNode) -> tuple[float, float]:
    pids = [*node.workers(), *node.block_server()]
    return cpu_ms(pids), written_mib(pids)
