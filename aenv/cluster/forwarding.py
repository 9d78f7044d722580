"""Finds the owner of a sandbox and opens a stream to it, so that any node can take any request.

A request travels as plain HTTP/1.1. The stream begins with the sandbox's id, and the peer says in
one byte whether it is the owner, so a wrong guess costs no part of the request.
"""

from contextlib import suppress

import trio
from cachetools import FIFOCache

from aenv.cluster.migration import Migrator
from aenv.cluster.ownership import Ownership
from aenv.cluster.peers import Peers
from aenv.cluster.stream_pool import StreamPool
from aenv.errors import Unavailable
from aenv.ids import ID_LENGTH, is_id, origin_node
from aenv.p2p.mesh import AbortableStream, PeerAccess, Unreachable
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.protocols import OwnershipLost
from aenv.sockets import receive_exactly
from aenv.tasks import time_limit

PROTOCOL = "http/1"
MAX_CACHED_OWNERS = 65_536
MAX_LOOKUPS = 8  # In the store, for a sandbox that keeps changing hands.
LOOKUP_TIMEOUT = 2.0  # Then the peers are asked.

ANY_SANDBOX = "-" * ID_LENGTH  # In place of an id: serve this whatever it is about.
_YES, _NO = b"y", b"n"


class Forwarder(trio.abc.Listener["_IncomingStream"]):
    """Opens streams to owners, and is the listener on which other nodes' streams arrive."""

    def __init__(
        self,
        mesh: PeerAccess,
        manager: SandboxManager,
        ownership: Ownership,
        peers: Peers,
        migrator: Migrator,
    ) -> None:
        self.pool = StreamPool()
        self._mesh = mesh
        self._peers = peers
        self._manager = manager
        self._ownership = ownership
        self._migrator = migrator
        self._owners: FIFOCache[str, str] = FIFOCache(MAX_CACHED_OWNERS)
        self._send_incoming, self._incoming = trio.open_memory_channel[_IncomingStream](0)
        mesh.serve(PROTOCOL, self._receive)

    async def to_owner(
        self, sandbox_id: str, *, reuse: bool = False, look_up: bool = True
    ) -> AbortableStream | None:
        """Open a stream to the owner. None if the sandbox is here, or no owner is reachable.

        Without `look_up`, only the likeliest node is asked, and nothing is adopted.
        """
        if not is_id(sandbox_id) or await self._migrator.is_here(sandbox_id):
            return None
        if reuse and (stream := self.pool.take(sandbox_id)):
            return stream
        guess = self._owners.pop(sandbox_id, origin_node(sandbox_id))
        owner = guess if self._mesh.is_heard(guess) else None
        denied, away = None, set[str]()
        for _ in range(MAX_LOOKUPS):
            if owner and owner != self._manager.node_id and owner not in away:
                try:
                    # The store names it even after its denial, so it is the one to say why.
                    subject = ANY_SANDBOX if owner == denied else sandbox_id
                    if stream := await self._offer(owner, subject):
                        self._owners[sandbox_id] = owner
                        return stream
                    denied = owner
                except Unreachable:
                    away.add(owner)
            if not look_up:
                break
            owner = await self._look_up(sandbox_id, away)
            if owner in (None, self._manager.node_id):
                break
        await self._migrator.is_here(sandbox_id)  # It may be on its way here.
        return None

    async def to_node(self, node_id: str) -> AbortableStream | None:
        return None if node_id == self._manager.node_id else await self._offer(node_id, ANY_SANDBOX)

    async def accept(self) -> "_IncomingStream":
        return await self._incoming.receive()

    async def aclose(self) -> None:
        await self._incoming.aclose()

    async def _look_up(self, sandbox_id: str, away: set[str]) -> str | None:
        """Choose the node to ask next. A paused sandbox whose owner is away becomes ours."""
        try:
            with time_limit(LOOKUP_TIMEOUT, Unavailable("the store is slow")):
                row = await self._ownership.records.get(sandbox_id)
        except Unavailable:  # A running sandbox does not need the store, so nor should its traffic.
            if holder := await self._peers.find_holder(sandbox_id):
                return holder
            row = await self._ownership.records.get(sandbox_id)
        owner = row.record.owner if row else origin_node(sandbox_id)
        if row and row.record.state == "paused" and owner in away:
            try:
                await self._manager.adopt(row)
            except OwnershipLost:  # Of all that try at once, one wins and the others forward to it.
                return owner
        return None if owner in away or (row and row.record.state == "ended") else owner

    async def _offer(self, node_id: str, subject: str) -> AbortableStream | None:
        stream, answer = await self._mesh.open(node_id, PROTOCOL, subject.encode()), b""
        try:
            answer = bytes(await stream.receive_some(1))
        except trio.BrokenResourceError as error:
            raise Unreachable(f"node {node_id} does not answer") from error
        finally:
            if answer != _YES:
                stream.abort()
        return stream if answer == _YES else None

    async def _receive(self, stream: AbortableStream, _node_id: str) -> None:
        with suppress(trio.BrokenResourceError):
            subject = (await receive_exactly(stream, ID_LENGTH)).decode(errors="replace")
            if subject != ANY_SANDBOX and not await self._migrator.is_here(subject):
                await stream.send_all(_NO)
                return
            await stream.send_all(_YES)
            incoming = _IncomingStream(stream)
            await self._send_incoming.send(incoming)
            await incoming.closed.wait()


class _IncomingStream(trio.abc.HalfCloseableStream):
    """A peer's stream, with as much of a socket as the HTTP server asks for."""

    def __init__(self, stream: AbortableStream) -> None:
        self.closed = trio.Event()
        self.socket = self
        self._stream = stream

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

    def setsockopt(self, *_: object) -> None:
        """A close before `aclose` is always a reset."""

    def close(self) -> None:
        if not self.closed.is_set():
            self._stream.abort()
            self.closed.set()
