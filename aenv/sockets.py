"""What Trio's sockets lack: a reset, exact reads, and small messages in fewer turns of the loop."""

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
