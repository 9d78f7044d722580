"""Writes changes as a PAX archive: their list, and all that was added or modified."""

import stat
import tarfile
from collections.abc import Iterable, Iterator
from decimal import Decimal

from aenv.errors import TooLarge
from aenv.storage.diff.changes import Change, shown
from aenv.storage.diff.comparison import Comparison
from aenv.storage.diff.listing import complete_listing, take_all
from aenv.storage.ext4.content import Content, read_link
from aenv.storage.ext4.filesystem import FileSystem
from aenv.storage.ext4.inode import Inode
from aenv.storage.ext4.xattrs import read_xattrs

MAX_CONTENT_SIZE = 16 << 30

# No archive can hold a socket.
_MEMBER_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
}


def write_archive(comparison: Comparison, changes: Iterable[Change], since: str) -> Iterator[bytes]:
    found, fs = take_all(changes), comparison.new
    members = [(x.path, x.new) for x in found if x.new and x.new.type in _MEMBER_TYPES]
    sizes = [(inode.size, path) for path, inode in members if inode.type == stat.S_IFREG]
    if sum(size for size, _ in sizes) > MAX_CONTENT_SIZE:
        raise TooLarge(
            f"an archive is limited to {MAX_CONTENT_SIZE >> 30} GiB of files, and the largest is "
            f"{shown(max(sizes)[1])}; narrow the diff with `path` or `exclude`"
        )
    listing, header = complete_listing(comparison, found, since), tarfile.TarInfo("changes.json")
    header.size = len(listing)
    yield from _member(header, [listing])
    for path, inode in members:
        content = Content(fs, inode).chunks() if inode.type == stat.S_IFREG else ()
        yield from _member(_header(fs, path, inode), content)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _member(header: tarfile.TarInfo, content: Iterable[bytes]) -> Iterator[bytes]:
    yield header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
    yield from content
    yield bytes(-header.size % tarfile.BLOCKSIZE)


def _header(fs: FileSystem, path: bytes, inode: Inode) -> tarfile.TarInfo:
    header = tarfile.TarInfo(_text(b"files" + path))
    header.type, header.mode = _MEMBER_TYPES[inode.type], inode.mode
    header.uid, header.gid = inode.uid, inode.gid
    header.mtime = inode.mtime_ns // 10**9
    if header.isreg():
        header.size = inode.size
    elif header.issym():
        header.linkname = _text(read_link(fs, inode))
    elif header.ischr() or header.isblk():
        header.devmajor, header.devminor = inode.device
    extended = {_keyword(name): _text(value) for name, value in read_xattrs(fs, inode).items()}
    if inode.mtime_ns % 10**9:
        extended["mtime"] = f"{Decimal(inode.mtime_ns).scaleb(-9):f}"
    header.pax_headers = extended
    return header


def _keyword(xattr: bytes) -> str:
    """Name an extended attribute as GNU tar does. A keyword would end at a `=`."""
    name = xattr.replace(b"%", b"%25").replace(b"=", b"%3D")
    # `tarfile` takes only keywords that are UTF-8.
    escaped = (f"%{ord(x) & 0xFF:X}" if "\udc80" <= x <= "\udcff" else x for x in _text(name))
    return "SCHILY.xattr." + "".join(escaped)


def _text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")
