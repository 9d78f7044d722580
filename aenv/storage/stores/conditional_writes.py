"""Checks that a store enforces conditional writes. Some S3 servers accept and ignore them."""

import secrets
from contextlib import suppress
from functools import partial

from aenv.errors import Conflict, HostError, Unavailable
from aenv.storage.stores.base import Store, Version
from aenv.tasks import gather

FOLDER = "probes"
ROUNDS = 3
RACERS = 8


async def require_conditional_writes(store: Store) -> None:
    for _ in range(ROUNDS):
        key = f"{FOLDER}/{secrets.token_hex(16)}"
        try:
            first = await _race(store, key, None, winners=1)
            await _race(store, key, first, winners=1)
            await _race(store, key, first, winners=0)
        finally:
            with suppress(Unavailable):
                await store.delete(key)


async def _race(store: Store, key: str, expected: Version | None, *, winners: int) -> Version:
    """Have several writers replace the same version at once, and return the version left."""

    async def write(content: bytes) -> Version | None:
        with suppress(Conflict):
            if expected is None:
                return await store.put_if_absent(key, content)
            return await store.compare_and_swap(key, expected, content)
        return None

    writes = [partial(write, secrets.token_bytes(16)) for _ in range(RACERS)]
    won = [version for version in await gather(writes) if version]
    stored = await store.get(key)
    if len(won) != winners:
        fault = f"{len(won)} of {RACERS} rival writes succeeded, where {winners} should"
    elif stored is None or won not in ([], [stored.version]):
        fault = "a read did not give the write that had just succeeded"
    else:
        return stored.version
    raise HostError(
        f"the store does not enforce conditional writes: {fault}. Two nodes could own one sandbox; "
        "use Amazon S3, MinIO, or a file system whose locks work"
    )
