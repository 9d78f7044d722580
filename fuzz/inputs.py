"""Ways to read one string of bytes as the several things that a target needs."""

from collections.abc import Sequence
from tarfile import BLOCKSIZE
from typing import TypeVar

T = TypeVar("T")

_CHECKSUM, _MAGIC = slice(148, 156), 257


def choose(options: Sequence[T], data: bytes) -> tuple[T, bytes]:
    """Pick an option by the first byte. Add options last, so the corpus keeps its meaning."""
    return options[int.from_bytes(data[:1]) % len(options)], data[1:]


def in_pieces(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]


def with_tar_checksums(data: bytes) -> bytes:
    """Fix a tar archive's header checksums, or hardly any mutation would get past them."""
    blocks = [bytearray(block) for block in in_pieces(data, BLOCKSIZE)]
    for block in blocks:
        if block.startswith(b"ustar", _MAGIC):
            block[_CHECKSUM] = b" " * 8
            block[_CHECKSUM] = b"%06o\0 " % sum(block)
    return b"".join(blocks)
