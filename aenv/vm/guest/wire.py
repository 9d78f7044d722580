"""The agent's frames, without I/O. Whatever is decoded here came from a hostile guest."""

import errno
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import msgpack

from aenv import errors
from aenv.errors import AenvError, GuestError, TooLarge
from aenv.vm.guest.text import from_guest, to_guest

PROTOCOL_VERSION = 1

MAX_FRAME_SIZE = 4 << 20
# A frame full of empty arrays would take fifty times its size as Python objects.
MAX_ARRAYS_PER_FRAME = 8
MAX_ARRAY_LENGTH = 1024

_LENGTH_PREFIX = 4
_STATUS, _ITEM = 0, 1
_MAX_ERRNO = 4095
_MAX_STEP_SIZE = 32
_SEQUENCES = list, tuple

_ERRORS: dict[int, type[AenvError]] = {
    number: kind
    for kind, numbers in {
        errors.NotFound: (errno.ENOENT, errno.ESRCH),
        errors.AlreadyExists: (errno.EEXIST,),
        errors.InvalidRequest: (
            errno.EINVAL,
            errno.EISDIR,
            errno.ENOTDIR,
            errno.ENAMETOOLONG,
            errno.ELOOP,
            errno.EXDEV,
            errno.ENXIO,
            errno.ERANGE,
        ),
        errors.Conflict: (errno.ENOTEMPTY, errno.EBUSY, errno.ETXTBSY),
        errors.Forbidden: (errno.EACCES, errno.EPERM, errno.EROFS),
        errors.GuestDiskFull: (errno.ENOSPC, errno.EDQUOT),
        errors.Busy: (errno.EAGAIN, errno.EMFILE, errno.ENFILE),
        errors.Unsupported: (errno.ENOSYS, errno.EOPNOTSUPP),
    }.items()
    for number in numbers
}

T = TypeVar("T")

Call = tuple[object, ...]
"""A call's name, then its arguments."""

Item = list[Any]


@dataclass(frozen=True, slots=True)
class Status:
    """The last frame of every reply."""

    errno: int
    step: str = ""

    def check(self, subject: str) -> None:
        if self.errno:
            kind = _ERRORS.get(self.errno, GuestError)
            raise kind(f"{subject}: {os.strerror(self.errno).lower()}")


@dataclass(frozen=True, slots=True)
class Reply:
    items: list[Item]
    status: Status

    def only_item(self, subject: str) -> Item:
        self.status.check(subject)
        if len(self.items) != 1:
            raise violation("a reply has the wrong number of items")
        return self.items[0]

    def content(self) -> bytes:
        """Return all the bytes that a `read` gave."""
        return b"".join(fields(item, bytes)[0] for item in self.items)


def violation(what: str) -> GuestError:
    return GuestError(f"the guest's agent broke its protocol: {what}")


def fields(item: object, *types: type) -> Item:
    """Check that an item's fields have these types, and return it. `object` allows any."""
    if type(item) is not list or len(item) != len(types):
        raise violation("an item has the wrong number of fields")
    for value, wanted in zip(item, types, strict=True):
        if wanted is not object and type(value) is not wanted:
            raise violation("a field has the wrong type")
    return item


def _plain(values: Iterable[object]) -> list[object]:
    return [
        to_guest(x) if isinstance(x, str) else _plain(x) if isinstance(x, _SEQUENCES) else x
        for x in values
    ]


class PreparedCall(Call):
    """A call that is made often, and so is encoded only once."""

    @cached_property
    def encoded(self) -> bytes:
        return encode(tuple(self))


def encode(call: Call) -> bytes:
    if type(call) is PreparedCall:
        return call.encoded
    body: bytes = msgpack.packb(_plain(call))
    if len(body) > MAX_FRAME_SIZE:
        raise TooLarge(f"a call to the guest is limited to {MAX_FRAME_SIZE} bytes")
    return len(body).to_bytes(_LENGTH_PREFIX) + body


def _decode(body: bytearray) -> Item | Status:
    arrays = 0

    def count(array: T) -> T:
        nonlocal arrays
        arrays += 1
        if arrays > MAX_ARRAYS_PER_FRAME:
            raise ValueError("too many arrays")
        return array

    try:
        frame = msgpack.unpackb(
            body,
            list_hook=count,
            object_hook=count,
            max_array_len=MAX_ARRAY_LENGTH,
            max_map_len=0,
            max_str_len=0,
            max_ext_len=0,
        )
    except (ValueError, msgpack.UnpackException):
        raise violation("a frame is not msgpack, or is over its limits") from None
    if type(frame) is list and frame[:1] == [_ITEM]:
        return frame[1:]
    kind, number, step = fields(frame, int, int, bytes)
    if kind != _STATUS or not 0 <= number <= _MAX_ERRNO or len(step) > _MAX_STEP_SIZE:
        raise violation("a frame is neither an item nor a status")
    return Status(number, from_guest(step))


# Most frames are this one, as the agent spells it.
_SUCCESS_FRAME, _SUCCESS = bytes.fromhex("0000000a dc0003 00 00 c600000000"), Status(0)


class Decoder:
    """Splits the bytes of a connection into frames."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.bytes_decoded = 0

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> Item | Status | None:
        """Return the next frame, or None if more bytes are needed."""
        if self._buffer.startswith(_SUCCESS_FRAME):
            del self._buffer[: len(_SUCCESS_FRAME)]
            self.bytes_decoded += len(_SUCCESS_FRAME)
            return _SUCCESS
        if len(self._buffer) < _LENGTH_PREFIX:
            return None
        size = int.from_bytes(self._buffer[:_LENGTH_PREFIX])
        if size > MAX_FRAME_SIZE:
            raise violation(f"a frame is over {MAX_FRAME_SIZE} bytes")
        end = _LENGTH_PREFIX + size
        if len(self._buffer) < end:
            return None
        body = self._buffer[_LENGTH_PREFIX:end]
        del self._buffer[:end]
        self.bytes_decoded += end
        return _decode(body)

    def take_rest(self, limit: int) -> bytes:
        """Take the bytes after the last frame, once the connection has become a plain stream."""
        rest = bytes(self._buffer[:limit])
        del self._buffer[:limit]
        return rest
