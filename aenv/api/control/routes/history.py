"""The route that gives a sandbox's history."""

from typing import Literal, NotRequired, cast

from pydantic import Field
from typing_extensions import TypedDict

from aenv.api.control.access import READ
from aenv.api.control.operations import Query, Routes
from aenv.api.control.replies import timestamp
from aenv.api.control.services import Services
from aenv.api.credentials import Caller
from aenv.errors import NotFound, SandboxEnded
from aenv.sandbox.command_record import Outcome
from aenv.sandbox.history import Entry, Event, FileAction, read_entries
from aenv.storage.records import EndReason, SavedHistory
from aenv.tasks import in_thread

# The fields of an entry that a reply repeats, by their names in the store.
_REPEATED = {
    **{name: name for name in ("index", "type", "user", "cwd", "pid", "terminal", "event")},
    **{name: name for name in ("action", "path", "bytes", "destination", "detail")},
    "sandbox_id": "sandboxID",
    "snapshot_id": "snapshotID",
    "end_reason": "endReason",
    "exit_code": "exitCode",
}

routes = Routes()


class OutputExcerpt(TypedDict):
    head: str
    tail: str
    bytes: int
    omittedBytes: int


class HistoryEntry(TypedDict):
    index: int
    type: Literal["command", "file", "event"]
    time: str
    sandboxID: str
    command: str
    exitCode: int | None
    user: NotRequired[str]
    # Of a command.
    omittedCommandBytes: NotRequired[int]
    cwd: NotRequired[str]
    pid: NotRequired[int]
    terminal: NotRequired[bool]
    durationMs: NotRequired[float | None]
    outcome: NotRequired[Outcome]
    stdout: NotRequired[OutputExcerpt]
    stderr: NotRequired[OutputExcerpt]
    sawAllOutput: NotRequired[bool]
    # Of a file.
    action: NotRequired[FileAction]
    path: NotRequired[str]
    bytes: NotRequired[int]
    destination: NotRequired[str]
    # Of an event.
    event: NotRequired[Event]
    snapshotID: NotRequired[str]
    endReason: NotRequired[EndReason]
    detail: NotRequired[str]


class SandboxHistory(TypedDict):
    entries: list[HistoryEntry]
    enabled: bool
    truncated: bool
    dropped: int


class HistoryRange(Query):
    after: int = Field(-1, ge=-1, description="Leaves out the entries up to this index.")
    limit: int | None = Field(None, ge=1, description="Gives only so many of the newest.")


@routes.route("GET", "/sandboxes/{sandbox_id}/history", READ, 200)
async def history(
    services: Services, caller: Caller, sandbox_id: str, query: HistoryRange
) -> SandboxHistory:
    """Give a sandbox's commands, written files and events, oldest first, even after its end."""
    saved, running = await _find(services, sandbox_id)
    first = max(query.after + 1, saved.count - (query.limit or saved.count))

    def describe_all() -> list[HistoryEntry]:
        return [
            _describe(entry, entry["index"] in running, with_output=not caller.is_read_only)
            for entry in read_entries(saved, first)
        ]

    return SandboxHistory(
        entries=await in_thread(describe_all),
        enabled=services.manager.histories.is_enabled,
        truncated=saved.has_gap or saved.dropped > 0,
        dropped=saved.dropped,
    )


async def _find(services: Services, sandbox_id: str) -> tuple[SavedHistory, set[int]]:
    """Return a sandbox's history, and the indexes of the commands that are known to run."""
    histories = services.manager.histories
    try:
        sandbox = await services.manager.find(sandbox_id)
        if not histories.is_enabled:
            return SavedHistory(), set()
        saved, live = await sandbox.read_history(), sandbox.machine and sandbox.machine.history
        return saved, {record.index for record in live.followed.values()} if live else set()
    except NotFound as error:
        if ended := await histories.find_ended(sandbox_id):
            return ended.history, set()
        if isinstance(error, SandboxEnded) and (last := await histories.recover(sandbox_id, error)):
            return last, set()
        raise


def _describe(entry: Entry, is_running: bool, *, with_output: bool) -> HistoryEntry:
    reply = {"time": timestamp(entry["time"]), "command": "", "exitCode": None}
    reply |= {_REPEATED[name]: value for name, value in entry.items() if name in _REPEATED}
    described = cast(HistoryEntry, reply)
    if entry["type"] == "command":
        duration = entry.get("duration")
        described["command"] = entry["command"].decode(errors="replace")
        described["omittedCommandBytes"] = entry["omitted"]
        described["durationMs"] = duration and round(duration * 1000, 1)
        described["outcome"] = entry.get("outcome", "running" if is_running else "unknown")
        if with_output:  # A read-only key cannot reach what a guest holds.
            described["stdout"] = _excerpt(*entry.get("stdout", ()))
            described["stderr"] = _excerpt(*entry.get("stderr", ()))
            described["sawAllOutput"] = entry.get("saw_all_output", False)
    return described


def _excerpt(
    head: bytes = b"", tail: bytes = b"", size: int = 0, omitted: int = 0
) -> OutputExcerpt:
    texts = head.decode(errors="replace"), tail.decode(errors="replace")
    return OutputExcerpt(head=texts[0], tail=texts[1], bytes=size, omittedBytes=omitted)
