"""Chooses which peers to ask for a layer, from the node's hints and their past answers. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from cachetools import FIFOCache

MAX_HINTED_LAYERS = 16384
MAX_PEERS_PER_LAYER = 8
MAX_REMEMBERED_PEERS = 1024
# A peer that reads a layer lazily holds only parts of it, so one miss says little.
MAX_CONSECUTIVE_MISSES = 8
MISS_BACKOFF = 5.0
MIN_BACKOFF, MAX_BACKOFF = 2.0, 60.0


@dataclass
class _Backoff:
    failures: int = 0  # Consecutive.
    until: float = float("-inf")


class PeerSelector:
    def __init__(self) -> None:
        self._by_layer: FIFOCache[str, dict[str, _Backoff]] = FIFOCache(MAX_HINTED_LAYERS)
        self._peers: FIFOCache[str, _Backoff] = FIFOCache(MAX_REMEMBERED_PEERS)

    def hint(self, peers_by_layer: Mapping[str, Sequence[str]]) -> None:
        """Record which peers may have each layer, best first. They go before earlier hints."""
        for layer_id, node_ids in peers_by_layer.items():
            earlier = self._by_layer.get(layer_id, {})
            ranked = list(dict.fromkeys(chain(node_ids, earlier)))[:MAX_PEERS_PER_LAYER]
            self._by_layer[layer_id] = {each: earlier.get(each, _Backoff()) for each in ranked}
            for node_id in ranked:  # Move each to the end, with the most recently hinted.
                self._peers[node_id] = self._peers.pop(node_id, _Backoff())

    def likely(self, layer_id: str, now: float) -> list[str]:
        return [
            node_id
            for node_id, holder in self._by_layer.get(layer_id, {}).items()
            if holder.until <= now and not self.is_backing_off(node_id, now)
        ]

    def candidates(self, layer_id: str) -> list[str]:
        """Return peers for a last resort, including those in backoff or hinted for other layers."""
        others = reversed(list(self._peers)[-MAX_PEERS_PER_LAYER:])
        return list(dict.fromkeys(chain(self._by_layer.get(layer_id, ()), others)))

    def is_backing_off(self, node_id: str, now: float) -> bool:
        return self._backoff(node_id).until > now

    def record_answer(self, node_id: str, layer_id: str, now: float, *, had_any: bool) -> None:
        self._backoff(node_id).failures = 0
        if holder := self._by_layer.get(layer_id, {}).get(node_id):
            holder.failures = 0 if had_any else holder.failures + 1
            if holder.failures >= MAX_CONSECUTIVE_MISSES:
                holder.until = now + MISS_BACKOFF

    def record_failure(self, node_id: str, now: float) -> None:
        """Back off from an unresponsive peer. Requests that fail together count only once."""
        if (backoff := self._backoff(node_id)).until <= now:
            backoff.until = now + min(MIN_BACKOFF * 2**backoff.failures, MAX_BACKOFF)
            backoff.failures = min(backoff.failures + 1, 16)

    def record_corruption(self, node_id: str, now: float) -> None:
        self._backoff(node_id).until = now + MAX_BACKOFF

    def _backoff(self, node_id: str) -> _Backoff:
        return self._peers.setdefault(node_id, _Backoff())
