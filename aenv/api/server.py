"""The HTTP server: Hypercorn, run per connection so that a handler can reset or hijack its own."""

import errno
import logging
import math
import socket
import ssl
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import hypercorn
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.events import Event, Updated
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from aenv.api.asgi import App, Message, Receive, Scope, Send
from aenv.config import KIB, Address
from aenv.errors import HostError

MAX_HEAD_SIZE = 64 * KIB
BACKLOG = 4096
# The SDKs keep idle connections for 300 s, and do not retry a request that meets a closed one.
KEEP_ALIVE_TIMEOUT = 640
# After an early reply, the client may go on sending for this long and still get to read it.
LINGER_TIMEOUT = 5.0

log = logging.getLogger(__name__)


async def listen(address: Address) -> list[trio.SocketListener]:
    try:
        return await trio.open_tcp_listeners(address.port, host=address.host, backlog=BACKLOG)
    except OSError as error:
        hint = "; stop what uses it, or choose another" if error.errno == errno.EADDRINUSE else ""
        raise HostError(f"cannot listen on {address}: {error.strerror}{hint} (--listen)") from None


async def serve(
    app: App, listeners: Sequence[trio.abc.Listener[Any]], tls: ssl.SSLContext | None
) -> None:
    config = hypercorn.Config()
    config.keep_alive_timeout = KEEP_ALIVE_TIMEOUT
    config.keep_alive_max_requests = cast(int, math.inf)
    config.h11_max_incomplete_size = MAX_HEAD_SIZE
    config.include_server_header = config.include_date_header = False
    config.errorlog = log
    wrapped = ASGIWrapper(cast(Any, partial(_handle, app)))
    context = WorkerContext(None)

    async def serve_connection(plain: trio.SocketStream) -> None:
        connection = Connection(wrapped, config, context, plain, tls)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_close_when_cancelled, plain)
            try:
                await connection.run()
            except Exception:  # One connection's failure must not stop the node.
                log.exception("a connection failed")
            nursery.cancel_scope.cancel()

    await trio.serve_listeners(serve_connection, list(listeners))


def connection_of(scope: Scope) -> "Connection":
    return cast(Connection, scope["state"]["connection"])


class Connection(TCPServer):
    def __init__(
        self,
        app: ASGIWrapper,
        config: hypercorn.Config,
        context: WorkerContext,
        plain: trio.SocketStream,
        tls: ssl.SSLContext | None,
    ) -> None:
        stream: Any = plain
        if tls is not None:
            stream = trio.SSLStream(plain, tls, server_side=True, https_compatible=True)
        super().__init__(app, config, context, cast(Any, {"connection": self}), stream)
        self.is_hijacked = False
        self._socket = plain.socket
        self._reading = trio.CancelScope()
        self._stopped_reading = trio.Event()

    def reset(self) -> None:
        """Send a TCP reset, the only way to tell a client that a started reply is incomplete."""
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.close()

    async def hijack(self) -> trio.abc.Stream:
        """Take over the raw stream, for a WebSocket. It is closed when the handler returns."""
        self.is_hijacked = True
        self._reading.cancel()
        await self._stopped_reading.wait()
        return self.stream

    async def protocol_send(self, event: Event) -> None:
        idles_again = isinstance(event, Updated) and self._stopped_reading.is_set()
        if not self.is_hijacked and not idles_again:
            await super().protocol_send(event)

    async def _read_data(self) -> None:
        with self._reading:
            await super()._read_data()
        self._stopped_reading.set()
        # Otherwise a closed connection would keep its descriptor until its keep-alive ran out.
        await self.idle_task.stop()


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    """Close at shutdown. Hypercorn shields writes, so a client that does not read could block."""
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()


async def _handle(app: App, scope: Scope, receive: Receive, send: Send) -> None:
    """Run the app, then drain the request. Hypercorn would wait for ever for it to be read."""
    if scope["type"] != "http":
        return await app(scope, receive, send)
    unread, is_end_deferred = True, False

    async def tracked_receive() -> Message:
        nonlocal unread
        message = await receive()
        unread = message.get("more_body", False)
        return message

    async def send_deferring_end(message: Message) -> None:
        nonlocal is_end_deferred
        if unread and message["type"] == "http.response.body" and not message.get("more_body"):
            message, is_end_deferred = {**message, "more_body": True}, True
        await send(message)

    try:
        await app(scope, tracked_receive, send_deferring_end)
    finally:
        with trio.move_on_after(LINGER_TIMEOUT):
            while unread:
                await tracked_receive()
        if unread:
            connection_of(scope).reset()
            while unread:
                await tracked_receive()
    if is_end_deferred:
        await send({"type": "http.response.body"})
    return None
