"""The sweeps of `--report`: one operation at rising levels, with enough samples for percentiles."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import trio
from e2b import ApiParams, Sandbox

from aenv.bench import workloads
from aenv.bench.context import FULL_ROUNDS, BenchContext, NotRun
from aenv.bench.levels import Level
from aenv.bench.node import BenchNode
from aenv.bench.rows import MIN_SAMPLES
from aenv.bench.scenarios.memory import STABLE_FOR, node_in_cgroup
from aenv.bench.sizing import Need, Room
from aenv.bench.waiting import read_when_stable, wait_until_idle
from aenv.config import MIB, Config
from aenv.tasks import gather

REPLY, COMMAND, ALL_COMMANDS = "reply", "first command", "all first commands"
WOKEN = "command's end"
# The readings of a level.
SECONDS, CLIENT_SECONDS = "seconds", "client CPU seconds"
USED_MIB, ADDED_MIB, ASLEEP, AWAKE_MIB = "MiB", "MiB added", "asleep", "private MiB awake"

# For each level of concurrency, how many creates it aims at with the default rounds.
CREATES = {1: 100, 10: 300, 50: 500}
PAUSES = FORKS = 60
FORK_WIDTHS = 1, 5, 10, 25, 50, 100
DENSITIES = 10, 30, 100, 300, 1000

SECONDS_PER_ROUND = 10  # Of `--rounds`, for each level.
OVERTIME = 3  # A level may take so many times as long to get a median.
MAX_ERRORS = 10  # Then a level stops, and the larger ones do not run.
TEST_SUITE_MEMORY = 32 * MIB
MAX_WORKING = 8  # Guests of the density sweep that work at once.
SETTLE_TIMEOUT = 120.0
LABELS = {"made-by": "bench"}

log = logging.getLogger(__name__)


class Sweep(NamedTuple):
    plan: Callable[[int], list[Level]]  # Takes the rounds.
    run: Callable[[BenchContext, list[Level]], Awaitable[None]]


def _goal(count: int, rounds: int) -> int:
    return math.ceil(count * rounds / FULL_ROUNDS)


def _plan_creates(rounds: int) -> list[Level]:
    return [
        Level(f"{size} at once" if size > 1 else "alone", size, (REPLY, COMMAND), _goal(n, rounds))
        for size, n in CREATES.items()
    ]


async def _create(bench: BenchContext, levels: list[Level]) -> None:
    node = bench.node

    async def create_one(level: Level) -> None:
        with level.attempt() as end:
            sandbox = await node.create(metadata=LABELS)
            end(REPLY)
            await node.run(sandbox)
            end(COMMAND)

    async def run_round(level: Level) -> None:
        await wait_until_idle(node)
        with _metering(level):
            await gather([partial(create_one, level)] * level.size)

    await _run_levels(bench, node, levels, run_round)


def _plan_pauses(rounds: int) -> list[Level]:
    goal = _goal(PAUSES, rounds)
    return [
        Level("pause", 1, (REPLY,), goal),
        Level("resume at once", 1, (REPLY, COMMAND), goal),
        Level("resume in a new VMM", 1, (REPLY, COMMAND), goal),
    ]


async def _pause(bench: BenchContext, levels: list[Level]) -> None:
    pause, at_once, later = levels

    async def time_pause(level: Level) -> None:
        sandbox = await bench.node.create_and_run(metadata=LABELS)
        await wait_until_idle(bench.node)
        with level.attempt() as end:
            await bench.node.call(sandbox.pause)
            end(REPLY)

    async def time_resume(node: BenchNode, level: Level) -> None:
        sandbox = await node.create_and_run(metadata=LABELS)
        await node.call(sandbox.pause)
        if level is later:
            await wait_until_idle(node)
        with level.attempt() as end:
            await node.call(sandbox.connect)
            end(REPLY)
            await node.run(sandbox)
            end(COMMAND)

    await _run_levels(bench, bench.node, [pause], time_pause)
    await _run_levels(bench, bench.node, [at_once], partial(time_resume, bench.node))
    async with bench.second_node("unkept", AENV_KEEP_STOPPED="0s") as other:
        await _run_levels(bench, other, [later], partial(time_resume, other))
        await other.stop()


def _plan_forks(rounds: int) -> list[Level]:
    goal = _goal(FORKS, rounds)
    return [Level(f"fork of {size}", size, (REPLY, ALL_COMMANDS), goal) for size in FORK_WIDTHS]


async def _fork(bench: BenchContext, levels: list[Level]) -> None:
    node = bench.node

    async def run_in(child: Sandbox, level: Level) -> bool:
        with level.counting_errors():
            await node.run(child)
            return True
        return False

    async def run_round(level: Level) -> None:
        source = await node.create_and_run(metadata=LABELS)
        await wait_until_idle(node)
        with _metering(level), level.attempt() as end:
            results = await node.fork_widely(source, level.size)
            children = [each for each in results if isinstance(each, Sandbox)]
            if len(children) == level.size:
                end(REPLY)
            for error in (each for each in results if isinstance(each, Exception)):
                level.record(error)
            if sum(await gather(partial(run_in, each, level) for each in children)) == level.size:
                end(ALL_COMMANDS)

    await _run_levels(bench, node, levels, run_round)


def _plan_densities(rounds: int) -> list[Level]:
    return [Level(f"{size:,} sandboxes", size, (WOKEN,), size) for size in DENSITIES]


async def _density(bench: BenchContext, levels: list[Level]) -> None:
    """Each level adds sandboxes to those of the last."""
    room, sandboxes = bench.room(), list[Sandbox]()
    at_once = min(room.cpus, MAX_WORKING)

    async def add_one(level: Level) -> None:
        if level.errors.total() < MAX_ERRORS:
            with level.counting_errors():
                sandbox = await node.run(
                    await node.create(metadata=LABELS), workloads.run_test_suite()
                )
                sandboxes.append(sandbox)
                level.activity = f"{len(sandboxes)} have started"
                reply = await node.api.get(f"/sandboxes/{sandbox.sandbox_id}/memory")
                private = reply.raise_for_status().json()["memPrivate"]
                level.readings[AWAKE_MIB].append(private / MIB)

    async def wake(sandbox: Sandbox, level: Level) -> None:
        with level.attempt() as end:
            await node.run(sandbox)
            end(WOKEN)

    async def run_level(level: Level) -> None:
        await gather([partial(add_one, level)] * (level.size - len(sandboxes)), limit=at_once)
        if len(sandboxes) < level.size:
            raise NotRun(f"only {len(sandboxes)} of them started")
        level.activity = "waiting for their memory to settle"
        await trio.sleep(Config().reclaim_after)  # Until then it could be stable, and fall later.
        used = await read_when_stable(group.used_mib, STABLE_FOR, SETTLE_TIMEOUT)
        level.activity = "waking them"
        (info,) = (await node.api.get("/nodes")).raise_for_status().json()
        await gather((partial(wake, each, level) for each in sandboxes), limit=at_once)
        if level.errors:  # One that had died would have cost nothing.
            raise NotRun("not all of them answered, so their memory is not shown")
        level.readings |= {USED_MIB: [used], ADDED_MIB: [used - empty]}
        level.readings[ASLEEP] = [info["sleepingCount"]]

    if fitting := _those_that_fit(levels, room, TEST_SUITE_MEMORY):
        async with node_in_cgroup(bench) as (node, group):
            _stop_retries(node)
            empty = await read_when_stable(group.used_mib, STABLE_FOR, SETTLE_TIMEOUT)
            await _in_order(fitting, run_level)
            await node.kill_labelled(LABELS)  # Or the node's stop would store them all.


SWEEPS = {
    "create": Sweep(_plan_creates, _create),
    "pause": Sweep(_plan_pauses, _pause),
    "fork": Sweep(_plan_forks, _fork),
    "density": Sweep(_plan_densities, _density),
}


async def _run_levels(
    bench: BenchContext,
    node: BenchNode,
    levels: Sequence[Level],
    run_round: Callable[[Level], Awaitable[None]],
) -> None:
    """Repeat a round at each level that fits. The first only warms up."""

    async def run_once(level: Level) -> None:
        if shortage := bench.room().shortage(Need()):
            raise NotRun(shortage)
        try:
            await run_round(level)
        except Exception as error:  # What a round prepares can fail too.
            level.record(error, "before the timing: ")
        with level.counting_errors("after the timing: "):
            await node.kill_labelled(LABELS)
        if level.errors.total() >= MAX_ERRORS:
            raise NotRun(f"it had {level.errors.total()} errors")

    async def run_level(level: Level) -> None:
        level.is_warming_up, level.activity = True, "warming up"
        await run_once(level)
        level.is_warming_up, start = False, trio.current_time()
        while wants_more(level, (trio.current_time() - start) / (SECONDS_PER_ROUND * bench.rounds)):
            level.activity = f"{level.attempts} of up to {level.goal} timed"
            await run_once(level)

    if fitting := _those_that_fit(levels, bench.room()):
        _stop_retries(node)
        await node.warm_up()
        await _in_order(fitting, run_level)


def wants_more(level: Level, time_used: float) -> bool:
    """Whether a level should make another round, having used this share of its time."""
    limit = OVERTIME if level.attempts < MIN_SAMPLES[50] else 1
    return level.attempts < level.goal and time_used < limit


async def _in_order(levels: Sequence[Level], run: Callable[[Level], Awaitable[None]]) -> None:
    """Run levels until one has to stop, since a larger one would only do worse."""
    for position, level in enumerate(levels):
        level.activity = "starting"
        try:
            await run(level)
        except NotRun as reason:
            log.warning("  %s stopped: %s", level.name, reason)
            level.stopped_by = str(reason)
            for larger in levels[position + 1 :]:
                larger.stopped_by = "a smaller level had to stop"
            return
        finally:
            level.activity = None
        level.stopped_by = None
        log.info("  %s: %d timed, %d errors", level.name, level.attempts, level.errors.total())


def _those_that_fit(levels: Sequence[Level], room: Room, each: int = 0) -> list[Level]:
    fitting = []
    for level in levels:
        if shortage := room.shortage(Need(level.size, each)):
            log.info("  %s is not run: %s", level.name, shortage)
            level.stopped_by = shortage
        else:
            fitting.append(level)
    return fitting


def _stop_retries(node: BenchNode) -> None:
    """A refusal that the SDK retried would show only as a slow success. Older SDKs never do."""
    if "retries" in ApiParams.__annotations__:
        node.options["retries"] = 0


@contextmanager
def _metering(level: Level) -> Iterator[None]:
    """Read the clock and the client's CPU time around a round in which nothing fails."""
    wall, cpu, errors = time.perf_counter(), time.process_time(), level.errors.total()
    yield
    if not level.is_warming_up and level.errors.total() == errors:
        level.readings[SECONDS].append(time.perf_counter() - wall)
        level.readings[CLIENT_SECONDS].append(time.process_time() - cpu)
