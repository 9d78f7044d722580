"""The connections that carry frames between block servers: mutual TLS 1.3 over TCP.

They do not use iroh, whose bindings take twice the CPU per byte. A fork's source sends the same
bytes to every node, and over iroh that is slower than a fast store.
"""

import logging
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import trio

from aenv.config import Address, parse_address
from aenv.errors import AenvError, Busy, Unsupported
from aenv.p2p import wire
from aenv.p2p.frames import frame_wire
from aenv.p2p.frames.certificate import Identity, peer_id_of
from aenv.p2p.transport import addresses
from aenv.p2p.transport.address_book import LEASE_CHECK_INTERVAL, REREAD_AFTER, AddressBook
from aenv.p2p.wire import GREETING_TIMEOUT, Unreachable
from aenv.tasks import race, time_limit

CONNECT_TIMEOUT = 0.5  # Short, since the peer's kernel answers however busy the peer is.
MAX_CONNECTIONS = 4096
MAX_CONCURRENT_HANDSHAKES = 1024

log = logging.getLogger(__name__)


class FrameStream:
    """A connection that carries messages. After a cancelled send or receive, only close it."""

    def __init__(self, tcp: trio.SocketStream) -> None:
        self._tcp = tcp
        self._stream: trio.abc.Stream = tcp

    async def start_tls(self, context: ssl.SSLContext) -> str:
        """Do the TLS handshake, and return the other side's peer id."""
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        tls = self._stream = trio.SSLStream(self._tcp, context, server_side=is_server)
        await tls.do_handshake()
        if tls.selected_alpn_protocol() != frame_wire.PROTOCOL:
            raise Unsupported(f"the peer does not speak {frame_wire.PROTOCOL}")
        return peer_id_of(tls.getpeercert(binary_form=True))

    async def send_message(self, message: bytes) -> None:
        await self._stream.send_all(wire.LENGTH_PREFIX.pack(len(message)) + message)

    async def receive_message(self, limit: int) -> bytes:
        length = wire.checked_length(await self._receive(wire.LENGTH_PREFIX.size), limit)
        return await self._receive(length)

    def close(self) -> None:
        self._tcp.socket.close()

    async def _receive(self, size: int) -> bytes:
        chunks = []
        while size:
            if not (chunk := await self._stream.receive_some(size)):
                raise trio.BrokenResourceError("the stream ended before the message did")
            chunks.append(chunk)
            size -= len(chunk)
        return b"".join(chunks)


Handler = Callable[[FrameStream, str], Awaitable[None]]


async def listen(address: Address) -> trio.SocketListener:
    """Listen on a TCP address. Port 0 means any free port."""
    address = await addresses.resolve(address)
    try:
        (listener,) = await trio.open_tcp_listeners(address.port, host=address.host)
    except OSError as error:
        raise addresses.cannot_bind("TCP", address, error) from None
    return listener


class FramePort:
    def __init__(
        self, node_id: str, identity: Identity, address_book: AddressBook, host: str
    ) -> None:
        self._greeting = frame_wire.GREETING.encode((node_id, identity.certificate))
        self._identity = identity
        self._address_book = address_book
        self._host = host
        self._connections = trio.CapacityLimiter(MAX_CONNECTIONS)
        self._handshakes = trio.CapacityLimiter(MAX_CONCURRENT_HANDSHAKES)

    async def open(self, node_id: str) -> FrameStream:
        """Connect to a node, with no overall timeout. A refusal may show only at the first read."""
        try:
            return await self._dial(node_id)
        except Unreachable:  # It may have restarted, with another key and address.
            return await self._dial(node_id, REREAD_AFTER)

    async def serve(self, listener: trio.SocketListener, handler: Handler) -> None:
        await trio.serve_listeners(partial(self._answer, handler), [listener])

    async def _dial(self, node_id: str, max_age: float | None = None) -> FrameStream:
        if (contact := await self._address_book.find(node_id, max_age)) is None:
            raise Unreachable(f"node {node_id} is not in the cluster")
        with ExitStack() as on_failure:
            try:
                address = parse_address(contact.address)
                with time_limit(CONNECT_TIMEOUT, TimeoutError(f"{address} is silent")):
                    tcp = await trio.open_tcp_stream(*address, local_address=self._host)
                stream = FrameStream(tcp)
                on_failure.callback(stream.close)
                await stream.send_message(self._greeting)
                peer_id = await stream.start_tls(self._identity.client_context)
            except (OSError, ValueError, trio.BrokenResourceError) as error:
                raise Unreachable(f"cannot reach node {node_id}: {error}") from None
            if peer_id != contact.peer_id:
                raise Unreachable(f"what answers at {contact.address} is not node {node_id}")
            on_failure.pop_all()
            return stream

    async def _answer(self, handler: Handler, tcp: trio.SocketStream) -> None:
        stream = FrameStream(tcp)
        try:
            with _acquire_or_refuse(self._connections):
                with _acquire_or_refuse(self._handshakes):
                    node_id, peer_id = await self._authenticate(stream)
                await race(
                    partial(handler, stream, node_id),
                    partial(self._until_revoked, node_id, peer_id),
                )
        except (AenvError, trio.BrokenResourceError, trio.TooSlowError) as error:
            log.debug("a connection for frames ended: %r", error)
        except Exception:  # Every running sandbox would end with this process.
            log.exception("a connection for frames failed")

    async def _authenticate(self, stream: FrameStream) -> tuple[str, str]:
        """Authenticate a caller: the greeting names its node, and TLS proves it."""
        with trio.fail_after(GREETING_TIMEOUT):
            greeting = await stream.receive_message(frame_wire.MAX_GREETING_SIZE)
            node_id, certificate = frame_wire.GREETING.decode(greeting)
            peer_id = peer_id_of(certificate)
            if not await self._address_book.is_authorized(node_id, peer_id):
                raise Unreachable(f"the certificate is not in a live lease of node {node_id}")
            if await stream.start_tls(self._identity.server_context(certificate)) != peer_id:
                raise Unreachable(f"the caller is not node {node_id}")
            return node_id, peer_id

    async def _until_revoked(self, node_id: str, peer_id: str) -> None:
        while True:
            await trio.sleep(LEASE_CHECK_INTERVAL)
            with suppress(AenvError):
                if not await self._address_book.is_authorized(node_id, peer_id):
                    return


@contextmanager
def _acquire_or_refuse(limiter: trio.CapacityLimiter) -> Iterator[None]:
    """Take a token or raise `Busy`. A refused caller uses the store, where a queued one stalls."""
    try:
        limiter.acquire_nowait()
    except trio.WouldBlock:
        raise Busy(f"there are {limiter.total_tokens} such connections already") from None
    try:
        yield
    finally:
        limiter.release()
