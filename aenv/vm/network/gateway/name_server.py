"""The name server of a guest that has an allow-list. It knows only the allowed names."""

from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv4Address

import dns.rcode
import trio

from aenv.vm.network.gateway.names import MAX_QUERY_SIZE, Names, Query, receive_message
from aenv.vm.network.gateway.policy import Policy, Refused
from aenv.vm.network.gateway.streams import PacedStream, Pacer, Work
from aenv.vm.network.resolver import MAX_QUERIES_PER_GUEST, TCP_SESSION_TIMEOUT

# The answer for a name that only the sandbox's proxy can resolve. RFC 7600 calls it the dummy.
PLACEHOLDER = IPv4Address("192.0.0.8")


class NameServer:
    def __init__(
        self, names: Names, policy: Callable[[], Policy], pacer: Pacer, warn: Callable[[str], None]
    ) -> None:
        self._names = names
        self._policy = policy
        self._pacer = pacer
        self._warn = warn
        self._open = 0

    async def serve_datagram(
        self, datagrams: trio.socket.SocketType, data: bytes, guest: tuple[str, int]
    ) -> None:
        if reply := await self._answer(data):
            with suppress(OSError):
                await datagrams.sendto(reply, guest)

    async def serve_stream(self, guest: PacedStream) -> None:
        with trio.move_on_after(TCP_SESSION_TIMEOUT), suppress(trio.BrokenResourceError):
            while reply := await self._answer(await receive_message(guest, MAX_QUERY_SIZE)):
                await guest.send_all(len(reply).to_bytes(2) + reply)
                await self._pacer.wait_for(Work.LOOK_UP)

    async def _answer(self, data: bytes) -> bytes | None:
        if (query := Query.parse(data)) is None:
            return None
        policy = self._policy()
        if not (query.name and policy.allows_name(query.name)):
            self._warn(f"refused to look up {query.text}: allow_out does not have it")
            return query.reply(dns.rcode.NXDOMAIN)
        if policy.dns_servers == ():
            self._warn(f"refused to look up {query.text}: dns_servers is empty")
            return query.reply(dns.rcode.NXDOMAIN)
        if not query.wants_addresses:
            return query.reply(dns.rcode.NOERROR)
        try:
            addresses, failure = await self._resolve(query.name), dns.rcode.NXDOMAIN
        except Refused as error:
            self._warn(str(error))
            addresses, failure = (), dns.rcode.SERVFAIL
        addresses = addresses or (PLACEHOLDER,) * (policy.proxy is not None)
        return query.reply(dns.rcode.NOERROR if addresses else failure, addresses)

    async def _resolve(self, name: str) -> tuple[IPv4Address, ...]:
        if self._open >= MAX_QUERIES_PER_GUEST:
            raise Refused(f"{MAX_QUERIES_PER_GUEST} look-ups are open already")
        self._open += 1
        try:
            return await self._names.resolve(name)
        finally:
            self._open -= 1
