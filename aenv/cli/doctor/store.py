"""Checks the store as a node does at its start."""

from pathlib import Path

from aenv.cli.doctor.scratch import scratch_folder
from aenv.config import Config
from aenv.storage.stores.conditional_writes import require_conditional_writes
from aenv.storage.stores.locations import open_store


async def check(config: Config) -> str:
    location = config.store_location
    if "://" in location:
        await require_conditional_writes(open_store(location))
    else:
        with scratch_folder(Path(location), "store") as folder:
            await require_conditional_writes(open_store(str(folder)))
    return f"{location} answers, and enforces conditional writes"
