"""Builds a disk's reverse index, from nothing or from the index of a similar disk."""

from aenv.storage.diff.comparison import Comparison
from aenv.storage.diff.index import Index, SegmentWriter
from aenv.storage.ext4.content import Content
from aenv.storage.ext4.filesystem import FileSystem
from aenv.storage.ext4.inode import Inode
from aenv.storage.layers.runs import RunSet


def index_all(fs: FileSystem) -> bytes:
    """Return a segment that is a whole index."""
    return _index(Comparison(fs, fs, RunSet(), Index()), None)


def index_changes(comparison: Comparison) -> bytes:
    """Return the segment that makes the old disk's index one of the new disk."""
    return _index(comparison, comparison.old.root())


def _index(comparison: Comparison, old_root: Inode | None) -> bytes:
    writer, fs, indexed = SegmentWriter(), comparison.new, set[int]()

    def add_blocks(inode: Inode) -> None:
        indexed.add(number := inode.number)
        content = Content(fs, inode)
        for _, physical, count in content.extents:
            writer.add_blocks(number, physical, count)
        for block in content.map_blocks:
            writer.add_blocks(number, block, 1)
        if inode.xattr_block:
            writer.add_blocks(number, inode.xattr_block, 1)

    add_blocks(root := fs.root())
    waiting = [(old_root, root)]
    while waiting:
        old_directory, directory = waiting.pop()
        before, after = comparison.entries(old_directory, directory)
        # In the order of the inode tables, so that each of their blocks is read once.
        for name in sorted(after, key=after.__getitem__):
            old, new = before.get(name), after[name]
            writer.add_name(new.inode, directory.number, new.leaf)
            if comparison.is_untouched(old, new):
                continue
            inode = new.open(fs)
            if inode.number not in indexed:
                add_blocks(inode)
            if inode.is_directory:
                waiting.append((old.open(comparison.old) if old else None, inode))
    return writer.finish()
