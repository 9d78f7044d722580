"""Waits for background work to end, for another release's turn, or for a stable reading."""

import logging
import os
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

import trio

from aenv.bench.node import BenchNode
from aenv.bench.procfs import cpu_ms
from aenv.tasks import gather

# Longer than the pools wait before they refill.
REFILL_DELAY = 0.6
IDLE_WINDOW, MAX_IDLE_LOAD, IDLE_TIMEOUT = 0.1, 0.1, 15.0
IDLE_LOAD_OF_WORKER = 0.01  # For its timers. Without this, 32 workers would never seem idle.
SAMPLE_INTERVAL = 2.0
TOLERANCE = 0.01

T = TypeVar("T")

_turn = ContextVar[trio.Semaphore | None]("turn", default=None)

log = logging.getLogger(__name__)


async def in_turns(scenarios: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
    """Run one at a time, and switch at each `wait_until_idle`, since a host's speed drifts."""
    turn = trio.Semaphore(1)

    async def run(scenario: Callable[[], Awaitable[T]]) -> T:
        _turn.set(turn)
        async with turn:
            return await scenario()

    return await gather(partial(run, scenario) for scenario in scenarios)


async def wait_until_idle(*nodes: BenchNode) -> None:
    """Wait before a measurement, so that neither side pays for the other's background work."""
    await _wait_for_low_load(nodes)
    if turn := _turn.get():
        turn.release()
        await turn.acquire()


async def _wait_for_low_load(nodes: Sequence[BenchNode]) -> None:
    load = MAX_IDLE_LOAD + IDLE_LOAD_OF_WORKER * sum(len(node.workers()) - 1 for node in nodes)
    await trio.sleep(REFILL_DELAY)
    with trio.move_on_after(IDLE_TIMEOUT):
        while True:
            # A guest is never quite idle.
            pids = {pid for node in nodes for pid in node.processes() - node.vmms().keys()}
            pids.add(os.getpid())
            with suppress(OSError):  # One of them has ended, which is work too.
                before = cpu_ms(pids)
                await trio.sleep(IDLE_WINDOW)
                if cpu_ms(pids) - before < load * IDLE_WINDOW * 1000:
                    return
    log.warning("the nodes were still busy after %.0f s, and the clock starts anyway", IDLE_TIMEOUT)


async def read_when_stable(read: Callable[[], float], stable_for: float, timeout: float) -> float:
    """Return a reading once it has been stable for some seconds, or as it is at the timeout."""
    last: deque[float] = deque(maxlen=round(stable_for / SAMPLE_INTERVAL) + 1)
    with trio.move_on_after(timeout):
        while True:
            last.append(read())
            if len(last) == last.maxlen and max(last) - min(last) <= TOLERANCE * max(last):
                return last[-1]
            await trio.sleep(SAMPLE_INTERVAL)
    log.warning("a figure had not settled after %.0f s, and is taken as it is", timeout)
    return read()
