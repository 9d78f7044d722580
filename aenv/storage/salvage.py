"""Writing over a damaged record, for the few whose content a node can make again."""

from aenv.errors import Damaged, Unavailable
from aenv.storage.envelope import unwrap
from aenv.storage.stores.base import Store, Version


async def version_of_damaged(store: Store, folder: str, name: str) -> Version:
    """To swap against. It is read afresh, since a whole record must never be taken for damaged."""
    key = f"{folder}/{name}"
    if stored := await store.get(key):
        try:
            unwrap(folder, stored.content, name=key)
        except Damaged:
            return stored.version
    raise Unavailable(f"{key} was damaged a moment ago")
