"""Serves HTTP/1 to an ASGI app, with h11.

The connection's task reads, and each request has one more. Hypercorn would add a queue, a lock and
a timer's task, whose turns of the event loop cost a command more than its own work does.

A write is never cancelled halfway. To end one that a client does not take, reset the connection.
"""

import logging
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import cast
from urllib.parse import unquote

import h11
import trio

from aenv import sockets
from aenv.api import upgrades
from aenv.api.asgi import CORKED, App, Message, Scope, header
from aenv.api.connection import KEEP_ALIVE_TIMEOUT, MAX_HEAD_SIZE, MAX_HEADERS, Connection
from aenv.vm.network.http_parser import new_parser

MAX_UNREAD_PIECES = 8  # Of a body, each of `sockets.RECEIVE_SIZE` at most.

# Takes a connection's descriptor and what was read of it, and says whether it is now another's.
Offer = Callable[[int, bytes], bool]

_HTTP2_PREFACE = b"PRI", b"*", b"2.0"
_BROKEN = trio.BrokenResourceError, trio.ClosedResourceError, OSError

log = logging.getLogger(__name__)


class Http1:
    def __init__(self, connection: Connection, app: App, offer: Offer | None) -> None:
        self.connection = connection
        self.h11 = new_parser(h11.SERVER, MAX_HEAD_SIZE, MAX_HEADERS)
        self.is_writable = True
        self._app = app
        self._is_plain = isinstance(connection.stream, trio.SocketStream)
        self._offer = offer if self._is_plain else None
        self._request: _Request | None = None
        self._reading = trio.CancelScope(deadline=trio.current_time() + KEEP_ALIVE_TIMEOUT)
        self._stopped_reading = trio.Event()

    async def serve(self, received: bytes) -> bytes | None:
        """Serve requests, from `received` on. Return the bytes of one that asks for HTTP/2."""
        async with trio.open_nursery() as handlers:
            try:
                with suppress(*_BROKEN), self._reading:
                    if switch := await self._read_requests(received, handlers):
                        return switch
                self._stopped_reading.set()
                if self._request:
                    if not self.connection.is_hijacked:
                        self._request.disconnect()
                    await self._request.is_over.wait()
            except h11.RemoteProtocolError as error:
                if self._request:
                    self._request.disconnect()
                with trio.move_on_after(KEEP_ALIVE_TIMEOUT):
                    await self._refuse(error.error_status_hint)
            except BaseException:
                self.connection.socket.close()  # Or a handler's write could block for ever.
                raise
            await self._close()
        return None

    async def hijack(self) -> tuple[trio.abc.Stream, bytes]:
        """Take over the raw stream, and what was read of it, until the handler returns."""
        self.connection.is_hijacked = True
        self._reading.cancel()
        await self._stopped_reading.wait()
        return self.connection.stream, self.h11.trailing_data[0]

    async def write(self, data: bytes) -> None:
        if self._is_plain:
            data = sockets.send_now(self.connection.socket, data)
        if data:
            try:
                with trio.CancelScope(shield=True):
                    await self.connection.stream.send_all(data)
            except _BROKEN:
                self.is_writable = False
                self._reading.cancel()

    def end_request(self, request: "_Request") -> None:
        request.end()
        if self.h11.our_state is self.h11.their_state is h11.DONE:
            self._reading.deadline = trio.current_time() + KEEP_ALIVE_TIMEOUT
        else:
            self._reading.cancel()

    async def _read_requests(self, received: bytes, handlers: trio.Nursery) -> bytes | None:
        offer = None if received else self._offer  # Another process has chosen this one.
        received = received or await self._receive()
        self.h11.receive_data(received)
        while received:
            if offer and offer(self.connection.socket.fileno(), received):
                self.connection.socket.close()  # With no shutdown, which would be for both.
                return None
            head, received = await self._read_head(received)
            scope = self._scope_of(head)
            is_preface = (head.method, head.target, head.http_version) == _HTTP2_PREFACE
            if is_preface or upgrades.asks_for_h2c(scope["headers"]):
                return received
            self._reading.deadline = math.inf
            if self.h11.they_are_waiting_for_100_continue:
                await self.write(
                    self.h11.send(h11.InformationalResponse(status_code=100, headers=[]))
                )
            request = self._request = _Request(self, scope)
            handlers.start_soon(self._handle, request)
            await self._read_body(request)
            if not (received := self.h11.trailing_data[0]):
                self.h11.receive_data(received := await self._receive())
            # An early half-close belongs to the new protocol. A WebSocket has none.
            if received or (scope["type"] == "http" and header(scope, "upgrade")):
                if not request.is_over.is_set():
                    await request.is_over.wait()
                await trio.lowlevel.checkpoint_if_cancelled()
                self.h11.start_next_cycle()
                self._request, offer = None, self._offer
        return None

    async def _read_head(self, received: bytes) -> tuple[h11.Request, bytes]:
        """Return a request's head, and all that was received from its start."""
        while (event := self.h11.next_event()) is h11.NEED_DATA:
            self.h11.receive_data(more := await self._receive())
            received += more
        return cast(h11.Request, event), received

    async def _read_body(self, request: "_Request") -> None:
        while type(event := self.h11.next_event()) is not h11.EndOfMessage:
            if type(event) is h11.Data:
                await request.add_piece(bytes(event.data))
            else:
                self.h11.receive_data(await self._receive())
        request.end_body()

    async def _receive(self) -> bytes:
        if self._is_plain:
            return await sockets.receive(self.connection.socket)
        return bytes(await self.connection.stream.receive_some(sockets.RECEIVE_SIZE))

    def _scope_of(self, head: h11.Request) -> Scope:
        headers = [(name.lower(), value) for name, value in head.headers.raw_items()]
        method, (path, _, query) = head.method.decode().upper(), head.target.partition(b"?")
        return {
            "type": "websocket" if method == "GET" and upgrades.is_websocket(headers) else "http",
            "http_version": head.http_version.decode(),
            "method": method,
            "scheme": "https" if isinstance(self.connection.stream, trio.SSLStream) else "http",
            "path": unquote(path.decode()),
            "raw_path": path,
            "query_string": query,
            "headers": headers,
            "state": {"connection": self.connection, "hijack": self.hijack},
        }

    async def _handle(self, request: "_Request") -> None:
        try:
            await self._app(request.scope, request.receive, request.send)
        except Exception:  # One request's failure must not stop the node.
            log.exception("a request failed")
        if request.is_over.is_set():
            return
        if self.is_writable and self.h11.our_state is h11.SEND_BODY:
            self.connection.reset()
        elif request.is_connected and not self.connection.is_hijacked:
            await self._refuse(500)
        self.end_request(request)

    async def _refuse(self, status: int) -> None:
        """Send a last, empty reply, unless one has begun."""
        was_writable, self.is_writable = self.is_writable, False
        if was_writable and self.h11.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            headers = [("content-length", "0"), ("connection", "close")]
            reply = self.h11.send(h11.Response(status_code=status, headers=headers))
            with suppress(*_BROKEN):
                await self.connection.stream.send_all(reply)

    async def _close(self) -> None:
        stream = self.connection.stream
        if isinstance(stream, trio.abc.HalfCloseableStream):
            with suppress(*_BROKEN, trio.BusyResourceError):
                await stream.send_eof()
        await stream.aclose()


