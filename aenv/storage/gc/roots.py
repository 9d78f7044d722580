"""What keeps snapshots and layers in the store: node state, and records."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import trio

from aenv.errors import Damaged, Unavailable
from aenv.storage.node_state import parse_node_state_name
from aenv.storage.records import (
    CachedSnapshot,
    NodeState,
    SandboxRecord,
    TemplateRecord,
    VolumeRecord,
)
from aenv.storage.stores.base import Store
from aenv.storage.table import MAX_CONCURRENT_READS, Table
from aenv.storage.volumes import VolumeTable
from aenv.tasks import gather

POLL_INTERVAL = 1.0
# Time enough for the others to find a node dead, and to settle its node state.
NODE_STATE_TIMEOUT = 60.0


@dataclass
class PinnedIds:
    snapshots: set[str] = field(default_factory=set)
    layers: set[str] = field(default_factory=set)  # As `layer_pin` gives them.

    def add(self, state: NodeState) -> None:
        self.snapshots.update(state.pins, *map(_needed_by, state.running))
        self.layers.update(state.layers)


class Roots:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._node_states = Table(store, NodeState)

    async def recorded(self, *, except_cached: Collection[str] = ()) -> set[str]:
        """The snapshots that templates, sandboxes, volumes and the cache refer to."""
        with reading_references():
            templates = await Table(self._store, TemplateRecord).read_all()
            sandboxes = await Table(self._store, SandboxRecord).read_all()
            volumes = await self._read_volumes()
            cached = await Table(self._store, CachedSnapshot).read_all()
        return {
            *(build.snapshot_id for each in templates.values() for build in each.tags.values()),
            *(needed for each in sandboxes.values() for needed in _needed_by(each)),
            *(needed for each in volumes for needed in each.snapshot_ids),
            *(each.snapshot_id for name, each in cached.items() if name not in except_cached),
        }

    async def written_pins(self) -> PinnedIds:
        """Read the pins as the store has them, which may be a little out of date."""
        pins = PinnedIds()
        with reading_references():
            for state in (await self._node_states.read_all()).values():
                pins.add(state)
        return pins

    async def fresh_pins(self) -> PinnedIds:
        """Wait for the pins that each node held at some moment after this call began."""
        pins, due = PinnedIds(), dict[str, int]()
        waiting = set(await self._store.list(NodeState.folder))

        async def poll(name: str) -> None:
            row = await self._node_states.get(name)
            if row is None:  # Settled: what a dead node ran is in the records by now.
                waiting.remove(name)
            # The next write may have been gathered already. The one after that cannot have been.
            elif row.record.sequence >= due.setdefault(name, row.record.sequence + 2):
                pins.add(row.record)
                waiting.remove(name)

        for _ in range(round(NODE_STATE_TIMEOUT / POLL_INTERVAL)):
            with reading_references():
                await gather(
                    (partial(poll, x) for x in sorted(waiting)), limit=MAX_CONCURRENT_READS
                )
            if not waiting:
                return pins
            await trio.sleep(POLL_INTERVAL)
        silent, _ = parse_node_state_name(min(waiting))
        raise Unavailable(
            f"node {silent} has not said for {NODE_STATE_TIMEOUT:.0f} s what it "
            "is using; collect again once it is back, or has been given up for dead"
        )

    async def _read_volumes(self) -> list[VolumeRecord]:
        table = VolumeTable(self._store)
        reads = (partial(table.get, name) for name in await table.live_names())
        return [row.record for row in await gather(reads, limit=MAX_CONCURRENT_READS) if row]


@contextmanager
def reading_references() -> Iterator[None]:
    """Explain why a damaged record stops a collection. `NewerFormat` stops one too."""
    try:
        yield
    except Damaged as error:
        raise Damaged(
            f"{error}, so what it refers to cannot be told from garbage; "
            "restore it, or remove it from the store"
        ) from error


def _needed_by(sandbox: SandboxRecord) -> tuple[str, ...]:
    if sandbox.state != "ended":
        versions = (mount.snapshot_id for mount in sandbox.settings.volumes)
        return sandbox.snapshot_id, sandbox.parent_snapshot_id, *filter(None, versions)
    # Whoever asks after a sandbox that was lost is told its last snapshot, and may start from it.
    return () if sandbox.end_reason in ("killed", "timeout") else (sandbox.snapshot_id,)
