"""Checks that the store's snapshots were not made on a newer Linux than this host's."""

import logging
import platform
from contextlib import suppress
from functools import partial

from aenv.cli.doctor.limits import kernel_series
from aenv.cli.doctor.store import may_hold
from aenv.config import Config
from aenv.errors import Damaged, NewerFormat
from aenv.storage.records import Manifest
from aenv.storage.stores.locations import open_store
from aenv.storage.table import MAX_CONCURRENT_READS, Table
from aenv.tasks import gather

# Ids are random, so the first are a fair sample.
MAX_SAMPLED = 1000

log = logging.getLogger(__name__)


async def check(config: Config) -> str:
    location = config.store_location
    if not await may_hold(location, Manifest.folder):
        return "the store has none yet"
    store = open_store(location)
    names = await store.list(Manifest.folder)
    reads = (partial(_host_kernel, Table(store, Manifest), name) for name in names[:MAX_SAMPLED])
    kernels = await gather(reads, limit=MAX_CONCURRENT_READS)
    own = platform.release()
    if newer := [each for each in kernels if kernel_series(each) > kernel_series(own)]:
        log.warning(
            "%d were made on a newer Linux than this host's %s, and Firecracker may not restore "
            "them here; boot %s or later, or drop their memory with `aenv resume --reboot`",
            *(len(newer), own, max(newer, key=kernel_series)),
        )
    return f"looked at the host kernels of {len(kernels)} of {len(names)} snapshots"


async def _host_kernel(manifests: Table[Manifest], name: str) -> str:
    """Return the kernel whose KVM made a snapshot, or "" if there was none or it is unknown."""
    with suppress(Damaged, NewerFormat):  # `aenv verify` names those.
        row = await manifests.get(name)
        memory = row.record.memory if row and row.record.fate == "live" else None
        if memory and memory.platform.vmm == "firecracker":
            return memory.host_kernel or ""
    return ""
