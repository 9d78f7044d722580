"""How long the main operations take. Round 0 of the quick ones only warms caches."""

from collections.abc import Awaitable, Callable
from functools import partial

from e2b import Sandbox

from aenv.bench.breakdown import Stopwatch
from aenv.bench.context import Bench
from aenv.bench.node import Subject
from aenv.bench.rows import Row, Series, drop_warm_up
from aenv.bench.waiting import quiet
from aenv.tasks import gather

FORKS = 16
BARE = "bare VMM"
ANSWER = "to the end of a first command"


async def create(bench: Bench) -> list[Row]:
    node, ours, bare = bench.node, Stopwatch(bench.node, "start"), Series(BARE)

    async def create_one() -> list[Sandbox]:
        return [await node.create()]

    await node.kill(await node.create())  # A template's first create gives it no spares.
    for _ in range(bench.rounds + 1):
        await quiet(node)
        await node.kill(*await ours.time(create_one))
        async with bench.bare.prepare(bench.bare_base) as machine:
            await quiet(node)
            await bare.time(machine.start_and_answer())
    ours.drop_warm_up()
    drop_warm_up(bare)
    return [
        Row(f"create, {ANSWER}", "ms", ours.to_answer, bare, at_most=1, breakdown=ours.breakdown),
        Row("aenv's own share of a create", "ms", ours.breakdown.aenv, bare, at_most=0.1),
    ]


class _Pauses:
    """Pauses on one node, each followed at once by a resume."""

    def __init__(self, node: Subject) -> None:
        self.pause, self.resume = Stopwatch(node, "pause"), Stopwatch(node, "resume")
        self.later_resume = Stopwatch(node, "resume")
        self._node = node

    async def play_round(self, *all_nodes: Subject, also_later: bool = False) -> None:
        async def call(method: Callable[[], object]) -> list[Sandbox]:
            await self._node.call(method)
            return [sandbox]

        async with self._node.sandbox() as sandbox:
            await quiet(*all_nodes)
            await self.pause.time(partial(call, sandbox.pause))
            await self.resume.time(partial(call, sandbox.connect))
        if also_later:
            async with self._node.sandbox() as sandbox:
                await call(sandbox.pause)
                await quiet(*all_nodes)
                await self.later_resume.time(partial(call, sandbox.connect))


async def pause_and_resume(bench: Bench) -> list[Row]:
    capture, ended = Series("bare capture"), Series("that, and the VMM's end")
    reply, answer = Series(BARE), Series(BARE)

    async def play_bare_round(*nodes: Subject) -> None:
        async with bench.bare.prepare(bench.bare_base) as machine:
            await machine.start_and_answer()
            await quiet(*nodes)
            await ended.time(_in_turn(capture.time(machine.save()), machine.vm.process.kill))
            image = await machine.image()
        async with bench.bare.prepare(image) as machine:
            await quiet(*nodes)
            await answer.time(_in_turn(reply.time(machine.start()), partial(machine.run, "true")))
        bench.bare.discard(image)

    async with bench.second_node("sealed", AENV_DURABILITY="sealed") as other:
        committed, sealed = _Pauses(bench.node), _Pauses(other)
        for _ in range(bench.rounds + 1):
            await committed.play_round(bench.node, other, also_later=True)
            await sealed.play_round(bench.node, other)
            await play_bare_round(bench.node, other)
        await other.stop()
    later = committed.later_resume
    for watch in committed.pause, committed.resume, later, sealed.pause, sealed.resume:
        watch.drop_warm_up()
    drop_warm_up(capture, ended, reply, answer)
    quick, safe, resume = sealed.pause, committed.pause, committed.resume
    return [
        Row("pause, sealed", "ms", quick.to_reply, capture, 1.25, breakdown=quick.breakdown),
        Row("pause, committed", "ms", safe.to_reply, capture, breakdown=safe.breakdown),
        Row("pause, sealed, beside a bare one that ends its VMM", "ms", quick.to_reply, ended),
        Row("resume, from request to reply", "ms", resume.to_reply, reply, at_most=1.25),
        Row(f"resume, {ANSWER}", "ms", resume.to_answer, answer, 1.25, breakdown=resume.breakdown),
        Row(f"resume after a sealed pause, {ANSWER}", "ms", sealed.resume.to_answer, answer),
        Row("aenv's own share of a resume", "ms", resume.breakdown.aenv, answer, at_most=0.1),
        Row("resume once the node has been idle, to its reply", "ms", later.to_reply, reply),
        Row(f"the same, {ANSWER}", "ms", later.to_answer, answer, breakdown=later.breakdown),
        Row("aenv's own share of that", "ms", later.breakdown.aenv, answer),
    ]


async def fork(bench: Bench) -> list[Row]:
    node, ours, bare = bench.node, Stopwatch(bench.node, "start"), Series(BARE)
    count = bench.scaled(FORKS)
    for _ in range(bench.few_rounds):
        async with node.sandbox() as source:
            await quiet(node)
            await node.kill(*await ours.time(partial(node.fork, source, count)))
        bare.samples.append(await _bare_fork(bench, count))
    title = f"fork of {count}, until all have run a command"
    return [Row(title, "ms", ours.to_answer, bare, at_most=1.1, breakdown=ours.breakdown)]


async def _bare_fork(bench: Bench, count: int) -> float:
    """One capture, and then all the restores at once."""
    steps = Series("steps")
    async with bench.bare.prepare(bench.bare_base) as source:
        await source.start_and_answer()
        await quiet(bench.node)
        await steps.time(source.save())
        image = await source.image()
    async with bench.bare.prepare_many(image, count) as children:
        await quiet(bench.node)
        await steps.time(gather(child.start_and_answer for child in children))
    bench.bare.discard(image)
    return sum(steps.samples)


async def _in_turn(first: Awaitable[None], then: Callable[[], Awaitable[None]]) -> None:
    await first
    await then()
