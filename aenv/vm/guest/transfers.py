"""Moves the bytes of an open file, within a bound on what the agent buffers.

The guest's kernel cannot take memory back from init, and panics when it has none left. So only a
few transfers at a time use large pieces. The others go on with small ones, and none waits.
"""

import contextlib
import errno
from collections.abc import Awaitable, Callable, Iterator

import trio

from aenv.errors import AenvError
from aenv.vm.guest.link import Connection
from aenv.vm.guest.wire import Call, fields, violation

MAX_LARGE_BUFFERS = 16
WRITE_SIZE = 512 << 10
SMALL_PIECE_SIZE = 16 << 10
GIVE_UP_TIMEOUT = 10.0  # A write to a pipe may never end.

_NO_LIMIT = (1 << 63) - 1

Read = Callable[[], Awaitable[bytes]]
"""Reads the next chunk. An empty one marks the end."""

TakeBuffer = Callable[[], bool]
"""Whether a transfer may use large pieces. Once it may, it may until it ends."""


class LargeBuffers:
    """Counts the transfers of one guest that use large pieces."""

    def __init__(self) -> None:
        self._holders: set[Connection] = set()

    @contextlib.contextmanager
    def offered_to(self, connection: Connection) -> Iterator[TakeBuffer]:
        def take() -> bool:
            if len(self._holders) < MAX_LARGE_BUFFERS:
                self._holders.add(connection)
            return connection in self._holders

        try:
            yield take
        finally:
            self._holders.discard(connection)


class Reader:
    """An open file, to be read once."""

    def __init__(
        self, connection: Connection, take_buffer: TakeBuffer, path: str, mode: int, size: int
    ) -> None:
        self._connection = connection
        self._take_buffer = take_buffer
        self._subject = f"path '{path}'"
        self._unasked = self._awaited = 0
        self.mode = mode
        self.size = size
        """Only a hint: files grow and shrink, and those in /proc and /sys do not know theirs."""

    async def start(self, offset: int = 0, length: int = _NO_LIMIT) -> None:
        self._unasked = length
        await self._ask(offset)

    async def read(self) -> bytes:
        """Return the next chunk, or no bytes at the end of the file."""
        while (item := await self._connection.next_item(self._subject)) is None:
            if not self._unasked:
                await self._connection.next_reply()
                return b""
            if self._awaited:  # The file has ended.
                self._unasked = 0
            await self._ask(0)  # With no offset, a read goes on from the last.
        data: bytes = fields(item, bytes)[0]
        self._awaited -= len(data)
        if not data or self._awaited < 0:
            raise violation("a read gave the wrong amount")
        return data

    async def _ask(self, offset: int) -> None:
        is_last = self._unasked <= SMALL_PIECE_SIZE or self._take_buffer()
        self._awaited = self._unasked if is_last else SMALL_PIECE_SIZE
        self._unasked -= self._awaited
        last_calls = [("close",)] if is_last else []
        await self._connection.send(("read", offset, self._awaited), *last_calls)


class Writer:
    """Buffers small pieces into large writes, and fills the next while one is in flight."""

    def __init__(
        self, connection: Connection, take_buffer: TakeBuffer, path: str, first_calls: list[Call]
    ) -> None:
        self._connection = connection
        self._take_buffer = take_buffer
        self._subject = f"path '{path}'"
        self._calls = first_calls
        self._unanswered: list[Call] = []
        self._pending = bytearray()

    async def write(self, data: bytes | bytearray) -> None:
        self._pending += data
        while len(self._pending) >= self._piece_size():
            await self._send()

    async def finish(self) -> None:
        await self._send(("close",))
        await self._check_answers()

    async def give_up(self) -> None:
        """Wait for the write in flight, which could otherwise land in the file after a retry."""
        with trio.move_on_after(GIVE_UP_TIMEOUT), contextlib.suppress(AenvError):
            await self._connection.discard_replies()

    def _piece_size(self) -> int:
        is_large = len(self._pending) >= SMALL_PIECE_SIZE and self._take_buffer()
        return WRITE_SIZE if is_large else SMALL_PIECE_SIZE

    async def _send(self, *last_calls: Call) -> None:
        calls, self._calls = self._calls, []
        if self._pending:
            size = self._piece_size()
            calls.append(("write", self._pending[:size]))
            del self._pending[:size]
        calls += last_calls
        await self._connection.send(*calls)
        await self._check_answers()
        self._unanswered = calls

    async def _check_answers(self) -> None:
        for name, *_ in self._unanswered:
            status = (await self._connection.next_reply()).status
            # Files in /proc, and on some mounts, have no owner to set.
            if name != "fchown" or status.errno not in (errno.EPERM, errno.ENOSYS):
                status.check(self._subject)
