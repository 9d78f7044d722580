"""Reads a layer's index from the store."""

from contextlib import suppress

from aenv.config import KIB
from aenv.errors import Damaged
from aenv.storage.layers.format import HEADER, MAX_INDEX_SIZE, LayerIndex, layer_key
from aenv.storage.stores.base import MAX_READ_TRIES, Store
from aenv.tasks import in_thread

FIRST_READ_SIZE = 64 * KIB  # Most indexes fit, so most layers open with one request.


async def read_index(store: Store, layer_id: str) -> LayerIndex:
    for _ in range(MAX_READ_TRIES - 1):
        with suppress(Damaged):
            return await _read_once(store, layer_id)
    return await _read_once(store, layer_id)


async def _read_once(store: Store, layer_id: str) -> LayerIndex:
    key = layer_key(layer_id)
    if (head := await store.get_range(key, 0, FIRST_READ_SIZE)) is None:
        raise Damaged(f"layer {layer_id} is missing from the store")
    (length,) = HEADER.unpack_from(head.ljust(HEADER.size))
    end = HEADER.size + min(length, MAX_INDEX_SIZE)
    if len(head) == FIRST_READ_SIZE < end:
        head += await store.get_range(key, len(head), end - len(head)) or b""
    return await in_thread(LayerIndex, layer_id, head[HEADER.size : end])
