"""Streams between the processes of one node, over TCP in a namespace that only they hold.

Unlike a Unix socket, TCP can be reset, which is how a relayed stream says that it was cut short.
"""

import select
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import NamedTuple

import trio

from aenv import sockets
from aenv.api.server import BACKLOG
from aenv.errors import Unavailable
from aenv.p2p.transport.stream import AbortableStream
from aenv.tasks import gather
from aenv.vm import linux
from aenv.vm.network import netlink

_LOOPBACK = "127.0.0.1"


class Purpose(bytes, Enum):
    """The first byte of a stream."""

    CALLS = b"c"
    CLIENT_REQUEST = b"1"
    PEER_REQUEST = b"2"  # One that has come from another node.
    FROM_PEER = b"<"
    TO_PEER = b">"


class LocalStream(sockets.TcpStream, AbortableStream):
    @property
    def is_suspect(self) -> bool:
        """An idle stream has something to read only once its far end has gone."""
        (readable := select.poll()).register(self.stream.socket, select.POLLIN)
        return bool(readable.poll(0))

    def abort(self) -> None:
        sockets.reset(self.stream.socket)


class LocalNetwork(NamedTuple):
    namespace: int

    @classmethod
    def create(cls) -> "LocalNetwork":
        with linux.inside("net"):
            netlink.send([netlink.bring_up(socket.if_nametoindex("lo"))])
            return cls(linux.open_namespace("net"))

    def listen(self) -> socket.socket:
        with linux.inside("net", self.namespace):
            return socket.create_server((_LOOPBACK, 0), backlog=BACKLOG)

    async def connect(self, port: int) -> trio.SocketStream:
        try:
            with linux.inside("net", self.namespace):
                client = trio.socket.socket()
            try:
                await client.connect((_LOOPBACK, port))
            except BaseException:
                client.close()
                raise
        except OSError as error:
            raise Unavailable(f"cannot reach another process of the node: {error}") from error
        return trio.SocketStream(client)


async def splice(one: AbortableStream, other: AbortableStream) -> None:
    """Copy both ways until both have ended. If either is cut short, so is the other."""

    async def copy(source: AbortableStream, target: AbortableStream) -> None:
        async for chunk in source:
            await target.send_all(chunk)
        await target.send_eof()

    try:
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await gather([partial(copy, one, other), partial(copy, other, one)])
            await one.aclose()
            await other.aclose()
    finally:
        one.abort()
        other.abort()


StreamHandler = Callable[[trio.SocketStream], Awaitable[None]]
