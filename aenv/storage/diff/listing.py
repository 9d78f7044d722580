"""Writes changes as JSON."""

import json
import stat
from base64 import b64encode
from collections.abc import Iterable, Iterator

from aenv.errors import TooLarge
from aenv.storage.diff.changes import Change
from aenv.storage.diff.comparison import Comparison
from aenv.storage.ext4.content import read_link

MAX_CHANGES, MAX_SIZE = 200_000, 64 << 20
# A patch or an archive is never cut short, so it may have more.
MAX_COMPLETE_CHANGES, MAX_COMPLETE_SIZE = 1_000_000, 256 << 20

TYPE_NAMES = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
    stat.S_IFIFO: "fifo",
    stat.S_IFSOCK: "socket",
    stat.S_IFCHR: "device",
    stat.S_IFBLK: "device",
}


def write_listing(comparison: Comparison, changes: Iterable[Change], since: str) -> Iterator[bytes]:
    """List the first changes, as many as the limits allow."""
    items, size, is_truncated = list[str](), 0, False
    for change in changes:
        size += len(item := _encode(comparison, change))
        if is_truncated := len(items) == MAX_CHANGES or size > MAX_SIZE:
            break
        items.append(item)
    yield _document(since, items, is_truncated)


def complete_listing(comparison: Comparison, changes: list[Change], since: str) -> bytes:
    return _document(since, [_encode(comparison, change) for change in changes], False)


def take_all(changes: Iterable[Change]) -> list[Change]:
    taken, size = list[Change](), 0
    for change in changes:
        taken.append(change)
        size += len(change.path)
        if len(taken) > MAX_COMPLETE_CHANGES or size > MAX_COMPLETE_SIZE:
            raise TooLarge(
                f"there are over {MAX_COMPLETE_CHANGES:,} changes, or {MAX_COMPLETE_SIZE >> 20} "
                "MiB of paths; narrow the diff with `path` or `exclude`"
            )
    return taken


def _document(since: str, items: list[str], is_truncated: bool) -> bytes:
    head = f'"since":{json.dumps(since)},"truncated":{json.dumps(is_truncated)}'
    return f'{{{head},"changes":[{",".join(items)}]}}'.encode()


def _encode(comparison: Comparison, change: Change) -> str:
    inode = change.latest
    fields: dict[str, object] = {
        **_as_text("path", change.path or b"/"),
        "kind": "deleted" if not change.new else "modified" if change.old else "added",
        "type": TYPE_NAMES[inode.type],
        "size": inode.size if inode.type in (stat.S_IFREG, stat.S_IFLNK) else 0,
        "mode": inode.mode,
        "uid": inode.uid,
        "gid": inode.gid,
    }
    if inode.type == stat.S_IFLNK:
        fs = comparison.new if change.new else comparison.old
        fields |= _as_text("target", read_link(fs, inode))
    if change.fields:
        fields["fields"] = change.fields
    return json.dumps(fields, separators=(",", ":"))


def _as_text(field: str, value: bytes) -> dict[str, str]:
    try:
        return {field: value.decode()}
    except UnicodeDecodeError:
        return {field: value.decode(errors="replace"), f"{field}Base64": b64encode(value).decode()}
