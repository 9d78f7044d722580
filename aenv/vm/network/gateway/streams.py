"""The gateway's streams. They share their worker with other sandboxes, so they go at a set pace."""

import math
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any

import trio

from aenv.config import KIB
from aenv.tasks import gather

CHUNK_SIZE = 64 * KIB
BURST_SECONDS = 1.0


class Work(Enum):
    """The seconds of a sandbox's allowance that each takes: several times its CPU time."""

    LOOK_UP = REQUEST = CONNECTION = 1 / 250
    INTERCEPTION = 1 / 80


class Pacer:
    """Bounds what one sandbox's gateway takes from the event loop, however many tasks it has."""

    def __init__(self) -> None:
        self._turn = trio.Lock()
        self._allowance = trio.Lock()
        self._spent_until = -math.inf

    async def take_turn(self) -> None:
        """Let only one of its tasks go on in each round of the loop."""
        await self._turn.acquire()
        self._turn.release()

    async def wait_for(self, work: Work) -> None:
        async with self._allowance:
            await trio.sleep_until(self._spent_until - BURST_SECONDS)
            self._spent_until = max(self._spent_until, trio.current_time()) + work.value


class PacedStream(trio.abc.Stream):
    def __init__(self, stream: trio.abc.Stream, pacer: Pacer) -> None:
        self.transport_stream = stream
        self.unread = b""  # The next read gets this first.
        self.pacer = pacer

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await self.pacer.take_turn()
        size = max_bytes or CHUNK_SIZE
        data, self.unread = self.unread[:size], self.unread[size:]
        return data or bytes(await self.transport_stream.receive_some(size))

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self.pacer.take_turn()
        await self.transport_stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self.transport_stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self.transport_stream.aclose()


async def end_sending(stream: trio.abc.Stream) -> None:
    """Trio cannot end one direction of TLS, so the end is that of the TCP stream below it."""
    plain: Any = stream
    while hasattr(plain, "transport_stream"):
        plain = plain.transport_stream
    with suppress(trio.BrokenResourceError):
        await plain.send_eof()


async def splice(one: PacedStream, other: PacedStream) -> None:
    """Copy bytes both ways, until both have ended."""

    async def copy(source: PacedStream, target: PacedStream) -> None:
        # A target that has stopped reading may still have a last answer on its way.
        while chunk := await source.receive_some():
            try:
                await target.send_all(chunk)
            except trio.BrokenResourceError:
                return
        await end_sending(target)

    await gather([partial(copy, one, other), partial(copy, other, one)])
