"""Checks that this node can use the store and its secrets. It makes no store where none is."""

from pathlib import Path

import trio

from aenv.cli.doctor.scratch import scratch_folder
from aenv.config import Config
from aenv.storage.encryption import Encryption
from aenv.storage.records import KeyCheck
from aenv.storage.stores.conditional_writes import require_conditional_writes
from aenv.storage.stores.locations import open_store


async def may_hold(location: str, folder: str) -> bool:
    """Ask this before opening a store, since opening a directory would make a store of it."""
    return "://" in location or await trio.Path(location, folder).exists()


async def check(config: Config) -> str:
    """Check the store as a node does at its start."""
    location = config.store_location
    if "://" in location:
        await require_conditional_writes(open_store(location))
    else:
        with scratch_folder(Path(location), "store") as folder:
            await require_conditional_writes(open_store(str(folder)))
    return f"{location} answers, and enforces conditional writes"


async def check_secrets(config: Config) -> str:
    """Check that this node could use the store's secrets."""
    location = config.store_location
    may_have_any = await may_hold(location, KeyCheck.folder)
    if may_have_any and await Encryption(config, open_store(location)).check():
        return "the node has the key that the store's secrets are encrypted with"
    return "the store has none yet"
