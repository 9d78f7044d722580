"""What a stopping node could not commit. It waits in the home, laid out as a store."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from aenv.config import MIB
from aenv.errors import Damaged
from aenv.storage.layers.format import LAYERS, layer_key
from aenv.storage.manifests import Manifests
from aenv.storage.records import Lease, Manifest, SandboxRecord, TemplateRecord
from aenv.storage.stores.base import SizedChunks, Store
from aenv.storage.stores.directory import DirectoryStore
from aenv.storage.table import Table
from aenv.tasks import gather

MAX_CONCURRENT_UPLOADS = 4


class Outbox:
    """Holds snapshots, the records that refer to them, and the lease under which they were made."""

    def __init__(self, folder: Path, local: Store | None = None) -> None:
        self.folder = folder
        self._local = local or DirectoryStore(folder)
        self.leases = Table(self._local, Lease)
        self.manifests = Manifests(self._local)
        self.sandboxes = Table(self._local, SandboxRecord)
        self.templates = Table(self._local, TemplateRecord)  # By build id, each with one tag.

    async def upload(self, manifest: Manifest, store: Store) -> None:
        """Commit one of its snapshots. Raises `Damaged` if a layer is in neither place."""
        if await Manifests(store).get(manifest.id):
            return

        async def upload_layer(layer_id: str) -> None:
            key = layer_key(layer_id)
            if await store.get_range(key, 0, 1) is not None:
                return
            with self.read_layer(key) as chunks:
                await store.put(key, chunks)

        uploads = (partial(upload_layer, each) for each in sorted(manifest.layer_ids))
        await gather(uploads, limit=MAX_CONCURRENT_UPLOADS)
        await Manifests(store).put(manifest.id, manifest)

    @contextmanager
    def read_layer(self, key: str) -> Iterator[Iterable[bytes]]:
        try:
            file = (self.folder / key).open("rb")
        except FileNotFoundError:
            raise Damaged(f"{key} is neither in the store nor in the outbox") from None
        with file:
            yield SizedChunks(iter(partial(file.read, MIB), b""), os.fstat(file.fileno()).st_size)

    async def delete_records(self, is_stale: Callable[[str], bool]) -> None:
        """Delete records of sandboxes and builds, chosen by their ids."""
        for folder in SandboxRecord.folder, TemplateRecord.folder:
            for name in await self._local.list(folder):
                if is_stale(name):
                    await self._local.delete(f"{folder}/{name}")

    async def clear(self) -> None:
        """Delete everything. The lease goes first, since nothing counts without it."""
        for kind in Lease, SandboxRecord, TemplateRecord, Manifest:
            await self._delete_all(kind.folder)
        await self._delete_all(LAYERS)

    async def _delete_all(self, folder: str) -> None:
        for entry in await self._local.walk(folder):
            await self._local.delete(f"{folder}/{entry.name}")
