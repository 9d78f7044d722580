"""Writes changes as a patch for `git apply`. Its first lines name what no patch can carry."""

import hashlib
import re
import stat
import string
import zlib
from base64 import b85encode
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aenv.errors import TooLarge
from aenv.storage.diff.changes import Change, shown
from aenv.storage.diff.comparison import Comparison
from aenv.storage.diff.hunks import HunkWriter
from aenv.storage.diff.listing import TYPE_NAMES, take_all
from aenv.storage.ext4.content import Content, read_link
from aenv.storage.ext4.filesystem import FileSystem
from aenv.storage.ext4.inode import Inode

MAX_CONTENT_SIZE = 256 << 20  # Of the files whose content differs, before and after.
MAX_TEXT_LINES = 1_000_000  # A longer file is given as a binary one.
MAX_PATH_SIZE = 4095

_FILE, _EXECUTABLE, _LINK = 0o100644, 0o100755, 0o120000
_NO_OBJECT = b"0" * 40
# What git takes for its own folder on some file system, and a name that it allows no link to have.
_GIT_FOLDER = re.compile(rb"(?:\A|[/\\])(?:\.git|git~1)[. ]*(?=[/\\:]|\Z)", re.IGNORECASE)
_GIT_MODULES = re.compile(
    rb"(?:\A|[/\\])(?:\.gitmodules|gitmod~[1-4]|(?=[^/]{8})g?i?7?e?b?a?~[1-9]\d*)[. ]*(?:[/:]|\Z)",
    re.IGNORECASE,
)
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')
_BINARY_LINE_SIZES = (string.ascii_uppercase + string.ascii_lowercase).encode()


class _Blob(NamedTuple):
    mode: int
    content: bytes

    @property
    def id(self) -> bytes:
        stored = b"blob %d\0%s" % (len(self.content), self.content)
        return hashlib.sha1(stored, usedforsecurity=False).hexdigest().encode()


def write_patch(comparison: Comparison, changes: Iterable[Change], root: bytes) -> Iterator[bytes]:
    """Paths are relative to `root`. All of it is made before any is given out."""
    found = [x._replace(path=x.path[len(root) + 1 :]) for x in take_all(changes)]
    carried = [x for x in found if not _refused_part(x) and _differs_for_git(x)]
    sizes = [(_content_size(change), change.path) for change in carried]
    if sum(size for size, _ in sizes) > MAX_CONTENT_SIZE:
        raise TooLarge(
            f"a patch is limited to {MAX_CONTENT_SIZE >> 20} MiB of files, and the largest is "
            f"{shown(max(sizes)[1])}; narrow the diff with `path` or `exclude`, or ask for `tar`"
        )
    pieces, hunks = list(dict.fromkeys(_omissions(found, carried))), HunkWriter()
    for change in carried:
        pieces += _write_change(comparison, change, hunks)
    yield from pieces


def _git_mode(inode: Inode | None) -> int | None:
    if inode and inode.type == stat.S_IFREG:
        return _EXECUTABLE if inode.mode & stat.S_IXUSR else _FILE
    return _LINK if inode and inode.type == stat.S_IFLNK else None


def _differs_for_git(change: Change) -> bool:
    old, new = _git_mode(change.old), _git_mode(change.new)
    return old != new or (new is not None and not _keeps_content(change))


def _keeps_content(change: Change) -> bool:
    return bool(change.fields) and {"content", "target", "type"}.isdisjoint(change.fields)


def _content_size(change: Change) -> int:
    sides = () if _keeps_content(change) else (change.old, change.new)
    return sum(inode.size for inode in sides if inode and _git_mode(inode))


def _refused_part(change: Change) -> bytes | None:
    """Return as much of its path as makes git refuse the whole patch."""
    if found := _GIT_FOLDER.search(change.path):
        return change.path[: found.end()]
    is_link = _LINK in (_git_mode(change.old), _git_mode(change.new))
    if not 0 < len(change.path) <= MAX_PATH_SIZE or (is_link and _GIT_MODULES.search(change.path)):
        return change.path[:MAX_PATH_SIZE] or b"."
    return None


