"""The files of one mounted volume. Paths start at its root, and no link leads out of it."""

import contextlib
import errno
import os
import posixpath
import stat
from collections.abc import AsyncIterator

from aenv.errors import AlreadyExists, Conflict, InvalidRequest, NotFound
from aenv.vm.guest.descriptions import Attributes, Description, parse_description
from aenv.vm.guest.files import (
    DIRECTORY_MODE,
    FILE_MODE,
    check_found,
    open_to_read,
)
from aenv.vm.guest.link import Connection, Link
from aenv.vm.guest.transfers import LargeBuffers, Read, Reader, TakeBuffer
from aenv.vm.guest.tree_writer import TreeWriter
from aenv.vm.guest.wire import Reply, fields, violation

STALL_TIMEOUT = 300.0  # The removal of a large tree is one silent step.
MAX_DEPTH = 500  # Of a tree. The agent goes to 512.
DEFAULT_OWNER = Attributes(uid=1000, gid=1000)  # That is `user` in the template `base`.


class VolumeFiles:
    def __init__(self, link: Link, buffers: LargeBuffers, slot: int) -> None:
        self._link = link
        self._buffers = buffers
        self._slot = slot
        self.may_have_changed = False
        """False for as long as its calls have only read, or were refused before they wrote."""

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator["OpenVolume"]:
        connection = await self._link.acquire()
        connection.stall_timeout = STALL_TIMEOUT
        try:
            # Nothing is sent along with this call: if it failed, that would act on the root disk.
            (entered,) = await connection.exchange(("enter_volume", self._slot))
            if entered.status.errno:
                cause = os.strerror(entered.status.errno).lower()
                raise Conflict(f"the guest cannot open the volume: {cause}")
            with self._buffers.offered_to(connection) as take_buffer:
                volume = OpenVolume(connection, take_buffer)
                try:
                    yield volume
                finally:
                    self.may_have_changed |= volume.may_have_changed
        finally:
            self._link.release(connection, reuse=False)


class OpenVolume:
    """A connection whose root is the volume. It does one thing at a time."""

    def __init__(self, connection: Connection, take_buffer: TakeBuffer) -> None:
        self._connection = connection
        self._take_buffer = take_buffer
        self.may_have_changed = False

    async def describe(self, path: str, *, follow: bool = False) -> Description:
        reply = await self._call("describe", path, follow)
        check_found(reply.status, path)
        return parse_description(reply.only_item(path))

    async def read_file(self, path: str) -> Reader:
        _require_file(path, (await self.describe(path, follow=True)).mode)
        file = await open_to_read(self._connection, self._take_buffer, path)
        _require_file(path, file.mode)  # The guest may have replaced it.
        return file

    async def read_tree(self, path: str, depth: int, *, with_content: bool) -> "Tree":
        if not stat.S_ISDIR((await self.describe(path, follow=True)).mode):
            raise InvalidRequest(f"path {path!r} is not a directory")
        await self._connection.send(("export", path, min(depth, MAX_DEPTH + 1), with_content))
        return Tree(self._connection, path, with_content)

    async def write_file(self, path: str, wanted: Attributes, read: Read, *, replace: bool) -> None:
        """Put a file in place once it is whole. Until then, not even its folders are made."""
        folder, defaults = posixpath.dirname(path), DEFAULT_OWNER._replace(mode=FILE_MODE)
        if old := await self._find(path):
            if not stat.S_ISLNK(old.mode):
                _require_file(path, old.mode)
                defaults = Attributes(old.uid, old.gid, stat.S_IMODE(old.mode))
            if not replace:
                raise AlreadyExists(f"path {path!r} exists; `force` overwrites it")
        has_folder = old or await self._find(folder, follow=True)
        attributes = wanted.over(defaults)
        async with self.writer() as writer:
            size = await writer.add_draft(path, read, folder if has_folder else "/")
            if not has_folder:
                await writer.make_folders(folder, attributes)
            await writer.name_draft(path, size, attributes, replace=replace)

    async def make_directory(self, path: str, wanted: Attributes, *, force: bool) -> None:
        """With `force`, make its parents too, and accept one that exists."""
        folder, owner = posixpath.dirname(path), wanted.over(DEFAULT_OWNER)
        if not force and await self._find(path):
            raise AlreadyExists(f"path {path!r} exists")
        if not (force or await self._find(folder, follow=True)):
            raise NotFound(f"path {folder!r} does not exist; `force` makes it")
        async with self.writer() as writer:
            if await writer.make_folders(path, owner):
                wanted = wanted.over(Attributes(mode=DIRECTORY_MODE))
            await writer.set_attributes(path, wanted)

    async def set_attributes(self, path: str, wanted: Attributes) -> None:
        """Like `chown` and `chmod`, this follows a link."""
        await self.describe(path, follow=True)
        async with self.writer() as writer:
            await writer.set_attributes(path, wanted)

    async def remove(self, path: str) -> None:
        """Remove a file, a link or a whole tree."""
        if path == "/":
            raise InvalidRequest("the root of a volume cannot be removed")
        await self.describe(path)
        self.may_have_changed = True
        (await self._call("remove", path)).status.check(f"cannot remove {path!r}")

    @contextlib.asynccontextmanager
    async def writer(self) -> AsyncIterator[TreeWriter]:
        self.may_have_changed = True
        writer = TreeWriter(self._connection, self._take_buffer)
        try:
            yield writer
            await writer.settle()
        except Exception:
            await writer.give_up()
            raise

    async def _find(self, path: str, *, follow: bool = False) -> Description | None:
        """Describe what is in a new file's way. A file in place of its folder is an error."""
        reply = await self._call("describe", path, follow)
        if reply.status.errno == errno.ENOENT:
            return None
        return parse_description(reply.only_item(f"path {path!r}"))

    async def _call(self, *call: object) -> Reply:
        (reply,) = await self._connection.exchange(call)
        return reply


class Tree:
    """All that is below a directory, each folder before what it holds."""

    def __init__(self, connection: Connection, path: str, with_content: bool) -> None:
        self._connection = connection
        self._path = path
        self._with_content = with_content
        self._name = ""
        self._unread = 0

    async def next_entry(self) -> Description | None:
        """Return the next entry. What is left of the last one's content is skipped."""
        while await self.read():
            pass
        if (item := await self._connection.next_item(f"path {self._path!r}")) is None:
            return None
        entry = parse_description(item)
        if entry.name.count("/") > MAX_DEPTH:
            raise InvalidRequest(f"path {self._path!r} has over {MAX_DEPTH} levels of folders")
        self._name = entry.name
        self._unread = entry.size if self._with_content and stat.S_ISREG(entry.mode) else 0
        return entry

    async def read(self) -> bytes:
        """Return the next chunk of the last entry's content, or no bytes at its end."""
        if not self._unread:
            return b""
        subject = f"path {self._path.rstrip('/') + self._name!r}"
        item = await self._connection.next_item(subject)
        if item is None or len(item) != 1:
            raise Conflict(f"{subject} shrank while it was being read")
        data: bytes = fields(item, bytes)[0]
        self._unread -= len(data)
        if not data or self._unread < 0:
            raise violation("a read gave the wrong amount")
        return data


def _require_file(path: str, mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise InvalidRequest(f"path {path!r} is a directory")
    if not stat.S_ISREG(mode):
        raise InvalidRequest(f"path {path!r} is a pipe, a socket or a device, and not a file")
