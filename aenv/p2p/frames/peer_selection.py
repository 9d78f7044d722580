"""Chooses which peers to ask for a layer, from the node's hints and their past answers. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from cachetools import FIFOCache

MAX_HINTED_LAYERS = 16384
MAX_PEERS_PER_LAYER = 8
MAX_REMEMBERED_PEERS = 1024
# A peer that reads a layer lazily holds only parts of it, so one miss says little.
MISSES_IN_A_ROW = 8
REST_AFTER_MISSES = 5.0
FIRST_REST, LONGEST_REST = 2.0, 60.0


@dataclass
class _Standing:
    faults: int = 0  # Consecutive.
    rests_until: float = float("-inf")


class Sources:
    def __init__(self) -> None:
        self._by_layer: FIFOCache[str, dict[str, _Standing]] = FIFOCache(MAX_HINTED_LAYERS)
        self._peers: FIFOCache[str, _Standing] = FIFOCache(MAX_REMEMBERED_PEERS)

    def hint(self, peers_by_layer: Mapping[str, Sequence[str]]) -> None:
        """Record which peers may have each layer, best first. They go before earlier hints."""
        for layer_id, node_ids in peers_by_layer.items():
            earlier = self._by_layer.get(layer_id, {})
            ranked = list(dict.fromkeys(chain(node_ids, earlier)))[:MAX_PEERS_PER_LAYER]
            self._by_layer[layer_id] = {each: earlier.get(each, _Standing()) for each in ranked}
            for node_id in ranked:  # Move each to the end, with the most recently hinted.
                self._peers[node_id] = self._peers.pop(node_id, _Standing())

    def likely(self, layer_id: str, now: float) -> list[str]:
        return [
            node_id
            for node_id, holder in self._by_layer.get(layer_id, {}).items()
            if holder.rests_until <= now and not self.is_resting(node_id, now)
        ]

    def conceivable(self, layer_id: str) -> list[str]:
        """Return peers for a last resort, including those in backoff or hinted for other layers."""
        others = reversed(list(self._peers)[-MAX_PEERS_PER_LAYER:])
        return list(dict.fromkeys(chain(self._by_layer.get(layer_id, ()), others)))

    def is_resting(self, node_id: str, now: float) -> bool:
        return self._standing(node_id).rests_until > now

    def note_answer(self, node_id: str, layer_id: str, now: float, *, had_any: bool) -> None:
        self._standing(node_id).faults = 0
        if holder := self._by_layer.get(layer_id, {}).get(node_id):
            holder.faults = 0 if had_any else holder.faults + 1
            if holder.faults >= MISSES_IN_A_ROW:
                holder.rests_until = now + REST_AFTER_MISSES

    def note_silence(self, node_id: str, now: float) -> None:
        """Back off from an unresponsive peer. Requests that fail together count only once."""
        if not self.is_resting(node_id, now):
            standing = self._standing(node_id)
            standing.rests_until = now + min(FIRST_REST * 2**standing.faults, LONGEST_REST)
            standing.faults = min(standing.faults + 1, 16)

    def note_wrong_bytes(self, node_id: str, now: float) -> None:
        self._standing(node_id).rests_until = now + LONGEST_REST

    def _standing(self, node_id: str) -> _Standing:
        return self._peers.setdefault(node_id, _Standing())
