"""Opens streams to nodes by id, and accepts them from nodes with a lease, by protocol name.

A node dials one connection to each peer that it needs, and opens all its streams on that.
"""

import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import trio

from aenv.errors import AenvError, NewerFormat, Unavailable, Unsupported
from aenv.p2p.transport.address_book import LEASE_CHECK_INTERVAL, REREAD_AFTER, AddressBook
from aenv.p2p.transport.stream import PeerStream
from aenv.p2p.wire import ALPN, GREETING_TIMEOUT, BadMessage, Codec, NodeId, Unreachable
from aenv.storage.records import Contact
from aenv.tasks import race, time_limit

if TYPE_CHECKING:
    from aenv.p2p.transport.connection import Connection
    from aenv.p2p.transport.endpoint import Transport

Handler = Callable[[PeerStream, str], Awaitable[None]]

DIAL_TIMEOUT = 3.0
MAX_CONCURRENT_HANDSHAKES = 256
MAX_NAME_SIZE = 128
IDLE_TIMEOUT = 120.0
NOT_SERVED, SERVED, SUPERSEDED = b"\x00", b"\x01", b"\x02"

GREETING = Codec[str](NodeId)

log = logging.getLogger(__name__)


@dataclass
class _Dial:
    contact: Contact
    ended: trio.Event = field(default_factory=trio.Event)
    connection: "Connection | None" = None
    failure: str = "it does not answer"

    @property
    def is_unusable(self) -> bool:
        return self.ended.is_set() and (self.connection is None or self.connection.is_suspect)

    async def wait_until_unusable(self) -> None:
        await self.ended.wait()
        if self.connection is not None:
            await self.connection.wait_until_suspect()


