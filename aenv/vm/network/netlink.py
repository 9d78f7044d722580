"""The netlink requests that set slots up and wipe them. Every call blocks.

pyroute2 takes about a millisecond for each, which was a third of a create's CPU.
"""

import os
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ipaddress import IPv4Address
from typing import NamedTuple

NETFILTER = 12

_HEADER = struct.Struct("=IHHII")  # length, kind, flags, sequence number, port
_REQUEST, _ACKNOWLEDGE, _DUMP, _CREATE = 0x1, 0x4, 0x300, 0x600
_ERROR, _DONE, _NESTED = 2, 3, 0x8000
_MAX_REPLY_SIZE = 32768

# From linux/rtnetlink.h, if_link.h, if_addr.h, neighbour.h and nfnetlink_conntrack.h.
_NEW_LINK, _NEW_ADDRESS, _DELETE_ADDRESS, _NEW_ROUTE, _NEW_NEIGHBOUR = 16, 20, 21, 24, 28
_LINK_ADDRESS, _LINK_NAME, _LINK_INFO, _LINK_NAMESPACE, _INFO_KIND, _INFO_DATA = 1, 3, 18, 28, 1, 2
_LINK_TX_QUEUES, _LINK_RX_QUEUES, _VETH_PEER, _IS_UP = 31, 32, 1, 1
_ADDRESS_LOCAL, _ROUTE_GATEWAY, _MAIN_TABLE, _STATIC, _UNICAST = 2, 5, 254, 4, 1
_NEIGHBOUR_IP, _NEIGHBOUR_MAC, _PERMANENT = 1, 2, 0x80
_GET_CONNECTION, _DELETE_CONNECTION, _ORIGINAL_TUPLE, _TUPLE_IP, _IP_SOURCE = 0x101, 0x102, 1, 1, 1
_FILTER, _FILTER_ORIGINAL, _BY_SOURCE = 25, 1, 1


class Request(NamedTuple):
    kind: int
    flags: int
    body: bytes


def send(requests: Sequence[Request], protocol: int = socket.NETLINK_ROUTE) -> None:
    """Carry the requests out in order, in this thread's namespace. Raises the first failure."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        kernel.send(b"".join(map(_encode, requests)))
        for _ in requests:
            _check(kernel.recv(_MAX_REPLY_SIZE)[_HEADER.size :])


def flush_connections() -> None:
    """Forget all the connections that this thread's namespace tracks."""
    send([Request(_DELETE_CONNECTION, 0, bytes(4))], NETFILTER)


def flush_connections_from(source: IPv4Address) -> None:
    """Forget those that one address began. Before Linux 6.12 only a listing takes a filter."""
    family = struct.pack("Bxxx", socket.AF_INET)
    address = _attribute(_TUPLE_IP | _NESTED, _attribute(_IP_SOURCE, source.packed))
    query = family + _attribute(_ORIGINAL_TUPLE | _NESTED, address)
    query += _attribute(_FILTER | _NESTED, _number(_FILTER_ORIGINAL, _BY_SOURCE))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETFILTER) as kernel:
        kernel.send(_encode(Request(_GET_CONNECTION, _DUMP, query)))
        connections = list(_listed(kernel))
    for connection in connections:
        (length,) = struct.unpack_from("=H", connection, len(family))  # Of its original tuple.
        with suppress(FileNotFoundError):  # It has just expired.
            send([Request(_DELETE_CONNECTION, 0, connection[: len(family) + length])], NETFILTER)


def add_veth(name: str, peer_name: str, peer_namespace: int) -> Request:
    # By default each end gets a queue for every CPU, and a folder in sysfs for each.
    one_queue = _number(_LINK_TX_QUEUES, 1) + _number(_LINK_RX_QUEUES, 1)
    peer = _link(0) + _name(peer_name) + one_queue + _number(_LINK_NAMESPACE, peer_namespace)
    info = _attribute(_INFO_KIND, b"veth") + _attribute(_INFO_DATA, _attribute(_VETH_PEER, peer))
    body = _link(0) + _name(name) + one_queue + _attribute(_LINK_INFO, info)
    return Request(_NEW_LINK, _CREATE, body)


def bring_up(index: int, mac: str | None = None) -> Request:
    address = _attribute(_LINK_ADDRESS, _mac(mac)) if mac else b""
    return Request(_NEW_LINK, 0, _link(index, _IS_UP) + address)


def add_address(index: int, address: IPv4Address, prefix: int) -> Request:
    body = struct.pack("=BBxxI", socket.AF_INET, prefix, index)
    return Request(_NEW_ADDRESS, _CREATE, body + _attribute(_ADDRESS_LOCAL, address.packed))


def delete_address(index: int) -> Request:
    """Delete a link's only address. Its routes and neighbours go with it."""
    return Request(_DELETE_ADDRESS, 0, struct.pack("=BxxxI", socket.AF_INET, index))


def add_neighbour(index: int, address: IPv4Address, mac: str) -> Request:
    """Add a permanent entry. Learnt ones count towards a limit that all namespaces share."""
    body = struct.pack("=BxxxiHxx", socket.AF_INET, index, _PERMANENT)
    body += _attribute(_NEIGHBOUR_IP, address.packed) + _attribute(_NEIGHBOUR_MAC, _mac(mac))
    return Request(_NEW_NEIGHBOUR, _CREATE, body)


def add_default_route(gateway: IPv4Address) -> Request:
    body = struct.pack("=BxxxBBxB4x", socket.AF_INET, _MAIN_TABLE, _STATIC, _UNICAST)
    return Request(_NEW_ROUTE, _CREATE, body + _attribute(_ROUTE_GATEWAY, gateway.packed))


def _listed(kernel: socket.socket) -> Iterator[bytes]:
    while True:
        messages = kernel.recv(_MAX_REPLY_SIZE)
        while messages:
            length, kind, *_ = _HEADER.unpack_from(messages)
            body, messages = messages[_HEADER.size : length], messages[length + -length % 4 :]
            if kind in (_DONE, _ERROR):
                _check(body)
                return
            yield body


def _check(status: bytes) -> None:
    if code := -struct.unpack_from("=i", status)[0]:
        raise OSError(code, os.strerror(code))


def _encode(request: Request) -> bytes:
    kind, flags, body = request
    return (
        _HEADER.pack(_HEADER.size + len(body), kind, flags | _REQUEST | _ACKNOWLEDGE, 0, 0) + body
    )


def _link(index: int, flags: int = 0) -> bytes:
    return struct.pack("=4xiII", index, flags, flags)


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _number(kind: int, value: int) -> bytes:
    return _attribute(kind, struct.pack("=I", value))


def _name(name: str) -> bytes:
    return _attribute(_LINK_NAME, name.encode() + b"\0")


def _mac(text: str) -> bytes:
    return bytes.fromhex(text.replace(":", ""))
