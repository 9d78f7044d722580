"""Counts what teams' volumes take in the store, for listings and metrics."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import trio

from aenv.storage.stores.base import Entry, Store
from aenv.storage.table import MAX_CONCURRENT_READS
from aenv.storage.volumes import VolumeTable, layer_sizes
from aenv.tasks import gather

# A store's times may be whole seconds, so for this long a record can change and look the same.
SETTLE_TIME = 2.0


@dataclass
class _Counted:
    listed_at: float = field(default_factory=trio.current_time)
    is_settled: bool = False
    layers: dict[str, int] = field(default_factory=dict)


class VolumeUsage:
    """A count lists the records, and reads only those that have changed since the last."""

    def __init__(self, store: Store) -> None:
        self._table = VolumeTable(store)
        self._counted: dict[str, dict[Entry, _Counted]] = {}  # By team.

    async def by_team(self, team: str | None = None) -> defaultdict[str, int]:
        """Count the bytes of one team, or of all. A layer that volumes share counts once."""
        listed = defaultdict[str, dict[Entry, _Counted]](dict)
        for entry in await self._table.live_entries(team):
            owner = entry.name.partition("/")[0]
            listed[owner][entry] = self._counted.get(owner, {}).get(entry) or _Counted()
        self._counted = (self._counted if team else {}) | listed
        found = (pair for of_team in listed.values() for pair in of_team.items())
        reads = [partial(self._read, entry.name, x) for entry, x in found if not x.is_settled]
        await gather(reads, limit=MAX_CONCURRENT_READS)
        totals = defaultdict[str, int](int)
        for owner, of_team in listed.items():
            layers = {key: size for each in of_team.values() for key, size in each.layers.items()}
            totals[owner] = sum(layers.values())
        return totals

    async def _read(self, name: str, counted: _Counted) -> None:
        is_settled = trio.current_time() >= counted.listed_at + SETTLE_TIME
        row = await self._table.get_readable(name)
        if not counted.is_settled:
            counted.layers = layer_sizes(row.record) if row else {}
            counted.is_settled = is_settled
