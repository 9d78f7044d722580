"""Ids of nodes, sandboxes and snapshots. They fit a DNS label and a key of the store."""

import re
import secrets
import string
import zlib
from typing import NamedTuple

from blake3 import blake3

ID_LENGTH = 20
NODE_ID_LENGTH = 6

_ALPHABET = string.ascii_lowercase + string.digits
_ID = re.compile(f"[a-z0-9]{{{ID_LENGTH}}}")


def new_id(length: int = ID_LENGTH) -> str:
    number, characters = secrets.randbelow(len(_ALPHABET) ** length), []  # One system call.
    for _ in range(length):
        number, digit = divmod(number, len(_ALPHABET))
        characters.append(_ALPHABET[digit])
    return "".join(characters)


def shard_of(key: str, total: int) -> int:
    return zlib.crc32(key.encode(errors="replace")) % total


class Shard(NamedTuple):
    """The sandboxes of a node that one of its processes has. Number -1 has none."""

    number: int
    total: int

    def has(self, sandbox_id: str) -> bool:
        return self.total == 1 or shard_of(sandbox_id, self.total) == self.number


WHOLE_NODE = Shard(0, 1)


def new_sandbox_id(node_id: str, shard: Shard = WHOLE_NODE) -> str:
    """Make an id that names its origin node: at the end, so that short prefixes stay unique."""
    assert shard.number >= 0
    while not shard.has(sandbox_id := new_id(ID_LENGTH - NODE_ID_LENGTH) + node_id):
        pass
    return sandbox_id


def origin_node(sandbox_id: str) -> str:
    return sandbox_id[-NODE_ID_LENGTH:]


def derived_id(*parts: object) -> str:
    """Hash the parts into an id that is the same on every node."""
    return blake3(repr(parts).encode()).hexdigest(ID_LENGTH // 2)


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None
