"""One HTTP request and its reply, cut short when the client hangs up."""

import contextlib
from collections.abc import AsyncIterator, Sequence

import trio

from aenv.api.asgi import Receive, Scope, Send, header
from aenv.api.envd.text import to_json
from aenv.api.server import reset_connection
from aenv.errors import TooLarge
from aenv.tasks import first_error

Headers = Sequence[tuple[str, str]]

# A short body and its end fit, so that a hang-up behind them is seen at once.
_CHUNKS_AHEAD = 2


class Exchange:
    def __init__(self, scope: Scope, send: Send) -> None:
        self.scope = scope
        self.started = False
        self._send = send
        self._writing = False
        self._finishing = False
        self._arrived, self._chunks = trio.open_memory_channel[bytes](_CHUNKS_AHEAD)

    def header(self, name: str) -> str:
        return header(self.scope, name) or ""

    @property
    def media_type(self) -> str:
        return self.header("content-type").partition(";")[0].strip().lower()

    async def read(self) -> bytes:
        """The next piece of the body, or nothing at its end."""
        return await anext(self._chunks, b"")

    async def read_all(self, limit: int) -> bytearray:
        body = bytearray()
        while chunk := await self.read():
            body += chunk
            if len(body) > limit:
                raise TooLarge(f"a message is limited to {limit} bytes")
        return body

    async def skip_body(self, patience: float) -> None:
        """A client that is refused while still sending would see a reset instead of the reason."""
        with trio.move_on_after(patience):
            while await self.read():
                pass

    async def start(self, status: int, headers: Headers = ()) -> None:
        self.started = True
        encoded = [(name.encode(), value.encode()) for name, value in headers]
        # Cancelled halfway, the server would not know whether the reply has begun.
        with trio.CancelScope(shield=True):
            await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def write(self, data: bytes) -> None:
        await self._write(data, more=True)

    async def finish(self, data: bytes = b"") -> None:
        self._finishing = True
        self._chunks.close()
        await self._write(data, more=False)

    async def reply(self, status: int, body: bytes, headers: Headers) -> None:
        await self.start(status, [*headers, ("content-length", str(len(body)))])
        await self.finish(body)

    async def reply_json(self, status: int, message: object) -> None:
        body = message if isinstance(message, bytes) else to_json(message)
        await self.reply(status, body, [("content-type", "application/json")])

    async def listen(self, receive: Receive, handler: trio.CancelScope) -> None:
        try:
            while (message := await receive())["type"] == "http.request":
                if chunk := message.get("body"):
                    with contextlib.suppress(trio.BrokenResourceError):  # the reply is finished
                        await self._arrived.send(chunk)
                if not message.get("more_body"):
                    self._arrived.close()
        except trio.Cancelled:
            # The server's writes cannot be cancelled, so a client that does not read would keep
            # this call alive after its sandbox has gone.
            if self._writing:
                reset_connection(self.scope)
            raise
        # The server reports the end of a reply as a disconnect too, while it is still tidying up.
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
            nursery.start_soon(exchange.listen, receive, nursery.cancel_scope)
            yield exchange
            nursery.cancel_scope.cancel()
