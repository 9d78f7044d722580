"""Splits an operation's time into aenv's, the VMM's and the guest's, erring against aenv.

aenv's is the SDK's call less the node's waits for the VMM and the guest, plus the CPU time of the
block server throughout and of the node during the first command. The block server works while
the node waits, so the parts can add up to more than the whole.
"""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from e2b import Sandbox

from aenv.bench.node import BenchNode, Operation, Timing
from aenv.bench.procfs import cpu_ms
from aenv.bench.rows import Breakdown, Series, drop_warm_up
from aenv.tasks import gather


class Clocks(NamedTuple):
    """The wall time and the CPU time of two processes, in milliseconds."""

    wall: float
    node: float
    block_server: float

    def since(self, earlier: "Clocks") -> "Clocks":
        return Clocks(*(now - then for now, then in zip(self, earlier, strict=True)))


def split(call: Clocks, command: Clocks, waits: Timing) -> tuple[float, float, float]:
    """Return aenv's, the VMM's and the guest's share of an operation, in milliseconds."""
    in_command = command.node + command.block_server
    own = max(0, call.wall - waits.vmm - waits.guest) + call.block_server + in_command
    return own, waits.vmm, waits.guest + max(0, command.wall - in_command)


class Stopwatch:
    """Times one kind of operation on one node, again and again."""

    def __init__(self, node: BenchNode, operation: Operation) -> None:
        self.to_reply, self.to_command = Series("aenv"), Series("aenv")
        self.breakdown = Breakdown(Series("aenv"), Series("VMM"), Series("guest"))
        self._node = node
        self._operation = operation
        self._workers = node.workers()
        self._block_server = node.block_server()

    async def time(self, call: Callable[[], Awaitable[Sequence[Sandbox]]]) -> Sequence[Sandbox]:
        """Time a call that returns its sandboxes, and then a command in each that is running."""
        node, start = self._node, self._read()
        sandboxes = await call()
        replied = answered = self._read()
        if self._operation != "pause":
            await gather(partial(node.run, each) for each in sandboxes)
            answered = self._read()
        self.to_reply.samples.append(replied.wall - start.wall)
        self.to_command.samples.append(answered.wall - start.wall)
        # The reply to a fork waits for the child that is ready last.
        last = max([await node.timing(each, self._operation) for each in sandboxes])
        shares = split(replied.since(start), answered.since(replied), last)
        for series, share in zip(self.breakdown, shares, strict=True):
            series.samples.append(share)
        return sandboxes

    def drop_warm_up(self) -> None:
        drop_warm_up(self.to_reply, self.to_command, *self.breakdown)

    def _read(self) -> Clocks:
        now = time.perf_counter() * 1000
        return Clocks(now, cpu_ms(self._workers), cpu_ms(self._block_server))
