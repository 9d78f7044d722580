"""Remembers in the store what an image's name stood for, so that a create asks no registry."""

import time
from contextlib import suppress

from blake3 import blake3

from aenv.errors import Damaged, Unavailable
from aenv.image_names import Name
from aenv.storage.records import ImageRecord
from aenv.storage.stores.base import Store
from aenv.storage.table import Table
from aenv.teams import TeamScoped
from aenv.template.images.formats import Image
from aenv.template.snapshot_cache import TOUCH_INTERVAL


class ResolvedImages(TeamScoped):
    def __init__(self, store: Store, tag_ttl: float) -> None:
        self._records = Table(store, ImageRecord)
        self._tag_ttl = tag_ttl

    async def get(self, name: Name) -> Image | None:
        """Find an image by its digest, or by a tag that was resolved lately."""
        with suppress(Damaged):
            if row := await self._records.get(self._key(name)):
                record, age = row.record, time.time() - row.record.resolved_at
                if name.has_digest and age > TOUCH_INTERVAL:  # Or GC would drop it while in use.
                    with suppress(Unavailable):
                        used = record.replace(resolved_at=time.time())
                        await self._records.put(self._key(name), used)
                if name.has_digest or abs(age) < self._tag_ttl:
                    return Image.parse(record.digest, record.manifest, record.configuration)
        return None

    async def put(self, name: Name, image: Image) -> None:
        record = ImageRecord(
            digest=image.digest,
            manifest=image.manifest,
            configuration=image.configuration,
            resolved_at=time.time(),
        )
        for each in dict.fromkeys([name.at(image.digest), name]):
            await self._records.put(self._key(each), record)

    def _key(self, name: Name) -> str:
        return self.own_name(blake3(str(name).encode()).hexdigest())
