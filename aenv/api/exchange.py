"""A streamed HTTP request and its reply. The handler is cancelled if the client disconnects."""

import contextlib
from collections.abc import AsyncIterator, Sequence

import trio

from aenv.api.asgi import CORKED, Receive, Scope, Send, header
from aenv.api.server import connection_of
from aenv.errors import TooLarge
from aenv.tasks import first_error

Headers = Sequence[tuple[str, str]]

# A short body and its end fit, so that a disconnect after them is seen at once.
_MAX_BUFFERED_CHUNKS = 2


class Exchange:
    def __init__(self, scope: Scope, send: Send) -> None:
        self.scope = scope
        self.started = False
        self._send = send
        self._is_received = False
        self._writing = False
        self._finishing = False
        self._send_chunk, self._chunks = trio.open_memory_channel[bytes](_MAX_BUFFERED_CHUNKS)

    def header(self, name: str) -> str:
        return header(self.scope, name) or ""

    @property
    def media_type(self) -> str:
        return self.header("content-type").partition(";")[0].strip().lower()

    async def read(self) -> bytes:
        """Read the next chunk of the body. An empty one marks the end."""
        try:
            return self._chunks.receive_nowait()
        except trio.EndOfChannel:
            return b""
        except trio.WouldBlock:
            return await anext(self._chunks, b"")

    async def read_all(self, limit: int) -> bytearray:
        body = bytearray()
        while chunk := await self.read():
            body += chunk
            if len(body) > limit:
                raise TooLarge(f"a message is limited to {limit} bytes")
        return body

    async def discard_body(self, timeout: float) -> None:
        """Drain the request. A client that is still sending would see a reset, not the error."""
        if self._is_received:
            return
        with trio.move_on_after(timeout):
            while await self.read():
                pass

    async def start(self, status: int, headers: Headers = (), *, corked: bool = False) -> None:
        """Begin the reply. If it is `corked`, a write must follow at once."""
        self.started = True
        encoded = [(name.encode(), value.encode()) for name, value in headers]
        message = {"type": "http.response.start", "status": status, "headers": encoded}
        # Cancelled halfway, the server would not know whether the reply has begun.
        with trio.CancelScope(shield=True):
            await self._send(message | {CORKED: True} if corked else message)

    async def write(self, data: bytes) -> None:
        await self._write(data, more=True)

    async def finish(self, data: bytes = b"") -> None:
        self._finishing = True
        self._chunks.close()
        await self._write(data, more=False)

    async def reply(self, status: int, body: bytes, headers: Headers) -> None:
        await self.start(status, [*headers, ("content-length", str(len(body)))], corked=True)
        await self.finish(body)

    async def reply_json(self, status: int, body: bytes) -> None:
        await self.reply(status, body, [("content-type", "application/json")])

    async def receive_body(self, receive: Receive, handler: trio.CancelScope) -> None:
        try:
            while (message := await receive())["type"] == "http.request":
                if chunk := message.get("body"):
                    with contextlib.suppress(trio.BrokenResourceError):  # the reply is finished
                        await self._send_chunk.send(chunk)
                if not message.get("more_body"):
                    self._send_chunk.close()
                    self._is_received = True
        except trio.Cancelled:
            # The server's writes cannot be cancelled, so a client that does not read would keep
            # this call alive after its sandbox has gone.
            if self._writing:
                connection_of(self.scope).reset()
            raise
        # The server reports the end of a reply as a disconnect too, while it is still cleaning up.
        if not self._finishing:
            handler.cancel()

    async def _write(self, data: bytes, *, more: bool) -> None:
        self._writing = True
        try:
            await self._send({"type": "http.response.body", "body": data, "more_body": more})
        finally:
            self._writing = False


@contextlib.asynccontextmanager
async def open_exchange(scope: Scope, receive: Receive, send: Send) -> AsyncIterator[Exchange]:
    exchange = Exchange(scope, send)
    with first_error():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(exchange.receive_body, receive, nursery.cancel_scope)
            yield exchange
            nursery.cancel_scope.cancel()
