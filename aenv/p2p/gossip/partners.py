"""Whom a node gossips with. No I/O.

A few steady partners keep its connections, and the leases that it must read, few at any size of
cluster. Now and then it also tries a node that it does not hear, which is what heals a partition.
"""

import heapq
from collections import deque
from collections.abc import Collection, Iterable
from hashlib import blake2b

PARTNERS = 4
FIRST_CONTACTS = 16
SCOUT_EVERY = 3
LIST_EVERY = 60


class Partners:
    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self._round = 0
        self._listed: deque[str] = deque()  # The next to scout first.
        self._heard: frozenset[str] = frozenset()
        self._partners: list[str] = []

    @property
    def needs_listing(self) -> bool:
        return self._round % LIST_EVERY == 0

    def note_leases(self, node_ids: Iterable[str]) -> None:
        """Those that we knew keep their turn, so that a long list is scouted to its end."""
        listed = set(node_ids) - {self._node_id}
        kept = [node_id for node_id in self._listed if node_id in listed]
        self._listed = deque(kept + sorted(listed.difference(kept), key=self._rank))

    def note_no_lease(self, node_id: str) -> None:
        """If it returns, it will call."""
        if node_id in self._listed:
            self._listed.remove(node_id)

    def first_contacts(self) -> list[str]:
        return list(self._listed)[:FIRST_CONTACTS]

    def next_round(self, heard: Collection[str]) -> list[str]:
        """The nodes to call in it."""
        self._round += 1
        if (now := frozenset(heard)) != self._heard:
            self._heard, self._partners = now, heapq.nsmallest(PARTNERS, now, key=self._rank)
        chosen = [self._partners[self._round % len(self._partners)]] if self._partners else []
        if not chosen or self._round % SCOUT_EVERY == 0:
            chosen += self._scout()
        return chosen

    def _scout(self) -> list[str]:
        for _ in range(len(self._listed)):
            self._listed.rotate(-1)
            if self._listed[-1] not in self._heard:
                return [self._listed[-1]]
        return []

    def _rank(self, other: str) -> bytes:
        """Each node has an order of its own, so the partners form a random graph."""
        return blake2b(f"{self._node_id} {other}".encode(), digest_size=8).digest()
