"""msgpack messages between a node and its block server, which are always the same release."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import msgpack
import trio

from aenv import sockets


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
            if rest := sockets.send_now(self._stream.socket, msgpack.packb(message)):
                with (
                    trio.CancelScope(shield=True),  # Half a message would ruin the stream.
                    suppress(trio.BrokenResourceError, trio.ClosedResourceError),
                ):
                    await self._stream.send_all(rest)
        finally:
            self._sending.release()

    async def messages(self) -> AsyncIterator[list[Any]]:
        unpacker = msgpack.Unpacker()
        while True:
            try:
                chunk = await sockets.receive(self._stream.socket)
            except OSError:
                return
            if not chunk:
                return
            unpacker.feed(chunk)
            for message in unpacker:
                yield message
