"""Makes files in a volume, many to a round trip. Each appears whole, or not at all."""

import contextlib
import errno
import os
import posixpath
import stat
from typing import NamedTuple

import trio

from aenv.errors import AenvError, InvalidRequest
from aenv.ids import new_id
from aenv.vm.guest.descriptions import Attributes, parse_description
from aenv.vm.guest.files import DIRECTORY_MODE, ancestors_of
from aenv.vm.guest.link import Connection
from aenv.vm.guest.transfers import GIVE_UP_TIMEOUT, SMALL_PIECE_SIZE, WRITE_SIZE, Read, TakeBuffer
from aenv.vm.guest.wire import Call

# The replies to two batches must fit in the sockets, or both ends would wait to send.
MAX_BATCH_CALLS = 256


class _Step(NamedTuple):
    path: str
    call: Call
    harmless_errno: int = 0


class TreeWriter:
    """A method's failure may be raised by a later one. `settle` raises any that is left."""

    def __init__(self, connection: Connection, take_buffer: TakeBuffer) -> None:
        self._connection = connection
        self._take_buffer = take_buffer
        self._unsent: list[_Step] = []
        self._unsent_size = 0
        self._unanswered: list[_Step] = []

    async def add_file(self, path: str, attributes: Attributes, read: Read) -> None:
        """Write a file that has no name until it is whole, and then replaces any other."""
        size = await self.add_draft(path, read, posixpath.dirname(path))
        await self.name_draft(path, size, attributes, replace=True)

    async def add_draft(self, path: str, read: Read, folder: str) -> int:
        """Write a file without a name, and return its size. It vanishes with the connection."""
        await self._add(_Step(path, ("open", folder, os.O_WRONLY | os.O_TMPFILE, 0o600)))
        pending, size = bytearray(), 0
        while True:
            pending += (chunk := await read())
            size += len(chunk)
            is_large = len(pending) >= SMALL_PIECE_SIZE and self._take_buffer()
            piece_size = WRITE_SIZE if is_large else SMALL_PIECE_SIZE
            while len(pending) >= (piece_size if chunk else 1):
                piece = pending[:piece_size]
                del pending[:piece_size]
                self._unsent_size += len(piece)
                await self._add(_Step(path, ("write", piece)))
            if not chunk:
                return size

    async def name_draft(
        self, path: str, size: int, attributes: Attributes, *, replace: bool
    ) -> None:
        await self._add(_Step(path, ("link_file", path, size, replace, *attributes.arguments)))

    async def add_symlink(self, path: str, target: str, attributes: Attributes) -> None:
        draft = posixpath.join(posixpath.dirname(path), f".aenv-{new_id()}")
        await self._add(
            _Step(path, ("symlink", target, draft)),
            _Step(
                path, ("set_attributes", draft, False, *attributes._replace(mode=None).arguments)
            ),
            _Step(path, ("rename", draft, path)),
            _Step(path, ("remove", draft), errno.ENOENT),
        )

    async def add_hard_link(self, path: str, source: str) -> None:
        await self._add(_Step(path, ("link", source, path)))

    async def set_attributes(self, path: str, attributes: Attributes) -> None:
        await self._add(_Step(path, ("set_attributes", path, True, *attributes.arguments)))

    async def make_folders(self, path: str, owner: Attributes) -> bool:
        """Do as `mkdir -p` does, and say whether any folder was missing."""
        return any(
            [await self.require_directory(x, owner, follow=True) for x in ancestors_of(path)]
        )

    async def require_directory(self, path: str, owner: Attributes, *, follow: bool) -> bool:
        """Make a directory unless there is one, and say whether it was made. This waits."""
        uid, gid, *_ = owner.arguments
        await self.settle(("mkdir", path, DIRECTORY_MODE, uid, gid), ("describe", path, follow))
        made, found = await self._connection.next_reply(), await self._connection.next_reply()
        if made.status.errno != errno.EEXIST:
            made.status.check(f"cannot make the directory {path!r}")
        mode = 0 if found.status.errno else parse_description(found.only_item(path)).mode
        if not stat.S_ISDIR(mode):
            kind = "a link" if stat.S_ISLNK(mode) else "there already"
            raise InvalidRequest(f"path {path!r} is {kind}, and is not a directory")
        return not made.status.errno

    async def settle(self, *next_calls: Call) -> None:
        """Wait for all that was added. The replies to `next_calls` are left for the caller."""
        await self._send(*next_calls)
        await self._check_answers()

    async def give_up(self) -> None:
        """Wait for the calls in flight, which could otherwise change the volume later."""
        with trio.move_on_after(GIVE_UP_TIMEOUT), contextlib.suppress(AenvError):
            await self._connection.send(("close",))  # This frees a draft's room.
            await self._connection.discard_replies()

    async def _add(self, *steps: _Step) -> None:
        self._unsent += steps
        if self._unsent_size >= WRITE_SIZE or len(self._unsent) >= MAX_BATCH_CALLS:
            await self._send()

    async def _send(self, *next_calls: Call) -> None:
        steps, self._unsent, self._unsent_size = self._unsent, [], 0
        await self._connection.send(*(step.call for step in steps), *next_calls)
        await self._check_answers()
        self._unanswered = steps

    async def _check_answers(self) -> None:
        steps, self._unanswered = self._unanswered, []
        for step in steps:
            status = (await self._connection.next_reply()).status
            if status.errno not in (0, step.harmless_errno):
                status.check(f"cannot write {step.path!r}")
