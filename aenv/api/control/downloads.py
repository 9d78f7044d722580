"""Replies that are too large to hold, and are sent as they are made."""

import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import trio
from trio.lowlevel import FdStream

from aenv.api.envd.file_headers import parse_range
from aenv.api.exchange import Exchange
from aenv.config import KIB
from aenv.errors import InvalidRequest, Unavailable
from aenv.ids import new_id
from aenv.tasks import gather, race
from aenv.vm.isolation.child_processes import RUN_FOLDER

STALL_TIMEOUT = 120.0
CHUNK_SIZE = 64 * KIB
TAR = "application/x-tar"


class Download:
    """The body of a reply. It starts with its first bytes, so an earlier error is told."""

    def __init__(self, exchange: Exchange, media_type: str) -> None:
        self._exchange = exchange
        self._headers = [("content-type", media_type), ("x-content-type-options", "nosniff")]
        self._status = 200

    def choose_range(self, size: int) -> range:
        """Announce the part of `size` bytes that the client asks for, and return it."""
        span = parse_range(self._exchange.header("range"), size) if size else None
        if span is None:
            span = range(size)
        else:
            self._status, part = (206, f"{span.start}-{span.stop - 1}") if span else (416, "*")
            self._headers.append(("content-range", f"bytes {part}/{size}"))
        self._headers += [("content-length", str(len(span))), ("accept-ranges", "bytes")]
        return span

    async def write(self, data: bytes) -> None:
        await self._start()
        await race(partial(self._exchange.write, data), self._end_stall)

    async def finish(self) -> None:
        await self._start()
        await self._exchange.finish()

    async def relay(self, produce: Callable[[Path], Awaitable[None]]) -> None:
        """Send what any process of the node writes to the pipe that `produce` is given, and end."""

        async def fill() -> None:
            with writer:  # Until it closes, the reader cannot meet the end.
                await produce(path)

        async def drain() -> None:
            while data := await reader.receive_some(CHUNK_SIZE):
                await self.write(data)

        with ExitStack() as exits:
            try:
                os.mkfifo(path := RUN_FOLDER / f"download-{new_id()}", 0o600)
                exits.callback(path.unlink)
                reader = FdStream(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                exits.callback(reader.close)
                writer = exits.enter_context(open(path, "wb"))  # noqa: ASYNC230
            except OSError as error:
                raise Unavailable(f"the host cannot make a pipe: {error.strerror}") from error
            await gather([fill, drain])
        await self.finish()

    async def _start(self) -> None:
        if not self._exchange.started:
            await self._exchange.start(self._status, self._headers)

    async def _end_stall(self) -> None:
        """A client that has stopped reading must not keep what makes the reply."""
        try:
            await trio.sleep(STALL_TIMEOUT)
        finally:
            self._exchange.interrupt_write()
        raise InvalidRequest("the download has stalled")
