"""One connection of a guest that its slot has diverted to the gateway."""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Address

import h11
import trio

from aenv.errors import AenvError
from aenv.tasks import race
from aenv.vm.network.gateway.dialer import HANDSHAKE_TIMEOUT, Dialer, Node
from aenv.vm.network.gateway.http_relay import Headers, HttpRelay, apply_rule
from aenv.vm.network.gateway.names import Names
from aenv.vm.network.gateway.opening import UNKNOWN, looks_like_tls, parse_opening
from aenv.vm.network.gateway.policy import Policy, Refused, Route
from aenv.vm.network.gateway.streams import PacedStream, Pacer, Work, splice
from aenv.vm.network.tls import TlsStream

# How long a guest may take to name its host. One that waits for a server to speak never will, so
# it gets the longer time only on the web's ports, or at an address that an allowed name has.
OPENING_TIMEOUT, UNLIKELY_OPENING_TIMEOUT = 60.0, 3.0
MAX_OPENING_READS = 64  # Each parses it anew.
HTTP_PORT, HTTPS_PORT = 80, 443

_SO_ORIGINAL_DST, _SOCKADDR_SIZE = 80, 16


def original_destination(accepted: trio.socket.SocketType) -> tuple[IPv4Address, int]:
    found = accepted.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, _SOCKADDR_SIZE)
    return IPv4Address(found[4:8]), int.from_bytes(found[2:4])


class Connection:
    def __init__(
        self,
        guest: PacedStream,
        destination: tuple[IPv4Address, int],
        node: Node,
        policy: Callable[[], Policy],
        names: Names,
        dialer: Dialer,
        pacer: Pacer,
    ) -> None:
        self._guest = guest
        self._address, self._port = destination
        self._node = node
        self._policy = policy
        self._names = names
        self._dialer = dialer
        self._pacer = pacer
        self._opening = UNKNOWN
        self._route: Route | None = None

    def is_allowed(self) -> bool:
        """Whether it may go on under the present policy."""
        old, new = self._route, self._policy().route(self._address, self._opening)
        if old is None:
            return True
        is_same_way = new and new.proxy == old.proxy and new.is_intercepted <= old.is_intercepted
        return bool(is_same_way) and self._dialer.is_allowed()

    async def serve(self) -> None:
        try:
            await self._serve()
        except AenvError as error:
            host = self._opening.name or self._address
            raise Refused(f"refused a connection to {host}:{self._port}: {error}") from None

    async def _serve(self) -> None:
        server = await self._find_opening()
        if (route := self._policy().route(self._address, self._opening)) is None:
            is_nameless = self._opening.name is None
            why = "it named no host by TLS or HTTP, and " * is_nameless
            raise Refused(f"{why}allow_out does not have it")
        if server and route != self._route:
            await server.aclose()
            server = None
        self._route = route
        if route.name and route.is_intercepted:
            await self._intercept(route.name)
            return
        server = server or await self._dial()
        if route.name and self._opening.protocol == "http":
            await self._relay_http(route.name, server)
        else:
            await splice(self._guest, server)

    async def _find_opening(self) -> PacedStream | None:
        """Read the guest's first bytes if they matter. Returns a server that was dialled for it."""
        policy, is_web = self._policy(), self._port in (HTTP_PORT, HTTPS_PORT)
        route = policy.route(self._address, UNKNOWN)
        if route and not policy.headers:
            return None
        if route is None or self._port == HTTPS_PORT:
            is_likely = is_web or self._names.has_resolved(self._address)
            with trio.move_on_after(OPENING_TIMEOUT if is_likely else UNLIKELY_OPENING_TIMEOUT):
                await self._read_opening()
            return None
        # A rule applies on any port, but in some protocols the server speaks first.
        self._route = route
        server = await self._dial()

        async def await_server() -> None:
            server.unread = await server.receive_some()

        await race(self._read_opening, await_server)
        return server

    async def _read_opening(self) -> None:
        """What it reads stays to be read again, even if it is cancelled."""
        guest = self._guest
        for _ in range(MAX_OPENING_READS):
            await self._pacer.take_turn()
            if not (more := await guest.transport_stream.receive_some()):
                return
            guest.unread += more
            if self._route and not looks_like_tls(guest.unread):
                return  # It is allowed, and only TLS has rules.
            if opening := parse_opening(guest.unread):
                self._opening = opening
                return

    async def _dial(self, *, tls: bool = False) -> PacedStream:
        assert self._route is not None
        name, _, proxy = self._route
        stream = await self._dialer.dial(name or self._address, self._port, proxy)
        if tls and name:
            stream = await self._dialer.start_tls(stream, name)
        return PacedStream(stream, self._pacer)

    async def _relay_http(self, name: str, server: PacedStream) -> None:
        async def connect() -> PacedStream:
            return server

        async def keep(request: h11.Request, headers: Headers) -> Headers:
            await self._pacer.wait_for(Work.REQUEST)
            return headers

        await HttpRelay(self._guest, name, keep).run(connect)

    async def _intercept(self, name: str) -> None:
        async def rewrite(request: h11.Request, headers: Headers) -> Headers:
            await self._pacer.wait_for(Work.REQUEST)
            if request.method.upper() in (b"TRACE", b"TRACK"):
                raise Refused("the answer to a TRACE would show the rule's headers")
            rule = self._policy().headers_for(name)
            return await apply_rule(headers, rule, self._node.fill_in_secrets)

        await self._pacer.wait_for(Work.INTERCEPTION)
        context = await self._node.server_context(name)
        secure = TlsStream(self._guest, context, server_name=None)
        try:
            await secure.do_handshake()
        except trio.BrokenResourceError:
            raise Refused(
                "TLS with the guest's program failed; a header rule needs it to speak HTTP/1.1, "
                "and to trust the system's authorities"
            ) from None
        relay = HttpRelay(PacedStream(secure, self._pacer), name, rewrite)
        await relay.run(partial(self._dial, tls=True))
        with trio.move_on_after(HANDSHAKE_TIMEOUT), suppress(trio.BrokenResourceError):
            await secure.aclose()
