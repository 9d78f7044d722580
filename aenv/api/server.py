"""The HTTP server: Hypercorn, run per connection so that a handler can reset or hijack its own."""

import errno
import logging
import math
import ssl
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import hypercorn
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.trio.worker_context import WorkerContext

from aenv.api.asgi import CORKED, App, Message, Receive, Scope, Send
from aenv.api.connection import MAX_HEAD_SIZE, Connection, Offer
from aenv.config import KIB, MIB, Address
from aenv.errors import HostError

BACKLOG = 4096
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
        self._config = config = hypercorn.Config()
        config.keep_alive_max_requests = cast(int, math.inf)
        config.h11_max_incomplete_size = MAX_HEAD_SIZE
        config.include_server_header = config.include_date_header = False
        config.errorlog = log
        self._app = ASGIWrapper(cast(Any, partial(_handle, app)))
        self._context = WorkerContext(None)
        self._tls = tls
        self._offer = offer

    async def serve(self, listeners: Sequence[trio.abc.Listener[Any]]) -> None:
        await trio.serve_listeners(self.serve_connection, list(listeners))

    async def serve_connection(self, plain: trio.SocketStream, received: bytes = b"") -> None:
        """`received` is what another process has read of it."""
        connection = Connection(self._app, self._config, self._context, plain, self._tls)
        connection.received, connection.offer = received, self._offer
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_close_when_cancelled, plain)
            try:
                await connection.run()
            except Exception:  # One connection's failure must not stop the node.
                level = logging.ERROR if connection.was_authorized else logging.DEBUG
                log.log(level, "a connection failed", exc_info=True)
            nursery.cancel_scope.cancel()


def connection_of(scope: Scope) -> Connection:
    return cast(Connection, scope["state"]["connection"])


def mark_authorized(scope: Scope) -> None:
    """Record that a request is allowed, so that its body is drained and its failures are logged."""
    scope["state"]["is_authorized"] = connection_of(scope).was_authorized = True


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
    unread, is_end_deferred, connection = True, False, connection_of(scope)

    async def tracked_receive() -> Message:
        nonlocal unread
        message = await receive()
        unread = message.get("more_body", False)
        return message

    async def send_deferring_end(message: Message) -> None:
        nonlocal is_end_deferred
        if unread and message["type"] == "http.response.body" and not message.get("more_body"):
            message, is_end_deferred = {**message, "more_body": True}, True
        await connection.write(send, message, hold=CORKED in message)

    try:
        await app(scope, tracked_receive, send_deferring_end)
    finally:
        with trio.move_on_after(LINGER_TIMEOUT):
            left = math.inf if "is_authorized" in scope["state"] else MAX_ANONYMOUS_DRAIN_SIZE
            while unread and left > 0:
                left -= max(len((await tracked_receive()).get("body", b"")), MIN_PIECE_SIZE)
            if unread:  # A reset at once could overtake the reply.
                await trio.sleep_forever()
        if unread:
            connection.reset()
            while unread:
                await tracked_receive()
    if is_end_deferred:
        await send({"type": "http.response.body"})
    return None
