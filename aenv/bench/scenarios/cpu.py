"""The CPU time that each operation costs the node. It stays when guests are fast, as on KVM."""

import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from aenv.bench import crowded_node
from aenv.bench.context import BenchContext
from aenv.bench.cpu_meter import CpuMeter, Reading
from aenv.bench.node import BenchNode, run_node
from aenv.bench.release import FIRST_RELEASE
from aenv.bench.rows import Row, Series
from aenv.bench.waiting import wait_until_idle
from aenv.errors import HostError
from aenv.tasks import gather

# How many operations make one sample.
CREATES, COMMANDS, PAUSES, RESUMES, FORKS = 24, 100, 9, 9, 6
FORK_WIDTH = 4
WORKERS, WIDE_FORK = 8, 32
CROWD = 1000

CREATE = "create, a command and a kill"
COMMAND = "a further command"
PAUSE = "pause, resume at once and a command"
RESUME = "resume and a command, after a restart"
FORK = f"fork of {FORK_WIDTH}, with a command and a kill in each"


class MeteredNode:
    """A node of either release, and what each kind of operation has cost it."""

    node: BenchNode

    def __init__(self, home: Path, environment: Mapping[str, str], label: str) -> None:
        self.total = defaultdict[str, Series](lambda: Series(label))
        self.busiest = defaultdict[str, Series](lambda: Series(label))
        self._home = home
        self._meter = CpuMeter(home.with_suffix(".bin"), environment)
        self._running = AsyncExitStack()

    async def start(self, module: str = "aenv") -> None:
        running = run_node(self._home, self._meter.environment, module=module)
        self.node = await self._running.enter_async_context(running)

    async def restart(self) -> None:
        await self.node.stop()
        await self.aclose()
        await self.start()

    async def aclose(self) -> None:
        await self._running.aclose()

    def read(self) -> Reading:
        return self._meter.read(self.node)

    @asynccontextmanager
    async def measure(self, name: str, count: int) -> AsyncIterator[None]:
        """Add a sample for a body that does `count` operations, with the work that they leave."""
        await wait_until_idle(self.node)
        before = self.read()
        yield
        await wait_until_idle(self.node)
        used = self.read().since(before)
        self.total[name].samples.append(used.total / count)
        self.busiest[name].samples.append(used.busiest / count)


@asynccontextmanager
async def both_releases(bench: BenchContext, workers: int) -> AsyncIterator[list[MeteredNode]]:
    """Run a node of this release and, with `--against`, one of the other. Each has its store."""
    environments = {"aenv": {**bench.environment, "AENV_WORKERS": str(workers)}}
    if other := bench.against:
        environments[other.commit] = other.environment(bench.environment, workers)
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=bench.node.home.parent)))
        sides = [MeteredNode(folder / label, each, label) for label, each in environments.items()]
        for side in sides:
            stack.push_async_callback(side.aclose)
            await side.start()
        yield sides


def beside(bench: BenchContext, title: str, series: list[Series], target: float | None) -> Row:
    """Make a row of this release's samples, and the other's if there are any."""
    ours, theirs, *_ = *series, None
    assert ours is not None
    applies = bench.against is not None and bench.against.commit == FIRST_RELEASE
    return Row(title, "ms", ours, theirs, at_most=target if applies else None)


def bound(bench: BenchContext, title: str, busiest: list[Series]) -> Row:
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
        beside(bench, f"CPU of {title}", [side.total[name] for side in sides], in_all),
        beside(bench, f"CPU of {title}: the busiest process", busiest, in_busiest),
        bound(bench, f"bound on the rate of {title}", busiest),
    ]


async def operations(bench: BenchContext) -> list[Row]:
    async with both_releases(bench, workers=1) as sides:
        for side in sides:
            await create_and_kill(side.node, 2)  # The second fills the warm pool.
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
    async with both_releases(bench, WORKERS) as sides:
        for _ in range(bench.few_rounds):
            for side in sides:
                await create_and_kill(side.node, 2 * WORKERS)
                async with side.measure(CREATE, creates):
                    await create_and_kill(side.node, creates)
                async with side.node.sandbox() as source, side.measure(child, children):
                    for each in await side.node.fork_widely(source, children):
                        await side.node.kill(await side.node.run(each))
    rows = []
    for name, target in (CREATE, 1 / 16), (child, 1 / 8):
        rows += _rows(bench, sides, name, f"{name}, with {WORKERS} workers", in_busiest=target)
    return rows


async def in_a_crowd(bench: BenchContext) -> list[Row]:
    # The crowd has no guests to sample.
    environment = {**bench.environment, "AENV_WORKERS": "1", "AENV_METRICS_INTERVAL": "1d"}
    environment["AENV_MAX_SANDBOXES"] = str(2 * CROWD)
    count = bench.scaled(CROWD)
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=bench.node.home.parent)))
        sides = [MeteredNode(folder / label, environment, label) for label in ("aenv", "none")]
        for side in sides:
            stack.push_async_callback(side.aclose)
            await side.start(crowded_node.__name__)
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


async def create_and_kill(node: BenchNode, count: int) -> None:
    for _ in range(count):
        await node.kill(await node.create_and_run())


async def _create(bench: BenchContext, side: MeteredNode) -> None:
    await create_and_kill(side.node, 2)
    async with side.measure(CREATE, count := bench.scaled(CREATES)):
        await create_and_kill(side.node, count)


async def _command(bench: BenchContext, side: MeteredNode) -> None:
    count = bench.scaled(COMMANDS)
    async with side.node.sandbox() as sandbox, side.measure(COMMAND, count):
        for _ in range(count):
            await side.node.run(sandbox)


async def _pause(bench: BenchContext, side: MeteredNode) -> None:
    node, count = side.node, bench.scaled(PAUSES)
    async with node.sandbox() as sandbox, side.measure(PAUSE, count):
        for _ in range(count):
            await node.call(sandbox.pause)
            await node.run(await node.call(sandbox.connect))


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
