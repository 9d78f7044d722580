"""msgpack messages between a node and its block server, which are always the same release."""

import os
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import msgpack
import trio

RECEIVE_SIZE = 65536


class Channel:
    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream
        self._sending = trio.StrictFIFOLock()

    async def send(self, *message: object) -> None:
        """Send one message. A dead peer is no error here: it shows as the end of `messages`."""
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            self._sending.acquire_nowait()  # Each turn of the loop costs more than the message.
        except trio.WouldBlock:
            await self._sending.acquire()
        try:
            rest = msgpack.packb(message)
            with suppress(OSError):  # It is full, or the stream will meet the same error.
                rest = rest[os.write(self._stream.socket.fileno(), rest) :]
            if rest:
                with (
                    trio.CancelScope(shield=True),  # Half a message would ruin the stream.
                    suppress(trio.BrokenResourceError, trio.ClosedResourceError),
                ):
                    await self._stream.send_all(rest)
        finally:
            self._sending.release()

    async def messages(self) -> AsyncIterator[list[Any]]:
        unpacker, socket = msgpack.Unpacker(), self._stream.socket
        while True:
            await trio.lowlevel.wait_readable(socket)
            try:
                chunk = os.read(socket.fileno(), RECEIVE_SIZE)
            except BlockingIOError:
                continue
            except OSError:
                return
            if not chunk:
                return
            unpacker.feed(chunk)
            for message in unpacker:
                yield message