def _omissions(changes: list[Change], carried: list[Change]) -> Iterator[bytes]:
    """Say what the patch leaves out, in lines that git skips."""
    implied = set[bytes]()  # Git makes and removes folders along with their files.
    for change in carried:
        folder = change.path
        while (folder := folder.rpartition(b"/")[0]) and folder not in implied:
            implied.add(folder)
    for change in changes:
        if not change.path and change.latest.is_directory and not change.fields:
            continue  # The root itself was added or deleted.
        if part := _refused_part(change):
            yield _omission(part, "a path that git refuses")
        elif not change.fields or "type" in change.fields:
            for inode in change.old, change.new:
                if inode and not (
                    _git_mode(inode) or (inode.is_directory and change.path in implied)
                ):
                    yield _omission(change.path, f"a {TYPE_NAMES[inode.type]}")
        else:
            kept = {"content", "target"} if _git_mode(change.new) else set()
            if _git_mode(change.old) != _git_mode(change.new):
                kept.add("mode")
            if lost := [field for field in change.fields if field not in kept]:
                yield _omission(change.path, f"its {', '.join(lost)}")


def _omission(path: bytes, what: str) -> bytes:
    return b"# Not in this patch: %s (%s)\n" % (_quoted(path), what.encode())


def _write_change(comparison: Comparison, change: Change, hunks: HunkWriter) -> Iterator[bytes]:
    def read(fs: FileSystem, inode: Inode | None) -> _Blob | None:
        if inode is None or (mode := _git_mode(inode)) is None:
            return None
        if _keeps_content(change):
            return _Blob(mode, b"")
        pieces = [read_link(fs, inode)] if mode == _LINK else Content(fs, inode).chunks()
        return _Blob(mode, b"".join(pieces))

    old, new = read(comparison.old, change.old), read(comparison.new, change.new)
    if old and new and "type" in change.fields:
        yield from _write_file(change.path, old, None, hunks)
        old = None
    yield from _write_file(change.path, old, new, hunks)


def _write_file(
    path: bytes, old: _Blob | None, new: _Blob | None, hunks: HunkWriter
) -> Iterator[bytes]:
    names, same_mode = (_quoted(b"a/" + path), _quoted(b"b/" + path)), b""
    yield b"diff --git %s %s\n" % names
    if old and new:
        if old.mode == new.mode:
            same_mode = b" %o" % new.mode
        else:
            yield b"old mode %o\nnew mode %o\n" % (old.mode, new.mode)
        if old.content == new.content:
            return
    elif new:
        yield b"new file mode %o\n" % new.mode
    elif old:
        yield b"deleted file mode %o\n" % old.mode
    ids = old.id if old else _NO_OBJECT, new.id if new else _NO_OBJECT
    yield b"index %s..%s%s\n" % (*ids, same_mode)
    before, after = old.content if old else b"", new.content if new else b""
    if not (_is_text(before) and _is_text(after)):
        yield b"GIT binary patch\n"
        yield _literal(after)
        yield _literal(before)  # For `git apply --reverse`.
    elif before or after:
        sides = names[0] if old else b"/dev/null", names[1] if new else b"/dev/null"
        yield b"--- %s\n+++ %s\n" % sides
        yield from hunks.write(before, after)


def _is_text(content: bytes) -> bool:
    """Other encodings count as binary, so that a patch is always UTF-8."""
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return b"\0" not in content and content.count(b"\n") <= MAX_TEXT_LINES


def _literal(content: bytes) -> bytes:
    packed, text = zlib.compress(content, 1), bytearray(b"literal %d\n" % len(content))
    for start in range(0, len(packed), len(_BINARY_LINE_SIZES)):
        line = packed[start : start + len(_BINARY_LINE_SIZES)]
        text += b"%c%s\n" % (_BINARY_LINE_SIZES[len(line) - 1], b85encode(line, pad=True))
    return bytes(text + b"\n")


def _quoted(path: bytes) -> bytes:
    escaped = _NEEDS_ESCAPE.sub(lambda found: b"\\%03o" % found[0][0], path)
    return b'"%s"' % escaped if escaped != path or b" " in path else path
