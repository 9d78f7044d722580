"""The envelope of every stored object: its kind, its format version and a checksum."""

from typing import Any

import msgpack
from blake3 import blake3

from aenv.errors import Damaged, NewerFormat

FORMAT_VERSION = 2  # The newest. An object gets the oldest version that reads it without harm.


def wrap(kind: str, fields: dict[str, Any], version: int = 1) -> bytes:
    return wrap_packed(kind, msgpack.packb(fields), version)


def wrap_packed(kind: str, body: bytes, version: int = 1) -> bytes:
    wrapped: bytes = msgpack.packb([kind, version, body, blake3(body).digest()])
    return wrapped


def unwrap(kind: str, content: bytes, *, name: str) -> dict[str, Any]:
    """Check the envelope, and return the fields in it. `name` names the object in errors."""
    match _unpack(content):
        case [found, int(version), *_] if found == kind and version > FORMAT_VERSION:
            raise NewerFormat(
                f"{name} has format version {version}, and this aenv reads up to "
                f"{FORMAT_VERSION}; upgrade aenv"
            )
        case [found, 1 | 2, bytes(body), checksum] if found == kind:
            if checksum == blake3(body).digest() and isinstance(fields := _unpack(body), dict):
                return fields
    raise Damaged(f"{name} is damaged")


def _unpack(content: bytes) -> object:
    try:
        return msgpack.unpackb(content)
    except (ValueError, msgpack.UnpackException):
        return None
