"""The port proxy: relays HTTP and upgrades to a port of an untrusted guest, or to a peer."""

import ssl
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import h11
import trio

from aenv.api import upgrades
from aenv.api.asgi import Receive, Scope, Send, header
from aenv.api.connection import MAX_HEAD_SIZE, MAX_HEADERS, hijack
from aenv.errors import BadGateway, Unavailable
from aenv.storage.records import NetworkSettings
from aenv.tasks import gather, race, time_limit
from aenv.vm.guest import Guest
from aenv.vm.network.http_parser import new_parser
from aenv.vm.network.tls import TlsStream

Headers = list[tuple[bytes, bytes]]

HANDSHAKE_TIMEOUT = 30.0
MAX_EVENTS_PER_TURN = 64  # One read may hold thousands, and relaying one need not yield.

_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade"}
_HOP_BY_HOP |= {b"transfer-encoding", b"expect"}
_ROUTING = (b"e2b-sandbox-", b"x-agentenv-")
_SWITCHING_PROTOCOLS = 101


async def to_guest(
    scope: Scope,
    receive: Receive,
    send: Send,
    guest: Guest,
    port: int,
    headers: Headers,
    network: NetworkSettings,
) -> None:
    """Proxy a request on a connection of its own, so that a disconnect reaches the other side."""
    try:
        async with await guest.dial_listener(port, loopback=network.expose_localhost) as tunnel:
            upstream = _Upstream(
                await _start_tls(tunnel) if port in network.https_ports else tunnel
            )
            try:
                await upstream.relay(scope, receive, send, headers, keep_alive=False)
            finally:
                if upstream.is_switched:
                    tunnel.abort()
    except (trio.BrokenResourceError, h11.ProtocolError) as error:
        reason = str(error)[:200]
        raise BadGateway(f"port {port} of the sandbox gave no valid reply: {reason}") from error


async def _start_tls(tunnel: trio.abc.Stream) -> trio.abc.Stream:
    """As on E2B, any certificate will do: nothing lies between the node and its guest."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    stream = TlsStream(tunnel, context, "localhost")
    try:
        with time_limit(HANDSHAKE_TIMEOUT, trio.BrokenResourceError()):
            await stream.do_handshake()
    except trio.BrokenResourceError:
        raise trio.BrokenResourceError("it is in httpsPorts, and did not speak TLS") from None
    return stream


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


def guest_headers(scope: Scope, host: str | None, holds_secret: Callable[[str], bool]) -> Headers:
    """The request's headers for a guest, with `host` as the Host and none that holds a secret."""
    original = (header(scope, "host") or "localhost").encode("latin-1")
    headers = [(b"host", host.encode() if host else original)]
    if host:
        headers.append((b"x-forwarded-host", original))
    for name, value in _forwarded_headers(scope):
        is_ours = name.startswith(_ROUTING) or holds_secret(value.decode("latin-1"))
        if not is_ours and name != b"host":
            headers.append((name, value))
    return headers


def _forwarded_headers(scope: Scope) -> Headers:
    """The request's headers, as any next hop should get them."""
    headers = _end_to_end(scope["headers"])
    if _is_upgrade(scope):
        settings = [each for each in scope["headers"] if each[0] == b"http2-settings"]
        headers = [each for each in headers if each not in settings]
        options = b"Upgrade, HTTP2-Settings" if settings else b"Upgrade"
        headers += [(b"connection", options), *_upgrade_headers(scope["headers"]), *settings]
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
        self._http = new_parser(h11.CLIENT, MAX_HEAD_SIZE, MAX_HEADERS)
        self._is_writable = True
        self._uploaded = trio.Event()
        self.is_switched = False
        """From a 101 until the stream's orderly end."""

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
            await self._splice(scope, switch)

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
                self._uploaded.set()

    async def _download(self, send: Send) -> h11.InformationalResponse | None:
        """Relay the reply. If it accepts an upgrade, return it instead."""
        count = 0
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if (count := count + 1) % MAX_EVENTS_PER_TURN == 0:
                await trio.lowlevel.checkpoint()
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
                await self._uploaded.wait()  # The new protocol begins after the request's body.
                return event
        with trio.CancelScope(shield=True):  # The server reports this end as a disconnect.
            await send({"type": "http.response.body"})
        return None

    async def _splice(self, scope: Scope, switch: h11.InformationalResponse) -> None:
        """Copy bytes unparsed, which leaves the new protocol wholly to the two ends."""
        client, early = await hijack(scope)
        self.is_switched = True
        chosen = _upgrade_headers(switch.headers) or _upgrade_headers(scope["headers"])
        headers = [(b"connection", b"Upgrade"), *chosen, *_end_to_end(switch.headers)]
        lines = b"".join(b"%b: %b\r\n" % (name.title(), value) for name, value in headers)
        head = b"HTTP/1.1 101 Switching Protocols\r\n%b\r\n" % lines
        inward = _Flow(client, self._stream, early)
        outward = _Flow(self._stream, client, head + self._http.trailing_data[0])
        copies = partial(inward.copy, outward), partial(outward.copy, inward)
        if scope["type"] == "websocket":
            # It has no half-close, and a reset could overtake the frame that says how it ended.
            with suppress(trio.BrokenResourceError):
                await race(*copies)
        else:
            await gather(copies)
        self.is_switched = False
        await self._stream.aclose()


class _Flow:
    """One direction of a connection that has switched protocols."""

    def __init__(self, source: trio.abc.Stream, target: trio.abc.Stream, first: bytes) -> None:
        self._source = source
        self._target = target
        self._first = first
        self._has_ended = False

    async def copy(self, reverse: "_Flow") -> None:
        chunk = self._first or await self._source.receive_some()
        while chunk:
            try:
                await self._target.send_all(chunk)
            except trio.BrokenResourceError:
                if reverse._has_ended:  # Until then, the target's last bytes may be in transit.
                    raise
            chunk = await self._source.receive_some()
        self._has_ended = True
        # Trio cannot end one direction of TLS, so the end is that of the TCP stream below it.
        plain: Any = getattr(self._target, "transport_stream", self._target)
        with suppress(trio.BrokenResourceError):
            await plain.send_eof()


def _request(scope: Scope, headers: Headers, *, keep_alive: bool) -> h11.Request:
    path = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    if not keep_alive and not _is_upgrade(scope):
        headers.append((b"connection", b"close"))
    has_body = scope["type"] == "http" and _may_have_body(scope)
    if has_body and b"content-length" not in dict(headers):
        headers.append((b"transfer-encoding", b"chunked"))
    # Case should not matter, but hand-written servers expect the usual one.
    usual = [(name.title(), value) for name, value in headers]
    return h11.Request(method=scope.get("method", "GET"), target=path, headers=usual)


def _is_upgrade(scope: Scope) -> bool:
    return scope["http_version"] == "1.1" and upgrades.is_passed_on(scope["headers"])


def _upgrade_headers(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return [(name, value) for name, value in headers if name == b"upgrade"]


def _may_have_body(scope: Scope) -> bool:
    if header(scope, "transfer-encoding") or header(scope, "content-length"):
        return True
    return scope["http_version"] == "2" and scope["method"] not in ("GET", "HEAD")


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    listed = [(name.lower(), value) for name, value in headers]
    dropped = _HOP_BY_HOP | upgrades.connection_options(listed)
    if any(name == b"transfer-encoding" for name, _ in listed):
        dropped.add(b"content-length")
    return [(name, value) for name, value in listed if name not in dropped]
