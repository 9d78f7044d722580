"""One QUIC stream as a Trio stream."""

import operator
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import trio

from aenv.config import KIB
from aenv.p2p.wire import LENGTH_PREFIX, checked_length

if TYPE_CHECKING:
    from iroh import RecvStream, SendStream

    from aenv.p2p.transport.connection import Connection

RECEIVE_SIZE = 256 * KIB
# iroh copies what it is given several times, all in one step of the event loop.
SEND_SIZE = 512 * KIB


class _Direction:
    """Lets one task at a time use half of a stream, and interrupts it when that half closes."""

    def __init__(self) -> None:
        self.is_closed = False
        self._user: trio.CancelScope | None = None

    @contextmanager
    def use(self) -> Iterator[None]:
        if self._user is not None:
            raise trio.BusyResourceError("another task is using this half of the stream")
        if self.is_closed:
            raise trio.ClosedResourceError("the stream is closed")
        try:
            with trio.CancelScope() as self._user:
                yield
                return
        finally:
            self._user = None
        raise trio.ClosedResourceError("another task closed the stream")

    def close(self) -> None:
        self.is_closed = True
        if self._user is not None:
            self._user.cancel()


class AbortableStream(trio.abc.HalfCloseableStream):
    """A stream to another process, which can tell an orderly end from a reset."""

    @property
    def is_suspect(self) -> bool:
        return False

    @abstractmethod
    def abort(self) -> None: ...


class PeerStream(AbortableStream):
    def __init__(
        self, connection: "Connection", sender: "SendStream", receiver: "RecvStream"
    ) -> None:
        self._connection = connection
        self._sender, self._receiver = sender, receiver
        self._sending, self._receiving = _Direction(), _Direction()
        self._unread = bytearray()

    @property
    def is_suspect(self) -> bool:
        """Whether the peer has gone, or has been quiet for too long."""
        return self._connection.is_suspect

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with self._sending.use(), self._connection.translate_errors():
            view = memoryview(data).cast("B")
            if not view:
                await trio.lowlevel.checkpoint()
            for start in range(0, len(view), SEND_SIZE):
                await self._sender.write_all(bytes(view[start : start + SEND_SIZE]))

    async def wait_send_all_might_not_block(self) -> None:
        """Return at once. iroh cannot report this, and Trio allows an early return."""
        with self._sending.use():
            await trio.lowlevel.checkpoint()

    async def send_eof(self) -> None:
        if self._sending.is_closed and not self._receiving.is_closed:
            await trio.lowlevel.checkpoint()
            return
        with self._sending.use(), self._connection.translate_errors():
            await self._sender.finish()
        self._sending.close()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        size = RECEIVE_SIZE if max_bytes is None else min(operator.index(max_bytes), RECEIVE_SIZE)
        if size < 1:
            raise ValueError("max_bytes must be at least 1")
        with self._receiving.use(), self._connection.translate_errors():
            if not self._unread:
                return await self._receiver.read(size)
            await trio.lowlevel.checkpoint()
            return self._take(size)

    async def send_message(self, message: bytes, *, then: bytes = b"") -> None:
        await self.send_all(LENGTH_PREFIX.pack(len(message)) + message + then)

    async def receive_message(self, limit: int) -> bytes:
        with self._receiving.use(), self._connection.translate_errors():
            await self._fill(LENGTH_PREFIX.size)
            length = checked_length(self._unread, limit)
            await self._fill(LENGTH_PREFIX.size + length)
            del self._unread[: LENGTH_PREFIX.size]
            return self._take(length)

    async def aclose(self) -> None:
        """Close the stream cleanly: the other side reads all that was sent, and then EOF."""
        self._close(abort=False)
        await trio.lowlevel.checkpoint()

    def abort(self) -> None:
        """Reset the stream. The other side's reads fail, so it cannot mistake this for EOF."""
        self._close(abort=True)

    def _close(self, *, abort: bool) -> None:
        if not self._receiving.is_closed:
            self._sending.close()
            self._receiving.close()
            self._connection.release(self._sender, self._receiver, abort=abort)

    async def _fill(self, size: int) -> None:
        while len(self._unread) < size:
            if not (chunk := await self._receiver.read(RECEIVE_SIZE)):
                raise trio.BrokenResourceError("the stream ended before the message did")
            self._unread += chunk

    def _take(self, size: int) -> bytes:
        taken = bytes(memoryview(self._unread)[:size])
        del self._unread[:size]
        return taken
