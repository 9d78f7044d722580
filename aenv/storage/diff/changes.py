"""Finds what was added, modified and deleted, path by path."""

import heapq
import stat
from collections.abc import Iterator
from typing import NamedTuple

from aenv.storage.diff.comparison import Comparison
from aenv.storage.diff.options import Options
from aenv.storage.ext4 import UnreadableDisk
from aenv.storage.ext4.content import Content, read_link
from aenv.storage.ext4.directory import Entry
from aenv.storage.ext4.filesystem import FileSystem
from aenv.storage.ext4.inode import Inode
from aenv.storage.ext4.xattrs import read_xattrs

MAX_SHOWN_PATH = 300


class Change(NamedTuple):
    path: bytes  # As in `Options`.
    old: Inode | None
    new: Inode | None
    fields: tuple[str, ...] = ()  # What differs, if it has both.

    @property
    def latest(self) -> Inode:
        inode = self.new or self.old
        assert inode is not None
        return inode


def find_changes(comparison: Comparison, options: Options) -> Iterator[Change]:
    """Yield the changes in the order of their paths' bytes, so a caller can stop at any point."""
    waiting: list[tuple[bytes, Entry | None, Entry | None]] = []
    path = b""
    try:
        old: Inode | None = comparison.old.root()
        new: Inode | None = comparison.new.root()
        while True:
            is_new_folder = not old and new and new.type == stat.S_IFDIR
            is_wanted = options.wants(path) and not (
                is_new_folder and path in options.mount_folders
            )
            if is_wanted and (change := _compare(comparison, path, old, new)):
                yield change
            before, after = comparison.entries(old, new)
            for name in before.keys() | after.keys():
                pair = before.get(name), after.get(name)
                if not comparison.is_untouched(*pair) and options.leads_to_wanted(
                    below := path + b"/" + name
                ):
                    heapq.heappush(waiting, (below, *pair))
            if not waiting:
                return
            path, old_entry, new_entry = heapq.heappop(waiting)
            old = old_entry.open(comparison.old) if old_entry else None
            new = new_entry.open(comparison.new) if new_entry else None
    except UnreadableDisk as error:
        raise UnreadableDisk(f"at {shown(path)}, {error}") from None


def shown(path: bytes) -> str:
    """Quote a path for a message."""
    return ascii((path or b"/")[:MAX_SHOWN_PATH].decode(errors="replace"))


def _compare(
    comparison: Comparison, path: bytes, old: Inode | None, new: Inode | None
) -> Change | None:
    if not (old and new):
        if new:
            _require_readable(comparison.new, new)
        return Change(path, old, new)
    kind = old.type if old.type == new.type else None
    if kind != stat.S_IFREG or old.size != new.size:
        _require_readable(comparison.new, new)
    differs = {
        "content": (kind == stat.S_IFREG and not comparison.has_equal_content(old, new))
        or (kind in (stat.S_IFCHR, stat.S_IFBLK) and old.device != new.device),
        "type": kind is None,
        "mode": old.mode != new.mode,
        "owner": (old.uid, old.gid) != (new.uid, new.gid),
        "target": kind == stat.S_IFLNK
        and read_link(comparison.old, old) != read_link(comparison.new, new),
        "xattrs": read_xattrs(comparison.old, old) != read_xattrs(comparison.new, new),
    }
    fields = tuple(field for field, is_so in differs.items() if is_so)
    return Change(path, old, new, fields) if fields else None


def _require_readable(fs: FileSystem, inode: Inode) -> None:
    """Meet any damage now, in every format, and not halfway through an archive."""
    read_xattrs(fs, inode)
    if inode.type == stat.S_IFLNK:
        read_link(fs, inode)
    elif inode.type == stat.S_IFREG:
        Content(fs, inode)
