"""The diff of a small disk and a damaged copy, beside a walk that reads all of both.

The input is a list of writes, each a block that is in use, an offset in it, and a byte. The disk
has no checksums, so that those reach the code behind them.
"""

import stat
import struct
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from aenv.errors import TooLarge
from aenv.storage.diff.archive import write_archive
from aenv.storage.diff.changes import find_changes
from aenv.storage.diff.comparison import Comparison
from aenv.storage.diff.index import Index
from aenv.storage.diff.indexing import index_all, index_changes
from aenv.storage.diff.options import Options
from aenv.storage.diff.patch import write_patch
from aenv.storage.ext4 import UnreadableDisk
from aenv.storage.ext4.content import Content, read_link
from aenv.storage.ext4.directory import Directory
from aenv.storage.ext4.filesystem import FileSystem
from aenv.storage.ext4.inode import Inode
from aenv.storage.ext4.xattrs import read_xattrs
from aenv.storage.layers.runs import BLOCK_SIZE, RunSet

WRITE = struct.Struct("<BHB")
BLOCKS = 128
MAX_READ_SIZE = 1 << 20

_UUID = "5eed5eed-5eed-5eed-5eed-5eed5eed5eed"
_MAKE_DISK = f"""
    export PATH=/usr/sbin:/sbin:/usr/bin:/bin E2FSPROGS_FAKE_TIME=1
    mkfs.ext4 -q -b 4096 -I 256 -N 64 -O ^has_journal,^metadata_csum,^resize_inode \
        -U {_UUID} -E hash_seed={_UUID} disk {BLOCKS}
    seq 9 > text
    for n in 0 2 4 6 8 10; do echo $n | dd of=pieces bs=4k seek=$n conv=notrunc; done
    debugfs -w -f - disk <<END
rmdir lost+found
mkdir folder
mkdir many
write text folder/text
ln folder/text link
sif link links_count 2
write pieces pieces
symlink short folder
symlink long $(printf %0100d 0)
mknod device c 1 3
ea_set link user.small value
ea_set pieces user.large $(printf %0200d 0)
$(seq -f 'write /dev/null many/%0250g' 20)
END
    e2fsck -fyD disk || [ $? = 1 ]
"""

Tree = dict[bytes, tuple[object, ...]]


@cache
def original() -> tuple[bytes, list[int]]:
    """Return the disk, and its blocks that are not all zeros."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["sh", "-ec", _MAKE_DISK], cwd=folder, check=True, capture_output=True)
        disk = Path(folder, "disk").read_bytes()
    return disk, [x for x in range(BLOCKS) if any(disk[x * BLOCK_SIZE : (x + 1) * BLOCK_SIZE])]


def check(data: bytes) -> None:
    before, used = original()
    after, changed = bytearray(before), RunSet()
    for choice, offset, value in WRITE.iter_unpack(data[: len(data) - len(data) % WRITE.size]):
        block = used[choice % len(used)]
        after[block * BLOCK_SIZE + offset % BLOCK_SIZE] = value
        changed.add(block, block + 1)
    old, segment, old_tree = _base()

    try:
        new = _open(bytes(after))
        changes = list(find_changes(Comparison(old, new, changed, Index([segment])), Options()))
    except UnreadableDisk:
        return
    new_tree = _read_tree(new)  # The diff has met any damage that this could.
    paths = old_tree.keys() | new_tree.keys()
    assert [x.path for x in changes] == sorted(
        x for x in paths if old_tree.get(x) != new_tree.get(x)
    )

    with suppress(UnreadableDisk):
        derived = Index([segment, index_changes(Comparison(old, new, changed, Index([segment])))])
        undone = find_changes(Comparison(new, old, changed, derived), Options())
        assert [x.path for x in undone] == [x.path for x in changes]
    if all(x.latest.size <= MAX_READ_SIZE for x in changes):
        with suppress(TooLarge):
            comparison = Comparison(old, new, changed, Index([segment]))
            b"".join(write_patch(comparison, changes, b"")).decode()
            assert len(b"".join(write_archive(comparison, changes, ""))) % 512 == 0


@cache
def _base() -> tuple[FileSystem, bytes, Tree]:
    fs = _open(original()[0])
    return fs, index_all(fs), _read_tree(fs)


def _open(disk: bytes) -> FileSystem:
    return FileSystem(lambda offset, size: disk[offset : offset + size], len(disk))


def _read_tree(fs: FileSystem) -> Tree:
    tree, waiting = Tree(), [(b"", fs.root())]
    while waiting:
        path, inode = waiting.pop()
        attributes = inode.type, inode.mode, inode.uid, inode.gid, read_xattrs(fs, inode)
        tree[path] = *attributes, _read_content(fs, inode)
        if inode.is_directory:
            entries = (directory := Directory(fs, inode)).read(directory.leaves)
            waiting += [(path + b"/" + name, entry.open(fs)) for name, entry in entries.items()]
    return tree


def _read_content(fs: FileSystem, inode: Inode) -> object:
    if inode.type == stat.S_IFREG:
        content = Content(fs, inode)
        return b"".join(content.chunks()) if inode.size <= MAX_READ_SIZE else None
    if inode.type == stat.S_IFLNK:
        return read_link(fs, inode)
    return inode.device if inode.type in (stat.S_IFCHR, stat.S_IFBLK) else None
