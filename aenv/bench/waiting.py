"""Waiting until background work has ended, and until a figure has come to rest."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress

import trio

from aenv.bench.node import Subject
from aenv.bench.procfs import cpu_ms

# Longer than the pools wait before they refill.
SETTLE = 0.6
QUIET_WINDOW, QUIET_LOAD, QUIET_LIMIT = 0.1, 0.1, 15.0
SAMPLE_EVERY = 2.0
TOLERANCE = 0.01

log = logging.getLogger(__name__)


async def quiet(*nodes: Subject) -> None:
    """Before a clock starts, so that neither side pays for the other's background work."""
    await trio.sleep(SETTLE)
    with trio.move_on_after(QUIET_LIMIT):
        while True:
            # A guest is never quite idle.
            pids = {pid for node in nodes for pid in node.processes() - node.vmms().keys()}
            pids.add(os.getpid())
            with suppress(OSError):  # One of them has ended, which is work too.
                before = cpu_ms(pids)
                await trio.sleep(QUIET_WINDOW)
                if cpu_ms(pids) - before < QUIET_LOAD * QUIET_WINDOW * 1000:
                    return
    log.warning("the nodes were still busy after %.0f s, and the clock starts anyway", QUIET_LIMIT)


async def settled(read: Callable[[], float], *, still_for: float, limit: float) -> float:
    """The figure once it has stood still for some seconds, or as it is at the limit."""
    samples: list[float] = []
    with trio.move_on_after(limit):
        while True:
            samples.append(read())
            if _is_still(samples, round(still_for / SAMPLE_EVERY) + 1):
                return samples[-1]
            await trio.sleep(SAMPLE_EVERY)
    log.warning("a figure had not settled after %.0f s, and is taken as it is", limit)
    return read()


def _is_still(samples: Sequence[float], count: int) -> bool:
    last = samples[-count:]
    return len(last) == count and max(last) - min(last) <= TOLERANCE * max(last)
