"""Hypercorn, fed one connection at a time, so that a handler can reset or take its own."""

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
KEEP_ALIVE = 640
# After an early reply, the client may go on sending for this long and still get to read it.
LINGER = 5.0

log = logging.getLogger(__name__)


async def listen(address: Address) -> list[trio.SocketListener]:
    try:
        return await trio.open_tcp_listeners(address.port, host=address.host, backlog=BACKLOG)
    except OSError as error:
        mend = "; stop what uses it, or choose another" if error.errno == errno.EADDRINUSE else ""
        raise HostError(f"cannot listen on {address}: {error.strerror}{mend} (--listen)") from None


async def serve(
    app: App, listeners: Sequence[trio.abc.Listener[Any]], tls: ssl.SSLContext | None
) -> None:
    config = hypercorn.Config()
    config.keep_alive_timeout = KEEP_ALIVE
    config.keep_alive_max_requests = cast(int, math.inf)
    config.h11_max_incomplete_size = MAX_HEAD_SIZE
    config.include_server_header = config.include_date_header = False
    config.errorlog = log
    wrapped = ASGIWrapper(cast(Any, partial(_handle, app)))
    context = WorkerContext(None)

    async def serve_connection(plain: trio.SocketStream) -> None:
        connection = _Connection(wrapped, config, context, plain, tls)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_close_when_cancelled, plain)
            try:
                await connection.run()
            except Exception:  # One connection's trouble must not end the node.
                log.exception("a connection failed")
            nursery.cancel_scope.cancel()

    await trio.serve_listeners(serve_connection, list(listeners))


def reset_connection(scope: Scope) -> None:
    """The one way to tell a client that a reply which has begun is not complete."""
    _connection_of(scope).reset()


async def take_connection(scope: Scope) -> trio.abc.Stream:
    """The bare stream under a request for a WebSocket. It closes when the handler returns."""
    return await _connection_of(scope).take()


def is_taken(scope: Scope) -> bool:
    return _connection_of(scope).is_taken


def _connection_of(scope: Scope) -> "_Connection":
    return cast(_Connection, scope["state"]["connection"])


class _Connection(TCPServer):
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
        self.is_taken = False
        self._socket = plain.socket
        self._reading = trio.CancelScope()
        self._stopped_reading = trio.Event()

    def reset(self) -> None:
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.close()

    async def take(self) -> trio.abc.Stream:
        self.is_taken = True
        self._reading.cancel()
        await self._stopped_reading.wait()
        return self.stream

    async def protocol_send(self, event: Event) -> None:
        idles_again = isinstance(event, Updated) and self._stopped_reading.is_set()
        if not self.is_taken and not idles_again:
            await super().protocol_send(event)

    async def _read_data(self) -> None:
        with self._reading:
            await super()._read_data()
        self._stopped_reading.set()
        # Or a closed connection would keep its descriptor until its keep-alive ran out.
        await self.idle_task.stop()


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    """Hypercorn shields its writes, so a client that does not read could hold up a shutdown."""
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()


async def _handle(app: App, scope: Scope, receive: Receive, send: Send) -> None:
    """Hypercorn waits for ever for a handler to read its whole request, so finish it for them."""
    if scope["type"] != "http":
        return await app(scope, receive, send)
    unread, held_back = True, False

    async def receive_noting_end() -> Message:
        nonlocal unread
        message = await receive()
        unread = message.get("more_body", False)
        return message

    async def send_holding_end(message: Message) -> None:
        nonlocal held_back
        if unread and message["type"] == "http.response.body" and not message.get("more_body"):
            message, held_back = {**message, "more_body": True}, True
        await send(message)

    try:
        await app(scope, receive_noting_end, send_holding_end)
    finally:
        with trio.move_on_after(LINGER):
            while unread:
                await receive_noting_end()
        if unread:
            reset_connection(scope)
            while unread:
                await receive_noting_end()
    if held_back:
        await send({"type": "http.response.body"})
    return None
