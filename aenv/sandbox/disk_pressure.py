"""Says whether the host has disk space for more work."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Literal

import trio

from aenv.config import MIB, Config
from aenv.errors import Busy
from aenv.sandbox.block_server import Blocks
from aenv.storage.layers.disk_budget import Capacity, DiskBudget, is_on_disk_of
from aenv.vm.isolation.child_processes import RUN_FOLDER

SAMPLE_INTERVAL = 2.0
MAX_MEASURED = 64  # Machines at each sample, so that its cost does not grow with their number.

State = Literal["ok", "low", "failing"]

log = logging.getLogger(__name__)


class DiskPressure:
    def __init__(self, config: Config, blocks: Blocks) -> None:
        # For each machine, a function that measures the memory that its guest has changed,
        # and its last result.
        self.machines: dict[Callable[[], int], int] = {}
        # Takes this process's guests' changed memory, and returns that of all the node's.
        self.total_changed_memory: Callable[[int], int] = lambda own: own
        self._config = config
        self._blocks = blocks
        self._holds_store = is_on_disk_of(config.home, config.store_location)
        self._promised = 0  # To page files that are being written.
        self._guest_memory = 0  # How much of it a capture of all guests would have to store.

    @property
    def budget(self) -> DiskBudget:
        capacity, client = Capacity.of(self._config.home), self._blocks.latest_client
        return DiskBudget(capacity, client.disk_usage, capacity.reserve(self._config.disk_reserve))

    @property
    def stalled_disks(self) -> int:
        return len(self._blocks.latest_client.stalled)

    @property
    def state(self) -> State:
        return "failing" if self.budget.error else "low" if self.shortage() else "ok"

    def shortage(self) -> str | None:
        """Say why one more machine cannot start. By default that needs room for guests' memory."""
        budget = self.budget
        reserve = budget.capacity.reserve(self._config.disk_reserve, self._guest_memory)
        return budget.shortage(reserve - budget.reserve) or self._stall() or tmpfs_shortage()

    def _stall(self) -> str | None:
        """The block server measures at other moments than the node, and a stall outranks that."""
        if not self.stalled_disks:
            return None
        return "the node is short of disk space, and guests are waiting for room (disk_reserve)"

    def require_room_for_upload(self, size: int, received: int = 0) -> None:
        """An upload is spooled in the home, and then copied to the store."""
        if shortage := self.budget.shortage(size - received + size * self._holds_store):
            raise Busy(shortage)

    def require_room_for_snapshot(self, memory: int) -> None:
        """Keep the reserve for pauses and stops. Guests' writes have their claim already."""
        if self._holds_store and (missing := memory - self.budget.spare) > 0:
            raise Busy(
                f"the node is short of disk space: a snapshot or a fork may take "
                f"{-(-missing // MIB)} MiB of what it keeps for pauses (disk_reserve)"
            )

    @contextmanager
    def room_for_sleep(self, size: int) -> Iterator[Path]:
        """Yield the folder for a page file, if that leaves room for guests' writes and starts."""
        budget = self.budget
        if shortage := budget.shortage(self._promised + size + budget.capacity.margin):
            raise Busy(shortage)
        self._promised += size
        try:
            yield self._config.home / "scratch"
        finally:
            self._promised -= size

    async def run(self, is_logged: bool = True) -> None:
        """Measure the memory that guests have changed, and log changes of state."""
        logged: State = "ok"
        while True:
            await trio.sleep(SAMPLE_INTERVAL)
            if self._config.disk_reserve is None:
                self._guest_memory = self.total_changed_memory(self._measure_guest_memory())
            if is_logged and (state := self.state) != logged:
                logged = state
                if shortage := self.shortage():
                    log.warning("starts are refused, because %s", shortage)
                else:
                    log.info("the node's disk has room again")

    def _measure_guest_memory(self) -> int:
        """Measure the machines that were measured longest ago, and add up the latest of each."""
        for measure in list(islice(self.machines, MAX_MEASURED)):
            del self.machines[measure]
            self.machines[measure] = measure()
        return sum(self.machines.values())


def tmpfs_shortage() -> str | None:
    """Say what the tmpfs for captures lacks. At its usual size, RAM runs short first."""
    tmpfs = Capacity.of(RUN_FOLDER)
    if tmpfs.free < tmpfs.margin or tmpfs.free_inodes < tmpfs.inode_reserve:
        return (
            f"the node's tmpfs for captures is nearly full: "
            f"{tmpfs.free // MIB} MiB and {tmpfs.free_inodes} inodes are free"
        )
    return None
