"""As much of the FUSE protocol as a flat folder of files needs, after `linux/fuse.h`."""

import struct
from enum import IntEnum
from typing import NamedTuple

from aenv.config import MIB
from aenv.storage.layers.runs import BLOCK_SIZE

ROOT = 1
MAX_READ = MIB
MAX_WRITE = MIB // 2  # With its header, it must fit the largest pipe that any host allows.
MAX_REQUEST = MAX_WRITE + BLOCK_SIZE
# Read-ahead and write-back of all guests share this many slots. With the kernel's 12, a few
# guests that wait for the store would stall all the others.
MAX_BACKGROUND_REQUESTS = 8192

_VERSION = 7, 33
_FOREVER = 10**9  # Names are never reused and sizes never change.
_FEATURES = (
    1 << 0  # ASYNC_READ
    | 1 << 5  # BIG_WRITES
    | 1 << 15  # ASYNC_DIO
    | 1 << 16  # WRITEBACK_CACHE: Firecracker writes 4 KiB at a time, which the kernel should gather
    | 1 << 18  # PARALLEL_DIROPS
    | 1 << 22  # MAX_PAGES
    | 1 << 28  # HANDLE_KILLPRIV_V2: no file is set-uid, so no write needs to check
)
_MODE_OWNER_OR_SIZE = 0b1111
_NOTIFY_INVAL_ENTRY = 3


class Opcode(IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    SETATTR = 4
    READ = 15
    WRITE = 16
    STATFS = 17
    INIT = 26
    INTERRUPT = 36
    BATCH_FORGET = 42


UNANSWERED = frozenset({Opcode.FORGET, Opcode.BATCH_FORGET, Opcode.INTERRUPT})

HEADER = struct.Struct("=4xIQQ16x")  # opcode, the request's number, inode
USER = struct.Struct("=24xI")  # Also in the header: the user id of the process that asks.
TRANSFER = struct.Struct("=8xQI12xI4x")  # offset, size, the flags that the file was opened with
STATFS = struct.pack("=40xIII28x", BLOCK_SIZE, 255, BLOCK_SIZE)
_REPLY = struct.Struct("=IiQ")
WRITTEN_BODY = struct.Struct("=I4x")


class Attributes(NamedTuple):
    inode: int
    mode: int
    owner: int = 0
    size: int = 0

    def as_entry(self) -> bytes:
        return struct.pack("=Q8xQQ8x", self.inode, _FOREVER, _FOREVER) + self._pack()

    def as_status(self) -> bytes:
        return struct.pack("=Q8x", _FOREVER) + self._pack()

    def _pack(self) -> bytes:
        inode, mode, owner, size = self
        return struct.pack("=QQQ36xIII8xI4x", inode, size, size // 512, mode, 1, owner, BLOCK_SIZE)


def reply_header(number: int, length: int, error: int = 0) -> bytes:
    return _REPLY.pack(_REPLY.size + length, -error, number)


def written(number: int, size: int) -> bytes:
    """Encode the whole reply to a write."""
    return reply_header(number, WRITTEN_BODY.size) + WRITTEN_BODY.pack(size)


def accept_init(body: memoryview) -> bytes:
    read_ahead, offered = struct.unpack_from("=8xII", body)
    return struct.pack(
        "=IIIIHHIIH34x",
        *_VERSION,
        read_ahead,
        offered & _FEATURES,
        MAX_BACKGROUND_REQUESTS,
        MAX_BACKGROUND_REQUESTS,  # The threshold of congestion.
        MAX_WRITE,
        10**9,  # Times are in whole seconds, so that few writes have to change one.
        MAX_READ // BLOCK_SIZE,
    )


def parse_name(body: memoryview) -> str:
    return bytes(body[:-1]).decode(errors="replace")


def sets_only_times(body: memoryview) -> bool:
    return not struct.unpack_from("=I", body)[0] & _MODE_OWNER_OR_SIZE


def invalidate_entry(name: str) -> bytes:
    """Encode the notification that makes the kernel drop a name, and the pages of its file."""
    body = struct.pack("=QI4x", ROOT, len(name)) + name.encode() + b"\0"
    return _REPLY.pack(_REPLY.size + len(body), _NOTIFY_INVAL_ENTRY, 0) + body
