"""Serves HTTP/2 to an ASGI app, with Hypercorn."""

import logging
import math
from functools import partial
from typing import Any, cast

import hypercorn
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.events import RawData
from hypercorn.protocol.h2 import H2Protocol
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from aenv.api.asgi import App, Message, Receive, Scope, Send
from aenv.api.connection import KEEP_ALIVE_TIMEOUT, MAX_HEAD_SIZE, Connection
from aenv.tasks import first_error

# A short body and its end fit, so that a disconnect after them is seen at once.
_MAX_UNREAD_MESSAGES = 2

log = logging.getLogger(__name__)


class Http2(TCPServer):
    def __init__(self, connection: Connection, app: App, received: bytes) -> None:
        """`received` begins with the request or the preface that asks for HTTP/2."""
        config = hypercorn.Config()
        config.keep_alive_max_requests = cast(int, math.inf)
        config.keep_alive_timeout = KEEP_ALIVE_TIMEOUT
        config.h11_max_incomplete_size = MAX_HEAD_SIZE
        config.include_server_header = config.include_date_header = False
        config.errorlog = log
        wrapped = ASGIWrapper(cast(Any, partial(_handle, app)))
        state: Any = {"connection": connection}
        super().__init__(wrapped, config, WorkerContext(None), state, cast(Any, connection.stream))
        self._socket = connection.socket
        self._received = received

    async def serve(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._close_when_cancelled)
            await self.run()
            nursery.cancel_scope.cancel()

    async def _read_data(self) -> None:
        await self.protocol.handle(RawData(self._received))
        await super()._read_data()
        # Or Hypercorn would wait on, for its idle timeout and for the client's window to open.
        await self.context.terminated.set()
        for unsent in list(cast(H2Protocol, self.protocol.protocol).stream_buffers.values()):
            await unsent.close()

    async def _close_when_cancelled(self) -> None:
        """Hypercorn shields its writes, so a client that does not read could block a stop."""
        try:
            await trio.sleep_forever()
        finally:
            self._socket.close()


async def _handle(app: App, scope: Scope, receive: Receive, send: Send) -> None:
    """Run the app beside a task that notices a disconnect."""
    while_connected = scope["state"]["while_connected"] = trio.CancelScope()
    sender, unread = trio.open_memory_channel[Message](_MAX_UNREAD_MESSAGES)
    is_ending = False

    async def read_ahead() -> None:
        with sender:
            while not (message := await receive())["type"].endswith(".disconnect"):
                await sender.send(message)
        if not is_ending:  # Hypercorn reports the end of a reply as a disconnect too.
            while_connected.cancel()

    async def receive_unread() -> Message:
        return await anext(unread, {"type": "http.disconnect"})

    async def send_noting_end(message: Message) -> None:
        nonlocal is_ending
        is_start = "status" in message
        is_ending = not (is_start or message.get("more_body"))
        # Cancelled halfway, Hypercorn would not know whether the reply has begun.
        with trio.CancelScope(shield=is_start):
            await send(message)

    with first_error():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read_ahead)
            await app(scope, receive_unread, send_noting_end)
            nursery.cancel_scope.cancel()
