"""Connections to one guest's agent.

A connection carries one call or stream at a time, so TCP gives each its own backpressure, and
hanging up cancels it. One that is left in a clean state is kept for the next call.
"""

import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NoReturn

import trio

from aenv import sockets
from aenv.errors import Busy, GuestError, GuestGone, GuestUnresponsive, TooLarge, Unavailable
from aenv.tasks import time_limit
from aenv.vm.guest.wire import Call, Decoder, Item, Reply, Status, encode, violation
from aenv.vm.network.nics import AGENT, AGENT_PORT

MAX_CONNECTIONS = 1024
RESERVED_CONNECTIONS = 32  # In addition, so that users cannot crowd out a pause.
MAX_IDLE_CONNECTIONS = 3
MAX_REPLY_SIZE = 64 << 10
MAX_REPLY_ITEMS = 1 << 14

_RECEIVE_SIZE = 256 << 10
_SMALL_CALLS_SIZE = 16 << 10
_FRAMES_PER_CHECKPOINT = 128
_TCP_THIN_LINEAR_TIMEOUTS = 16
# The calls that hold a resource on a connection, and the calls that release it.
_HOLDS = {
    **dict.fromkeys(("open", "freeze", "freeze_volume", "freeze_commands"), True),
    **dict.fromkeys(("close", "thaw"), False),
}


