"""Brings each HTTP request to the process that it is for.

Between two requests, a plain connection is handed over with the bytes that were read of it, which
costs far less than a second hop. Under TLS or HTTP/2 the router relays the request instead.
"""

import array
import errno
import logging
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import trio

from aenv import sockets
from aenv.api.asgi import App
from aenv.api.audience import Audience, audience_of_head
from aenv.api.server import HttpServer
from aenv.node.workers.local_network import LocalStream, Purpose
from aenv.node.workers.siblings import MAIN, Siblings

RETRY_DELAY = 0.01

log = logging.getLogger(__name__)


class Handover:
    def __init__(self, siblings: Siblings, inboxes: Sequence[int], own_inbox: int) -> None:
        """`inboxes` are the sending ends of a pair of datagram sockets for each process."""
        self._siblings = siblings
        self._inboxes = [socket.socket(fileno=each) for each in inboxes]
        self._own_inbox = socket.socket(fileno=own_inbox)
        for each in *self._inboxes, self._own_inbox:
            each.setblocking(False)

    async def to_process(
        self, audience: str | Audience, *, is_first_hop: bool
    ) -> LocalStream | None:
        """Open a stream to the process that a request is for. None if it is this one."""
        index = self._process_for(audience)
        if index == self._siblings.index:
            return None
        await self._siblings.wait_until_ready(index)
        purpose = Purpose.CLIENT_REQUEST if is_first_hop else Purpose.PEER_REQUEST
        return await self._siblings.open(index, purpose)

    def serve_relayed(self, first_hop: App, later_hop: App) -> None:
        """Serve the requests that other processes relay here."""
        self._siblings.serve(Purpose.CLIENT_REQUEST, HttpServer(first_hop).serve_connection)
        self._siblings.serve(Purpose.PEER_REQUEST, HttpServer(later_hop).serve_connection)

    def offer(self, connection: int, received: bytes) -> bool:
        """Hand a connection over if its next request is for another process, and say if so."""
        audience = audience_of_head(received)
        if audience is Audience.NEXT_WORKER:
            index = self._siblings.next_worker()
        else:
            index = self._process_for(audience)
        is_other = index != self._siblings.index and self._siblings.is_ready(index)
        return is_other and self._send(index, connection, received)

    async def accept_forever(self, listener: trio.SocketListener) -> NoReturn:
        """Give the workers the node's new connections in turn."""
        while True:
            try:
                stream = await listener.accept()
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS):
                    raise
                await trio.sleep(RETRY_DELAY)
                continue
            with stream.socket:
                while True:
                    if self._send(self._siblings.next_worker(), stream.socket.fileno(), b""):
                        break
                    await trio.sleep(RETRY_DELAY)  # Meanwhile the rest wait in the backlog.

    async def adopt_forever(self, server: HttpServer) -> NoReturn:
        """Serve the connections that are handed to this process."""
        async with trio.open_nursery() as nursery:
            while True:
                await trio.lowlevel.wait_readable(self._own_inbox)
                with suppress(BlockingIOError):
                    size = 1 + sockets.RECEIVE_SIZE
                    received, descriptors, *_ = socket.recv_fds(self._own_inbox, size, 1)
                    if not descriptors:
                        log.warning("a connection is dropped for want of a descriptor")
                        continue
                    stream = trio.SocketStream(trio.socket.socket(fileno=descriptors[0]))
                    nursery.start_soon(server.serve_connection, stream, received[1:])
        raise AssertionError

    def _process_for(self, audience: str | Audience) -> int:
        if isinstance(audience, str):
            return self._siblings.owner_of(audience)
        if audience is Audience.MAIN:
            return MAIN
        is_main = self._siblings.index == MAIN
        return self._siblings.next_worker() if is_main else self._siblings.index

    def _send(self, index: int, connection: int, received: bytes) -> bool:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [connection])
        try:
            self._inboxes[index].sendmsg([b".", received], [rights])  # No datagram may be empty.
        except OSError:  # Its inbox is full.
            return False
        return True
