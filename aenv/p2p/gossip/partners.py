"""Chooses which nodes to gossip with. No I/O.

A few steady partners bound a node's connections and lease reads at any cluster size. It also
regularly probes a node that it does not hear, which heals partitions.
"""

import heapq
from collections import deque
from collections.abc import Collection, Iterable
from hashlib import blake2b

MAX_PARTNERS = 4
MAX_FIRST_CONTACTS = 16
PROBE_INTERVAL = 3  # In rounds, as is the next.
LIST_INTERVAL = 60


class Partners:
    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self._round = 0
        self._listed: deque[str] = deque()  # In the order in which to probe them.
        self._heard: frozenset[str] = frozenset()
        self._partners: list[str] = []

    @property
    def needs_listing(self) -> bool:
        return self._round % LIST_INTERVAL == 0

    def update_leases(self, node_ids: Iterable[str]) -> None:
        """Update the list of nodes. Known ones keep their place, so that all get probed."""
        listed = set(node_ids) - {self._node_id}
        kept = [node_id for node_id in self._listed if node_id in listed]
        self._listed = deque(kept + sorted(listed.difference(kept), key=self._rank))

    def forget(self, node_id: str) -> None:
        """Stop probing a node that has no lease. If it returns, it will contact us."""
        if node_id in self._listed:
            self._listed.remove(node_id)

    def first_contacts(self) -> list[str]:
        return list(self._listed)[:MAX_FIRST_CONTACTS]

    def next_round(self, heard: Collection[str]) -> list[str]:
        """Start a round, and return the nodes to contact in it."""
        self._round += 1
        if (now := frozenset(heard)) != self._heard:
            self._heard, self._partners = now, heapq.nsmallest(MAX_PARTNERS, now, key=self._rank)
        chosen = [self._partners[self._round % len(self._partners)]] if self._partners else []
        if not chosen or self._round % PROBE_INTERVAL == 0:
            chosen += self._next_to_probe()
        return chosen

    def _next_to_probe(self) -> list[str]:
        for _ in range(len(self._listed)):
            self._listed.rotate(-1)
            if self._listed[-1] not in self._heard:
                return [self._listed[-1]]
        return []

    def _rank(self, other: str) -> bytes:
        """Order the nodes differently on each node, so that partners form a random graph."""
        return blake2b(f"{self._node_id} {other}".encode(), digest_size=8).digest()
