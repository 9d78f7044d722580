"""Relays HTTP/1 between a guest and one server. Bodies stream, and an upgrade passes unread."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

import h11
import trio

from aenv.errors import AenvError
from aenv.tasks import race
from aenv.vm.network.gateway.opening import MAX_HEADERS, MAX_SIZE, host_of
from aenv.vm.network.gateway.policy import Header, Refused
from aenv.vm.network.gateway.streams import PacedStream, end_sending, splice
from aenv.vm.network.http_parser import new_parser

Headers = list[tuple[bytes, bytes]]
Rewrite = Callable[[h11.Request, Headers], Awaitable[Headers]]

LINGER_TIMEOUT = 5.0

_SWITCHING_PROTOCOLS = 101
_CLOSE = b"Connection", b"close"


class _Peer:
    def __init__(self, stream: PacedStream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = new_parser(role, MAX_SIZE, MAX_HEADERS)

    async def receive(self) -> bool:
        """Read more, and say whether there was any."""
        self.http.receive_data(data := await self.stream.receive_some())
        return bool(data)

    async def next_event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await self.receive()
        return event

    async def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            await self.stream.send_all(data)


class HttpRelay:
    """Every request must be for `name`, since a server may have other sites at its address."""

    _server: _Peer

    def __init__(self, guest: PacedStream, name: str, rewrite: Rewrite) -> None:
        self._guest = _Peer(guest, h11.SERVER)
        self._name = name
        self._rewrite = rewrite
        self._is_server_reading = True

    async def run(self, connect: Callable[[], Awaitable[PacedStream]]) -> None:
        """Connect at the first request. A failure is raised, after the guest has been told."""
        guest, is_connected = self._guest, False
        event = await guest.next_event()
        while isinstance(event, h11.Request):
            try:
                request = await self._prepare(event)
                if not is_connected:
                    self._server, is_connected = _Peer(await connect(), h11.CLIENT), True
            except AenvError as error:
                await self._fail(event, error)
                raise
            server, uploaded = self._server, trio.Event()
            await race(partial(self._download, uploaded), partial(self._upload, request, uploaded))
            states = {*guest.http.states.values(), *server.http.states.values()}
            if h11.SWITCHED_PROTOCOL in states:
                for peer in guest, server:
                    peer.stream.unread = peer.http.trailing_data[0] + peer.stream.unread
                return await splice(guest.stream, server.stream)
            if states != {h11.DONE} or not self._is_server_reading:
                break
            guest.http.start_next_cycle()
            server.http.start_next_cycle()
            event = await race(guest.next_event, server.next_event)  # An idle server may close.
        return None

    async def _prepare(self, request: h11.Request) -> h11.Request:
        if host_of(request) != self._name or request.method == b"CONNECT":
            raise Refused(f"a request on it was for another host: {host_of(request) or 'no name'}")
        named, dropped = dict(request.headers), set[bytes]()
        if b"transfer-encoding" in named:  # With both, the server could split requests otherwise.
            dropped.add(b"content-length")
        upgrades = (value.lower() for name, value in request.headers if name == b"upgrade")
        if any(b"h2c" in each for each in upgrades) or b"http2-settings" in named:
            dropped |= {b"upgrade", b"http2-settings"}  # Its later requests would pass unread.
        kept = [each for each in request.headers.raw_items() if each[0].lower() not in dropped]
        headers = await self._rewrite(request, kept)
        return h11.Request(method=request.method, target=request.target, headers=headers)

    async def _upload(self, request: h11.Request, uploaded: trio.Event) -> None:
        await self._try_to_send(request)
        while isinstance(event := await self._guest.next_event(), h11.Data):
            await self._try_to_send(event)
        await self._try_to_send(h11.EndOfMessage())  # Without trailers, which no rule has seen.
        uploaded.set()
        # Requests that were sent ahead wait in the socket, or they would pile up here.
        if not self._guest.http.trailing_data[0] and not await self._guest.receive():
            await end_sending(self._server.stream)  # The server should not work on for nobody.
        await trio.sleep_forever()

    async def _try_to_send(self, event: h11.Event) -> None:
        try:
            if self._is_server_reading:
                await self._server.send(event)
            else:  # One read may hold thousands of chunks.
                await self._guest.stream.pacer.take_turn()
        except trio.BrokenResourceError:
            self._is_server_reading = False  # It may have answered early, and that must be relayed.

    async def _download(self, uploaded: trio.Event) -> None:
        while True:
            match event := await self._server.next_event():
                case h11.InformationalResponse() | h11.Response():
                    is_switch = event.status_code == _SWITCHING_PROTOCOLS
                    if is_switch:
                        await uploaded.wait()
                    closes = [_CLOSE] * (event.http_version == b"1.0" and not is_switch)
                    headers = [*event.headers.raw_items(), *closes]
                    await self._guest.send(
                        type(event)(
                            status_code=event.status_code, reason=event.reason, headers=headers
                        )
                    )
                    if is_switch:
                        return
                case h11.Data():
                    await self._guest.send(event)
                case h11.EndOfMessage():
                    await self._guest.send(event)
                    await uploaded.wait()
                    return
                case _:
                    raise trio.BrokenResourceError("the server closed the connection")

    async def _fail(self, request: h11.Request, error: AenvError) -> None:
        body = f"aenv's egress gateway: {self._name}: {error}\n".encode()
        headers = [(b"Content-Type", b"text/plain"), (b"Content-Length", b"%d" % len(body)), _CLOSE]
        with suppress(trio.BrokenResourceError):
            await self._guest.send(h11.Response(status_code=502, headers=headers))
            await self._guest.send(h11.Data(b"" if request.method == b"HEAD" else body))
            # A reset would overtake the reply, so the guest is given time to close first.
            with trio.move_on_after(LINGER_TIMEOUT):
                while await self._guest.stream.receive_some():
                    pass


async def apply_rule(
    sent: Headers, rule: Sequence[Header], fill_in_secrets: Callable[[str], Awaitable[str]]
) -> Headers:
    """Replace the headers that a rule names."""
    names = {header.name.lower().encode() for header in rule}
    headers = [(name, value) for name, value in sent if name.lower() not in names]
    for name, value, only_if_sent in rule:
        given = [text for other, text in sent if other.lower() == name.lower().encode()]
        if not only_if_sent or given == [value.encode()]:
            headers.append((name.encode(), (await fill_in_secrets(value)).strip(" \t").encode()))
    return headers
