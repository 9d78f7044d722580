"""The other nodes as this one sees them. A node without `--cluster` sees none."""

import os
import random
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import trio

from aenv.cluster.placement import Candidate, responsible_node
from aenv.errors import AenvError
from aenv.p2p.mesh import Advert, Load, Mesh, Peer, Unreachable
from aenv.sandbox.manager import SandboxManager
from aenv.storage.records import Manifest
from aenv.tasks import gather

ANSWER_LIMIT = 10.0
ASKED_AT_ONCE = 64
SOURCES_PER_LAYER = 4
REMEMBERED_SOURCES = 1024

Handler = Callable[..., Awaitable[Any]]


class Answers(NamedTuple):
    by_node: dict[str, Any]
    silent: list[str]  # Nodes that may hold sandboxes, and did not answer.


async def describe(manager: SandboxManager) -> Advert:
    """What a node gossips about itself."""
    return Advert(_load_of(manager), await manager.host.blocks.held_layers())


class Peers:
    def __init__(self, manager: SandboxManager, mesh: Mesh | None) -> None:
        self.mesh = mesh
        self.manager = manager
        self._handlers: dict[str, Handler] = {}
        self._sources: OrderedDict[str, str] = OrderedDict()
        if mesh is not None:
            manager.members.is_heard = mesh.is_heard
            manager.is_heir_of = lambda node_id: (
                not mesh.is_heard(node_id) and self.responsible_node(node_id) == manager.node_id
            )
            manager.snapshots.before_load = self._hint_sources

    def heard(self) -> list[Peer]:
        return self.mesh.peers() if self.mesh else []

    def responsible_node(self, subject: str) -> str:
        return responsible_node(subject, [self.manager.node_id, *(x.node_id for x in self.heard())])

    def provide(self, method: str, handler: Handler) -> None:
        self._handlers[method] = handler
        if self.mesh:
            self.mesh.provide(method, handler)

    async def call(self, node_id: str, method: str, /, **arguments: object) -> Any:
        """Any node, this one included."""
        if node_id == self.manager.node_id:
            return await self._handlers[method](**arguments)
        if self.mesh is None:
            raise Unreachable(f"node {node_id} is out of reach, since this one has no --cluster")
        try:
            return await self.mesh.call(node_id, method, **arguments)
        except Unreachable:
            self.manager.members.suspect(node_id)
            raise

    async def ask_all(
        self, method: str, /, *, patience: float = ANSWER_LIMIT, **arguments: object
    ) -> Answers:
        others = {peer.node_id for peer in self.heard()}
        others |= self.manager.other_holders if self.mesh else set()
        answers = Answers({}, [])

        async def ask(node_id: str) -> None:
            with trio.move_on_after(patience), suppress(AenvError):
                answers.by_node[node_id] = await self.call(node_id, method, **arguments)
                return
            answers.silent.append(node_id)

        ours = partial(self.call, self.manager.node_id, method, **arguments)
        asks = [partial(ask, node_id) for node_id in sorted(others)]
        answers.by_node[self.manager.node_id], *_ = await gather(
            [ours, *asks], at_once=ASKED_AT_ONCE
        )
        return answers

    def candidates(
        self, layers: Collection[str], *, sample: int | None = None, without: Collection[str] = ()
    ) -> list[Candidate]:
        """This node and its peers. A sample keeps like-minded nodes from all choosing one."""
        peers = [
            peer for peer in self.heard() if peer.load.accepting and peer.node_id not in without
        ]
        peers = [peer for peer in peers if peer.load.running < peer.load.capacity]
        random.shuffle(peers)
        found = [
            _candidate(each.node_id, each.load, _missing(each, layers)) for each in peers[:sample]
        ]
        if self.manager.node_id not in without:
            # It has the snapshot open, since it has just been asked to start it.
            found.insert(0, _candidate(self.manager.node_id, _load_of(self.manager), None))
        return found

    def note_source(self, snapshot_id: str, node_id: str) -> None:
        """That node has just made this snapshot. Gossip would say so too late."""
        self._sources[snapshot_id] = node_id
        if len(self._sources) > REMEMBERED_SOURCES:
            self._sources.popitem(last=False)

    async def _hint_sources(self, manifest: Manifest) -> None:
        peers, named = self.heard(), self._sources.get(manifest.id)
        random.shuffle(peers)
        hints = {}
        for layer in (layer for stack in manifest.stacks for layer in stack.layers):
            holders = (
                each.node_id for each in peers if each.node_id != named and each.holds(layer)
            )
            hints[layer] = [*filter(None, [named]), *islice(holders, SOURCES_PER_LAYER)]
        await (await self.manager.host.blocks.client()).hint_peers(hints)


def _load_of(manager: SandboxManager) -> Load:
    is_refusing = manager.closing or manager.draining or manager.host.memory_pressure.shortage()
    return Load(
        running=len(manager.registry.admitted),
        capacity=manager.capacity,
        cpus=len(os.sched_getaffinity(0)),
        accepting=manager.is_open and not is_refusing,
    )


def _missing(peer: Peer, layers: Collection[str]) -> float:
    return sum(not peer.holds(layer) for layer in layers) / max(1, len(layers))


def _candidate(node_id: str, load: Load, missing: float | None) -> Candidate:
    room = max(0, load.capacity - load.running) if load.accepting else 0
    return Candidate(node_id, load.running, room, max(1, load.cpus), missing or 0, missing is None)
