"""Chooses the nodes for new sandboxes. No I/O. A chosen node may still refuse."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from blake3 import blake3

# Both in the unit of load, which is sandboxes per CPU.
HOP_COST = 0.75
FULL_FETCH_COST = 1.0

K = TypeVar("K")
T = TypeVar("T")


@dataclass(frozen=True)
class Candidate:
    node_id: str
    running: int
    room: int
    cpus: int
    missing: float  # The share of the snapshot's layers that it would have to fetch.
    is_local: bool = False

    def load(self, more: int = 0) -> float:
        return (self.running + more) / self.cpus

    @property
    def cost(self) -> float:
        return self.load() + FULL_FETCH_COST * self.missing + HOP_COST * (not self.is_local)


def rank(candidates: Iterable[Candidate]) -> list[str]:
    """List the nodes that have room for one sandbox, best first."""
    with_room = (each for each in candidates if each.room > 0)
    return [each.node_id for each in sorted(with_room, key=lambda each: each.cost)]


def distribute(count: int, candidates: Sequence[Candidate], *, spread: bool) -> Counter[str]:
    """Share a fork's children out. They stay local while there is room, unless told to spread.

    The shares add up to less than `count` if there is no room for all.
    """
    shares: Counter[str] = Counter()
    if not spread:
        shares.update({each.node_id: min(count, each.room) for each in candidates if each.is_local})
    heap = [(each.load(shares[each.node_id] + 1), n) for n, each in enumerate(candidates)]
    heapq.heapify(heap)
    for _ in range(count - shares.total()):
        while heap and shares[(node := candidates[heap[0][1]]).node_id] >= node.room:
            heapq.heappop(heap)
        if not heap:
            break
        shares[node.node_id] += 1
        heapq.heapreplace(heap, (node.load(shares[node.node_id] + 1), heap[0][1]))
    return +shares


def responsible_node(subject: str, node_ids: Iterable[str]) -> str:
    """Pick a node by rendezvous hashing. Nodes that see the same peers pick the same one."""
    return max(node_ids, key=lambda node_id: blake3(f"{node_id} {subject}".encode()).digest())


def deal(items: Iterable[T], shares: Mapping[K, int]) -> dict[K, list[T]]:
    """Cut the items, in order, into shares of these sizes."""
    rest = iter(items)
    return {key: list(islice(rest, size)) for key, size in shares.items()}
