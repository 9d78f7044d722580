"""How long the main operations take. Round 0 of the quick ones only warms caches."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

from e2b import Sandbox

from aenv.bench.baseline import BareSnapshot, BareVm
from aenv.bench.breakdown import Stopwatch
from aenv.bench.context import BenchContext
from aenv.bench.node import BenchNode
from aenv.bench.rows import Row, Series, drop_warm_up
from aenv.bench.waiting import wait_until_idle
from aenv.config import Config
from aenv.tasks import gather

FORKS = 16
BARE = "bare VMM"
TO_COMMAND = "to the end of a first command"
OVER_POOL, TEMPLATES = 4, 3


async def create(bench: BenchContext) -> list[Row]:
    node, ours, bare = bench.node, Stopwatch(bench.node, "start"), Series(BARE)

    async def create_one() -> list[Sandbox]:
        return [await node.create()]

    await node.warm_up()
    for _ in range(bench.rounds + 1):
        await wait_until_idle(node)
        await node.kill(*await ours.time(create_one))
        async with bench.bare.prepare(bench.bare_base) as machine:
            await wait_until_idle(node)
            await bare.time(machine.start_and_run())
    ours.drop_warm_up()
    drop_warm_up(bare)
    title = f"create, {TO_COMMAND}"
    return [
        Row(title, "ms", ours.to_command, bare, at_most=1, breakdown=ours.breakdown),
        Row("aenv's own share of a create", "ms", ours.breakdown.aenv, bare, at_most=0.1),
    ]


class _Pauses:
    """Times pauses on one node, each followed at once by a resume."""

    def __init__(self, node: BenchNode) -> None:
        self.pause, self.resume = Stopwatch(node, "pause"), Stopwatch(node, "resume")
        self.later_resume = Stopwatch(node, "resume")
        self._node = node

    async def run_round(self, *all_nodes: BenchNode, also_later: bool = False) -> None:
        async def call(method: Callable[[], object]) -> list[Sandbox]:
            await self._node.call(method)
            return [sandbox]

        async with self._node.sandbox() as sandbox:
            await wait_until_idle(*all_nodes)
            await self.pause.time(partial(call, sandbox.pause))
            await self.resume.time(partial(call, sandbox.connect))
        if also_later:
            async with self._node.sandbox() as sandbox:
                await call(sandbox.pause)
                await wait_until_idle(*all_nodes)
                await self.later_resume.time(partial(call, sandbox.connect))


async def pause_and_resume(bench: BenchContext) -> list[Row]:
    capture, ended = Series("bare capture"), Series("that, and the VMM's end")
    reply, answer = Series(BARE), Series(BARE)

    async def run_bare_round(*nodes: BenchNode) -> None:
        async with bench.bare.prepare(bench.bare_base) as machine:
            await machine.start_and_run()
            await wait_until_idle(*nodes)
            await ended.time(_then(capture.time(machine.save()), machine.vm.process.kill))
            image = await bench.bare.export(machine)
        async with bench.bare.prepare(image) as machine:
            await wait_until_idle(*nodes)
            await answer.time(_then(reply.time(machine.start()), partial(machine.run, "true")))
        image.delete()

    async with bench.second_node("sealed", AENV_DURABILITY="sealed") as other:
        await gather([bench.node.warm_up, other.warm_up], limit=1)
        committed, sealed = _Pauses(bench.node), _Pauses(other)
        for _ in range(bench.rounds + 1):
            await committed.run_round(bench.node, other, also_later=True)
            await sealed.run_round(bench.node, other)
            await run_bare_round(bench.node, other)
        await other.stop()
    later = committed.later_resume
    for watch in committed.pause, committed.resume, later, sealed.pause, sealed.resume:
        watch.drop_warm_up()
    drop_warm_up(capture, ended, reply, answer)
    fast, safe, resume = sealed.pause, committed.pause, committed.resume
    resumed = f"resume, {TO_COMMAND}"
    return [
        Row("pause, sealed", "ms", fast.to_reply, capture, 1.25, breakdown=fast.breakdown),
        Row("pause, committed", "ms", safe.to_reply, capture, breakdown=safe.breakdown),
        Row("pause, sealed, beside a bare one that ends its VMM", "ms", fast.to_reply, ended),
        Row("resume, from request to reply", "ms", resume.to_reply, reply, at_most=1.25),
        Row(resumed, "ms", resume.to_command, answer, 1.25, breakdown=resume.breakdown),
        Row(f"resume after a sealed pause, {TO_COMMAND}", "ms", sealed.resume.to_command, answer),
        Row("aenv's own share of a resume", "ms", resume.breakdown.aenv, answer, at_most=0.1),
        Row("resume once the node has been idle, to its reply", "ms", later.to_reply, reply),
        Row(f"the same, {TO_COMMAND}", "ms", later.to_command, answer, breakdown=later.breakdown),
        Row("aenv's own share of that", "ms", later.breakdown.aenv, answer),
    ]


async def fork(bench: BenchContext) -> list[Row]:
    node, ours, bare = bench.node, Stopwatch(bench.node, "start"), Series(BARE)
    count = bench.scaled(FORKS)
    for _ in range(bench.few_rounds):
        async with node.sandbox() as source:
            await wait_until_idle(node)
            await node.kill(*await ours.time(partial(node.fork, source, count)))
        bare.samples.append(await _bare_fork(bench, count))
    title = f"fork of {count}, until all have run a command"
    return [Row(title, "ms", ours.to_command, bare, at_most=1.1, breakdown=ours.breakdown)]


async def _bare_fork(bench: BenchContext, count: int) -> float:
    """Time one capture, and then all the restores at once."""
    steps = Series("steps")
    async with bench.bare.prepare(bench.bare_base) as source:
        await source.start_and_run()
        await wait_until_idle(bench.node)
        await steps.time(source.save())
        image = await bench.bare.export(source)
    async with bench.bare.prepare_many(image, count) as children:
        await wait_until_idle(bench.node)
        await steps.time(gather(child.start_and_run for child in children))
    image.delete()
    return sum(steps.samples)


async def _then(first: Awaitable[None], second: Callable[[], Awaitable[None]]) -> None:
    await first
    await second()


async def burst(bench: BenchContext) -> list[Row]:
    """More creates at once than the pools can serve."""
    node, count = bench.node, max(TEMPLATES, bench.scaled(OVER_POOL * Config().pool_size))
    each, bare_each = Series("aenv"), Series(BARE)
    whole, bare_whole = Series("aenv"), Series(BARE)
    pairs = [await _make_template(bench, number) for number in range(TEMPLATES)]
    chosen = [pairs[number % TEMPLATES][0] for number in range(count)]

    async def create_one(template: str) -> Sandbox:
        return await each.time(node.create_and_run(template))

    async def restore(machine: BareVm) -> None:
        await bare_each.time(machine.start_and_run())

    for template, _ in pairs * 2:  # To warm their pages, and to fill the warm pool.
        await node.kill(await node.create_and_run(template))
    for _ in range(bench.few_rounds):
        await wait_until_idle(node)
        await node.kill(*await whole.time(gather(partial(create_one, name) for name in chosen)))
        async with AsyncExitStack() as stack:
            machines = []
            for template, image in pairs:
                share = bench.bare.prepare_many(image, chosen.count(template))
                machines += await stack.enter_async_context(share)
            await wait_until_idle(node)
            await bare_whole.time(gather(partial(restore, machine) for machine in machines))
    for _, image in pairs:
        image.delete()
    title = f"burst of {count} creates over {TEMPLATES} templates"
    return [
        Row(f"{title}, each {TO_COMMAND}", "ms", each, bare_each, at_most=1.25),
        # A queue would improve the median and not the end, so both are bounded.
        Row(f"{title}, until all have run a command", "ms", whole, bare_whole, at_most=1.25),
    ]


async def _make_template(bench: BenchContext, number: int) -> tuple[str, BareSnapshot]:
    """Make the same template on the node and for the bare VMM."""
    node, command = bench.node, f"echo {number} > /dev/shm/number"
    source = await node.run(await node.create(), command)
    snapshot = await node.call(source.create_snapshot)
    await node.kill(source)
    return snapshot.snapshot_id, await bench.bare.capture_of(bench.bare_base, command)
