"""The port proxy: relays HTTP and WebSockets to a port of an untrusted guest, or to a peer."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

import h11
import trio

from aenv.api.asgi import Receive, Scope, Send, header
from aenv.api.server import MAX_HEAD_SIZE, connection_of
from aenv.errors import BadGateway, Unavailable
from aenv.tasks import race
from aenv.vm.guest import Guest

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade"}
_HOP_BY_HOP |= {b"transfer-encoding", b"expect"}
_ROUTING = (b"e2b-sandbox-", b"x-agentenv-")
_UPGRADE = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
_SWITCHING_PROTOCOLS = 101


async def to_guest(
    scope: Scope, receive: Receive, send: Send, guest: Guest, port: int, headers: Headers
) -> None:
    """Proxy a request on a connection of its own, so that a disconnect reaches the other side."""
    try:
        async with await guest.dial(port) as stream:
            await _Upstream(stream).relay(scope, receive, send, headers, keep_alive=False)
    except (trio.BrokenResourceError, h11.ProtocolError) as error:
        reason = str(error)[:200]
        raise BadGateway(f"port {port} of the sandbox gave no valid reply: {reason}") from error


async def to_peer(
    scope: Scope, receive: Receive, send: Send, stream: trio.abc.Stream, *, keep_alive: bool
) -> bool:
    """Proxy a request to another node, and return whether the stream can carry another."""
    upstream = _Upstream(stream)
    try:
        await upstream.relay(scope, receive, send, _forwarded_headers(scope), keep_alive=keep_alive)
    except (trio.BrokenResourceError, h11.ProtocolError) as error:
        raise Unavailable("the node that owns the sandbox broke off") from error
    return upstream.is_reusable


def guest_headers(scope: Scope, host: str | None, secrets: Sequence[str]) -> Headers:
    """The request's headers for a guest, with `host` as the Host and none that holds a secret."""
    original = (header(scope, "host") or "localhost").encode("latin-1")
    headers = [(b"host", host.encode() if host else original)]
    if host:
        headers.append((b"x-forwarded-host", original))
    for name, value in _forwarded_headers(scope):
        is_ours = name.startswith(_ROUTING) or any(secret.encode() in value for secret in secrets)
        if not is_ours and name != b"host":
            headers.append((name, value))
    return headers


def _forwarded_headers(scope: Scope) -> Headers:
    """The request's headers, as any next hop should get them."""
    headers = _end_to_end(scope["headers"])
    if header(scope, "host") is None:
        headers.insert(0, (b"host", b"localhost"))
    if header(scope, "x-forwarded-proto") is None:
        secure = scope["scheme"] in ("https", "wss")
        headers.append((b"x-forwarded-proto", b"https" if secure else b"http"))
    return headers


class _Upstream:
    """One request to the next server."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD_SIZE)
        self._is_writable = True

    @property
    def is_reusable(self) -> bool:
        is_done = self._http.our_state is self._http.their_state is h11.DONE
        return is_done and self._is_writable and not any(self._http.trailing_data)

    async def relay(
        self, scope: Scope, receive: Receive, send: Send, headers: Headers, *, keep_alive: bool
    ) -> None:
        await self._send(_request(scope, headers, keep_alive=keep_alive))
        switch = await race(partial(self._upload, receive), partial(self._download, send))
        if switch is not None:
            await self._splice(await connection_of(scope).hijack(), switch)

    async def _send(self, event: h11.Event) -> None:
        try:
            if self._is_writable and (data := self._http.send(event)):
                await self._stream.send_all(data)
        except trio.BrokenResourceError:
            self._is_writable = False  # It may have answered early, and that must be relayed.

    async def _upload(self, receive: Receive) -> None:
        """Relay the request's body, and return when the client disconnects."""
        while not (message := await receive())["type"].endswith(".disconnect"):
            if body := message.get("body"):
                await self._send(h11.Data(body))
            if not message.get("more_body"):
                await self._send(h11.EndOfMessage())

    async def _download(self, send: Send) -> h11.InformationalResponse | None:
        """Relay the reply. If it accepts a WebSocket, return it instead."""
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                self._http.receive_data(bytes(await self._stream.receive_some()))
            elif isinstance(event, h11.Response):
                start = {"status": event.status_code, "headers": _end_to_end(event.headers)}
                await send({"type": "http.response.start", **start})
            elif isinstance(event, h11.Data):
                await send({"type": "http.response.body", "body": event.data, "more_body": True})
            elif not isinstance(event, h11.InformationalResponse):
                raise trio.BrokenResourceError("it closed the connection")
            elif event.status_code == _SWITCHING_PROTOCOLS:
                return event
        with trio.CancelScope(shield=True):  # The server reports this end as a disconnect.
            await send({"type": "http.response.body"})
        return None

    async def _splice(self, client: trio.abc.Stream, switch: h11.InformationalResponse) -> None:
        """Copy frames unparsed, which leaves pings, compression, closing and sizes to the ends."""
        lines = [b"%b: %b\r\n" % each for each in (*_UPGRADE, *_end_to_end(switch.headers))]
        head = b"HTTP/1.1 101 Switching Protocols\r\n%b\r\n" % b"".join(lines)
        await client.send_all(head + self._http.trailing_data[0])
        await race(partial(_copy, client, self._stream), partial(_copy, self._stream, client))


async def _copy(source: trio.abc.Stream, target: trio.abc.Stream) -> None:
    async for chunk in source:
        with suppress(trio.BrokenResourceError):  # Its last frames may still be in transit.
            await target.send_all(chunk)


def _request(scope: Scope, headers: Headers, *, keep_alive: bool) -> h11.Request:
    path = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    if scope["type"] == "websocket":
        headers += _UPGRADE
    else:
        if not keep_alive:
            headers.append((b"connection", b"close"))
        if _may_have_body(scope) and b"content-length" not in dict(headers):
            headers.append((b"transfer-encoding", b"chunked"))
    # Case should not matter, but hand-written servers expect the usual one.
    usual = [(name.title(), value) for name, value in headers]
    return h11.Request(method=scope.get("method", "GET"), target=path, headers=usual)


def _may_have_body(scope: Scope) -> bool:
    if header(scope, "transfer-encoding") or header(scope, "content-length"):
        return True
    return scope["http_version"] == "2" and scope["method"] not in ("GET", "HEAD")


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    listed = [(name.lower(), value) for name, value in headers]
    named = b",".join(value.lower() for name, value in listed if name == b"connection")
    dropped = _HOP_BY_HOP | {name.strip() for name in named.split(b",")}
    if any(name == b"transfer-encoding" for name, _ in listed):
        dropped.add(b"content-length")
    return [(name, value) for name, value in listed if name not in dropped]
