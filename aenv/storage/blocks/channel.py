"""msgpack messages between a node and its block server, which are always the same release."""

from collections.abc import AsyncIterator
from typing import Any

import msgpack
import trio


class Channel:
    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream
        self._sending = trio.StrictFIFOLock()

    async def send(self, *message: object) -> None:
        """Send one message. A dead peer is no error here: it shows as the end of `messages`."""
        async with self._sending:
            with trio.CancelScope(shield=True):  # Half a message would ruin the stream.
                try:
                    await self._stream.send_all(msgpack.packb(message))
                except (trio.BrokenResourceError, trio.ClosedResourceError):
                    return

    async def messages(self) -> AsyncIterator[list[Any]]:
        unpacker = msgpack.Unpacker()
        try:
            async for chunk in self._stream:
                unpacker.feed(chunk)
                for message in unpacker:
                    yield message
        except trio.BrokenResourceError:
            return
