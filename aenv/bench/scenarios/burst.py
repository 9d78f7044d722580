"""More creates at once than the pools can serve."""

from contextlib import AsyncExitStack
from functools import partial

from e2b import Sandbox

from aenv.bench.baseline import BareMachine, Image
from aenv.bench.context import Bench
from aenv.bench.rows import Row, Series
from aenv.bench.waiting import quiet
from aenv.config import Config
from aenv.tasks import gather

OVER_POOL, TEMPLATES = 4, 3


async def burst(bench: Bench) -> list[Row]:
    node, count = bench.node, max(TEMPLATES, bench.scaled(OVER_POOL * Config().pool_size))
    each, bare_each = Series("aenv"), Series("bare VMM")
    whole, bare_whole = Series("aenv"), Series("bare VMM")
    pairs = [await _make_template(bench, number) for number in range(TEMPLATES)]
    chosen = [pairs[number % TEMPLATES][0] for number in range(count)]

    async def create_and_answer(template: str) -> Sandbox:
        return await node.run(await node.create(template))

    async def create(template: str) -> Sandbox:
        return await each.time(create_and_answer(template))

    async def restore(machine: BareMachine) -> None:
        await bare_each.time(machine.start_and_answer())

    for template, _ in pairs * 2:  # To warm their pages, and to give them spares.
        await node.kill(await create_and_answer(template))
    for _ in range(bench.few_rounds):
        await quiet(node)
        await node.kill(*await whole.time(gather(partial(create, name) for name in chosen)))
        async with AsyncExitStack() as stack:
            machines = []
            for template, image in pairs:
                share = bench.bare.prepare_many(image, chosen.count(template))
                machines += await stack.enter_async_context(share)
            await quiet(node)
            await bare_whole.time(gather(partial(restore, machine) for machine in machines))
    for _, image in pairs:
        bench.bare.discard(image)
    title = f"burst of {count} creates over {TEMPLATES} templates"
    return [
        Row(f"{title}, each to the end of a first command", "ms", each, bare_each, at_most=1.25),
        # A queue would improve the median and not the end, so both are bounded.
        Row(f"{title}, until all have run a command", "ms", whole, bare_whole, at_most=1.25),
    ]


async def _make_template(bench: Bench, number: int) -> tuple[str, Image]:
    """The node's, and the bare VMM's."""
    node, command = bench.node, f"echo {number} > /dev/shm/number"
    source = await node.run(await node.create(), command)
    snapshot = await node.call(source.create_snapshot)
    await node.kill(source)
    return snapshot.snapshot_id, await bench.bare.capture_of(bench.bare_base, command)