class _Request:
    """The `receive` and `send` of one request."""

    def __init__(self, server: Http1, scope: Scope) -> None:
        self.scope = scope
        self.is_connected = True
        self.is_over = trio.Event()  # Its reply is written, or never will be.
        self._server = server
        self._while_connected = scope["state"]["while_connected"] = trio.CancelScope()
        self._pieces: deque[bytes] = deque()
        self._is_received = self._is_read = False
        self._changed = trio.lowlevel.ParkingLot()
        self._has_body = True
        self._corked = b""

    async def add_piece(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._changed.unpark_all()
        while len(self._pieces) >= MAX_UNREAD_PIECES:
            await self._changed.park()

    def end_body(self) -> None:
        self._is_received = True
        self._changed.unpark_all()

    def disconnect(self) -> None:
        if not self.is_over.is_set():
            self._while_connected.cancel()
        self.is_connected = False
        self._changed.unpark_all()

    def end(self) -> None:
        self.is_over.set()
        self.disconnect()

    async def receive(self) -> Message:
        while not self._pieces and self._is_read == self._is_received:
            if not self.is_connected:
                return {"type": "http.disconnect"}
            await self._changed.park()
        piece = self._pieces.popleft() if self._pieces else b""
        self._is_read = self._is_received and not self._pieces
        self._changed.unpark_all()
        return {"type": "http.request", "body": piece, "more_body": not self._is_read}

    async def send(self, message: Message) -> None:
        server = self._server
        if self.is_over.is_set() or not server.is_writable:
            return await trio.lowlevel.checkpoint()
        data, self._corked, is_last = self._corked, b"", False
        if status := message.get("status"):
            self._has_body = self.scope["method"] != "HEAD" and status not in (204, 304)
            headers = [(name, value.strip()) for name, value in message.get("headers", ())]
            data += server.h11.send(h11.Response(status_code=status, headers=headers))
        else:
            if self._has_body and (body := message.get("body")):
                data += server.h11.send(h11.Data(body))
            if is_last := not message.get("more_body"):
                data += server.h11.send(h11.EndOfMessage())
        if CORKED in message:
            self._corked = data
        elif data:
            await server.write(data)
        if is_last:
            server.end_request(self)
        return None
