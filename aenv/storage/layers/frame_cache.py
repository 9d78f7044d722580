"""The node's one bounded copy of frames: a file for each, named by its hash.

Nothing is synced and nothing is trusted, because every frame is checked when it is read.
"""

import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from blake3 import blake3

from aenv.storage.layers.format import Frame
from aenv.storage.layers.runs import BLOCK_SIZE

log = logging.getLogger(__name__)


class FrameCache:
    """An LRU cache on disk. It is safe to call from any thread."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self.limit = limit
        self._lock = threading.Lock()
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # Coldest first.
        self.used = 0
        found = [(path.stat(), path) for path in folder.glob("??/" + "[0-9a-f]" * 64)]
        for status, path in sorted(found, key=lambda entry: entry[0].st_mtime):
            self._admit(bytes.fromhex(path.name), status.st_size)

    def __contains__(self, frame: Frame) -> bool:
        return frame.digest in self._sizes

    def get(self, digest: bytes) -> bytes | None:
        with self._lock:
            if (size := self._sizes.get(digest)) is None:
                return None
            self._sizes.move_to_end(digest)
        with suppress(OSError):
            descriptor = os.open(self._path(digest), os.O_RDONLY)
            try:
                compressed = os.read(descriptor, size)
            finally:
                os.close(descriptor)
            if blake3(compressed).digest() == digest:
                return compressed
        with self._lock:
            self._remove(digest)
        return None

    def warm(self, frames: Iterable[Frame]) -> None:
        """Start read-ahead of the frames that are cached, so that `get` need not wait for each."""
        for frame in frames:
            if frame in self:
                with suppress(OSError), FileIO(self._path(frame.digest)) as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def put(self, digest: bytes, compressed: bytes) -> None:
        """Cache a frame if possible. Without room on the disk, reads go to the store."""
        with self._lock:
            if digest in self._sizes:
                return
            self._admit(digest, len(compressed))
            path = Path(self._path(digest))
            try:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.write_bytes(compressed)
            except OSError as error:
                log.debug("cannot cache a frame: %s", error)
                self._remove(digest)

    def _admit(self, digest: bytes, length: int) -> None:
        size = -(-length // BLOCK_SIZE) * BLOCK_SIZE
        while self._sizes and self.used + size > self.limit:
            self._remove(next(iter(self._sizes)))
        self._sizes[digest] = size
        self.used += size

    def _remove(self, digest: bytes) -> None:
        self.used -= self._sizes.pop(digest, 0)
        with suppress(OSError):
            Path(self._path(digest)).unlink()

    def _path(self, digest: bytes) -> str:
        name = digest.hex()
        return f"{self._folder}/{name[:2]}/{name}"
