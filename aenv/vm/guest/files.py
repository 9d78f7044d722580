"""The guest's files. Every call runs as root, and every path is absolute."""

import contextlib
import errno
import itertools
import os
import posixpath
import stat
from collections.abc import AsyncIterator, Callable, Mapping

from aenv.errors import InvalidRequest, NotFound
from aenv.vm.guest.accounts import ACCOUNT_FILES, MAX_ACCOUNT_FILE_SIZE, Accounts, User
from aenv.vm.guest.entries import Entry, parse_entry
from aenv.vm.guest.link import MAX_REPLY_SIZE, Connection, Link
from aenv.vm.guest.text import from_guest, to_guest
from aenv.vm.guest.transfers import LargeBuffers, Reader, TakeBuffer, Writer
from aenv.vm.guest.wire import MAX_FRAME_SIZE, Call, PreparedCall, Reply, Status, fields, violation

FILE_MODE = 0o644
DIRECTORY_MODE = 0o755
MAX_PATH_SIZE = 4096
MAX_VANISHED = 1 << 18  # As many as a listing can hold.

# The first release's agent dies if it follows a path to "/" in order to write. It lives on in
# snapshots, so a write follows its last link only after a look at where that leads.
_OVERWRITE_TARGET = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_OVERWRITE = _OVERWRITE_TARGET | os.O_NOFOLLOW
# How `_OVERWRITE` fails on a link. It is EACCES for a user's link in a folder like /tmp.
_MAY_BE_A_LINK = (errno.ELOOP, errno.EACCES)


def read_calls(path: str, limit: int) -> list[Call]:
    return [("open", path, os.O_RDONLY, 0), ("read", 0, limit), ("close",)]


def write_calls(path: str, content: bytes) -> list[Call]:
    """Write a small file, unless it is a link."""
    return [("open", path, _OVERWRITE, FILE_MODE), ("write", content), ("close",)]


