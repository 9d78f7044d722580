"""A few numbers for each process of a node, in memory that they all share.

Each writes only its own, so there is no lock that a frozen process could hold. One that claims room
writes first and reads second, so of two that race at least one sees the other.
"""

import os
import struct
from typing import NamedTuple

from aenv.sandbox.admission import Demand
from aenv.sandbox.memory_pressure import Claims


class Entry(NamedTuple):
    is_ready: int = 0
    holding: int = 0
    starting: int = 0
    queued: int = 0
    changed_memory: int = 0
    asleep: int = 0
    capturing: int = 0

    @property
    def load(self) -> int:
        return self.holding + self.queued


_ENTRY, _NUMBER = struct.Struct(f"={len(Entry._fields)}q"), struct.Struct("=Q")


class Board:
    def __init__(self, descriptor: int, index: int, processes: int) -> None:
        self.descriptor = descriptor
        self._index = index
        self._size = processes * _ENTRY.size
        self._own = Entry()

    @classmethod
    def create(cls, processes: int) -> "Board":
        os.ftruncate(descriptor := os.memfd_create("board"), processes * _ENTRY.size + _NUMBER.size)
        return cls(descriptor, 0, processes)

    def read(self) -> list[Entry]:
        content = os.pread(self.descriptor, self._size, 0)
        return list(map(Entry._make, _ENTRY.iter_unpack(content)))

    def is_ready(self, index: int) -> bool:
        return any(os.pread(self.descriptor, _NUMBER.size, index * _ENTRY.size))

    def set_ready(self, index: int) -> None:
        """Only the main process writes this, the first field of each entry."""
        os.pwrite(self.descriptor, _NUMBER.pack(1), index * _ENTRY.size)

    def clear(self, index: int) -> None:
        """Give up what a process held, once it has ended."""
        os.pwrite(self.descriptor, _ENTRY.pack(*Entry()), index * _ENTRY.size)

    def publish(self, own: Demand) -> None:
        self._write(self._own._replace(**own._asdict()))

    def others(self) -> Demand:
        total = Entry._make(map(sum, zip(*self.read(), strict=True)))
        own = self._own
        return Demand(
            total.holding - own.holding, total.starting - own.starting, total.queued - own.queued
        )

    def total_changed_memory(self, own: int) -> int:
        self._write(self._own._replace(changed_memory=own))
        return sum(entry.changed_memory for entry in self.read())

    def total_claims(self, own: Claims) -> Claims:
        self._write(self._own._replace(**own._asdict()))
        entries = self.read()
        return Claims(sum(x.asleep for x in entries), sum(x.capturing for x in entries))

    def next_turn(self) -> int:
        """Count up, for all processes together. Two may get one number, which does no harm."""
        (turn,) = _NUMBER.unpack(os.pread(self.descriptor, _NUMBER.size, self._size))
        os.pwrite(self.descriptor, _NUMBER.pack(turn + 1), self._size)
        return int(turn)

    def _write(self, own: Entry) -> None:
        if own != self._own:
            self._own = own
            offset = self._index * _ENTRY.size + _NUMBER.size
            os.pwrite(self.descriptor, _ENTRY.pack(*own)[_NUMBER.size :], offset)
