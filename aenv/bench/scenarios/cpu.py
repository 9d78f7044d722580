"""The CPU time that each operation costs the node. It stays when guests are fast, as on KVM."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from aenv.bench import crowded_node
from aenv.bench.context import BenchContext
from aenv.bench.metered_node import CREATE, PAUSE, MeteredNode, metered_nodes
from aenv.bench.node import require_all
from aenv.bench.release import FIRST_RELEASE
from aenv.bench.rows import Row, Series
from aenv.errors import HostError
from aenv.tasks import gather

# How many operations make one sample.
CREATES, COMMANDS, PAUSES, RESUMES, FORKS = 24, 100, 9, 9, 6
FORK_WIDTH = 4
WORKERS, WIDE_FORK = 8, 32
CROWD = 1000

COMMAND = "a further command"
RESUME = "resume and a command, after a restart"
FORK = f"fork of {FORK_WIDTH}, with a command and a kill in each"


def _both_releases(
    bench: BenchContext, workers: int
) -> AbstractAsyncContextManager[list[MeteredNode]]:
    """Run a node of this release and, with `--against`, one of the other."""
    environments = {"aenv": {**bench.environment, "AENV_WORKERS": str(workers)}}
    if other := bench.against:
        environments[other.commit] = other.environment(bench.environment, workers)
    return metered_nodes(bench, environments)


def _beside(bench: BenchContext, title: str, series: list[Series], target: float | None) -> Row:
    """Make a row of this release's samples, and the other's if there are any."""
    ours, theirs, *_ = *series, None
    assert ours is not None
    applies = bench.against is not None and bench.against.commit == FIRST_RELEASE
    return Row(title, "ms", ours, theirs, at_most=target if applies else None)


def _bound(bench: BenchContext, title: str, busiest: list[Series]) -> Row:
    """One process has one core at most, so its cost limits the rate on any number of them."""
    rates = [Series(each.label, [1000 / ms for ms in each.samples]) for each in busiest]
    return Row(title, "/s", rates[0], rates[1] if bench.against else None)


def _rows(
    bench: BenchContext,
    sides: list[MeteredNode],
    name: str,
    title: str,
    *,
    in_all: float | None = None,
    in_busiest: float | None = None,
) -> list[Row]:
    """Make one operation's rows, with these targets."""
    busiest = [side.busiest[name] for side in sides]
    return [
        _beside(bench, f"CPU of {title}", [side.total[name] for side in sides], in_all),
        _beside(bench, f"CPU of {title}: the busiest process", busiest, in_busiest),
        _bound(bench, f"bound on the rate of {title}", busiest),
    ]


async def operations(bench: BenchContext) -> list[Row]:
    async with _both_releases(bench, workers=1) as sides:
        for _ in range(bench.few_rounds):
            for measure, _ in _OPERATIONS.values():
                for side in sides:
                    await measure(bench, side)
    rows = []
    for name, (_, target) in _OPERATIONS.items():
        rows += _rows(bench, sides, name, name, in_all=target)
    return rows


async def with_workers(bench: BenchContext) -> list[Row]:
    """What the busiest process does bounds the rate of a host that has cores for all of them."""
    creates, children = WORKERS * bench.scaled(4), bench.scaled(WIDE_FORK)
    child = f"a child of a fork of {children}, with a command and a kill"
    async with _both_releases(bench, WORKERS) as sides:
        for _ in range(bench.few_rounds):
            for side in sides:
                await side.measure_creates(creates)
                async with side.node.sandbox() as source, side.measure(child, children):
                    for each in require_all(await side.node.fork_widely(source, children)):
                        await side.node.kill(await side.node.run(each))
    rows = []
    for name, target in (CREATE, 1 / 16), (child, 1 / 8):
        rows += _rows(bench, sides, name, f"{name}, with {WORKERS} workers", in_busiest=target)
    return rows


async def in_a_crowd(bench: BenchContext) -> list[Row]:
    environment = {**bench.environment, **crowded_node.SETTINGS}
    environment["AENV_MAX_SANDBOXES"] = str(2 * CROWD)
    count = bench.scaled(CROWD)
    environments = dict.fromkeys(["aenv", "none"], environment)
    async with metered_nodes(bench, environments, crowded_node.__name__) as sides:
        create = partial(sides[0].node.create, envs={crowded_node.MARKER: "1"})
        await gather([create] * count, limit=4)
        for _ in range(bench.few_rounds):
            for side in sides:
                await _create(bench, side)
        (info,) = (await sides[0].node.api.get("/nodes")).json()
        if info["sandboxCount"] != count:
            raise HostError(f"only {info['sandboxCount']} of the {count} sandboxes still run")
    crowded, alone = (side.total[CREATE] for side in sides)
    return [Row(f"CPU of {CREATE}, beside {count:,} running", "ms", crowded, alone, at_most=1.2)]


async def _create(bench: BenchContext, side: MeteredNode) -> None:
    await side.measure_creates(bench.scaled(CREATES))


async def _command(bench: BenchContext, side: MeteredNode) -> None:
    count = bench.scaled(COMMANDS)
    async with side.node.sandbox() as sandbox, side.measure(COMMAND, count):
        for _ in range(count):
            await side.node.run(sandbox)


async def _pause(bench: BenchContext, side: MeteredNode) -> None:
    async with side.node.sandbox() as sandbox:
        await side.measure_pauses(sandbox, bench.scaled(PAUSES))


async def _resume(bench: BenchContext, side: MeteredNode) -> None:
    paused, resumed = [], []
    for _ in range(bench.scaled(RESUMES)):
        paused.append(sandbox := await side.node.create_and_run())
        await side.node.call(sandbox.pause)
    await side.restart()
    node = side.node
    async with side.measure(RESUME, len(paused)):
        for each in paused:
            resumed.append(await node.run(await node.connect(each.sandbox_id)))
    await node.kill(*resumed)


async def _fork(bench: BenchContext, side: MeteredNode) -> None:
    node, count = side.node, bench.scaled(FORKS)
    async with node.sandbox() as source, side.measure(FORK, count):
        for _ in range(count):
            for child in await node.fork(source, FORK_WIDTH):
                await node.kill(await node.run(child))


_OPERATIONS: dict[str, tuple[Callable[[BenchContext, MeteredNode], Awaitable[None]], float]] = {
    CREATE: (_create, 0.35),
    COMMAND: (_command, 0.6),
    PAUSE: (_pause, 0.25),
    RESUME: (_resume, 0.5),
    FORK: (_fork, 0.4),
}
