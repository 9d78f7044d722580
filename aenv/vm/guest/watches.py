"""Changes to a guest's directory, as inotify reports them."""

import contextlib
import errno
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from enum import IntFlag

from aenv.errors import Busy, NotFound
from aenv.vm.guest.entries import Entry, parse_entry
from aenv.vm.guest.link import Connection, Link
from aenv.vm.guest.text import from_guest
from aenv.vm.guest.wire import Item, Status, fields, violation

# statfs types on which inotify misses what other machines do: NFS, SMB, CIFS, SMB2, FUSE, 9P, Ceph.
_NETWORK_FILE_SYSTEMS = frozenset(
    {0x6969, 0x517B, 0xFF534D42, 0xFE534D42, 0x65735546, 0x01021997, 0x00C36400}
)
_MAX_NAME_SIZE = 63


class EventKind(IntFlag):
    MODIFY = 0x2
    ATTRIB = 0x4
    MOVED_FROM = 0x40
    MOVED_TO = 0x80
    CREATE = 0x100
    DELETE = 0x200
    DELETE_SELF = 0x400
    MOVE_SELF = 0x800


_EVERYTHING = sum(EventKind)


@dataclass(frozen=True, slots=True)
class Watch:
    path: str
    recursive: bool
    with_entries: bool
    xattr_prefix: str

    @property
    def arguments(self) -> tuple[object, ...]:
        return self.path, _EVERYTHING, self.recursive, self.with_entries, self.xattr_prefix


@dataclass(frozen=True, slots=True)
class Change:
    happened: EventKind
    root: str
    name: str
    """Relative to the root, and empty for the root itself."""
    entry: Entry | None


class Changes:
    def __init__(self, connection: Connection, root: Item) -> None:
        self._connection = connection
        self._root = from_guest(fields(root, bytes)[0])

    async def next(self) -> Change | None:
        """Return the next change, or None at the end of a drain. Cancellation loses no data."""
        frame = await self._connection.next_frame()
        if isinstance(frame, Status):
            _check(frame, self._root)
            return None
        mask, name, entry = fields(frame, int, bytes, object)
        described = None if entry is None else parse_entry(entry)
        return Change(EventKind(mask & _EVERYTHING), self._root, from_guest(name), described)


class Watches:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def is_on_network(self, path: str) -> bool:
        item = (await self._link.call("statfs", path)).only_item(f"path '{path}'")
        return fields(item, int, int, int, int)[0] in _NETWORK_FILE_SYSTEMS

    @contextlib.asynccontextmanager
    async def stream(self, watch: Watch) -> AsyncIterator[Changes]:
        """Stream the changes to a directory. The watch is in place when the body starts."""
        async with self._link.connection() as connection:
            await connection.send(("watch", *watch.arguments))
            yield await _changes(connection, watch.path)

    async def keep(self, watch: Watch) -> str:
        """Start a watch that lives in the guest, through pause and fork, and return its name."""
        name = secrets.token_hex(12)
        reply = await self._link.call("keep_watch", name, *watch.arguments)
        _check(reply.status, watch.path)
        return name

    async def drain(self, name: str, visit: Callable[[Change], None]) -> None:
        """Visit the changes since the last call. `visit` must set a limit."""
        async with self._link.connection() as connection:
            await connection.send(("drain_watch", name))
            try:
                changes = await _changes(connection, name)
            except NotFound:
                raise _unknown(name) from None
            while change := await changes.next():
                visit(change)

    async def end(self, name: str) -> None:
        if (await self._link.call("end_watch", name)).status.errno:
            raise _unknown(name)


def _check(status: Status, path: str) -> None:
    if status.errno == errno.ENOBUFS:
        raise Busy(f"changes to '{path}' came faster than they were read")
    if status.errno == errno.EMFILE:
        raise Busy(f"cannot watch '{path}': too many watchers, or too many directories watched")
    status.check(f"cannot watch '{path}'")


def _unknown(name: str) -> NotFound:
    return NotFound(f"watcher with id {name[:_MAX_NAME_SIZE]} not found")


async def _changes(connection: Connection, path: str) -> Changes:
    root = await connection.next_frame()
    if isinstance(root, Status):
        _check(root, path)
        raise violation("a watch ended before it began")
    return Changes(connection, root)
