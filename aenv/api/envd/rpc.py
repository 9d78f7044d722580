"""Serves calls of the Connect protocol, in its JSON form, which is all that the SDKs use."""

import base64
import math
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

import trio

from aenv.api.envd.caller import Caller
from aenv.api.envd.envelopes import EnvelopeDecoder, encode_end, encode_envelope
from aenv.api.envd.json_encoding import to_json
from aenv.api.envd.messages import M, parse
from aenv.api.exchange import Exchange
from aenv.api.statuses import connect_code
from aenv.errors import AenvError, GuestGone, InvalidRequest, TooLarge, Unauthenticated, Unsupported
from aenv.sandbox.machine import Machine

KEEPALIVE_INTERVAL = 90  # Unless the client asks for another.
MAX_ERROR_LENGTH = 10_000  # An error may quote two paths, but not megabytes of a request.

_UNARY_TYPE = "application/json"
_STREAM_TYPE = "application/connect+json"  # with a charset after it, the Python SDK fails
# A client may stream input for ever, and should not wait for its end to learn of a failure.
_DISCARD_TIMEOUT = 1
# Most clients read no reply until they have sent the whole of a message that is too large.
_OVERSIZE_DISCARD_TIMEOUT = 30

T = TypeVar("T")
Json = dict[str, object] | bytes
"""A message, perhaps encoded already."""


class Rpc:
    """One call, as its handler sees it."""

    def __init__(self, exchange: Exchange, machine: Machine, *, streaming: bool) -> None:
        self.machine = machine
        self.guest = machine.guest
        self.deadline = math.inf
        self._exchange = exchange
        self._decoder = EnvelopeDecoder() if streaming else None

    @property
    def username(self) -> str | None:
        return parse_username(self._exchange.header("authorization"))

    async def caller(self) -> Caller:
        return await Caller.look_up(self.machine, self.username)

    async def request(self, kind: type[M]) -> M:
        if self._decoder is None:
            return parse(kind, await self._exchange.read_all(kind.max_size))
        message = await self.next_request(kind)
        if message is None:
            raise InvalidRequest("the stream holds no request")
        return message

    async def next_request(self, kind: type[M]) -> M | None:
        assert self._decoder is not None
        while (encoded := self._decoder.next_message(kind.max_size)) is None:
            chunk = await self._exchange.read()
            if not chunk:
                self._decoder.check_complete()
                return None
            self._decoder.feed(chunk)
        return parse(kind, encoded)

    async def emit(self, message: Json) -> None:
        await _start_stream(self._exchange)
        await self._exchange.write(encode_envelope(_encoded(message)))

    async def with_keepalives(self, wait: Callable[[], Awaitable[T]], keepalive: Json) -> T:
        """Await `wait`, and send keepalives meanwhile. It must be safe to cancel and call again."""
        interval = _int_header(self._exchange, "keepalive-ping-interval") or KEEPALIVE_INTERVAL
        while True:
            with trio.move_on_after(interval):
                return await wait()
            await self.emit(keepalive)


class Method(NamedTuple):
    handler: Callable[[Rpc], Awaitable[Json]]  # Returns the reply, or a stream's last message.
    streaming: bool = False


async def serve_rpc(exchange: Exchange, machine: Machine, method: Method) -> None:
    expected = _STREAM_TYPE if method.streaming else _UNARY_TYPE
    if exchange.media_type != expected:
        await exchange.discard_body(_DISCARD_TIMEOUT)
        await exchange.reply(415, b"", [("accept-post", expected)])
        return

    status, message = await _run(exchange, machine, method)
    # The server keeps the connection only if the request has ended before the reply does.
    await exchange.discard_body(_DISCARD_TIMEOUT)
    if not method.streaming:
        await exchange.reply_json(status, _encoded(message))
        return
    await _start_stream(exchange)
    if status == 200:
        await exchange.finish(encode_envelope(_encoded(message)) + encode_end(b"{}"))
    else:
        await exchange.finish(encode_end(to_json({"error": message})))


async def _run(exchange: Exchange, machine: Machine, method: Method) -> tuple[int, Json]:
    """Call the handler within the client's deadline. Return a status, and the reply or error."""
    rpc = Rpc(exchange, machine, streaming=method.streaming)
    try:
        if exchange.header("content-encoding") not in ("", "identity"):
            raise Unsupported("compressed messages are not supported")
        if timeout_ms := _int_header(exchange, "connect-timeout-ms"):
            rpc.deadline = trio.current_time() + timeout_ms / 1000
        with trio.move_on_at(rpc.deadline):
            return 200, await method.handler(rpc)
    except GuestGone:
        raise
    except AenvError as error:
        if isinstance(error, TooLarge):
            await exchange.discard_body(_OVERSIZE_DISCARD_TIMEOUT)
        code, status = connect_code(error)
        return status, {"code": code, "message": str(error)[:MAX_ERROR_LENGTH]}
    return 504, {"code": "deadline_exceeded", "message": "context deadline exceeded"}


async def _start_stream(exchange: Exchange) -> None:
    if not exchange.started:
        await exchange.start(200, [("content-type", _STREAM_TYPE)], corked=True)


def _encoded(message: Json) -> bytes:
    return message if isinstance(message, bytes) else to_json(message)


def _int_header(exchange: Exchange, name: str) -> int:
    text = exchange.header(name) or "0"
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise InvalidRequest(f"the header {name} must be a whole number")
    return int(text)


def parse_username(authorization: str) -> str | None:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() != "basic":
        return None
    try:
        decoded = base64.b64decode(credentials.strip(), validate=True)
    except ValueError:
        raise Unauthenticated("the Authorization header is not base64") from None
    return decoded.partition(b":")[0].decode(errors="surrogateescape")
