"""Any node answers everything: a request about another node's sandbox is passed on to that node.

It travels as plain HTTP/1.1 over a stream of the mesh. The stream begins with the sandbox's id, and
the peer says in one byte whether it is the owner, so a wrong guess costs no part of the request.
Traffic to a guest then keeps the stream for its next request.
"""

import socket
from collections import OrderedDict
from contextlib import suppress

import h11
import trio

from aenv.api import proxy
from aenv.api.asgi import Receive, Scope, Send
from aenv.cluster.migration import Migrator
from aenv.cluster.ownership import OwnershipLost
from aenv.cluster.peers import Peers
from aenv.cluster.stream_pool import KeptStreams
from aenv.errors import Unavailable
from aenv.ids import LENGTH, is_id, origin_node
from aenv.p2p.mesh import Mesh, PeerStream, Unreachable

PROTOCOL = "http/1"
REMEMBERED_OWNERS = 65_536
MAX_LOOKS = 8  # In the store, for a sandbox that keeps changing hands.

_ANYTHING = "-" * LENGTH  # In place of an id: serve this whatever it is about.
_YES, _NO = b"y", b"n"


class Forwarder(trio.abc.Listener["_Arrival"]):
    """Sends requests to their owners, and is the listener on which those of other nodes arrive."""

    def __init__(self, mesh: Mesh, peers: Peers, migrator: Migrator) -> None:
        self.kept = KeptStreams()
        self._mesh = mesh
        self._peers = peers
        self._manager = peers.manager
        self._migrator = migrator
        self._owners: OrderedDict[str, str] = OrderedDict()
        self._arrive, self._arrivals = trio.open_memory_channel[_Arrival](0)
        mesh.serve(PROTOCOL, self._receive)

    async def to_owner(self, sandbox_id: str, *, reuse: bool = False) -> PeerStream | None:
        """None if this node is to answer: the sandbox is here, or has no owner within reach."""
        if not is_id(sandbox_id) or await self._migrator.is_here(sandbox_id):
            return None
        if reuse and (stream := self.kept.take(sandbox_id)):
            return stream
        guess = self._owners.pop(sandbox_id, origin_node(sandbox_id))
        owner = guess if self._mesh.is_heard(guess) else None
        denied, away = None, set[str]()
        for _ in range(MAX_LOOKS):
            if owner and owner != self._manager.node_id and owner not in away:
                try:
                    # The store names it even after its denial, so it is the one to say why.
                    subject = _ANYTHING if owner == denied else sandbox_id
                    if stream := await self._offer(owner, subject):
                        return self._remember(sandbox_id, owner, stream)
                    denied = owner
                except Unreachable:
                    away.add(owner)
            owner = await self._look_up(sandbox_id, away)
            if owner in (None, self._manager.node_id):
                break
        await self._migrator.is_here(sandbox_id)  # It may be on its way here.
        return None

    async def to_node(self, node_id: str) -> PeerStream | None:
        return None if node_id == self._manager.node_id else await self._offer(node_id, _ANYTHING)

    async def relay(
        self, stream: PeerStream, scope: Scope, receive: Receive, send: Send, keep_for: str | None
    ) -> None:
        """`keep_for` names a sandbox whose next request may use the stream too."""
        headers, is_reusable = proxy.forwarded_headers(scope), False
        try:
            is_reusable = await proxy.relay(
                scope, receive, send, stream, headers, keep_alive=keep_for is not None
            )
        except (trio.BrokenResourceError, h11.ProtocolError) as error:
            raise Unavailable("the node that owns the sandbox broke off") from error
        finally:
            if is_reusable and keep_for:
                self.kept.keep(keep_for, stream)
            else:
                stream.abort()

    async def accept(self) -> "_Arrival":
        return await self._arrivals.receive()

    async def aclose(self) -> None:
        await self._arrivals.aclose()

    async def _look_up(self, sandbox_id: str, away: set[str]) -> str | None:
        """Whom to ask next, if anyone. A paused sandbox whose owner is away becomes ours."""
        try:
            row = await self._manager.ownership.records.get(sandbox_id)
        except Unavailable:  # A running sandbox does not need the store, so nor should its traffic.
            answers, _ = await self._peers.ask_all("is_here", sandbox_id=sandbox_id)
            if not any(answers.values()):
                raise
            return max(answers, key=answers.__getitem__)
        owner = row.record.owner if row else origin_node(sandbox_id)
        if row and row.record.state == "paused" and owner in away:
            try:
                await self._manager.adopt(row)
            except OwnershipLost:  # Of all that try at once, one wins and the others forward to it.
                return owner
        return None if owner in away or (row and row.record.state == "ended") else owner

    def _remember(self, sandbox_id: str, owner: str, stream: PeerStream) -> PeerStream:
        self._owners[sandbox_id] = owner
        if len(self._owners) > REMEMBERED_OWNERS:
            self._owners.popitem(last=False)
        return stream

    async def _offer(self, node_id: str, subject: str) -> PeerStream | None:
        stream, answer = await self._mesh.open(node_id, PROTOCOL, subject.encode()), b""
        try:
            answer = bytes(await stream.receive_some(1))
        except trio.BrokenResourceError as error:
            raise Unreachable(f"node {node_id} does not answer") from error
        finally:
            if answer != _YES:
                stream.abort()
        return stream if answer == _YES else None

    async def _receive(self, stream: PeerStream, node_id: str) -> None:
        with suppress(trio.BrokenResourceError):
            subject = b""
            while len(subject) < LENGTH and (
                more := await stream.receive_some(LENGTH - len(subject))
            ):
                subject += more
            text = subject.decode(errors="replace")
            if text != _ANYTHING and not await self._migrator.is_here(text):
                await stream.send_all(_NO)
                return
            await stream.send_all(_YES)
            arrival = _Arrival(stream, node_id)
            await self._arrive.send(arrival)
            await arrival.closed.wait()


class _Arrival(trio.abc.HalfCloseableStream):
    """A peer's stream, with as much of a socket as the HTTP server asks for."""

    family = socket.AF_INET

    def __init__(self, stream: PeerStream, node_id: str) -> None:
        self.closed = trio.Event()
        self.socket = self
        self._stream = stream
        self._node_id = node_id

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        return await self._stream.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self._stream.aclose()
        self.closed.set()

    def getpeername(self) -> tuple[str, int]:
        return self._node_id, 0

    getsockname = getpeername

    def setsockopt(self, *_: object) -> None:
        """A close before `aclose` is always a reset."""

    def close(self) -> None:
        if not self.closed.is_set():
            self._stream.abort()
            self.closed.set()
