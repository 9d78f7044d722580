"""A fixed-size Bloom filter of layer ids. It can give false positives, but no false negatives."""

import struct
from collections.abc import Iterator, Sequence

from blake3 import blake3

from aenv.config import KIB

FILTER_SIZE = 2 * KIB
# At this size the false positive rate is 2.4%. With more layers it would soon approach 100%.
MAX_LAYERS = 2048

_POSITIONS = struct.Struct("<4H")


def make_filter(layer_ids: Sequence[str]) -> bytes:
    """Return a filter of the first `MAX_LAYERS` layers."""
    bits = bytearray(FILTER_SIZE)
    for layer_id in layer_ids[:MAX_LAYERS]:
        for byte, mask in _bits_of(layer_id):
            bits[byte] |= mask
    return bytes(bits)


def may_hold(layer_filter: bytes, layer_id: str) -> bool:
    return bool(layer_filter) and all(layer_filter[at] & mask for at, mask in _bits_of(layer_id))


def _bits_of(layer_id: str) -> Iterator[tuple[int, int]]:
    for position in _POSITIONS.unpack(blake3(layer_id.encode()).digest(_POSITIONS.size)):
        yield (position >> 3) % FILTER_SIZE, 1 << (position & 7)