class Connection:
    def __init__(self, link: "Link", sock: trio.socket.SocketType) -> None:
        self._link = link
        self._socket = sock
        self._decoder = Decoder()
        self._frames = 0
        self._pending_replies = 0
        self._holding = False
        self.stall_timeout: float | None = None  # For each wait to send or to receive.

    @property
    def is_clean(self) -> bool:
        return not self._pending_replies and not self._holding

    @property
    def bytes_received(self) -> int:
        return self._decoder.bytes_decoded

    async def send(self, *calls: Call) -> None:
        """Send the calls together. The agent runs them in order, even after one has failed."""
        data = b"".join(map(encode, calls))
        self._pending_replies += len(calls)
        for name, *_ in calls:
            self._holding = _HOLDS.get(str(name), self._holding)
        if len(data) <= _SMALL_CALLS_SIZE:  # A reply is awaited next, so it needs no checkpoint.
            data = sockets.send_now(self._socket, data)
        if data:
            await self.send_bytes(data)

    async def next_frame(self) -> Item | Status:
        """Receive the next frame. Cancellation loses no data."""
        self._link.check_open()
        self._frames += 1
        if self._frames % _FRAMES_PER_CHECKPOINT == 0:
            await trio.lowlevel.checkpoint()
        while (frame := self._decoder.next_frame()) is None:
            if not (data := await self._receive()):
                raise violation("it hung up in the middle of a reply")
            self._decoder.feed(data)
        if isinstance(frame, Status):
            self._pending_replies -= 1
        return frame

    async def next_item(self, subject: str) -> Item | None:
        """Return a reply's next item, or None at its end. Raises if the call failed."""
        frame = await self.next_frame()
        if isinstance(frame, Status):
            frame.check(subject)
            return None
        return frame

    async def next_reply(self, limit: int = MAX_REPLY_SIZE) -> Reply:
        items: list[Item] = []
        start = self.bytes_received
        while not isinstance(frame := await self.next_frame(), Status):
            items.append(frame)
            if self.bytes_received - start > limit or len(items) > MAX_REPLY_ITEMS:
                raise TooLarge(f"the guest's reply is over its limit of {limit} bytes")
        return Reply(items, frame)

    async def discard_replies(self) -> None:
        """Wait until the agent has run every call that was sent."""
        while self._pending_replies:
            await self.next_reply()

    async def exchange(self, *calls: Call, limit: int = MAX_REPLY_SIZE) -> list[Reply]:
        """Make any number of calls in one round trip."""
        await self.send(*calls)
        return [await self.next_reply(limit) for _ in calls]

    async def connect(self) -> None:
        with self._translating_errors():
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            # A VM that was stopped should not then wait out an exponential back-off.
            self._socket.setsockopt(socket.IPPROTO_TCP, _TCP_THIN_LINEAR_TIMEOUTS, True)
            await self._socket.connect((AGENT.guest_address, AGENT_PORT))

    async def send_bytes(self, data: bytes | bytearray | memoryview) -> None:
        with self._translating_errors(), self._stall_limit():
            await sockets.send_all(self._socket, data)

    async def receive_bytes(self, limit: int | None) -> bytes:
        with self._translating_errors(), self._stall_limit():
            await trio.lowlevel.checkpoint_if_cancelled()
            limit = limit or _RECEIVE_SIZE
            return self._decoder.take_rest(limit) or await self._socket.recv(limit)

    async def wait_writable(self) -> None:
        with self._translating_errors(), self._stall_limit():
            await self._socket.wait_writable()

    def send_eof(self) -> None:
        with self._translating_errors():
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Close gracefully, so that what was sent still arrives."""
        self._socket.close()

    def abort(self) -> None:
        """Reset the connection. A socket that lingered would keep its namespace alive."""
        sockets.reset(self._socket)

    async def _receive(self) -> bytes:
        try:
            with self._stall_limit():
                return await sockets.receive(self._socket, _RECEIVE_SIZE)
        except (OSError, trio.ClosedResourceError) as error:
            self._fail(error)

    def _stall_limit(self) -> contextlib.AbstractContextManager[None]:
        if (seconds := self.stall_timeout) is None:
            return contextlib.nullcontext()
        return time_limit(seconds, GuestUnresponsive(f"the guest did not answer in {seconds:g} s"))

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, trio.ClosedResourceError) as error:
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        self._link.check_open()
        raise Disconnected(f"the connection to the guest's agent failed: {error}") from error


class Disconnected(GuestError):
    """The agent refused a connection, or dropped one."""


class Link:
    def __init__(self, new_socket: Callable[[], trio.socket.SocketType]) -> None:
        self._new_socket = new_socket
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._scopes: dict[trio.CancelScope, Callable[[], None] | None] = {}
        self.closed = False

    def check_open(self) -> None:
        if self.closed:
            raise GuestGone("The sandbox was not found: it is no longer running")

    async def acquire(self, *, reserved: bool = False) -> Connection:
        self.check_open()
        if len(self._busy) >= MAX_CONNECTIONS + (RESERVED_CONNECTIONS if reserved else 0):
            raise Busy(f"the sandbox has {MAX_CONNECTIONS} calls and streams open, its limit")
        if self._idle:
            self._busy.add(connection := self._idle.pop())
            return connection
        try:
            self._busy.add(connection := Connection(self, self._new_socket()))
        except OSError as error:
            raise Unavailable(f"the host cannot open a socket: {error.strerror}") from error
        try:
            await connection.connect()
        except BaseException:
            self.release(connection, reuse=False)
            raise
        return connection

    def release(self, connection: Connection, *, reuse: bool) -> None:
        self._busy.discard(connection)
        if reuse and not self.closed and len(self._idle) < MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.abort()

    @contextlib.asynccontextmanager
    async def connection(self, *, reserved: bool = False) -> AsyncIterator[Connection]:
        connection = await self.acquire(reserved=reserved)
        try:
            yield connection
        finally:
            self.release(connection, reuse=connection.is_clean)

    async def exchange(
        self, *calls: Call, limit: int = MAX_REPLY_SIZE, reserved: bool = False
    ) -> list[Reply]:
        async with self.connection(reserved=reserved) as connection:
            return await connection.exchange(*calls, limit=limit)

    async def call(self, *call: object) -> Reply:
        (reply,) = await self.exchange(call)
        return reply

    @contextlib.contextmanager
    def while_open(self, interrupt: Callable[[], None] | None = None) -> Iterator[None]:
        self.check_open()
        with trio.CancelScope() as scope:
            self._scopes[scope] = interrupt
            try:
                yield
            finally:
                del self._scopes[scope]
        if scope.cancelled_caught:
            self.check_open()

    def drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().abort()

    def close(self) -> None:
        self.closed = True
        self.drop_idle()
        for connection in self._busy:
            connection.abort()
        for scope, interrupt in self._scopes.items():
            scope.cancel()
            if interrupt:
                interrupt()
