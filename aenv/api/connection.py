"""One HTTP connection: Hypercorn's, with resets, hijacking, and fewer tasks and writes."""

import math
import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import h11
import hypercorn
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.trio.tcp_server import MAX_RECV, TCPServer
from hypercorn.trio.worker_context import WorkerContext

from aenv import sockets
from aenv.api.asgi import Message, Send
from aenv.api.upgrades import leave_h2c_to_guests
from aenv.config import KIB

MAX_HEAD_SIZE, MAX_HEADERS = 64 * KIB, 1024
# The SDKs keep idle connections for 300 s, and do not retry a request that meets a closed one.
KEEP_ALIVE_TIMEOUT = 640
MAX_CORKED_SIZE = 16 * KIB

# Takes a connection's descriptor and what was read of it, and says whether it is now another's.
Offer = Callable[[int, bytes], bool]


class Connection(TCPServer):
    def __init__(
        self,
        app: ASGIWrapper,
        config: hypercorn.Config,
        context: WorkerContext,
        plain: trio.SocketStream,
        tls: ssl.SSLContext | None,
    ) -> None:
        stream: Any = plain
        if tls is not None:
            stream = trio.SSLStream(plain, tls, server_side=True, https_compatible=True)
        super().__init__(app, config, context, cast(Any, {"connection": self}), stream)
        self.is_hijacked = self.was_authorized = False
        self.received = b""  # What another process has read of it.
        self.offer: Offer | None = None
        self._socket = plain.socket
        self._reading = trio.CancelScope()
        self._stopped_reading = trio.Event()
        self.idle_task = cast(Any, _IdleTimer(self._reading))
        self._parser = _RequestParser(h11.SERVER, max_incomplete_event_size=MAX_HEAD_SIZE)
        self._is_plain = tls is None and isinstance(plain, trio.SocketStream)
        self._is_corked = False
        self._unsent = b""

    def reset(self) -> None:
        """Send a TCP reset, the only way to tell a client that a started reply is incomplete."""
        sockets.reset(self._socket)

    async def hijack(self) -> trio.abc.Stream:
        """Take over the raw stream, for an upgrade. It is closed when the handler returns."""
        self.is_hijacked = True
        self._reading.cancel()
        await self._stopped_reading.wait()
        return self.stream

    async def write(self, send: Send, message: Message, *, hold: bool) -> None:
        """Send an ASGI message in one write. With `hold` it goes with the next, which is due."""
        self._is_corked = isinstance(self.protocol.protocol, H11Protocol)
        try:
            await send(message)
        finally:
            self._is_corked = False
        if self._unsent and not hold:
            await self._flush()

    async def protocol_send(self, event: Event) -> None:
        if self.is_hijacked:
            return
        if not isinstance(event, RawData):
            await super().protocol_send(event)
            return
        self._unsent += event.data
        may_wait = self._is_corked and self._parser.our_state is h11.SEND_BODY
        if self._unsent and not (may_wait and len(self._unsent) < MAX_CORKED_SIZE):
            await self._flush()

    async def _flush(self) -> None:
        data, self._unsent = self._unsent, b""
        if self._is_plain and not self.send_lock.locked():
            data = sockets.send_now(self._socket, data)
        if data:
            with suppress(trio.BusyResourceError):  # Hypercorn is closing it, without the lock.
                await super().protocol_send(RawData(data))

    async def _read_data(self) -> None:
        cast(Any, self.protocol.protocol).connection = self._parser
        leave_h2c_to_guests(self)
        with self._reading:
            if self.received:
                await self.protocol.handle(RawData(self.received))
            data = None
            while data != b"":
                try:
                    data = await self._receive()
                except (trio.ClosedResourceError, trio.BrokenResourceError, OSError):
                    break
                if data and self.offer and self._hand_over(self.offer, data):
                    break
                await self.protocol.handle(RawData(data))
        self._stopped_reading.set()
        if not self.is_hijacked:
            await self.protocol.handle(Closed())

    async def _receive(self) -> bytes:
        if self._is_plain:
            return await sockets.receive(self._socket, MAX_RECV)
        return bytes(await self.stream.receive_some(MAX_RECV))

    def _hand_over(self, offer: Offer, data: bytes) -> bool:
        """Offer the connection to another process, if `data` is all that there is to know of it."""
        parser = self._parser
        is_http_1 = self._is_plain and isinstance(self.protocol.protocol, H11Protocol)
        is_idle = parser.their_state is parser.our_state is h11.IDLE and not parser.trailing_data[0]
        is_sent = not (self._unsent or self.send_lock.locked())
        if (
            is_handed_over := is_http_1
            and is_idle
            and is_sent
            and offer(self._socket.fileno(), data)
        ):
            self._socket.close()  # Now, before Hypercorn shuts it down for both processes.
        return is_handed_over


class _RequestParser(h11.Connection):
    """Counts a request's headers before it parses them, since each costs more than its bytes."""

    def next_event(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        if self.their_state is h11.IDLE and len(data := self.trailing_data[0]) > MAX_HEADERS:
            head = re.split(rb"\n\r?\n", data, maxsplit=1)[0]
            if head.count(b"\n") > MAX_HEADERS + 1:
                raise h11.RemoteProtocolError("too many headers", error_status_hint=431)
        return super().next_event()


class _IdleTimer:
    """Ends a connection's reading when it has been idle. Hypercorn's is a task for each request."""

    def __init__(self, reading: trio.CancelScope) -> None:
        self._reading = reading

    async def restart(self, *_: object) -> None:
        self._reading.deadline = trio.current_time() + KEEP_ALIVE_TIMEOUT

    async def stop(self) -> None:
        self._reading.deadline = math.inf
