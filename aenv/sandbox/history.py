"""A sandbox's history: its commands, the files written through the API, and its events. No I/O.

It is saved in each snapshot, so it follows forks, pauses, moves and rollbacks as the disk does.
docs/internals/storage.md gives the format.
"""

import time
from typing import Any, Literal

import msgpack
import zstandard

from aenv.config import KIB
from aenv.sandbox.command_record import CommandRecord
from aenv.storage.records import HistoryChunk, SavedHistory

MAX_ENTRIES = 10_000
# The oldest entries are dropped a chunk at a time.
CHUNK_SIZE, CHUNK_ENTRIES = 32 * KIB, 250
MAX_UNFINISHED = 256

Entry = dict[str, Any]
Event = Literal[
    "started", "forked", "captured", "paused", "suspended", "resumed", "rolled_back", "ended"
]
FileAction = Literal["write", "mkdir", "move", "remove"]


class History:
    """The history of one machine, which continues that of its snapshot."""

    def __init__(self, saved: SavedHistory, sandbox_id: str, max_size: int) -> None:
        self.followed: dict[int, CommandRecord] = {}  # By pid.
        self._sandbox_id = sandbox_id
        self._max_size = max_size
        self._saved = saved
        self._count = saved.count
        self._recent = bytearray(saved.recent)
        self._unfinished = {pid: (index, began) for pid, index, began in saved.unfinished}

    def add_event(self, event: Event, **details: str | None) -> None:
        self._add("event", event=event, **{k: v for k, v in details.items() if v is not None})

    def add_file(self, action: FileAction, path: str, user: str, **details: str | int) -> None:
        self._add("file", action=action, path=path, user=user, **details)

    def add_command(self, pid: int, record: CommandRecord, **details: object) -> None:
        """Record a command's start. `release` must follow."""
        record.index = self._add("command", pid=pid, **details)
        self.followed[pid] = record
        self._unfinished.pop(pid, None)
        self._unfinished[pid] = record.index, record.began

    def continue_command(self, pid: int) -> CommandRecord | None:
        """Return a record for the end of a command that an earlier machine began."""
        if pid in self.followed or pid not in self._unfinished:
            return None
        record = self.followed[pid] = CommandRecord.of_end(*self._unfinished[pid])
        return record

    def release(self, pid: int, record: CommandRecord) -> None:
        """Record what is known of a command, which has ended or is no longer followed."""
        if self.followed.get(pid) is record:
            del self.followed[pid]
            if record.has_ended:
                self._unfinished.pop(pid, None)
        while len(self._unfinished) > MAX_UNFINISHED + len(self.followed):
            del self._unfinished[next(iter(self._unfinished))]
        self._append(record.results())

    def save(self) -> SavedHistory:
        so_far = b"".join(_pack(record.results()) for record in self.followed.values())
        unfinished = tuple((pid, *start) for pid, start in self._unfinished.items())
        recent = bytes(self._recent) + so_far
        return self._saved.replace(count=self._count, recent=recent, unfinished=unfinished)

    def _add(self, kind: str, **details: object) -> int:
        index, self._count = self._count, self._count + 1
        head = {"index": index, "type": kind, "time": time.time(), "sandbox_id": self._sandbox_id}
        self._append(head | details)
        return index

    def _append(self, fields: Entry) -> None:
        self._recent += _pack(fields)
        chunks = self._saved.chunks
        start = chunks[-1].end if chunks else self._saved.dropped
        if len(self._recent) >= CHUNK_SIZE or self._count - start >= CHUNK_ENTRIES:
            self._seal_chunk()

    def _seal_chunk(self) -> None:
        content = zstandard.compress(self._recent, level=1)
        newest = HistoryChunk(end=self._count, size=len(self._recent), content=content)
        chunks, dropped = [*self._saved.chunks, newest], self._saved.dropped
        size = sum(chunk.size for chunk in chunks)
        while chunks and (size > self._max_size or self._count - dropped > MAX_ENTRIES):
            oldest = chunks.pop(0)
            size, dropped = size - oldest.size, oldest.end
        self._saved = self._saved.replace(chunks=tuple(chunks), dropped=dropped)
        self._recent.clear()


def read_entries(saved: SavedHistory, first: int = 0) -> list[Entry]:
    """Return the entries from index `first` on, oldest first."""
    unpacker, entries = msgpack.Unpacker(), dict[int, Entry]()
    chunks = (zstandard.decompress(chunk.content) for chunk in saved.chunks if chunk.end > first)
    for content in (*chunks, saved.recent):
        unpacker.feed(content)
        for fields in unpacker:
            if "type" in fields and fields["index"] >= first:
                entries[fields["index"]] = fields
            elif entry := entries.get(fields["index"]):
                entry |= fields
    return list(entries.values())


def _pack(fields: Entry) -> bytes:
    packed: bytes = msgpack.packb(fields, unicode_errors="backslashreplace")
    return packed
