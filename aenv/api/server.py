"""The HTTP server: it listens, terminates TLS, and serves each connection in its version."""

import errno
import logging
import math
import ssl
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from aenv.api.asgi import App, Message, Receive, Scope, Send
from aenv.api.connection import Connection, connection_of
from aenv.api.http1 import Http1, Offer
from aenv.api.http2 import Http2
from aenv.config import KIB, MIB, Address
from aenv.errors import HostError

BACKLOG = 4096
HANDSHAKE_TIMEOUT = 60.0
# After an early reply, the client may go on sending for this long and still get to read it.
LINGER_TIMEOUT = 5.0
# Without a credential, only this much more is read. A small piece counts as `MIN_PIECE_SIZE`.
MAX_ANONYMOUS_DRAIN_SIZE, MIN_PIECE_SIZE = 2 * MIB, 8 * KIB

log = logging.getLogger(__name__)


async def listen(address: Address) -> list[trio.SocketListener]:
    try:
        host = None if address.host == "*" else address.host
        listeners = await trio.open_tcp_listeners(address.port, host=host, backlog=BACKLOG)
    except OSError as error:
        hint = "; stop what uses it, or choose another" if error.errno == errno.EADDRINUSE else ""
        raise HostError(f"cannot listen on {address}: {error.strerror}{hint} (--listen)") from None
    # IPv4 first: `aenv env` names the first.
    return sorted(listeners, key=lambda each: each.socket.family)


class HttpServer:
    def __init__(
        self, app: App, tls: ssl.SSLContext | None = None, offer: Offer | None = None
    ) -> None:
        self._app: App = partial(_handle, app)
        self._tls = tls
        self._offer = offer

    async def serve(self, listeners: Sequence[trio.abc.Listener[Any]]) -> None:
        await trio.serve_listeners(self.serve_connection, list(listeners))

    async def serve_connection(self, plain: trio.SocketStream, received: bytes = b"") -> None:
        """`received` is what another process has read of it."""
        connection = Connection(plain, plain.socket)
        try:
            if self._tls and not await _start_tls(connection, self._tls):
                return
            if switch := await Http1(connection, self._app, self._offer).serve(received):
                await Http2(connection, self._app, switch).serve()
        except Exception:  # One connection's failure must not stop the node.
            level = logging.ERROR if connection.was_authorized else logging.DEBUG
            log.log(level, "a connection failed", exc_info=True)
        finally:
            plain.socket.close()


async def _start_tls(connection: Connection, context: ssl.SSLContext) -> bool:
    stream = trio.SSLStream(connection.stream, context, server_side=True, https_compatible=True)
    connection.stream = stream
    with trio.move_on_after(HANDSHAKE_TIMEOUT), suppress(trio.BrokenResourceError):
        await stream.do_handshake()
        return True
    return False


async def _handle(app: App, scope: Scope, receive: Receive, send: Send) -> None:
    """Run the app, then drain the request. Its reply ends only then, so the connection can stay."""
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
        if unread:
            await _drain(scope, receive)
    if is_end_deferred:
        await send({"type": "http.response.body"})
    return None


async def _drain(scope: Scope, receive: Receive) -> None:
    """Read the rest of a request. If that is too much, reset the connection."""
    with trio.move_on_after(LINGER_TIMEOUT):
        left = math.inf if "is_authorized" in scope["state"] else MAX_ANONYMOUS_DRAIN_SIZE
        while left > 0:
            if not (message := await receive()).get("more_body"):
                return
            left -= max(len(message.get("body", b"")), MIN_PIECE_SIZE)
        await trio.sleep_forever()  # A reset at once could overtake the reply.
    connection_of(scope).reset()
    while (await receive()).get("more_body"):
        pass
