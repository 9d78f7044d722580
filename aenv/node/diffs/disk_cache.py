"""Keeps the whole disks of snapshots, and their indexes, for the diffs that follow."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, field

import trio

from aenv.config import MIB
from aenv.storage.blocks.client import StackFile
from aenv.storage.pins import Pinnable, Pins

MAX_DISKS = 128
MAX_INDEX_SIZE = 512 * MIB  # Of all together.
KEEP_FOR = 600.0  # From the last use. Until then, no collection deletes a disk's layers.


class Segment(Pinnable):
    """A part of one or more indexes, as a file in memory."""

    descriptor: int

    def acquire(self, exits: ExitStack) -> None:
        self.descriptor = os.memfd_create("index")
        exits.callback(os.close, self.descriptor)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size


@dataclass(eq=False)
class WholeDisk(Pinnable):
    """A snapshot's root disk, with all that its guest had yet to write."""

    team: str
    stack: StackFile
    index: tuple[Segment, ...] = ()  # Empty until it is first compared with.
    used_at: float = 0
    _pins: Pins = field(default_factory=Pins)

    def acquire(self, exits: ExitStack) -> None:
        exits.enter_context(self._pins).add(self.stack)

    def set_index(self, *segments: Segment) -> None:
        self.index = tuple(map(self._pins.add, segments))


class DiskCache:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._kept: dict[str, tuple[WholeDisk, Pins]] = {}  # By snapshot, the longest unused first.
        self._is_expiring = False

    def get(self, snapshot_id: str, pins: Pins) -> WholeDisk | None:
        if (kept := self._kept.get(snapshot_id)) is None or not _is_open(kept[0]):
            return None
        return self.put(snapshot_id, pins.add(kept[0]))

    def put(self, snapshot_id: str, disk: WholeDisk) -> WholeDisk:
        pins, disk.used_at = Pins(disk), trio.current_time()
        if snapshot_id in self._kept:
            self._drop(snapshot_id)
        self._kept[snapshot_id] = disk, pins
        self._trim()
        if not self._is_expiring:
            self._is_expiring = True
            self._nursery.start_soon(self._expire)
        return disk

    def indexed(self, team: str) -> list[WholeDisk]:
        disks = (disk for disk, _ in self._kept.values())
        return [x for x in disks if x.index and x.team == team and _is_open(x)]

    def _trim(self) -> None:
        while len(self._kept) > MAX_DISKS or self._index_size() > MAX_INDEX_SIZE:
            self._drop(next(iter(self._kept)))

    def _index_size(self) -> int:
        return sum(x.size for x in {x for disk, _ in self._kept.values() for x in disk.index})

    def _drop(self, snapshot_id: str) -> None:
        self._kept.pop(snapshot_id)[1].close()

    async def _expire(self) -> None:
        while self._kept:
            snapshot_id, (oldest, _) = next(iter(self._kept.items()))
            if (deadline := oldest.used_at + KEEP_FOR) > trio.current_time():
                await trio.sleep_until(deadline)
            else:
                self._drop(snapshot_id)
        self._is_expiring = False


def _is_open(disk: WholeDisk) -> bool:
    return not disk.stack.client.ended.is_set()
