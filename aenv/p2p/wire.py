"""Framing and errors that all peer protocols share. docs/internals/p2p.md describes them."""

import struct
from typing import Annotated, Any, Generic, TypeVar

import msgpack
from pydantic import BaseModel, Field, TypeAdapter

from aenv.errors import Unavailable

T = TypeVar("T")

# The version of the layer under all protocols: the greeting, and how a stream is opened.
ALPN = "aenv/1"
LENGTH_PREFIX = struct.Struct("<I")  # The prefix of each message.
GREETING_TIMEOUT = 10.0

# Restricted, because a node id becomes part of a key in the store.
NodeId = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]
Count = Annotated[int, Field(ge=0, lt=1 << 62)]


class Unreachable(Unavailable):
    """The node is dead or cut off, or holds no lease."""


class BadMessage(Unavailable):
    """A peer broke the protocol."""


def checked_length(header: bytes | bytearray, limit: int) -> int:
    length: int = LENGTH_PREFIX.unpack_from(header)[0]
    if length > limit:
        raise BadMessage(f"a message of {length} bytes is over the limit of {limit}")
    return length


class Codec(Generic[T]):
    """Encodes one kind of message as msgpack, and validates its shape when decoding."""

    def __init__(self, shape: Any) -> None:
        self._shape: TypeAdapter[T] = TypeAdapter(shape)

    def encode(self, message: T) -> bytes:
        return bytes(msgpack.packb(message, default=BaseModel.model_dump))

    def decode(self, encoded: bytes) -> T:
        try:
            return self._shape.validate_python(msgpack.unpackb(encoded, strict_map_key=False))
        except (ValueError, TypeError) as error:
            raise BadMessage("a peer sent a malformed message") from error
