"""The VMMs of sandboxes that have just paused, kept so that a prompt resume only continues one.

Each equals a restore of its pause's snapshot, so closing it loses nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import trio

from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.vm_resources import VmResources

MAX_STOPPED = 1024
CHECK_INTERVAL = 0.5


class _Stopped(NamedTuple):
    resources: VmResources
    sandbox_id: str
    deadline: float


class StoppedVmms:
    def __init__(self, keep_for: float, has_spare_memory: Callable[[], bool]) -> None:
        self._keep_for = keep_for
        self._has_spare_memory = has_spare_memory
        self._by_snapshot: dict[str, _Stopped] = {}  # Oldest first.
        self._added = trio.Event()
        self._nursery: trio.Nursery

    def __len__(self) -> int:
        return len(self._by_snapshot)

    def __contains__(self, snapshot: Snapshot) -> bool:
        return snapshot.id in self._by_snapshot

    @property
    def has_room(self) -> bool:
        return bool(self._keep_for) and len(self) < MAX_STOPPED and self._has_spare_memory()

    def add(self, resources: VmResources, snapshot: Snapshot, sandbox_id: str) -> None:
        """Take over resources whose guest has not run since it was captured as `snapshot`."""
        resources.set_origin(snapshot)
        deadline = trio.current_time() + self._keep_for
        self._by_snapshot[snapshot.id] = _Stopped(resources, sandbox_id, deadline)
        self._added.set()

    def take(self, snapshot: Snapshot, sandbox_id: str | None) -> VmResources | None:
        """Give a sandbox its own back, if it restores exactly that snapshot."""
        stopped = self._by_snapshot.get(snapshot.id)
        if stopped is None or stopped.sandbox_id != sandbox_id:
            return None
        if stopped.resources.origin is snapshot and stopped.resources.is_intact:
            return self._by_snapshot.pop(snapshot.id).resources
        self.drop(snapshot.id)
        return None

    def drop(self, snapshot_id: str) -> None:
        if stopped := self._by_snapshot.pop(snapshot_id, None):
            stopped.resources.abort()
            self._nursery.start_soon(stopped.resources.aclose)

    def drop_all(self) -> None:
        for snapshot_id in list(self._by_snapshot):
            self.drop(snapshot_id)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Close each when its time is up, and all as soon as memory is short."""
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            try:
                while True:
                    if not self:
                        self._added = trio.Event()
                        await self._added.wait()
                    await trio.sleep(CHECK_INTERVAL)
                    self._drop_unwanted()
            finally:
                self.drop_all()

    def _drop_unwanted(self) -> None:
        now = trio.current_time()
        for snapshot_id, stopped in list(self._by_snapshot.items()):
            if stopped.deadline <= now or not stopped.resources.is_intact:
                self.drop(snapshot_id)
        if self and not self._has_spare_memory():
            self.drop_all()
