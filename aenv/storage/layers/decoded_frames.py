"""The frames that are in memory, decompressed. Only the event loop may use them."""

from collections import OrderedDict

import trio

from aenv.config import MIB
from aenv.storage.layers.format import FRAME_SIZE

# A frame of RAM holds pages from all over, so one burst of faults comes back to it many times.
# A resume reads some 40 MiB of its template's frames again, through a file that is new.
MAX_DECODED_FRAMES = 128 * MIB // FRAME_SIZE


class DecodedFrames:
    def __init__(self) -> None:
        self._contents: dict[bytes, memoryview] = {}  # By digest.
        self._used_at: OrderedDict[bytes, float] = OrderedDict()  # Coldest first.

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._contents

    @property
    def size(self) -> int:
        return sum(map(len, self._contents.values()))

    def get(self, digest: bytes, now: float) -> memoryview | None:
        if (content := self._contents.get(digest)) is not None:
            self._used_at[digest] = now
            self._used_at.move_to_end(digest)
        return content

    def add(self, contents: dict[bytes, memoryview]) -> None:
        self._contents |= contents
        self._used_at.update(dict.fromkeys(contents, trio.current_time()))
        while len(self._contents) > MAX_DECODED_FRAMES:
            self.discard(next(iter(self._used_at)))

    def discard(self, digest: bytes) -> None:
        self._contents.pop(digest, None)
        self._used_at.pop(digest, None)

    def evict(self, *, unused_for: float) -> None:
        oldest = trio.current_time() - unused_for
        while self._used_at and next(iter(self._used_at.values())) <= oldest:
            self.discard(next(iter(self._used_at)))
