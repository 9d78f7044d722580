"""A streamed HTTP request and its reply."""

from collections.abc import Sequence

import trio

from aenv.api.asgi import CORKED, Receive, Scope, Send, header
from aenv.api.connection import connection_of
from aenv.errors import TooLarge

Headers = Sequence[tuple[str, str]]


class Exchange:
    """Use it inside `while_connected`, which ends a read from a client that has gone."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.started = False
        self._receive = receive
        self._send = send
        self._is_received = False
        self._writing = False

    def header(self, name: str) -> str:
        return header(self.scope, name) or ""

    @property
    def media_type(self) -> str:
        return self.header("content-type").partition(";")[0].strip().lower()

    async def read(self) -> bytes:
        """Read the next chunk of the body. An empty one marks the end."""
        while not self._is_received:
            if (message := await self._receive())["type"] != "http.request":
                await trio.sleep_forever()  # A body that was cut short must not look whole.
            self._is_received = not message.get("more_body")
            if chunk := message.get("body"):
                return bytes(chunk)
        return b""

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
        await self._send(message | {CORKED: True} if corked else message)

    async def write(self, data: bytes) -> None:
        await self._write(data, more=True)

    async def finish(self, data: bytes = b"") -> None:
        await self._write(data, more=False)

    async def reply(self, status: int, body: bytes, headers: Headers) -> None:
        await self.start(status, [*headers, ("content-length", str(len(body)))], corked=True)
        await self.finish(body)

    async def reply_json(self, status: int, body: bytes) -> None:
        await self.reply(status, body, [("content-type", "application/json")])

    def interrupt_write(self) -> None:
        """End a write that is under way, which a cancellation does not."""
        if self._writing:
            connection_of(self.scope).reset()

    async def _write(self, data: bytes, *, more: bool) -> None:
        self._writing = True
        try:
            await self._send({"type": "http.response.body", "body": data, "more_body": more})
        finally:
            self._writing = False
