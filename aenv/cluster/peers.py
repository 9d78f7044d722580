"""Calls to other nodes, and what gossip says of them. A node without `--cluster` has no peers."""

import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import trio
from cachetools import FIFOCache

from aenv.cluster.membership import Membership
from aenv.cluster.placement import responsible_node
from aenv.errors import AenvError
from aenv.p2p.mesh import Peer, PeerAccess, Unreachable
from aenv.storage.envelope import FORMAT_VERSION
from aenv.storage.records import Manifest
from aenv.tasks import gather

ANSWER_TIMEOUT = 10.0
MAX_CONCURRENT_ASKS = 64
SOURCES_PER_LAYER = 4
MAX_CACHED_SOURCES = 1024

Handler = Callable[..., Awaitable[Any]]


class Answers(NamedTuple):
    by_node: dict[str, Any]
    silent: list[str]  # Nodes that may hold sandboxes, and did not answer.


class Peers:
    has_workers = False  # Whether a call to this node goes to other processes.

    def __init__(self, members: Membership, mesh: PeerAccess | None) -> None:
        self.node_id = members.node_id
        self.mesh = mesh
        self.members = members
        self._handlers: dict[str, Handler] = {}
        self._sources: FIFOCache[str, str] = FIFOCache(MAX_CACHED_SOURCES)

    @property
    def in_store(self) -> set[str]:
        """The other nodes that may hold sandboxes, as last seen."""
        return set(self.members.others)

    def heard(self) -> list[Peer]:
        return self.mesh.peers() if self.mesh else []

    def older_than(self, version: int) -> set[str]:
        """The nodes that cannot read that format version, as last seen."""
        return {node_id for node_id, reads in self.members.others.items() if reads < version}

    def responsible_node(self, subject: str, version: int = 1) -> str:
        """Pick the node that all agree on, among those that read that format version."""
        able = {peer.node_id for peer in self.heard()} - self.older_than(version)
        return responsible_node(subject, [self.node_id, *able])

    def is_successor_of(self, node_id: str) -> bool:
        """An older node may think that it is too, but it recovers only what it can read."""
        is_heard = self.mesh and self.mesh.is_heard(node_id)
        return not is_heard and self.responsible_node(node_id, FORMAT_VERSION) == self.node_id

    def provide(self, method: str, handler: Handler) -> None:
        self._handlers[method] = handler
        if self.mesh:
            self.mesh.provide(method, handler)

    async def call(self, node_id: str, method: str, /, **arguments: object) -> Any:
        """Call a method on any node, this one included."""
        if node_id == self.node_id:
            return await self._handlers[method](**arguments)
        if self.mesh is None:
            raise Unreachable(f"node {node_id} is out of reach, since this one has no --cluster")
        try:
            return await self.mesh.call(node_id, method, **arguments)
        except Unreachable:
            self.members.suspect(node_id)
            raise

    async def ask_all(
        self, method: str, /, *, timeout: float = ANSWER_TIMEOUT, **arguments: object
    ) -> Answers:
        others = {peer.node_id for peer in self.heard()}
        others |= self.in_store if self.mesh else set()
        answers = Answers({}, [])

        async def ask(node_id: str) -> None:
            with trio.move_on_after(timeout), suppress(AenvError):
                answers.by_node[node_id] = await self.call(node_id, method, **arguments)
                return
            answers.silent.append(node_id)

        ours = partial(self.call, self.node_id, method, **arguments)
        asks = [partial(ask, node_id) for node_id in sorted(others)]
        answers.by_node[self.node_id], *_ = await gather([ours, *asks], limit=MAX_CONCURRENT_ASKS)
        return answers

    async def find_holder(self, sandbox_id: str, timeout: float = ANSWER_TIMEOUT) -> str | None:
        """Ask every node whether it has a sandbox, for when the store cannot say."""
        answers, _ = await self.ask_all("is_here", timeout=timeout, sandbox_id=sandbox_id)
        return next((node_id for node_id, is_here in answers.items() if is_here), None)

    def record_source(self, snapshot_id: str, node_id: str) -> None:
        """Remember which node has just made a snapshot. Gossip would say so too late."""
        self._sources[snapshot_id] = node_id

    def locate_layers(self, manifest: Manifest) -> dict[str, list[str]]:
        """List the nodes to ask for each layer, best first."""
        peers, source = self.heard(), self._sources.get(manifest.id)
        random.shuffle(peers)
        hints = {}
        for layer in (layer for stack in manifest.stacks for layer in stack.layers if self.mesh):
            holders = (x.node_id for x in peers if x.node_id != source and x.holds(layer))
            hints[layer] = [*filter(None, [source]), *islice(holders, SOURCES_PER_LAYER)]
        return hints
