"""One client's connection, in any version of HTTP, as a handler sees it."""

from typing import cast

import trio

from aenv import sockets
from aenv.api.asgi import Scope
from aenv.config import KIB

MAX_HEAD_SIZE, MAX_HEADERS = 64 * KIB, 1024
# The SDKs keep idle connections for 300 s, and do not retry a request that meets a closed one.
KEEP_ALIVE_TIMEOUT = 640


class Connection:
    def __init__(self, stream: trio.abc.Stream, socket: trio.socket.SocketType) -> None:
        self.stream = stream
        self.socket = socket
        self.is_hijacked = self.was_authorized = False

    def reset(self) -> None:
        """Send a TCP reset, the only way to tell a client that a started reply is incomplete."""
        sockets.reset(self.socket)


def connection_of(scope: Scope) -> Connection:
    return cast(Connection, scope["state"]["connection"])


def while_connected(scope: Scope) -> trio.CancelScope:
    """The scope that is cancelled if the client hangs up before its reply. Enter it only once."""
    return cast(trio.CancelScope, scope["state"]["while_connected"])


async def hijack(scope: Scope) -> tuple[trio.abc.Stream, bytes]:
    """Take an HTTP/1 connection over, with the bytes that have come after its request."""
    return cast(tuple[trio.abc.Stream, bytes], await scope["state"]["hijack"]())


def mark_authorized(scope: Scope) -> None:
    """Record that a request is allowed, so that its body is drained and its failures are logged."""
    scope["state"]["is_authorized"] = connection_of(scope).was_authorized = True
