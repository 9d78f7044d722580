"""Checks that the home's file system has room for sandboxes, above its reserve."""

import logging
from pathlib import Path

import trio

from aenv.config import GIB, MIB, Config
from aenv.errors import HostError
from aenv.storage.layers.disk_budget import Capacity, DiskBudget, Usage, is_on_disk_of
from aenv.storage.layers.frame_cache import cached_files

ADVISED_SPARE = 4 * GIB

log = logging.getLogger(__name__)


async def check(config: Config) -> str:
    budget = await trio.to_thread.run_sync(_measure, config)
    if budget.error:
        raise HostError(f"{config.home} takes no writes: {budget.error}; see `dmesg`")
    if shortage := budget.shortage():
        raise HostError(
            f"{shortage}\nfree some of {config.home}, or set `home` to a larger disk; "
            "until then, starts get 429"
        )
    if budget.spare < ADVISED_SPARE:
        copies = 2 if is_on_disk_of(config.home, config.store_location) else 1
        writable = (budget.spare - budget.capacity.margin) // copies
        log.warning(
            "guests stall once they have written about %d MiB in all; free some of %s, "
            "or set `home` to a larger disk",
            writable // MIB,
            config.home,
        )
    return f"{budget.spare // MIB} MiB is spare, above a reserve of {budget.reserve // MIB} MiB"


def _measure(config: Config) -> DiskBudget:
    capacity = Capacity.of(next(filter(Path.exists, [config.home, *config.home.parents])))
    sizes = [status.st_size for status, _ in cached_files(config.home / "cache")]
    reserve = capacity.reserve(config.disk_reserve)
    return DiskBudget(capacity, Usage(cache_bytes=sum(sizes), cache_files=len(sizes)), reserve)
