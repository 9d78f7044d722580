"""A sandbox's diff and history, as typed values."""

import base64
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeVar, overload

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

T = TypeVar("T")


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=to_camel, validate_by_name=True)


class Change(_Value):
    """One path that was added, modified or deleted."""

    path: str
    kind: Literal["added", "modified", "deleted"]
    type: Literal["file", "directory", "symlink", "fifo", "socket", "device"]
    size: int | None = None
    mode: int | None = None
    uid: int | None = None
    gid: int | None = None
    target: str | None = None
    """Where a symlink leads."""
    fields: tuple[str, ...] = ()
    """What was modified: `content`, `type`, `mode`, `owner`, `target` or `xattrs`."""
    path_base64: str | None = Field(None, repr=False)

    @property
    def raw_path(self) -> bytes:
        """The path's exact bytes, which `path` cannot give if they are not UTF-8."""
        return base64.b64decode(self.path_base64) if self.path_base64 else self.path.encode()

    def __str__(self) -> str:
        return f"{self.kind} {self.path if self.path.isprintable() else ascii(self.path)}"


class Output(_Value):
    """The start and the end of what a command wrote to one stream."""

    head: str
    tail: str
    size: int = Field(alias="bytes")
    omitted_bytes: int

    @property
    def truncated(self) -> bool:
        return self.omitted_bytes > 0

    def __str__(self) -> str:
        gap = f"\n[{self.omitted_bytes:,} bytes omitted]\n" if self.truncated else ""
        return self.head + gap + self.tail


class HistoryEntry(_Value):
    """A command, a change to a file through the API, or a lifecycle event."""

    index: int
    type: Literal["command", "file", "event"]
    time: datetime
    sandbox_id: str = Field(alias="sandboxID")
    """For an inherited entry, that of the ancestor."""
    user: str | None = None

    command: str = ""
    omitted_command_bytes: int = 0
    exit_code: int | None = None
    outcome: str | None = None
    cwd: str | None = None
    pid: int | None = None
    terminal: bool = False
    duration_ms: float | None = None
    stdout: Output | None = None
    stderr: Output | None = None
    saw_all_output: bool = False
    """False while it runs, and if it ran on after its client had left."""

    action: str | None = None
    path: str | None = None
    destination: str | None = None
    size: int | None = Field(None, alias="bytes")

    event: str | None = None
    snapshot_id: str | None = Field(None, alias="snapshotID")
    end_reason: str | None = None
    detail: str | None = None


class _Items(Sequence[T]):
    """Lets a result be used as the sequence of its items."""

    @property
    @abstractmethod
    def _items(self) -> tuple[T, ...]: ...

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        return self._items[index]


@dataclass(frozen=True)
class Diff(_Items[Change]):
    """What changed on a sandbox's disk, sorted by path. It is false if nothing did."""

    changes: tuple[Change, ...]
    since: str
    """The id of the snapshot that it was compared with."""
    truncated: bool

    @property
    def _items(self) -> tuple[Change, ...]:
        return self.changes


@dataclass(frozen=True)
class History(_Items[HistoryEntry]):
    """What happened in a sandbox, oldest first."""

    entries: tuple[HistoryEntry, ...]
    truncated: bool
    dropped: int
    """How many old entries the node has cut."""
    enabled: bool

    @property
    def commands(self) -> tuple[HistoryEntry, ...]:
        return tuple(entry for entry in self.entries if entry.type == "command")

    @property
    def _items(self) -> tuple[HistoryEntry, ...]:
        return self.entries
