"""A layer's index. The input is its body, which gets the hashes that it needs to be read."""

from itertools import islice

import msgpack
from blake3 import blake3

from aenv.errors import Damaged
from aenv.storage.envelope import FORMAT_VERSION
from aenv.storage.layers.format import DIGEST_SIZE, FRAME_SIZE, LayerIndex

BLOCKS_PER_RUN = 100
RUNS = 100


def check(data: bytes) -> None:
    encoded = msgpack.packb(["layer", FORMAT_VERSION, data, blake3(data).digest()])
    try:
        index = LayerIndex(blake3(encoded).hexdigest(), encoded)
    except Damaged:
        return
    for frame in map(index.frame, range(index.frame_count)):
        assert type(frame.offset) is type(frame.length) is int
        assert len(encoded) < frame.offset < frame.offset + frame.length <= index.stored_size
        assert frame.length < 2 * FRAME_SIZE
        assert len(frame.digest) == DIGEST_SIZE
    for start, end in islice(index.runs, RUNS):
        assert 0 <= start < end
        for number, first, after in index.locate(start, min(end, start + BLOCKS_PER_RUN)):
            assert number is None or (number < index.frame_count and first < after <= FRAME_SIZE)
