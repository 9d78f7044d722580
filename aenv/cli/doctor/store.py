"""Checks the store as a node does at its start."""

from pathlib import Path

from aenv.config import Config
from aenv.doctor.scratch import scratch_folder
from aenv.storage.locations import open_store
from aenv.storage.probe import require_conditional_writes


async def check(config: Config) -> str:
    location = config.store_location
    if "://" in location:
        await require_conditional_writes(open_store(location))
    else:
        with scratch_folder(Path(location), "store") as folder:
            await require_conditional_writes(open_store(str(folder)))
    return f"{location} answers, and enforces conditional writes"
