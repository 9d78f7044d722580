"""VMM processes that are started before a sandbox needs them.

Firecracker starts blank, so its spares serve any start. QEMU takes its files at launch, so its
spares are loaded from the snapshots of the latest creates.
"""

import logging
from collections import Counter
from collections.abc import Callable

import trio

from aenv.errors import AenvError
from aenv.sandbox.metrics import Timing
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.snapshot_store import KEEP_FOR
from aenv.sandbox.vm_resources import VmResources
from aenv.storage.pins import Pins
from aenv.vm.network.slots import REFILL_DELAY

REFILL_INTERVAL = 10.0
SPARE_START_TIMEOUT = 60.0

log = logging.getLogger(__name__)


class WarmPool:
    def __init__(
        self,
        size: int,
        new: Callable[[], VmResources],
        has_room: Callable[[], bool],
        *,
        blank: bool,
        may_grow: Callable[[], bool] = lambda: True,
    ) -> None:
        self._size = size
        self._new = new
        self._has_room = has_room
        self._may_grow = may_grow
        self._are_blank = blank
        self._ready: list[VmResources] = []
        self._creates: list[tuple[Snapshot, float]] = []
        self._pins = Pins()
        self._changed = trio.Event()

    def __len__(self) -> int:
        return len(self._ready)

    def take(self, snapshot: Snapshot) -> VmResources:
        """Return a spare that suits the snapshot, or else new resources. The caller closes it."""
        for resources in self._ready:
            if resources.origin in (None, snapshot) and resources.is_intact:
                self._ready.remove(resources)
                self._changed.set()
                return resources
        return self._new()

    def record_create(self, snapshot: Snapshot) -> None:
        if snapshot.memory and not self._are_blank:
            self._set_creates([*self._creates, (snapshot, trio.current_time())])
            self._changed.set()

    def forget(self, snapshot_id: str) -> None:
        """Drop a snapshot's spares, which would keep it pinned."""
        if any(snapshot.id == snapshot_id for snapshot, _ in self._creates):
            self._set_creates([each for each in self._creates if each[0].id != snapshot_id])
            self._changed.set()

    def shrink(self) -> None:
        """Close the spares now if there is no room for them."""
        if self._ready:
            self._changed.set()

    async def refill_forever(self) -> None:
        try:
            while True:
                self._changed = trio.Event()
                try:
                    await self._close_unwanted()
                    await self._fill()
                # Python raises RuntimeError when it may start no more threads.
                except (AenvError, OSError, RuntimeError, trio.TooSlowError) as error:
                    log.warning("cannot start a spare VMM: %r", error)
                with trio.move_on_after(REFILL_INTERVAL):
                    await self._changed.wait()
                await trio.sleep(REFILL_DELAY)
        finally:
            self._set_creates([])
            while self._ready:
                await self._ready.pop().aclose()

    def _set_creates(self, creates: list[tuple[Snapshot, float]]) -> None:
        self._creates = creates[-self._size - 1 :]
        self._pins.replace(*(snapshot for snapshot, _ in self._creates))

    def _wanted(self) -> Counter[Snapshot | None]:
        if not self._has_room():
            return Counter()
        if self._are_blank:
            return Counter({None: self._size})
        oldest = trio.current_time() - KEEP_FOR
        self._set_creates([x for x in self._creates if x[1] >= oldest and not x[0].lost.is_set()])
        asked = Counter[Snapshot | None](snapshot for snapshot, _ in self._creates)
        return asked - Counter(set(asked))  # One create says nothing of a second.

    async def _close_unwanted(self) -> None:
        wanted, unwanted = self._wanted(), []
        for resources in list(self._ready):
            if resources.is_intact and wanted[resources.origin]:
                wanted[resources.origin] -= 1
            else:
                self._ready.remove(resources)
                unwanted.append(resources)
        for resources in unwanted:
            await resources.aclose()

    async def _fill(self) -> None:
        while (
            len(self._ready) < self._size
            and self._may_grow()
            and (missing := self._wanted() - Counter(resources.origin for resources in self._ready))
        ):
            snapshot, resources = next(iter(missing)), self._new()
            try:
                with trio.fail_after(SPARE_START_TIMEOUT):
                    await (
                        resources.load(snapshot, Timing()) if snapshot else resources.start_blank()
                    )
            except BaseException:
                await resources.aclose()
                raise
            self._ready.append(resources)
