"""Unpacks a tar archive into a folder of a volume. Nothing lands outside that folder."""

import posixpath
import tarfile
from collections.abc import Callable

from typing_extensions import TypedDict

from aenv.api.control.volume_content.paths import member_path
from aenv.api.control.volume_content.tar_reader import TarReader
from aenv.errors import InvalidRequest
from aenv.vm.guest.descriptions import NANOSECONDS, Attributes
from aenv.vm.guest.files import MAX_PATH_SIZE, ancestors_of
from aenv.vm.guest.tree_writer import TreeWriter

MAX_TIME = 1 << 40  # In seconds from 1970, either way. ext4 keeps less.
ENTRY_SIZE = 256  # What an entry takes of a quota beside its content: its inode.


class Unpacked(TypedDict):
    files: int
    bytes: int


class Unpacker:
    def __init__(
        self, writer: TreeWriter, top: str, owner: Attributes, charge: Callable[[int], None]
    ) -> None:
        """`charge` is told each entry's size before that is written, and may refuse it."""
        self._writer = writer
        self._top = top
        self._owner = owner
        self._charge = charge
        # From `top` down to the present folder. Each gets its mtime when it is left.
        self._folders: dict[str, Attributes | None] = {top: None}

    async def unpack(self, archive: TarReader) -> Unpacked:
        await self._writer.make_folders(self._top, self._owner)
        unpacked: Unpacked = {"files": 0, "bytes": 0}
        while entry := await archive.next_entry():
            size = entry.size if entry.isreg() else 0
            self._charge(ENTRY_SIZE + size)
            await self._add(entry, archive)
            unpacked["files"] += not entry.isdir()
            unpacked["bytes"] += size
        await self._go_to(self._top)
        return unpacked

    async def _add(self, entry: tarfile.TarInfo, archive: TarReader) -> None:
        path, attributes = member_path(self._top, entry.name), self._attributes_of(entry)
        if entry.isdir():
            if path != self._top:  # "./" must not change who may use the folder.
                await self._go_to(path)
                self._folders[path] = attributes
            return
        if path == self._top:
            raise InvalidRequest("the archive has a file without a name")
        await self._go_to(posixpath.dirname(path))
        if entry.isreg():
            await self._writer.add_file(path, attributes, archive.read)
        elif entry.islnk():
            await self._writer.add_hard_link(path, member_path(self._top, entry.linkname))
        elif not entry.issym():
            raise InvalidRequest(f"the archive's {entry.name!r} is no file, folder or link")
        elif 0 < len(entry.linkname) < MAX_PATH_SIZE:
            await self._writer.add_symlink(path, entry.linkname, attributes)
        else:
            raise InvalidRequest(f"the archive's link {entry.name!r} is empty or too long")

    async def _go_to(self, folder: str) -> None:
        """Make `folder` the present one. The way there must be free of links."""
        if folder == next(reversed(self._folders)):
            return
        way = [each for each in ancestors_of(folder) if len(each) > len(self._top)]
        while (last := next(reversed(self._folders))) != self._top and last not in way:
            if attributes := self._folders.pop(last):
                await self._writer.set_attributes(last, attributes)
        for each in way[len(self._folders) - 1 :]:
            await self._writer.require_directory(each, self._owner, follow=False)
            self._folders[each] = None

    def _attributes_of(self, entry: tarfile.TarInfo) -> Attributes:
        if not -MAX_TIME < entry.mtime < MAX_TIME:
            raise InvalidRequest(f"the archive's {entry.name!r} has an impossible time")
        seconds, fraction = divmod(entry.mtime, 1)
        modified = int(seconds) * NANOSECONDS + round(fraction * 1e6) * 1000
        return self._owner._replace(mode=entry.mode & 0o7777, modified_ns=modified)
