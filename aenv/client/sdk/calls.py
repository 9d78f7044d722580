"""The requests that the SDK lacks, without any I/O."""

import os
from collections.abc import Iterable
from typing import Any, Protocol

import httpx

from aenv.client.api import Json, segment
from aenv.client.sdk.labels import Labels, to_metadata
from aenv.client.sdk.results import Change, Diff, History, HistoryEntry
from aenv.client.sdk.transport import Call, checked

KILL_TREE = {"AENV_KILL_TREE": "1"}
"""As the `envs` of a command or a sandbox: a timeout or a kill ends all that a command started."""

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]


class HasSnapshotId(Protocol):
    @property
    def snapshot_id(self) -> str: ...


class HasPid(Protocol):
    @property
    def pid(self) -> int: ...


SnapshotName = str | HasSnapshotId


def path_list(paths: Paths) -> list[str]:
    several = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [os.fspath(each) for each in several]


def reference_of(snapshot: SnapshotName | None) -> str | None:
    return snapshot if snapshot is None or isinstance(snapshot, str) else snapshot.snapshot_id


def on_sandbox(method: str, sandbox_id: str, route: str = "", **body: object) -> Call[Any]:
    """Any request about one sandbox. It gives the reply's JSON."""
    given = {name: value for name, value in body.items() if value is not None}
    return Call(method, _path(sandbox_id, route), _read_json, body=given if body else None)


def describe(sandbox_id: str) -> Call[Json]:
    return on_sandbox("GET", sandbox_id)


def rollback(sandbox_id: str, snapshot: SnapshotName | None, timeout: int | None) -> Call[Json]:
    reference = reference_of(snapshot)
    return on_sandbox("POST", sandbox_id, "/rollback", snapshotID=reference, timeout=timeout)


def set_metadata(sandbox_id: str, labels: Labels) -> Call[dict[str, str]]:
    body = {"metadata": to_metadata(labels)}
    return Call("PATCH", _path(sandbox_id), lambda reply: reply.json()["metadata"], body=body)


def history(sandbox_id: str, limit: int | None, after: int | None) -> Call[History]:
    query = {"limit": limit, "after": after}
    return Call("GET", _path(sandbox_id, "/history"), _read_history, query)


def diff(sandbox_id: str, since: SnapshotName | None, paths: Paths, exclude: Paths) -> Call[Diff]:
    query = _diff_query(since, paths, exclude)
    return Call("GET", _path(sandbox_id, "/diff"), lambda reply: read_diff(reply.json()), query)


def diff_as(
    format: str,
    sandbox_id: str,
    since: SnapshotName | None,
    paths: Paths,
    exclude: Paths,
    root: Path | None = None,
) -> Call[bytes]:
    query = _diff_query(since, paths, exclude)
    query |= {"format": format, "root": root and os.fspath(root)}
    return Call("GET", _path(sandbox_id, "/diff"), httpx.Response.read, query)


def kill_tree(command: int | HasPid) -> Call[bool]:
    """A call to envd, and not to the API."""
    process = {"pid": command if isinstance(command, int) else command.pid}
    body = {"process": process, "signal": "SIGNAL_SIGKILL", "tree": True}
    return Call("POST", "/process.Process/SendSignal", _read_was_found, body=body)


def read_diff(reply: Json) -> Diff:
    changes = tuple(map(Change.model_validate, reply["changes"]))
    return Diff(changes, reply["since"], reply["truncated"])


def _path(sandbox_id: str, route: str = "") -> str:
    return f"/sandboxes/{segment(sandbox_id)}{route}"


def _diff_query(since: SnapshotName | None, paths: Paths, exclude: Paths) -> Json:
    return {"since": reference_of(since), "path": path_list(paths), "exclude": path_list(exclude)}


def _read_json(reply: httpx.Response) -> Any:
    return reply.json() if reply.content else None


def _read_history(reply: httpx.Response) -> History:
    fields = reply.json()
    entries = tuple(map(HistoryEntry.model_validate, fields["entries"]))
    return History(entries, fields["truncated"], fields["dropped"], fields["enabled"])


def _read_was_found(reply: httpx.Response) -> bool:
    return reply.status_code != 404 and checked(reply).is_success
