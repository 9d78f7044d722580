"""Applies the archive of a rollout's diff to another sandbox, as it streams through the client.

The archive is written anew on its way, with only the chosen entries and in GNU's format. Busybox
ignores a large PAX header, which a rollout can bring about, and would then use a cut name.
"""

import json
import secrets
import tarfile
from collections.abc import Callable, Iterator
from importlib.resources import files
from typing import IO, cast

from e2b import CommandExitException, Sandbox, SandboxException
from e2b.api.client_sync import get_envd_api

from aenv.client.api import REPLY_TIMEOUT
from aenv.client.envd import TOOLS_DIR
from aenv.client.sdk.calls import read_diff
from aenv.client.sdk.change_filter import (
    ChangeFilter,
    ChangesRefusedException,
    ancestors,
    exact_path,
    refusal,
)
from aenv.client.sdk.results import Change, Diff
from aenv.client.sdk.transport import checked, translating_errors

PIECE_SIZE = 8 << 20
MAX_PATH_SIZE = 4093  # What busybox takes, less a leading dot.
MAX_MTIME = 8**11 - 1
MAX_ERROR_SIZE = 1000
BAD_CHANGES = 65  # An exit code of apply.sh.

_WRITTEN_TYPES = "file", "directory", "symlink", "fifo"


def apply_archive(
    chunks: Iterator[bytes], copy: Sandbox, start_id: str, wanted: ChangeFilter
) -> None:
    """Apply a diff in the `tar` format to a sandbox that has just begun as `start_id`."""
    folder = _StagingFolder(copy)
    try:
        with tarfile.open(fileobj=_as_file(chunks), mode="r|", encoding="utf-8") as archive:
            diff = _read_listing(archive)
            if diff.since != start_id:
                raise SandboxException(
                    f"the diff is since snapshot {diff.since}, but the copy began as {start_id}: "
                    "the task's name has moved, so give its snapshot's id as `since`"
                )
            if not (changes := wanted.select(diff)):
                return
            plan = Plan(changes)
            with folder.archive() as rewritten:
                _copy_entries(archive, rewritten, plan.written)
        folder.apply(plan)
    except tarfile.TarError as error:
        raise SandboxException(f"the diff's archive is damaged: {error}") from error


class Plan:
    """What to remove and then to write, so that nothing is reached through a symlink."""

    def __init__(self, changes: list[Change]) -> None:
        by_path = {exact_path(change): change for change in changes}
        if too_long := [each for each in changes if len(each.raw_path) > MAX_PATH_SIZE]:
            raise refusal(f"a path is over {MAX_PATH_SIZE} bytes", too_long)
        present = {path: each for path, each in by_path.items() if each.kind != "deleted"}
        leaves = {path for path, each in present.items() if each.type != "directory"}
        if impossible := [
            each
            for path, each in by_path.items()
            if not _is_normal(path) or (path in present and not leaves.isdisjoint(ancestors(path)))
        ]:
            raise refusal("no file system has such a path", impossible)

        self.written = {path: x for path, x in present.items() if x.type in _WRITTEN_TYPES}
        # tar itself replaces a file by a file.
        gone = {path for path, x in by_path.items() if x.kind == "deleted" or "type" in x.fields}
        gone |= present.keys() - self.written.keys()
        self.removals = sorted(path for path in gone if gone.isdisjoint(ancestors(path)))
        links = (x for x in self.written.items() if x[1].type == "symlink")
        self.link_owners = [word for path, x in links for word in (f"{x.uid}:{x.gid}", f".{path}")]
        # The folders that the changes take for granted. A filter may have left their own out.
        folders = {folder for path in by_path for folder in ancestors(path)}
        self.parents = sorted(folders - by_path.keys())


def _is_normal(path: str) -> bool:
    root, *names = path.split("/")
    return path == "/" or not (root or "\0" in path or {"", ".", ".."} & set(names))


def _read_listing(archive: tarfile.TarFile) -> Diff:
    first = archive.next()
    content = first and first.name == "changes.json" and archive.extractfile(first)
    if not content or (diff := read_diff(json.load(content))).truncated:
        raise tarfile.ReadError("it does not begin with a complete list of the changes")
    return diff


