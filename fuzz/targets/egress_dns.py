"""A guest's DNS query, and a name server's reply to the gateway."""

from contextlib import suppress
from ipaddress import IPv4Address

import dns.message
import dns.rcode

from aenv.vm.network.gateway.names import MAX_ADDRESSES, MAX_TTL, Query, parse_reply

QUERY = dns.message.make_query("a.test", "A", id=1)
SMALLEST_DATAGRAM = 512


def check(data: bytes) -> None:
    if query := Query.parse(data):
        assert query.text.isascii() and query.text.isprintable()  # It goes to a log.
        reply = query.reply(dns.rcode.NOERROR, list(map(IPv4Address, range(MAX_ADDRESSES))))
        assert reply[:2] == data[:2] and len(reply) <= SMALLEST_DATAGRAM
    with suppress(ValueError):
        if resolved := parse_reply(QUERY, data):
            assert len(resolved.addresses) <= MAX_ADDRESSES and 0 <= resolved.ttl <= MAX_TTL
