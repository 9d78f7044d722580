"""The life cycle of a manifest: live, condemned, and then either live again or deleted.

Each step is a compare-and-swap, so of a reader and a collector exactly one wins.
"""

from contextlib import suppress

from aenv.errors import Conflict, NotFound
from aenv.storage.records import Manifest
from aenv.storage.stores.base import Store
from aenv.storage.table import Row, Table


class Manifests(Table[Manifest]):
    def __init__(self, store: Store) -> None:
        super().__init__(store, Manifest)

    async def claim(self, snapshot_id: str) -> Manifest:
        """Read a manifest, and revive it if it is condemned, so that no collector deletes it.

        The caller's pin must be in the store already.
        """

        def revive(manifest: Manifest | None) -> Manifest:
            if manifest is None or manifest.fate == "deleted":
                raise NotFound(f"snapshot {snapshot_id} is not in the store")
            if manifest.fate == "live":
                return manifest
            # The count keeps a later condemnation from looking like the one that is undone here.
            return manifest.replace(fate="live", revivals=manifest.revivals + 1)

        return await self.update(snapshot_id, revive)

    async def condemn(self, row: Row[Manifest]) -> Row[Manifest] | None:
        """Mark a manifest for deletion. Returns None if it has changed since it was read."""
        if row.record.fate == "condemned":
            return row
        condemned = row.record.replace(fate="condemned")
        with suppress(Conflict):
            return Row(condemned, await self.swap(condemned.id, row.version, condemned))
        return None

    async def mark_deleted(self, condemned: Row[Manifest]) -> bool:
        """Leave a tombstone in its place, unless it has been claimed since it was condemned."""
        manifest, version = condemned
        with suppress(Conflict):
            await self.swap(manifest.id, version, manifest.without_bulk().replace(fate="deleted"))
            return True
        return False
