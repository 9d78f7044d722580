"""The index of a node's sandboxes, and its memory of those that ended."""

import zlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import msgpack
from sortedcontainers import SortedList

from aenv.cluster.ownership import now
from aenv.sandbox.event_log import LogEntry
from aenv.sandbox.sandbox import Sandbox
from aenv.storage.records import SandboxRecord

ENDINGS_KEPT_FOR = 3600.0
MAX_ENDINGS = 10_000
LOG_ENTRIES_OF_AN_ENDING = 20

Position = tuple[float, str]  # A place in a list: a time, and an id.


class Ending(NamedTuple):
    """Packed, because as objects it takes seven times the room, and is seldom asked for."""

    packed: bytes
    stored: bool

    @classmethod
    def of(cls, record: SandboxRecord, log: list[LogEntry], stored: bool) -> "Ending":
        fields = record.model_dump(exclude_defaults=True, exclude={"settings"})
        fields["settings"] = {"template_id": record.settings.template_id}  # Without its bulk.
        return cls(zlib.compress(msgpack.packb([fields, log], unicode_errors="replace")), stored)

    @property
    def record(self) -> SandboxRecord:
        return SandboxRecord.model_validate(msgpack.unpackb(zlib.decompress(self.packed))[0])

    @property
    def log(self) -> list[LogEntry]:
        return [LogEntry(*entry) for entry in msgpack.unpackb(zlib.decompress(self.packed))[1]]


class SandboxRegistry:
    def __init__(self) -> None:
        self.sandboxes: dict[str, Sandbox] = {}
        self.endings: OrderedDict[str, Ending] = OrderedDict()
        # Whatever has a machine, or is about to. That is what the node's limit counts.
        self.admitted: set[str] = set()
        self.starting: set[str] = set()  # Those of them that have yet to take their memory.
        # Paused, while the store may say otherwise.
        self.unrecorded: dict[str, Sandbox] = {}
        self._positions: dict[str, Position] = {}
        self._by_start: SortedList[Position] = SortedList()

    def note_change(self, sandbox: Sandbox) -> None:
        record = sandbox.record
        if self.sandboxes.get(record.id) is not sandbox:
            return
        self.starting.discard(record.id)
        if record.state == "ended":
            self.drop(record.id)
            if not sandbox.is_elsewhere:
                entries = list(sandbox.events.entries)[-LOG_ENTRIES_OF_AN_ENDING:]
                self.remember(record, entries, stored=sandbox.claim.may_be_stored)
            return
        if record.state == "paused":
            self.admitted.discard(record.id)
        if sandbox.is_unrecorded:
            self.unrecorded[record.id] = sandbox
        else:
            self.unrecorded.pop(record.id, None)
        if self._positions.get(record.id) != (position := (record.started_at, record.id)):
            self._unlist(record.id)
            self._positions[record.id] = position
            self._by_start.add(position)

    def drop(self, sandbox_id: str) -> None:
        self.sandboxes.pop(sandbox_id, None)
        self.unrecorded.pop(sandbox_id, None)
        self.admitted.discard(sandbox_id)
        self.starting.discard(sandbox_id)
        self._unlist(sandbox_id)

    def remember(self, record: SandboxRecord, log: list[LogEntry], *, stored: bool) -> None:
        self.endings[record.id] = Ending.of(record, log, stored)

    def overdue_ending(self) -> Ending | None:
        """The oldest, if it is time to forget it."""
        oldest = next(iter(self.endings.values()), None)
        is_old = oldest and oldest.record.end_at < now() - ENDINGS_KEPT_FOR
        return oldest if is_old or len(self.endings) > MAX_ENDINGS else None

    def listed(
        self, *, newest_first: bool = True, after: Position | None = None
    ) -> Iterator[Sandbox]:
        """Running and paused sandboxes. Do not `await` in the middle."""
        low, high = (None, after) if newest_first else (after, None)
        positions = self._by_start.irange(low, high, (False, False), reverse=newest_first)
        return (self.sandboxes[sandbox_id] for _, sandbox_id in positions)

    def running(self) -> list[Sandbox]:
        ready = (self.sandboxes[each] for each in self.admitted if each in self._positions)
        return [sandbox for sandbox in ready if sandbox.record.state == "running"]

    def at_stake(self) -> list[Sandbox]:
        """Those that would be lost with the node."""
        return sorted([*self.running(), *self.unrecorded.values()], key=lambda each: each.id)

    def reachable(self) -> Iterator[Sandbox]:
        """Those that traffic can get to: the running ones, then those that it would wake."""
        yield from self.running()
        for sandbox in self.sandboxes.values():
            if sandbox.record.state == "paused" and sandbox.record.settings.auto_resume:
                yield sandbox

    def _unlist(self, sandbox_id: str) -> None:
        if position := self._positions.pop(sandbox_id, None):
            self._by_start.remove(position)