def _copy_entries(
    source: tarfile.TarFile, target: tarfile.TarFile, written: dict[str, Change]
) -> None:
    missing = dict(written)
    while member := source.next():
        path = member.name.removeprefix("files") or "/"
        if (change := missing.pop(path, None)) is None:
            continue
        kinds = member.isreg(), member.isdir(), member.issym(), member.isfifo()
        if not kinds[_WRITTEN_TYPES.index(change.type)]:
            raise tarfile.ReadError(f"{path!a} is not a {change.type}, as listed")
        entry = tarfile.TarInfo(f".{path}")
        entry.type, entry.size, entry.linkname = member.type, member.size, member.linkname
        entry.mode, entry.uid, entry.gid = member.mode, member.uid, member.gid
        entry.mtime = min(max(int(member.mtime), 0), MAX_MTIME)
        target.addfile(entry, source.extractfile(member) if member.isreg() else None)
    if missing:
        raise tarfile.ReadError(f"it lacks {next(iter(missing))!a}")


class _StagingFolder:
    """A folder in the copy that holds the plan and the archive until they are applied."""

    def __init__(self, copy: Sandbox) -> None:
        self._copy = copy
        self._path = f"/.aenv-judge-{secrets.token_hex(8)}"  # No change can name it.
        # On other connections than the download, which could take up all of HTTP/2's window.
        self._http = get_envd_api(copy.connection_config, copy.envd_api_url, for_streaming=True)
        self._pieces = _PieceWriter(lambda number, data: self._write(f"piece-{number:08}", data))

    def archive(self) -> tarfile.TarFile:
        pieces = cast(IO[bytes], self._pieces)
        return tarfile.open(fileobj=pieces, mode="w", format=tarfile.GNU_FORMAT, encoding="utf-8")

    def apply(self, plan: Plan) -> None:
        self._pieces.flush()
        lists = {
            "parents": [f".{path}" for path in plan.parents],
            "removals": [f".{path}" for path in plan.removals],
            "link-owners": plan.link_owners,
        }
        for name, words in lists.items():
            self._write(name, "".join(f"{x}\0" for x in words).encode(errors="surrogateescape"))
        self._write("apply.sh", files(__package__).joinpath("apply.sh").read_bytes())
        # The shell that starts this is still the task's own.
        script = f"exec {TOOLS_DIR}/env -i {TOOLS_DIR}/bash {self._path}/apply.sh {self._path}"
        try:
            self._copy.commands.run(script, user="root", cwd="/", timeout=REPLY_TIMEOUT)
        except CommandExitException as error:
            cause = error.stderr.strip()[:MAX_ERROR_SIZE]
            kind = ChangesRefusedException if error.exit_code == BAD_CHANGES else SandboxException
            raise kind(f"the changes cannot be applied: {cause!a}") from None

    def _write(self, name: str, content: bytes) -> None:
        query = {"path": f"{self._path}/{name}", "username": "root"}
        headers = {"Content-Type": "application/octet-stream"}
        body = iter([content])  # httpx would keep plain bytes until a garbage collection.
        with translating_errors(self._http):
            checked(
                self._http.post(
                    "/files", params=query, headers=headers, content=body, timeout=REPLY_TIMEOUT
                )
            )


class _PieceWriter:
    """As much of a file as `tarfile` needs to write. It hands the bytes on in numbered pieces."""

    def __init__(self, send: Callable[[int, bytes], None]) -> None:
        self._send = send
        self._buffer = bytearray()
        self._count = 0

    def tell(self) -> int:
        return 0  # `tarfile` asks once, before it writes.

    def write(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= PIECE_SIZE:
            self.flush()

    def flush(self) -> None:
        self._send(self._count, bytes(self._buffer))
        self._buffer.clear()
        self._count += 1


def _as_file(chunks: Iterator[bytes]) -> IO[bytes]:
    class Reader:
        def read(self, size: int) -> bytes:
            return next(chunks, b"")  # As a stream, `tarfile` takes chunks of any size.

    return cast(IO[bytes], Reader())
