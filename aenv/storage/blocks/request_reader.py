"""Takes requests from /dev/fuse, and leaves the copying of large writes to other threads.

All guests' requests wait in one queue, where a flush may put hundreds of large writes before a
page fault. Splicing one into a pipe moves only references to its pages.
"""

import fcntl
import os

from aenv.storage.blocks import fuse_wire as wire

MIN_PIPED_SIZE = wire.MAX_WRITE // 4
MAX_PIPES = 512  # Each holds one write. Beyond them, writes are copied.
# Splicing makes a small request dearer, so it stops after so many of those in a row.
MAX_SMALL_REQUESTS = 16

_HEAD_SIZE = wire.HEADER.size + wire.TRANSFER.size


class PipedContent:
    """The content of a write. One thread at a time may read it, and it must be closed."""

    def __init__(self, descriptor: int, size: int, open_pipes: set[int]) -> None:
        self._descriptor = descriptor
        self._size = size
        self._content = b""
        self._open_pipes = open_pipes
        open_pipes.add(descriptor)

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        while missing := self._size - len(self._content):
            self._content += os.read(self._descriptor, missing)
        return self._content

    def close(self) -> None:
        self._open_pipes.remove(self._descriptor)
        os.close(self._descriptor)


class RequestReader:
    def __init__(self, device: int) -> None:
        self._device = device
        self._buffer = memoryview(bytearray(wire.MAX_REQUEST))
        self._splices_left = 0
        self._open_pipes: set[int] = set()
        self._content: PipedContent | None = None

    def receive(self) -> memoryview:
        """Return a request, which is valid until the next one, or raise `BlockingIOError`."""
        if self._content is not None:  # Its write was refused.
            self._content.close()
            self._content = None
        if self._splices_left and len(self._open_pipes) < MAX_PIPES:
            self._splices_left -= 1
            if pipe := _open_pipe():
                return self._splice(*pipe)
        length = os.readv(self._device, [self._buffer])
        if length >= MIN_PIPED_SIZE:
            self._splices_left = MAX_SMALL_REQUESTS
        return self._buffer[:length]

    @property
    def user(self) -> int:
        """Who made the request that was just received."""
        return int(wire.USER.unpack_from(self._buffer)[0])

    def take_content(self, body: memoryview) -> bytes | PipedContent:
        """Take the content of the write that was just received."""
        content, self._content = self._content, None
        return bytes(body[wire.TRANSFER.size :]) if content is None else content

    def _splice(self, output: int, input: int) -> memoryview:
        """Take a request through a new pipe, which stays open only if it holds a write."""
        try:
            length = os.splice(self._device, input, wire.MAX_REQUEST)
            if length < MIN_PIPED_SIZE:
                return self._buffer[: os.readv(output, [self._buffer])]
            os.readv(output, [head := self._buffer[:_HEAD_SIZE]])
            if wire.HEADER.unpack_from(head)[0] != wire.Opcode.WRITE:
                os.readv(output, [self._buffer[_HEAD_SIZE:]])
                return self._buffer[:length]
            self._splices_left = MAX_SMALL_REQUESTS
            self._content = PipedContent(output, length - _HEAD_SIZE, self._open_pipes)
            return head
        finally:
            os.close(input)
            if self._content is None:
                os.close(output)


def _open_pipe() -> tuple[int, int] | None:
    """Make a pipe that any request fits, if the host allows one so large."""
    ends: tuple[int, ...] = ()
    try:
        ends = output, input = os.pipe()
        fcntl.fcntl(input, fcntl.F_SETPIPE_SZ, 2 * wire.MAX_WRITE)
    except OSError:
        for descriptor in ends:
            os.close(descriptor)
        return None
    return output, input
