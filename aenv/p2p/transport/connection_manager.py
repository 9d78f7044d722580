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
from aenv.p2p.transport.address_book import REREAD_AFTER, REVIEW_EVERY, AddressBook
from aenv.p2p.transport.stream import PeerStream
from aenv.p2p.wire import ALPN, GREETING_PATIENCE, BadMessage, Codec, NodeId, Unreachable
from aenv.storage.records import Contact
from aenv.tasks import race, time_limit

if TYPE_CHECKING:
    from aenv.p2p.transport.connection import Connection
    from aenv.p2p.transport.endpoint import Transport

Handler = Callable[[PeerStream, str], Awaitable[None]]

DIAL_PATIENCE = 3.0
MAX_UNGREETED = 256
MAX_NAME_SIZE = 128
CLOSE_IDLE_AFTER = 120.0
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
    def is_spent(self) -> bool:
        return self.ended.is_set() and (self.connection is None or self.connection.is_suspect)

    async def wait_until_spent(self) -> None:
        await self.ended.wait()
        if self.connection is not None:
            await self.connection.wait_until_doubtful()


class ConnectionManager:
    def __init__(self, transport: "Transport", node_id: str, directory: AddressBook) -> None:
        self._transport = transport
        self._node_id = node_id
        self._directory = directory
        self._handlers: dict[bytes, Handler] = {}
        self._dials: dict[str, _Dial] = {}
        self._ungreeted = trio.Semaphore(MAX_UNGREETED)
        self._tasks: trio.Nursery | None = None

    def serve(self, protocol: str, handler: Handler) -> None:
        """Set a protocol's handler. Its stream is closed on return, or aborted if it raises."""
        self._handlers[protocol.encode()] = handler

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            self._tasks = nursery
            task_status.started()
            try:
                while True:
                    await self._ungreeted.acquire()
                    nursery.start_soon(self._answer, await self._transport.next_caller())
            finally:
                self._tasks = None

    async def open(self, node_id: str, protocol: str, question: bytes = b"") -> PeerStream:
        """Open a stream and wait until the peer accepts it, so a failure means nothing was done.

        `question` is sent before that, to save a round trip, so it must be safe to send twice.
        """
        contact = self._directory.recall(node_id) or await self._directory.find(node_id)
        while contact is not None:
            dial = self._dial(node_id, contact)
            reused, deadline = dial.connection, trio.current_time() + DIAL_PATIENCE
            try:
                return await self._open_on(dial, node_id, protocol, question)
            except trio.BrokenResourceError as error:
                with trio.move_on_at(deadline):
                    await self._directory.find(node_id, REREAD_AFTER)
                contact = self._directory.recall(node_id)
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

        async def lose_hope() -> bytes:
            await trio.sleep(REREAD_AFTER)
            await race(partial(self._until_moved, node_id, dial.contact), dial.wait_until_spent)
            raise trio.BrokenResourceError("it does not answer")

        try:
            if (answer := await race(ask, lose_hope)) == SUPERSEDED:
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
        while await self._directory.find(node_id, REREAD_AFTER) == contact:  # noqa: ASYNC110
            await trio.sleep(2 * REREAD_AFTER)

    def _dial(self, node_id: str, contact: Contact) -> _Dial:
        if self._tasks is None:
            raise Unavailable("this node is not connected to the cluster")
        if ALPN not in contact.protocols:
            raise NewerFormat(
                f"node {node_id} speaks {', '.join(contact.protocols)}, and this one only {ALPN}; "
                "upgrade aenv here"
            )
        dial = self._dials.get(node_id)
        if dial is None or dial.contact != contact or dial.is_spent:
            dial = self._dials[node_id] = _Dial(contact)
            self._tasks.start_soon(self._keep_dialled, node_id, dial)
        return dial

    async def _keep_dialled(self, node_id: str, dial: _Dial) -> None:
        try:
            with time_limit(DIAL_PATIENCE, trio.BrokenResourceError("it does not answer")):
                connection = await self._transport.connect(dial.contact)

            async def greet_and_stay() -> None:
                async with await connection.open_stream() as greeting:
                    await greeting.send_message(GREETING.encode(self._node_id))
                dial.connection = connection
                dial.ended.set()
                await self._review(connection, node_id, CLOSE_IDLE_AFTER)

            await connection.run(greet_and_stay)
        except trio.BrokenResourceError as error:
            dial.failure = str(error)
        except Exception:  # One failed connection must not end the node.
            log.exception("the connection to node %s failed", node_id)
        finally:
            dial.ended.set()
            if self._dials.get(node_id) is dial:
                del self._dials[node_id]

    async def _answer(self, shake_hands: Callable[[], Awaitable["Connection"]]) -> None:
        with ExitStack() as ungreeted, _ending_only_the_connection():
            ungreeted.callback(self._ungreeted.release)
            with time_limit(GREETING_PATIENCE, trio.BrokenResourceError()):
                connection = await shake_hands()
            # Handlers outlive the connection, to find their streams broken and clean up.
            async with trio.open_nursery() as handlers:

                async def admit_and_serve() -> None:
                    node_id = await self._admit(connection)
                    ungreeted.close()
                    if node_id is not None:
                        await race(
                            partial(self._take_streams, connection, node_id, handlers),
                            partial(self._review, connection, node_id, 2 * CLOSE_IDLE_AFTER),
                        )

                with _ending_only_the_connection():
                    await connection.run(admit_and_serve)

    async def _admit(self, connection: "Connection") -> str | None:
        try:
            with time_limit(GREETING_PATIENCE, BadMessage("no greeting came")):
                async with await connection.accept_stream() as greeting:
                    node_id = GREETING.decode(await greeting.receive_message(MAX_NAME_SIZE))
            if await self._directory.is_authorized(node_id, connection.peer_id):
                return node_id
            reason = f"the key is not in a live lease of node {node_id}"
        except AenvError as error:
            reason = str(error)
        log.debug("refused the peer %s: %s", connection.peer_id, reason)
        connection.close(reason)
        return None

    async def _review(self, connection: "Connection", node_id: str, idle_limit: float) -> None:
        """Close the connection once it is idle, or its peer has lost its lease."""
        while connection.idle_for < idle_limit:
            await trio.sleep(REVIEW_EVERY)
            with suppress(AenvError):
                if not await self._directory.is_authorized(node_id, connection.peer_id):
                    connection.close(f"the key is no longer in a live lease of node {node_id}")
                    return
        connection.close("it was idle")

    async def _take_streams(
        self, connection: "Connection", node_id: str, handlers: trio.Nursery
    ) -> None:
        while True:
            connection.make_room()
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
def _ending_only_the_connection() -> Iterator[None]:
    try:
        yield
    except trio.BrokenResourceError as error:
        log.debug("a connection from a peer ended: %s", error)
    except Exception:
        log.exception("a connection from a peer failed")
