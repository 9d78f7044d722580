"""Packs a volume's files as a tar archive in GNU's format, while they are read."""

import posixpath
import stat
import tarfile

from aenv.api.control.downloads import Download
from aenv.config import KIB, MIB
from aenv.errors import Conflict
from aenv.vm.guest.descriptions import NANOSECONDS, Description
from aenv.vm.guest.transfers import Read
from aenv.vm.guest.volume_files import MAX_DEPTH, OpenVolume

SEND_SIZE = 256 * KIB
# What the names of hard-linked files may take. Past that, a further name becomes a copy.
MAX_LINKED_SIZE, LINKED_OVERHEAD = 64 * MIB, 200

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
}


async def pack(volume: OpenVolume, path: str, download: Download) -> None:
    """Send what is in a folder; or one file or link, under its own name."""
    packer, top = _Packer(download), await volume.describe(path)
    if stat.S_ISDIR(top.mode):
        tree = await volume.read_tree(path, MAX_DEPTH + 1, with_content=True)
        while entry := await tree.next_entry():
            await packer.add(entry.name[1:], entry, tree.read)
    elif stat.S_ISLNK(top.mode):
        await packer.add(posixpath.basename(path), top, None)
    else:
        file = await volume.read_file(path)
        await file.start(0, file.size)
        await packer.add(posixpath.basename(path), top._replace(size=file.size), file.read)
    await packer.finish()


class _Packer:
    def __init__(self, download: Download) -> None:
        self._download = download
        self._unsent = bytearray()
        self._linked: dict[int, str] = {}  # By inode.
        self._linked_size = 0

    async def add(self, name: str, found: Description, read: Read | None) -> None:
        if (kind := _TYPES.get(stat.S_IFMT(found.mode))) is None:
            return  # A pipe, a socket or a device means nothing elsewhere.
        entry = tarfile.TarInfo(name)
        entry.type, entry.linkname, entry.mode = kind, found.target, stat.S_IMODE(found.mode)
        entry.uid, entry.gid, entry.mtime = found.uid, found.gid, found.modified_ns // NANOSECONDS
        if entry.isreg() and (first := self._earlier_name(name, found)):
            entry.type, entry.linkname = tarfile.LNKTYPE, first
        elif entry.isreg():
            entry.size = found.size
        await self._write(entry.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape"))
        unread = entry.size
        while unread and read and (chunk := await read()):
            unread -= len(chunk)
            await self._write(chunk)
        if unread:
            raise Conflict(f"{name!r} shrank while it was being read")
        await self._write(bytes(-entry.size % tarfile.BLOCKSIZE))

    async def finish(self) -> None:
        await self._download.write(bytes(self._unsent) + bytes(2 * tarfile.BLOCKSIZE))
        await self._download.finish()

    def _earlier_name(self, name: str, found: Description) -> str | None:
        if found.links < 2:
            return None
        if (first := self._linked.get(found.inode)) is None and self._linked_size < MAX_LINKED_SIZE:
            self._linked[found.inode] = name
            self._linked_size += len(name) + LINKED_OVERHEAD
        return first

    async def _write(self, data: bytes) -> None:
        self._unsent += data
        if len(self._unsent) >= SEND_SIZE:
            data, self._unsent = bytes(self._unsent), bytearray()
            await self._download.write(data)