class ConnectionManager:
    def __init__(self, transport: "Transport", node_id: str, address_book: AddressBook) -> None:
        self._transport = transport
        self._node_id = node_id
        self._address_book = address_book
        self._handlers: dict[bytes, Handler] = {}
        self._dials: dict[str, _Dial] = {}
        self._handshakes = trio.Semaphore(MAX_CONCURRENT_HANDSHAKES)
        self._nursery: trio.Nursery | None = None

    def serve(self, protocol: str, handler: Handler) -> None:
        """Set a protocol's handler. Its stream is closed on return, or aborted if it raises."""
        self._handlers[protocol.encode()] = handler

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            self._nursery = nursery
            task_status.started()
            try:
                while True:
                    await self._handshakes.acquire()
                    nursery.start_soon(self._run_incoming, await self._transport.accept())
            finally:
                self._nursery = None

    async def open(self, node_id: str, protocol: str, question: bytes = b"") -> PeerStream:
        """Open a stream and wait until the peer accepts it, so a failure means nothing was done.

        `question` is sent before that, to save a round trip, so it must be safe to send twice.
        """
        contact = self._address_book.cached(node_id) or await self._address_book.find(node_id)
        while contact is not None:
            dial = self._dial(node_id, contact)
            reused, deadline = dial.connection, trio.current_time() + DIAL_TIMEOUT
            try:
                return await self._open_on(dial, node_id, protocol, question)
            except trio.BrokenResourceError as error:
                with trio.move_on_at(deadline):
                    await self._address_book.find(node_id, REREAD_AFTER)
                contact = self._address_book.cached(node_id)
                # That the peer has just closed an old connection says nothing about a new one.
                if contact == dial.contact and not (reused and reused.is_closed):
                    raise Unreachable(f"cannot reach node {node_id}: {error}") from None
        raise Unreachable(f"node {node_id} is not in the cluster")

    async def _open_on(
        self, dial: _Dial, node_id: str, protocol: str, question: bytes
    ) -> PeerStream:
        stream: PeerStream | None = None

        async def ask() -> bytes:
            nonlocal stream
            await dial.ended.wait()
            if dial.connection is None:
                raise trio.BrokenResourceError(dial.failure)
            stream = await dial.connection.open_stream()
            await stream.send_message(protocol.encode(), then=question)
            return await stream.receive_message(len(SERVED))

        async def give_up() -> bytes:
            await trio.sleep(REREAD_AFTER)
            await race(partial(self._until_moved, node_id, dial.contact), dial.wait_until_unusable)
            raise trio.BrokenResourceError("it does not answer")

        try:
            if (answer := await race(ask, give_up)) == SUPERSEDED:
                raise NewerFormat(
                    f"node {node_id} speaks only a later version than {protocol}; upgrade aenv here"
                )
            if answer != SERVED:
                raise Unsupported(f"node {node_id} does not speak {protocol}; upgrade aenv there")
        except BaseException:
            if stream is not None:
                stream.abort()
            raise
        assert stream is not None
        return stream

    async def _until_moved(self, node_id: str, contact: Contact) -> None:
        while await self._address_book.find(node_id, REREAD_AFTER) == contact:  # noqa: ASYNC110
            await trio.sleep(2 * REREAD_AFTER)

    def _dial(self, node_id: str, contact: Contact) -> _Dial:
        if self._nursery is None:
            raise Unavailable("this node is not connected to the cluster")
        if ALPN not in contact.protocols:
            raise NewerFormat(
                f"node {node_id} speaks {', '.join(contact.protocols)}, and this one only {ALPN}; "
                "upgrade aenv here"
            )
        dial = self._dials.get(node_id)
        if dial is None or dial.contact != contact or dial.is_unusable:
            dial = self._dials[node_id] = _Dial(contact)
            self._nursery.start_soon(self._run_outgoing, node_id, dial)
        return dial

    async def _run_outgoing(self, node_id: str, dial: _Dial) -> None:
        try:
            with time_limit(DIAL_TIMEOUT, trio.BrokenResourceError("it does not answer")):
                connection = await self._transport.connect(dial.contact)

            async def greet_and_monitor() -> None:
                async with await connection.open_stream() as greeting:
                    await greeting.send_message(GREETING.encode(self._node_id))
                dial.connection = connection
                dial.ended.set()
                await self._monitor(connection, node_id, IDLE_TIMEOUT)

            await connection.run(greet_and_monitor)
        except trio.BrokenResourceError as error:
            dial.failure = str(error)
        except Exception:  # One failed connection must not end the node.
            log.exception("the connection to node %s failed", node_id)
        finally:
            dial.ended.set()
            if self._dials.get(node_id) is dial:
                del self._dials[node_id]

    async def _run_incoming(self, handshake: Callable[[], Awaitable["Connection"]]) -> None:
        with ExitStack() as handshaking, _log_connection_errors():
            handshaking.callback(self._handshakes.release)
            with time_limit(GREETING_TIMEOUT, trio.BrokenResourceError()):
                connection = await handshake()
            # Handlers outlive the connection, to find their streams broken and clean up.
            async with trio.open_nursery() as handlers:

                async def authenticate_and_serve() -> None:
                    node_id = await self._authenticate(connection)
                    handshaking.close()
                    if node_id is not None:
                        await race(
                            partial(self._accept_streams, connection, node_id, handlers),
                            partial(self._monitor, connection, node_id, 2 * IDLE_TIMEOUT),
                        )

                with _log_connection_errors():
                    await connection.run(authenticate_and_serve)

    async def _authenticate(self, connection: "Connection") -> str | None:
        try:
            with time_limit(GREETING_TIMEOUT, BadMessage("no greeting came")):
                async with await connection.accept_stream() as greeting:
                    node_id = GREETING.decode(await greeting.receive_message(MAX_NAME_SIZE))
            if await self._address_book.is_authorized(node_id, connection.peer_id):
                return node_id
            reason = f"the key is not in a live lease of node {node_id}"
        except AenvError as error:
            reason = str(error)
        log.debug("refused the peer %s: %s", connection.peer_id, reason)
        connection.close(reason)
        return None

    async def _monitor(self, connection: "Connection", node_id: str, idle_timeout: float) -> None:
        """Close the connection once it is idle, or its peer has lost its lease."""
        while connection.idle_for < idle_timeout:
            await trio.sleep(LEASE_CHECK_INTERVAL)
            with suppress(AenvError):
                if not await self._address_book.is_authorized(node_id, connection.peer_id):
                    connection.close(f"the key is no longer in a live lease of node {node_id}")
                    return
        connection.close("it was idle")

    async def _accept_streams(
        self, connection: "Connection", node_id: str, handlers: trio.Nursery
    ) -> None:
        while True:
            connection.raise_stream_limit()
            handlers.start_soon(self._handle, await connection.accept_stream(), node_id)

    async def _handle(self, stream: PeerStream, node_id: str) -> None:
        try:
            handler = self._handlers.get(protocol := await stream.receive_message(MAX_NAME_SIZE))
            await stream.send_message(SERVED if handler else refusal(protocol, self._handlers))
            if handler:
                await handler(stream, node_id)
            await stream.aclose()
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            log.debug("a stream from node %s broke", node_id)
        except AenvError as error:
            log.warning("a stream from node %s failed: %s", node_id, error)
        except Exception:
            log.exception("the handler of a stream from node %s failed", node_id)
        finally:
            stream.abort()


def refusal(wanted: bytes, served: Iterable[bytes]) -> bytes:
    """Return the answer for a protocol that is not served, which says which node is older."""
    name, _, version = wanted.rpartition(b"/")
    ours = (each.removeprefix(name + b"/") for each in served)
    is_old = version.isdigit() and any(x.isdigit() and int(x) > int(version) for x in ours)
    return SUPERSEDED if is_old else NOT_SERVED


@contextmanager
def _log_connection_errors() -> Iterator[None]:
    try:
        yield
    except trio.BrokenResourceError as error:
        log.debug("a connection from a peer ended: %s", error)
    except Exception:
        log.exception("a connection from a peer failed")
