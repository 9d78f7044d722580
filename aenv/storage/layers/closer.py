"""Closes files in a thread. The last close of a large file waits while the kernel frees it."""

import math
from collections.abc import Callable
from contextlib import suppress

import trio

from aenv.tasks import in_thread

# Takes a function that closes a file, and sees that it is called.
Close = Callable[[Callable[[], object]], None]


def close_now(close: Callable[[], object]) -> None:
    with suppress(OSError):  # A late write error, about data that is no longer needed.
        close()


class Closer:
    def __init__(self) -> None:
        # Each holds a descriptor, so the limit on open files bounds them.
        self._sender, self._waiting = trio.open_memory_channel[Callable[[], object]](math.inf)

    def close_soon(self, close: Callable[[], object]) -> None:
        self._sender.send_nowait(close)

    async def run(self) -> None:
        own_thread = trio.CapacityLimiter(1)
        async for close in self._waiting:
            await in_thread(close_now, close, limiter=own_thread)
