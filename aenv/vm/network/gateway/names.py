"""A gateway's DNS: its own look-ups, and its answers to a guest that has an allow-list.

No byte of a guest's query goes on to a name server: only an allowed name, in a new query.
"""

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address
from typing import NamedTuple

import dns.exception
import dns.flags
import dns.message
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset
import trio
from cachetools import LRUCache

from aenv.config import KIB
from aenv.domains import parse_name
from aenv.sockets import receive_exactly
from aenv.vm.network.gateway.policy import Refused
from aenv.vm.network.resolver import PORT
from aenv.vm.network.rules import RESOLVER

MAX_QUERY_SIZE, MAX_REPLY_SIZE = 1 * KIB, 8 * KIB
MAX_ADDRESSES = 12  # With the longest name, an answer still fits the smallest datagram.
MAX_TTL, MAX_CACHED = 60, 256
# The node's own resolver goes through the host's servers, and waits for each.
SERVER_TIMEOUT, RESOLVER_TIMEOUT = 2.0, 7.0

_DATAGRAM_SIZE = 1232
_ONE_QUESTION = b"\0\1"

NewSocket = Callable[[socket.SocketKind], trio.socket.SocketType]


class Query(NamedTuple):
    message: dns.message.Message
    name: str | None  # None if it is no host's name.
    text: str  # For the log.
    wants_addresses: bool

    @classmethod
    def parse(cls, data: bytes) -> "Query | None":
        """Read a guest's query. None if it deserves no answer."""
        if len(data) > MAX_QUERY_SIZE or data[4:6] != _ONE_QUESTION:
            return None
        try:
            message = dns.message.from_wire(data, question_only=True)
        except dns.exception.DNSException:
            return None
        if message.opcode() or message.flags & dns.flags.QR:
            return None
        (question,) = message.question
        text = question.name.to_text(omit_final_dot=True)
        is_for_ipv4 = (question.rdclass, question.rdtype) == (dns.rdataclass.IN, dns.rdatatype.A)
        return cls(message, parse_name(text), text, is_for_ipv4)

    def reply(self, code: dns.rcode.Rcode, addresses: Sequence[IPv4Address] = ()) -> bytes:
        reply = dns.message.make_response(self.message, recursion_available=True)
        reply.set_rcode(code)
        if addresses:  # They are not to be kept, since the policy may change.
            name = self.message.question[0].name
            reply.answer.append(
                dns.rrset.from_text_list(name, 0, "IN", "A", [*map(str, addresses)])
            )
        return reply.to_wire(want_shuffle=False)


class Resolved(NamedTuple):
    addresses: tuple[IPv4Address, ...]
    ttl: float


def parse_reply(query: dns.message.Message, data: bytes) -> Resolved | None:
    """Read a server's reply. None if it is cut short. Raises `ValueError` if it is no answer."""
    try:
        reply = dns.message.from_wire(data, raise_on_truncation=True)
        if not (isinstance(reply, dns.message.QueryMessage) and query.is_response(reply)):
            raise ValueError("it answers another query")
        if reply.rcode() not in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN):
            raise ValueError(dns.rcode.to_text(reply.rcode()))
        chain = reply.resolve_chaining()
    except dns.message.Truncated:
        return None
    except dns.exception.DNSException as error:
        raise ValueError(str(error)) from None
    addresses = tuple(IPv4Address(record.address) for record in chain.answer or ())
    return Resolved(addresses[:MAX_ADDRESSES], min(chain.minimum_ttl, MAX_TTL))


class Names:
    """Resolves names for one sandbox, from inside its slot."""

    def __init__(self, new_socket: NewSocket) -> None:
        self._new_socket = new_socket
        self._servers: tuple[IPv4Address, ...] = ()
        self._cache = LRUCache[str, tuple[tuple[IPv4Address, ...], float]](MAX_CACHED)

    def use(self, servers: tuple[IPv4Address, ...]) -> None:
        """Ask these servers before the node's own resolver."""
        self._servers = servers
        self._cache.clear()

    def has_resolved(self, address: IPv4Address) -> bool:
        return any(address in addresses for addresses, _ in self._cache.values())

    async def resolve(self, name: str) -> tuple[IPv4Address, ...]:
        """Return a name's addresses, which are none if there is no such name."""
        addresses, valid_until = self._cache.get(name, ((), 0))
        if addresses and trio.current_time() < valid_until:
            return addresses
        has_answer = False
        for server in *self._servers, RESOLVER:
            with (
                trio.move_on_after(RESOLVER_TIMEOUT if server == RESOLVER else SERVER_TIMEOUT),
                suppress(OSError, ValueError, trio.BrokenResourceError),
            ):
                (addresses, ttl), has_answer = await self._ask(server, name), True
                if addresses:
                    self._cache[name] = addresses, trio.current_time() + ttl
                    return addresses
        if not has_answer:
            raise Refused(f"no name server answered for {name}")
        return ()

    async def _ask(self, server: IPv4Address, name: str) -> Resolved:
        query = dns.message.make_query(name, "A", payload=_DATAGRAM_SIZE)
        with self._new_socket(socket.SOCK_DGRAM) as datagrams:
            await datagrams.connect((str(server), PORT))
            await datagrams.send(query.to_wire())
            if resolved := parse_reply(query, await datagrams.recv(MAX_REPLY_SIZE)):
                return resolved
        with self._new_socket(socket.SOCK_STREAM) as connection:
            await connection.connect((str(server), PORT))
            stream = trio.SocketStream(connection)
            await stream.send_all(query.to_wire(prepend_length=True))
            if resolved := parse_reply(query, await receive_message(stream, MAX_REPLY_SIZE)):
                return resolved
        raise ValueError("it is cut short")


async def receive_message(stream: trio.abc.ReceiveStream, limit: int) -> bytes:
    """Receive one message of DNS over TCP."""
    if (size := int.from_bytes(await receive_exactly(stream, 2))) > limit:
        raise trio.BrokenResourceError(f"a DNS message is over its limit of {limit} bytes")
    return await receive_exactly(stream, size)
