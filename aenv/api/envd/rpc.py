"""Serves calls of the Connect protocol, in its JSON form, which is all that the SDKs use."""

import base64
import math
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import trio

from aenv.api.envd.caller import Caller, Target
from aenv.api.envd.envelopes import MAX_MESSAGE_SIZE, EnvelopeDecoder, encode_envelope, envelop_end
from aenv.api.envd.messages import M, parse
from aenv.api.envd.text import to_json
from aenv.api.exchange import Exchange
from aenv.api.statuses import connect_code
from aenv.errors import AenvError, GuestGone, InvalidRequest, Unauthenticated, Unsupported

DEFAULT_KEEPALIVE_SECONDS = 90

_UNARY_TYPE = "application/json"
_STREAM_TYPE = "application/connect+json"  # with a charset after it, the Python SDK fails
# A client may stream input for ever, and should not wait for its end to learn of a failure.
_SKIP_BODY_SECONDS = 1

T = TypeVar("T")
Json = dict[str, object] | bytes
"""A message, perhaps encoded already."""


class Rpc:
    """One call, as its handler sees it."""

    def __init__(self, exchange: Exchange, target: Target, *, streaming: bool) -> None:
        self.target = target
        self.guest = target.guest
        self.deadline = math.inf
        self._exchange = exchange
        self._unwrapper = EnvelopeDecoder() if streaming else None

    async def caller(self) -> Caller:
        return await self.target.caller(_username(self._exchange.header("authorization")))

    async def request(self, kind: type[M]) -> M:
        if self._unwrapper is None:
            return parse(kind, await self._exchange.read_all(MAX_MESSAGE_SIZE))
        message = await self.next_request(kind)
        if message is None:
            raise InvalidRequest("the stream holds no request")
        return message

    async def next_request(self, kind: type[M]) -> M | None:
        assert self._unwrapper is not None
        while (encoded := self._unwrapper.next_message()) is None:
            chunk = await self._exchange.read()
            if not chunk:
                self._unwrapper.check_complete()
                return None
            self._unwrapper.feed(chunk)
        return parse(kind, encoded)

    async def emit(self, message: Json) -> None:
        await _start_stream(self._exchange)
        await self._exchange.write(encode_envelope(_encoded(message)))

    async def keeping_alive(self, wait: Callable[[], Awaitable[T]], keepalive: Json) -> T:
        """Awaits `wait`, which must bear being cancelled, and breaks each long silence."""
        interval = _number(self._exchange, "keepalive-ping-interval") or DEFAULT_KEEPALIVE_SECONDS
        while True:
            with trio.move_on_after(interval):
                return await wait()
            await self.emit(keepalive)


@dataclass(frozen=True, slots=True)
class Method:
    handler: Callable[[Rpc], Awaitable[Json]]
    """Returns the reply, or the last message of a stream."""
    streaming: bool = False


@dataclass(frozen=True, slots=True)
class _Failure:
    code: str
    status: int
    message: str

    @property
    def body(self) -> dict[str, object]:
        return {"code": self.code, "message": self.message}


async def serve_rpc(exchange: Exchange, target: Target, method: Method) -> None:
    expected = _STREAM_TYPE if method.streaming else _UNARY_TYPE
    if exchange.media_type != expected:
        await exchange.skip_body(_SKIP_BODY_SECONDS)
        await exchange.reply(415, b"", [("accept-post", expected)])
        return

    outcome = await _run(exchange, Rpc(exchange, target, streaming=method.streaming), method)
    # The server keeps the connection only if the request has ended before the reply does.
    await exchange.skip_body(_SKIP_BODY_SECONDS)
    if not method.streaming and isinstance(outcome, _Failure):
        await exchange.reply_json(outcome.status, outcome.body)
    elif not method.streaming:
        await exchange.reply_json(200, outcome)
    else:
        await _start_stream(exchange)
        await exchange.finish(
            envelop_end(to_json({"error": outcome.body}))
            if isinstance(outcome, _Failure)
            else encode_envelope(_encoded(outcome)) + envelop_end(b"{}")
        )


async def _run(exchange: Exchange, rpc: Rpc, method: Method) -> Json | _Failure:
    try:
        if exchange.header("content-encoding") not in ("", "identity"):
            raise Unsupported("compressed messages are not supported")
        if timeout_ms := _number(exchange, "connect-timeout-ms"):
            rpc.deadline = trio.current_time() + timeout_ms / 1000
        with trio.move_on_at(rpc.deadline):
            return await method.handler(rpc)
    except GuestGone:
        raise
    except AenvError as error:
        return _Failure(*connect_code(error), str(error))
    return _Failure("deadline_exceeded", 504, "context deadline exceeded")


async def _start_stream(exchange: Exchange) -> None:
    if not exchange.started:
        await exchange.start(200, [("content-type", _STREAM_TYPE)])


def _encoded(message: Json) -> bytes:
    return message if isinstance(message, bytes) else to_json(message)


def _number(exchange: Exchange, name: str) -> int:
    text = exchange.header(name) or "0"
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise InvalidRequest(f"the header {name} must be a whole number")
    return int(text)


def _username(authorization: str) -> str | None:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() != "basic":
        return None
    try:
        decoded = base64.b64decode(credentials.strip(), validate=True)
    except ValueError:
        raise Unauthenticated("the Authorization header is not base64") from None
    return decoded.partition(b":")[0].decode(errors="surrogateescape")
