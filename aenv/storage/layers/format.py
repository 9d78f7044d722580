"""The stored form of a layer: the length of its index, the index, then the frames.

Blocks that hold data are packed in order and cut into frames. Blocks of zeros are only listed.
A layer is named by the hash of its index, which holds the hash of every frame. The index is salted,
so that no commit can land on an old object which a collector is about to delete.
"""

import secrets
import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import zstandard
from blake3 import blake3

from aenv.errors import Damaged
from aenv.storage.envelope import unwrap, wrap
from aenv.storage.layers.runs import BLOCK_SIZE, Run, RunSet

FRAME_BLOCKS = 32
FRAME_SIZE = FRAME_BLOCKS * BLOCK_SIZE
MAX_FRAME_LENGTH = FRAME_SIZE + BLOCK_SIZE  # zstd makes noise a little longer.
MAX_INDEX_SIZE = 1 << 30
DIGEST_SIZE = 32
SALT_SIZE = 16
LAYERS = "layers"
HEADER = struct.Struct("<I")

_ZERO_BLOCK = bytes(BLOCK_SIZE)


class Frame(NamedTuple):
    """Where a compressed frame lies in its layer's object, and what it must hash to."""

    layer_id: str
    offset: int
    length: int
    digest: bytes

    def matches(self, compressed: bytes) -> bool:
        return blake3(compressed).digest() == self.digest


def layer_key(layer_id: str) -> str:
    return f"{LAYERS}/{layer_id}"


class LayerIndex:
    def __init__(self, layer_id: str, encoded: bytes) -> None:
        name = f"layer {layer_id}"
        if blake3(encoded).hexdigest() != layer_id:
            raise Damaged(f"{name} is damaged: its index fails its hash")
        fields = unwrap("layer", encoded, name=name)
        self.id = layer_id
        try:
            self._data = _decode_runs(fields["data"])
            self.runs = RunSet(sorted(chain(self._data, _decode_runs(fields["zeros"]))))
            lengths = _checked_lengths(fields["frames"])
            self._offsets = list(accumulate(lengths, initial=HEADER.size + len(encoded)))
            self._digests = bytes(memoryview(fields["digests"]))
        except (KeyError, TypeError, ValueError) as error:
            raise Damaged(f"{name} is damaged: its index is malformed") from error

        runs = list(self._data)
        self._starts = [start for start, _ in runs]
        self._ends = [end for _, end in runs]
        self._packed_starts = list(accumulate((end - start for start, end in runs), initial=0))
        self.frame_count = -(-self._packed_starts[-1] // FRAME_BLOCKS)
        if not self.frame_count == len(self._offsets) - 1 == len(self._digests) / DIGEST_SIZE:
            raise Damaged(f"{name} is damaged: its frames do not match its blocks")

    @property
    def stored_size(self) -> int:
        return int(self._offsets[-1])

    def frame(self, number: int) -> Frame:
        offset, end = self._offsets[number : number + 2]
        return Frame(self.id, offset, end - offset, self.digest(number))

    def digest(self, number: int) -> bytes:
        return self._digests[number * DIGEST_SIZE : (number + 1) * DIGEST_SIZE]

    def digests(self, start: int, end: int) -> list[bytes]:
        offsets = range(start * DIGEST_SIZE, min(end, self.frame_count) * DIGEST_SIZE, DIGEST_SIZE)
        return [self._digests[offset : offset + DIGEST_SIZE] for offset in offsets]

    def locate(self, start: int, end: int) -> Iterator[tuple[int | None, int, int]]:
        """Map blocks of this layer to frame numbers (None for zeros) and byte ranges in them."""
        starts, ends = self._starts, self._ends
        run = bisect_right(ends, start)
        while start < end:
            first = starts[run] if run < len(starts) else end
            if start < first:
                after = first if first < end else end
                yield None, 0, (after - start) * BLOCK_SIZE
            else:
                number, skip = divmod(self._packed_starts[run] + start - first, FRAME_BLOCKS)
                after = start + FRAME_BLOCKS - skip
                if after >= ends[run]:
                    after = ends[run]
                    run += 1
                if after > end:
                    after = end
                yield number, skip * BLOCK_SIZE, (skip + after - start) * BLOCK_SIZE
            start = after


@dataclass(frozen=True)
class EncodedFrame:
    compressed: bytes
    digest: bytes


class LayerEncoder:
    """Takes blocks in rising order, and yields frames as they fill."""

    def __init__(self) -> None:
        self._data, self._zeros = RunSet(), RunSet()
        self._pending = bytearray()
        self._lengths: list[int] = []
        self._digests = bytearray()
        self._compressor = zstandard.ZstdCompressor(level=1)

    def add(self, start: int, content: bytes) -> Iterator[EncodedFrame]:
        offsets = range(0, len(content), BLOCK_SIZE)
        is_zero = [content.startswith(_ZERO_BLOCK, offset) for offset in offsets]
        changes = (
            block for block in range(1, len(is_zero)) if is_zero[block - 1] != is_zero[block]
        )
        for first, after in pairwise([0, *changes, len(is_zero)]):
            if is_zero[first]:
                self._zeros.add(start + first, start + after)
            else:
                self._data.add(start + first, start + after)
                self._pending += memoryview(content)[first * BLOCK_SIZE : after * BLOCK_SIZE]
        while len(self._pending) >= FRAME_SIZE:
            yield self._encode_frame()

    def flush(self) -> Iterator[EncodedFrame]:
        if self._pending:
            yield self._encode_frame()

    def finish(self) -> tuple[LayerIndex, bytes]:
        """Return the index, and the bytes that precede the frames. Call `flush` first."""
        fields = {
            "data": _encode_runs(self._data),
            "zeros": _encode_runs(self._zeros),
            "frames": self._lengths,
            "digests": bytes(self._digests),
            "salt": secrets.token_bytes(SALT_SIZE),
        }
        encoded = wrap("layer", fields)
        return LayerIndex(blake3(encoded).hexdigest(), encoded), HEADER.pack(len(encoded)) + encoded

    def _encode_frame(self) -> EncodedFrame:
        compressed = self._compressor.compress(self._pending[:FRAME_SIZE])
        del self._pending[:FRAME_SIZE]
        digest = blake3(compressed).digest()
        self._lengths.append(len(compressed))
        self._digests += digest
        return EncodedFrame(compressed, digest)


def _checked_lengths(lengths: list[int]) -> list[int]:
    if any(type(length) is not int or not 0 < length <= MAX_FRAME_LENGTH for length in lengths):
        raise ValueError("no frame has such a length")
    return lengths


def _encode_runs(runs: Iterable[Run]) -> list[int]:
    """Encode as gap, length, gap, ...: small numbers, which msgpack stores in a byte or two."""
    return [after - before for before, after in pairwise(chain([0], *runs))]


def _decode_runs(steps: list[int]) -> RunSet:
    if any(type(step) is not int or step < (index > 0) for index, step in enumerate(steps)):
        raise ValueError("runs must rise")
    edges = list(accumulate(steps))
    return RunSet(zip(edges[::2], edges[1::2], strict=True))