def names_in(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def check_path_size(path: str) -> None:
    if len(path) >= MAX_PATH_SIZE or len(to_guest(path)) >= MAX_PATH_SIZE:
        raise InvalidRequest(f"a path is limited to {MAX_PATH_SIZE - 1} bytes")


def ancestors_of(path: str) -> list[str]:
    """List the folders that `mkdir -p` would make, outermost first, with `path` itself."""
    check_path_size(path)
    return list(itertools.accumulate(f"/{name}" for name in names_in(path)))


def _has_no_name(path: str) -> bool:
    """Whether a path can only be a directory, since it ends in `/`, `.` or `..`."""
    return posixpath.basename(path) in ("", ".", "..")


def check_found(status: Status, path: str) -> None:
    if status.errno in (errno.ENOENT, errno.ENOTDIR):
        raise NotFound(f"path '{path}' does not exist")
    status.check(f"path '{path}'")


_ACCOUNT_CALLS = [
    PreparedCall(call) for path in ACCOUNT_FILES for call in read_calls(path, MAX_ACCOUNT_FILE_SIZE)
]


class Files:
    def __init__(self, link: Link, buffers: LargeBuffers) -> None:
        self._link = link
        self._buffers = buffers

    async def accounts(self, *, reserved: bool = False) -> Accounts:
        """Read the guest's accounts. They are not cached, since any command may add a user."""
        _, passwd, _, _, group, _ = await self._link.exchange(
            *_ACCOUNT_CALLS,
            limit=MAX_ACCOUNT_FILE_SIZE + MAX_REPLY_SIZE,
            reserved=reserved,
        )
        return Accounts(passwd.content(), group.content())

    async def stat(self, path: str, xattr_prefix: str) -> Entry:
        async with self._link.connection() as connection:
            return await _stat(connection, path, xattr_prefix)

    async def list(
        self, path: str, depth: int, xattr_prefix: str, visit: Callable[[str, Entry], None]
    ) -> None:
        """Visit each name below `path`, depth first and in order. `visit` must set a limit."""
        async with self._link.connection() as connection:
            await connection.send(("list", path, depth, xattr_prefix))
            vanished = 0
            while (item := await connection.next_item(f"path '{path}'")) is not None:
                name, entry = fields(item, bytes, object)
                if entry is not None:
                    visit(from_guest(name), parse_entry(entry))
                elif (vanished := vanished + 1) > MAX_VANISHED:
                    raise violation(f"over {MAX_VANISHED} files vanished during one listing")

    async def make_directories(self, path: str, owner: User) -> bool:
        """Create `path` and any missing parents. Return False if all of them existed."""
        async with self._link.connection() as connection:
            return await _make_directories(connection, path, owner)

    async def rename(self, source: str, destination: str) -> None:
        reply = await self._link.call("rename", source, destination)
        reply.status.check(f"cannot move '{source}' to '{destination}'")

    async def remove(self, path: str) -> None:
        """Remove a whole tree, as `rm -rf` does. A missing one is not an error."""
        bare, status = path.rstrip("/"), Status(0)
        if _has_no_name(path):  # It is missing unless it leads to a directory.
            (reply,) = await self._link.exchange(("stat", path, "user."), limit=MAX_FRAME_SIZE)
            status = reply.status
        if not _has_no_name(bare):
            status = (await self._link.call("remove", path if status.errno else bare)).status
        elif not status.errno:
            raise InvalidRequest(f"cannot remove '{path}': it is '/', or ends in '.' or '..'")
        if status.errno not in (errno.ENOENT, errno.ENOTDIR):
            status.check(f"cannot remove '{path}'")

    @contextlib.asynccontextmanager
    async def reader(self, path: str) -> AsyncIterator[Reader]:
        async with self._link.connection() as connection:
            with self._buffers.offered_to(connection) as take_buffer:
                yield await open_to_read(connection, take_buffer, path)

    @contextlib.asynccontextmanager
    async def writer(
        self, path: str, owner: User, xattr_prefix: str, xattrs: Mapping[str, str]
    ) -> AsyncIterator[Writer]:
        """Overwrite a file in place, creating parents and replacing the xattrs under the prefix."""
        async with self._link.connection() as connection:
            described = await _open_to_overwrite(connection, path, owner)
            mode, _, names = fields(described.only_item(path), int, int, bytes)
            calls: list[Call] = []
            if mode & 0o170000 == stat.S_IFREG:  # Never change the owner of /dev/null.
                calls.append(("fchown", owner.uid, owner.gid))
            calls += _replace_xattrs(from_guest(names), xattr_prefix, xattrs)
            with self._buffers.offered_to(connection) as take_buffer:
                writer = Writer(connection, take_buffer, path, calls)
                try:
                    yield writer
                    await writer.finish()
                except Exception:
                    await writer.give_up()
                    raise


async def open_to_read(connection: Connection, take_buffer: TakeBuffer, path: str) -> Reader:
    opened, described = await _open(connection, path, os.O_RDONLY)
    check_found(opened.status, path)
    mode, size, _ = fields(described.only_item(path), int, int, bytes)
    if not (0 <= mode < 1 << 16 and size >= 0):
        raise violation("a file's mode or size is out of range")
    if stat.S_ISDIR(mode):
        raise InvalidRequest(f"path '{path}' is a directory")
    return Reader(connection, take_buffer, path, mode, size)


async def _open(connection: Connection, path: str, flags: int) -> list[Reply]:
    return await connection.exchange(
        ("open", path, flags, FILE_MODE), ("fstat",), limit=2 * MAX_REPLY_SIZE
    )


async def _open_to_overwrite(connection: Connection, path: str, owner: User) -> Reply:
    """Open a file, and return its description."""
    is_directory = InvalidRequest(f"path is a directory: {path}")
    if _has_no_name(path):
        raise is_directory
    opened, described = await _open(connection, path, _OVERWRITE)
    if opened.status.errno == errno.ENOENT:
        await _make_directories(connection, posixpath.dirname(path), owner)
        opened, described = await _open(connection, path, _OVERWRITE)
    if opened.status.errno in _MAY_BE_A_LINK:
        try:
            entry = await _stat(connection, path, "user.")
        except NotFound:
            pass  # It is no link, so the first error stands.
        else:
            # On a `nosymfollow` mount a link has no target mode, but the agent still follows it.
            if stat.S_ISDIR(entry.target_mode) or entry.target == "/":
                raise is_directory
            opened, described = await _open(connection, path, _OVERWRITE_TARGET)
    if opened.status.errno == errno.EISDIR:
        raise is_directory
    opened.status.check(f"path '{path}'")
    return described


async def _stat(connection: Connection, path: str, xattr_prefix: str) -> Entry:
    (reply,) = await connection.exchange(("stat", path, xattr_prefix), limit=MAX_FRAME_SIZE)
    if reply.status.errno == errno.ELOOP:
        raise NotFound(f"path '{path}' does not exist: it leads through a loop of links")
    check_found(reply.status, path)
    return parse_entry(fields(reply.only_item(path), list)[0])


def _replace_xattrs(present: str, prefix: str, wanted: Mapping[str, str]) -> list[Call]:
    stale = [name for name in present.split("\0") if name.startswith(prefix)]
    return [
        *(("remove_xattr", name) for name in stale),
        *(("set_xattr", prefix + key, value) for key, value in wanted.items()),
    ]


async def _make_directories(connection: Connection, path: str, owner: User) -> bool:
    ancestors = ancestors_of(path)
    replies = await connection.exchange(
        *(("mkdir", each, DIRECTORY_MODE, owner.uid, owner.gid) for each in ancestors)
    )
    for each, reply in zip(ancestors, replies, strict=True):
        if reply.status.errno != errno.EEXIST:
            reply.status.check(f"cannot make the directory '{each}'")
    return any(not reply.status.errno for reply in replies)
