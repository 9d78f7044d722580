"""What a guest, a server and a proxy say to the gateway once a connection is made."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import h11
import trio
import trio.testing

from aenv.tasks import first_error
from aenv.vm.network.gateway import socks
from aenv.vm.network.gateway.http_relay import Headers, HttpRelay, apply_rule
from aenv.vm.network.gateway.policy import Header, Refused
from aenv.vm.network.gateway.streams import PacedStream, Pacer
from fuzz.inputs import choose

SECRET = "\x80the secret"  # No input of the corpus has it.


class _Peer(trio.abc.HalfCloseableStream):
    """Says its parts one by one, each a moment after the last, and keeps what it is sent."""

    def __init__(self, *parts: bytes) -> None:
        self.sent = b""
        self._parts = [part for part in parts if part]

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.sleep(1 if self._parts else 100)
        part = self._parts.pop(0) if self._parts else b""
        self._parts[:0] = filter(None, [part[max_bytes:]])
        return part[:max_bytes]

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        self.sent += data

    async def wait_send_all_might_not_block(self) -> None:
        """It never blocks."""

    async def send_eof(self) -> None:
        """It says its parts all the same."""

    aclose = send_eof


async def _relay_http(data: bytes) -> None:
    requests, *replies = data.split(b"\f")
    guest, server, pacer = _Peer(requests), _Peer(*replies), Pacer()

    async def fill_in(text: str) -> str:
        return SECRET

    async def rewrite(request: h11.Request, headers: Headers) -> Headers:
        return await apply_rule(headers, [Header("Key", "", False)], fill_in)

    async def connect() -> PacedStream:
        return PacedStream(server, pacer)

    try:
        await HttpRelay(PacedStream(guest, pacer), "a.test", rewrite).run(connect)
    finally:
        assert SECRET.encode() not in guest.sent or SECRET.encode() in data


async def _ask_proxy(data: bytes) -> None:
    await socks.request_connection(_Peer(data), (b"me", b"a"), "a.test", 443)


CONVERSATIONS: dict[str, Callable[[bytes], Awaitable[None]]] = {
    "http": _relay_http,
    "socks": _ask_proxy,
}


def check(data: bytes) -> None:
    converse, said = choose([*CONVERSATIONS.values()], data)
    with suppress(Refused, trio.BrokenResourceError, h11.ProtocolError), first_error():
        trio.run(converse, said, clock=trio.testing.MockClock(autojump_threshold=0))
