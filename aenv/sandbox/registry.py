"""The sandboxes that a node has in memory, including those that ended in the last hour."""

import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgpack
from sortedcontainers import SortedList

from aenv.config import KIB
from aenv.sandbox.event_log import LogEntry
from aenv.sandbox.labels import shortest
from aenv.sandbox.sandbox import Sandbox
from aenv.sandbox.selection import Position, Selection, Traits
from aenv.sandbox.state import now
from aenv.sandbox.usage import NOTHING, TeamUsage, Usage
from aenv.storage.records import SandboxRecord

ENDED_KEPT_FOR = 3600.0
MAX_ENDED = 10_000
MAX_ENDED_LOG_ENTRIES = 20
MAX_ENDED_LABELS_SIZE = 4 * KIB


class EndedSandbox(NamedTuple):
    """The record and log of an ended sandbox. Compressed, they take a seventh of the memory."""

    packed: bytes
    stored: bool
    started_at: float
    traits: Traits

    @classmethod
    def of(cls, record: SandboxRecord, log: list[LogEntry], stored: bool) -> "EndedSandbox":
        content = msgpack.packb([record.summary(), log], unicode_errors="replace")
        settings = record.settings
        labels = shortest(settings.metadata, MAX_ENDED_LABELS_SIZE)
        traits = Traits(settings.team, settings.template_id, settings.alias, labels)
        return cls(zlib.compress(content), stored, record.started_at, traits)

    @property
    def record(self) -> SandboxRecord:
        summary = msgpack.unpackb(zlib.decompress(self.packed))[0]
        return SandboxRecord.model_validate(summary | {"settings": self.traits._asdict()})

    @property
    def log(self) -> list[LogEntry]:
        return [LogEntry(*entry) for entry in msgpack.unpackb(zlib.decompress(self.packed))[1]]


class SandboxRegistry:
    def __init__(self) -> None:
        self.sandboxes: dict[str, Sandbox] = {}
        self.ended: OrderedDict[str, EndedSandbox] = OrderedDict()
        # Whatever has a machine, or is about to. That is what the node's limit counts.
        self.admitted: set[str] = set()
        self.starting: set[str] = set()  # Those of them that have yet to take their memory.
        self.restoring: set[str] = set()  # Those of them that use one of the host's turns.
        self.on_release: Callable[[], None] = lambda: None  # Called when room may have been freed.
        # Paused, while the store may say otherwise.
        self.unrecorded: dict[str, Sandbox] = {}
        self.suspended: dict[str, Sandbox] = {}
        self.on_suspended: Callable[[], None] = lambda: None
        self.usage = TeamUsage()
        self._positions: dict[str, Position] = {}
        self._by_start: SortedList[Position] = SortedList()

    def __contains__(self, sandbox_id: str) -> bool:
        return sandbox_id in self.sandboxes or sandbox_id in self.ended

    def update(self, sandbox: Sandbox) -> None:
        """Bring the indexes up to date after a change of the sandbox."""
        record = sandbox.record
        if self.sandboxes.get(record.id) is not sandbox:
            return
        self.starting.discard(record.id)
        self.restoring.discard(record.id)
        if record.state == "ended":
            self.remove(record.id)
            if not sandbox.state.lost:
                entries = list(sandbox.events.entries)[-MAX_ENDED_LOG_ENTRIES:]
                self.add_ended(record, entries, stored=sandbox.state.claim.may_be_stored)
            return
        if record.state == "paused":
            self.admitted.discard(record.id)
        running = Usage.of_sandbox(record.cpus, record.memory)
        is_running = record.visible_state == "running"
        self.usage.set_running(record.id, record.settings.team, running if is_running else NOTHING)
        _index(self.unrecorded, sandbox, sandbox.commits.is_unrecorded)
        _index(self.suspended, sandbox, record.is_suspended)
        if record.is_suspended:
            self.on_suspended()
        if self._positions.get(record.id) != (position := (record.started_at, record.id)):
            self._unlist(record.id)
            self._positions[record.id] = position
            self._by_start.add(position)
        self.on_release()

    def end_turn(self, sandbox_id: str) -> None:
        """Let another machine start, while this one waits for something other than the host."""
        self.restoring.discard(sandbox_id)
        self.on_release()

    def remove(self, sandbox_id: str) -> None:
        self.sandboxes.pop(sandbox_id, None)
        self.unrecorded.pop(sandbox_id, None)
        self.suspended.pop(sandbox_id, None)
        self.admitted.discard(sandbox_id)
        self.starting.discard(sandbox_id)
        self.restoring.discard(sandbox_id)
        self.usage.stop(sandbox_id)
        self._unlist(sandbox_id)
        self.on_release()

    def add_ended(self, record: SandboxRecord, log: list[LogEntry], *, stored: bool) -> None:
        self.ended[record.id] = EndedSandbox.of(record, log, stored)

    def expired_ended(self) -> EndedSandbox | None:
        """Return the oldest ended sandbox, if it is time to forget it."""
        oldest = next(iter(self.ended.values()), None)
        is_old = oldest and oldest.record.end_at < now() - ENDED_KEPT_FOR
        return oldest if is_old or len(self.ended) > MAX_ENDED else None

    def select_ended(self, selection: Selection, most: int | None) -> list[SandboxRecord]:
        positions = (
            (each.started_at, sandbox_id)
            for sandbox_id, each in self.ended.items()
            if selection.matches_start(each.started_at, each.traits)
        )
        return [self.ended[name].record for _, name in selection.first(positions, most)]

    def listed(
        self, *, newest_first: bool = True, after: Position | None = None
    ) -> Iterator[Sandbox]:
        """Iterate over running and paused sandboxes. Do not `await` in the middle."""
        low, high = (None, after) if newest_first else (after, None)
        positions = self._by_start.irange(low, high, (False, False), reverse=newest_first)
        return (self.sandboxes[sandbox_id] for _, sandbox_id in positions)

    def running(self) -> list[Sandbox]:
        ready = (self.sandboxes[each] for each in self.admitted if each in self._positions)
        return [sandbox for sandbox in ready if sandbox.record.state == "running"]

    def active(self) -> list[Sandbox]:
        """List running sandboxes, then starting ones, which may be waiting for an upload."""
        names = sorted(self.admitted, key=lambda name: (name in self.starting, name))
        return list(filter(None, map(self.sandboxes.get, names)))

    def not_durable(self) -> list[Sandbox]:
        """List the sandboxes that would be lost with the node."""
        return sorted([*self.running(), *self.unrecorded.values()], key=lambda each: each.id)

    def _unlist(self, sandbox_id: str) -> None:
        if position := self._positions.pop(sandbox_id, None):
            self._by_start.remove(position)


def _index(index: dict[str, Sandbox], sandbox: Sandbox, belongs: bool) -> None:
    if belongs:
        index[sandbox.id] = sandbox
    else:
        index.pop(sandbox.id, None)
