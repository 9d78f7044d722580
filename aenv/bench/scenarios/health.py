"""Whether a node goes on answering while it works hard."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from e2b import Sandbox

from aenv.bench import health_probe
from aenv.bench.context import BenchContext
from aenv.bench.node import BenchNode, require_all
from aenv.bench.probes import probing
from aenv.bench.rows import Row, Series
from aenv.bench.waiting import wait_until_idle
from aenv.tasks import gather

FORKS, COMMITTED_MIB = 32, 64
_DIRTY = f"head -c {COMMITTED_MIB}M /dev/urandom > /dev/shm/new"


async def health(bench: BenchContext) -> list[Row]:
    count, ours, bare = bench.scaled(FORKS), Series("aenv"), Series("beside the bare VMM")
    image = await bench.bare.capture_of(bench.bare_base)
    for _ in range(bench.few_rounds):
        ours.samples.append(await _under_own_load(bench.node, count))
        async with (
            bench.bare.prepare(bench.bare_base) as other,
            bench.bare.prepare_many(image, count) as children,
        ):

            async def commit() -> None:
                await other.save_and_resume()
                (await bench.bare.copy(other.vm.changed_pages)).unlink()

            await other.start()
            await other.run(_DIRTY)
            bare.samples.append(await _p95(bench.node, [commit, *(x.start for x in children)]))
    image.delete()
    title = f"p95 of /health during a fork of {count} and a commit of {COMMITTED_MIB} MiB"
    return [Row(title, "ms", ours, bare, at_most=5)]


async def _under_own_load(node: BenchNode, count: int) -> float:
    children: list[Sandbox] = []

    async def fork() -> None:
        children.extend(require_all(await node.fork_widely(source, count)))

    async with node.sandbox() as source, node.sandbox() as other:
        await node.run(other, _DIRTY)
        p95 = await _p95(node, [fork, partial(node.call, other.create_snapshot)])
    await node.kill(*children)
    return p95


async def _p95(node: BenchNode, load: Sequence[Callable[[], Awaitable[object]]]) -> float:
    await wait_until_idle(node)
    address = node.api.base_url.netloc.decode()
    async with probing("/health", health_probe.__name__, address) as waits:
        await gather(load)
    return Series("waits", waits).p95
