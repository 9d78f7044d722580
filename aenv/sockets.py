"""What Trio's sockets lack: a reset, exact reads, and small messages in fewer turns of the loop."""

import errno
import os
import struct
from contextlib import suppress
from socket import SO_LINGER, SOL_SOCKET

import trio

RECEIVE_SIZE = 64 << 10


def send_now(socket: trio.socket.SocketType, data: bytes) -> bytes:
    """Send what fits, with no checkpoint. Sending the rest waits for room, or meets the error."""
    try:
        return data[os.write(socket.fileno(), data) :]
    except OSError:
        return data


async def send_all(socket: trio.socket.SocketType, data: bytes | bytearray | memoryview) -> None:
    """Raise a failure at once. Trio's `send` yields first, and a reader would see a clean end."""
    await trio.lowlevel.checkpoint_if_cancelled()
    with memoryview(data) as view:
        sent = 0
        while sent < len(view):
            try:
                sent += os.write(socket.fileno(), view[sent:])
            except BlockingIOError:
                await socket.wait_writable()
    await trio.lowlevel.cancel_shielded_checkpoint()


async def receive(socket: trio.socket.SocketType, size: int = RECEIVE_SIZE) -> bytes:
    """Wait, then read. Trio's `recv` tries first, which is wasted on a reply that is not due."""
    while (descriptor := socket.fileno()) >= 0:
        await trio.lowlevel.wait_readable(descriptor)
        with suppress(BlockingIOError):
            return os.read(socket.fileno(), size)
    raise trio.ClosedResourceError("the socket is closed")


async def receive_exactly(stream: trio.abc.ReceiveStream, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (more := await stream.receive_some(size - len(received))):
            raise trio.BrokenResourceError("the stream ended early")
        received += more
    return received


def reset(socket: trio.socket.SocketType) -> None:
    """Close with a TCP reset, discarding what is unsent."""
    with suppress(OSError):  # It is closed already.
        socket.setsockopt(SOL_SOCKET, SO_LINGER, struct.pack("ii", 1, 0))
    socket.close()


class TcpStream(trio.abc.HalfCloseableStream):
    """Reports a reset to its reader even if a send met it first. The kernel reports it once."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self.stream = stream
        self._was_reset = False

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        data = await self.stream.receive_some(max_bytes)
        if not data and self._was_reset:
            raise trio.BrokenResourceError("the connection was reset")
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            await send_all(self.stream.socket, data)
        except OSError as error:
            if error.errno == errno.EBADF:
                raise trio.ClosedResourceError("the socket is closed") from None
            self._was_reset |= not isinstance(error, BrokenPipeError)  # That follows an end.
            raise trio.BrokenResourceError(str(error)) from error

    async def wait_send_all_might_not_block(self) -> None:
        await self.stream.wait_send_all_might_not_block()

    async def send_eof(self) -> None:
        await self.stream.send_eof()

    async def aclose(self) -> None:
        await self.stream.aclose()
