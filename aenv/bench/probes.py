"""Measures latency from a process of its own, whose interpreter the benchmark cannot hold up."""

import json
import math
import select
import subprocess
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from aenv.errors import HostError


@asynccontextmanager
async def probing(subject: str, module: str, argument: str | Path) -> AsyncIterator[list[float]]:
    """Run a module that calls `report`. The list has its latencies once the body has ended."""
    process = await trio.lowlevel.open_process(
        [sys.executable, "-m", module, argument],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # The scheduler may share the CPUs out by session.
    )
    assert process.stdin and process.stdout
    latencies: list[float] = []
    async with process.stdout:
        async with process.stdin:
            await process.stdout.receive_some(1)  # It is ready.
            yield latencies
        printed = b"".join([chunk async for chunk in process.stdout])
    if await process.wait():
        raise HostError(f"the probe of {subject} failed; its message is above")
    latencies += json.loads(printed)


def report(measurements: Iterable[float], interval_ms: float) -> None:
    """In the probe: take a measurement at each interval until the input ends, and print them."""
    print(flush=True)
    latencies: list[float] = []
    for took in measurements:
        latencies += waits(took, interval_ms)
        if select.select([sys.stdin], [], [], -took % interval_ms / 1000)[0]:
            break
    json.dump(latencies, sys.stdout)


def waits(took: float, interval_ms: float) -> list[float]:
    """Return the latencies of one measurement and of those that it held up.

    Without those, a node that stalled for most of the time would show one slow answer.
    """
    return [took - interval_ms * missed for missed in range(math.ceil(took / interval_ms))]
