"""Gives the workers a way to other nodes, through the main process's one endpoint."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import trio

from aenv.cluster import forwarding
from aenv.errors import AenvError
from aenv.ids import ID_LENGTH, NODE_ID_LENGTH
from aenv.node.workers.local_network import LocalStream, Purpose, splice
from aenv.node.workers.siblings import MAIN, Siblings
from aenv.p2p.mesh import AbortableStream, Mesh, Peer, Unreachable
from aenv.sockets import receive_exactly


class MeshRelay:
    """The main process's side. Only forwarded requests travel as streams; the rest are calls."""

    def __init__(self, siblings: Siblings, mesh: Mesh) -> None:
        self._siblings = siblings
        self._mesh = mesh
        siblings.handle("call_peer", self._call_peer)
        siblings.serve(Purpose.TO_PEER, self._to_peer)
        mesh.serve(forwarding.PROTOCOL, self._from_peer)

    async def _call_peer(self, node_id: str, method: str, arguments: dict[str, Any]) -> Any:
        return await self._mesh.call(node_id, method, **arguments)

    async def _to_peer(self, stream: trio.SocketStream) -> None:
        local = LocalStream(stream)
        try:
            node_id = (await receive_exactly(stream, NODE_ID_LENGTH)).decode()
            subject = await receive_exactly(stream, ID_LENGTH)
            remote = await self._mesh.open(node_id, forwarding.PROTOCOL, subject)
        except AenvError:
            local.abort()
        else:
            await splice(local, remote)

    async def _from_peer(self, remote: AbortableStream, node_id: str) -> None:
        with suppress(trio.BrokenResourceError, AenvError):
            subject = await receive_exactly(remote, ID_LENGTH)
            sandbox_id, siblings = subject.decode(errors="replace"), self._siblings
            is_named = sandbox_id != forwarding.ANY_SANDBOX
            index = siblings.owner_of(sandbox_id) if is_named else siblings.next_worker()
            local = await siblings.open(index, Purpose.FROM_PEER, node_id.encode() + subject)
            await splice(local, remote)


class RelayedMesh:
    """A worker's side. What gossip says comes with the main process's status."""

    def __init__(self, siblings: Siblings) -> None:
        self._siblings = siblings
        self._heard: dict[str, Peer] = {}

    def update(self, peers: Sequence[Peer]) -> None:
        """Take the peers that are heard now. An empty filter stands for the last one."""
        known = {node_id: peer.layer_filter for node_id, peer in self._heard.items()}
        self._heard = {
            x.node_id: x._replace(layer_filter=x.layer_filter or known.get(x.node_id, b""))
            for x in peers
        }

    def peers(self) -> list[Peer]:
        return list(self._heard.values())

    def is_heard(self, node_id: str) -> bool:
        return node_id in self._heard

    def provide(self, method: str, handler: Callable[..., Awaitable[Any]]) -> None:
        """Peers call the main process, which passes their calls on."""

    async def call(self, node_id: str, method: str, /, **arguments: object) -> Any:
        call = {"node_id": node_id, "method": method, "arguments": arguments}
        return await self._siblings.call(MAIN, "call_peer", **call)

    def serve(
        self, protocol: str, handler: Callable[[AbortableStream, str], Awaitable[None]]
    ) -> None:
        async def receive(stream: trio.SocketStream) -> None:
            node_id = (await receive_exactly(stream, NODE_ID_LENGTH)).decode()
            await handler(LocalStream(stream), node_id)

        assert protocol == forwarding.PROTOCOL
        self._siblings.serve(Purpose.FROM_PEER, receive)

    async def open(self, node_id: str, protocol: str, question: bytes = b"") -> AbortableStream:
        assert protocol == forwarding.PROTOCOL
        if len(node_id.encode()) != NODE_ID_LENGTH:
            raise Unreachable(f"{node_id!r} is not the id of a node")
        return await self._siblings.open(MAIN, Purpose.TO_PEER, node_id.encode() + question)
