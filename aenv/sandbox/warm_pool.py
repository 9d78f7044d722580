"""VMM processes started ahead of need.

Firecracker starts blank, so its spares serve any start. QEMU takes its files at launch, so its
spares are loaded from the snapshots that the last creates asked for.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable

import trio

from aenv.errors import AenvError
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.snapshot_store import KEPT_FOR
from aenv.sandbox.timing import Timing
from aenv.sandbox.vm_resources import VmResources
from aenv.vm.network.slots import REFILL_DELAY

LOOK_EVERY = 10.0
MAKE_LIMIT = 60.0

log = logging.getLogger(__name__)


class WarmPool:
    def __init__(
        self,
        size: int,
        new: Callable[[], VmResources],
        has_room: Callable[[], bool],
        *,
        blank: bool,
    ) -> None:
        self._size = size
        self._new = new
        self._has_room = has_room
        self._are_blank = blank
        self._ready: list[VmResources] = []
        self._creates: deque[tuple[Snapshot, float]] = deque(maxlen=size + 1)
        self._changed = trio.Event()

    def __len__(self) -> int:
        return len(self._ready)

    def take(self, snapshot: Snapshot) -> VmResources:
        """As far along as there is one. It is the caller's to close."""
        for resources in self._ready:
            if resources.origin in (None, snapshot) and resources.is_intact:
                self._ready.remove(resources)
                self._changed.set()
                return resources
        return self._new()

    def note_create(self, snapshot: Snapshot) -> None:
        if snapshot.memory and not self._are_blank:
            self._creates.append((snapshot, trio.current_time()))
            self._changed.set()

    def forget(self, snapshot_id: str) -> None:
        """So that no spare keeps it pinned."""
        for create in [each for each in self._creates if each[0].id == snapshot_id]:
            self._creates.remove(create)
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
                with trio.move_on_after(LOOK_EVERY):
                    await self._changed.wait()
                await trio.sleep(REFILL_DELAY)
        finally:
            while self._ready:
                await self._ready.pop().aclose()

    def _wanted(self) -> Counter[Snapshot | None]:
        if not self._has_room():
            return Counter()
        if self._are_blank:
            return Counter({None: self._size})
        for snapshot, created_at in list(self._creates):
            if created_at < trio.current_time() - KEPT_FOR or snapshot.disk.client.ended.is_set():
                self._creates.remove((snapshot, created_at))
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
        while len(self._ready) < self._size and (
            missing := self._wanted() - Counter(resources.origin for resources in self._ready)
        ):
            snapshot, resources = next(iter(missing)), self._new()
            try:
                with trio.fail_after(MAKE_LIMIT):
                    await (
                        resources.load(snapshot, Timing()) if snapshot else resources.start_blank()
                    )
            except BaseException:
                await resources.aclose()
                raise
            self._ready.append(resources)
