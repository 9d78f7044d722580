"""Nodes that take turns at the same operations, and the CPU time that each costs them."""

from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from e2b import Sandbox

from aenv.bench.context import BenchContext
from aenv.bench.cpu_meter import CpuMeter, Reading
from aenv.bench.node import BenchNode, run_node
from aenv.bench.rows import Series
from aenv.bench.waiting import wait_until_idle

CREATE = "create, a command and a kill"
PAUSE = "pause, resume at once and a command"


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

    async def measure_creates(self, count: int) -> None:
        await self.node.warm_up()
        async with self.measure(CREATE, count):
            for _ in range(count):
                await self.node.kill(await self.node.create_and_run())

    async def measure_pauses(self, sandbox: Sandbox, count: int) -> None:
        async with self.measure(PAUSE, count):
            for _ in range(count):
                await self.node.call(sandbox.pause)
                await self.node.run(await self.node.call(sandbox.connect))


@asynccontextmanager
async def metered_nodes(
    bench: BenchContext, environments: Mapping[str, Mapping[str, str]], module: str = "aenv"
) -> AsyncIterator[list[MeteredNode]]:
    """Run a node for each label's environment. Each has its own store."""
    async with AsyncExitStack() as stack:
        folder, sides = stack.enter_context(bench.temporary_folder()), list[MeteredNode]()
        for label, environment in environments.items():
            sides.append(side := MeteredNode(folder / str(len(sides)), environment, label))
            stack.push_async_callback(side.aclose)
            await side.start(module)
        yield sides
