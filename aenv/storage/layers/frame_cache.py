"""The node's one bounded copy of frames: a file for each, named by its hash.

Nothing is synced and nothing is trusted, because every frame is checked when it is read.
"""

import errno
import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path

from blake3 import blake3

from aenv.storage.layers.format import Frame
from aenv.storage.layers.runs import BLOCK_SIZE

MAX_CREATE_TRIES = 4  # An eviction may remove a folder that has just been made.

log = logging.getLogger(__name__)


def cached_files(folder: Path) -> Iterator[tuple[os.stat_result, Path]]:
    with suppress(OSError):
        for path in folder.glob("??/" + "[0-9a-f]" * 64):
            with suppress(FileNotFoundError):  # A running node may evict it.
                yield path.stat(), path


class FrameCache:
    """An LRU cache on disk. It is safe to call from any thread.

    Its lock is never held during I/O. `get`, `put` and `shrink` wait for the disk, and so belong
    in a worker thread.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self.limit = self._max_size = limit
        self._shares_disk = (
            not folder.exists() or folder.stat().st_dev == folder.parent.stat().st_dev
        )
        self._lock = threading.Lock()
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # Coldest first.
        self._busy: set[bytes] = set()  # Those whose files are being written or deleted.
        self.used = 0  # With what is being written.
        for status, path in sorted(cached_files(folder), key=lambda entry: entry[0].st_mtime):
            size = _on_disk(status.st_size)
            self._delete(self._make_room(size))
            self._sizes[bytes.fromhex(path.name)] = size

    def __contains__(self, frame: Frame) -> bool:
        return frame.digest in self._sizes

    def has(self, digest: bytes) -> bool:
        return digest in self._sizes

    def has_all(self, digests: Iterable[bytes]) -> bool:
        return all(map(self._sizes.__contains__, digests))

    @property
    def reclaimable(self) -> tuple[int, int]:
        """The bytes and the files that it could give back to the home's file system."""
        return (self.used, len(self._sizes)) if self._shares_disk else (0, 0)

    def set_room(self, room: int) -> None:
        """Set how much the home's file system can spare. Only `shrink` gives back what is over."""
        self.limit = min(self._max_size, room) if self._shares_disk else self._max_size

    def shrink(self) -> None:
        while self.used > self.limit:
            with self._lock:
                if (coldest := next(iter(self._sizes), None)) is None:
                    return
                self._forget(coldest)
            self._delete([coldest])

    def get(self, digest: bytes) -> bytes | None:
        return dict(self.get_all([digest])).get(digest)

    def get_all(self, digests: Sequence[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Yield those frames that are cached and intact. The disk is asked for all at once."""
        opened: list[tuple[bytes, int, int]] = []
        try:
            for digest in digests:
                with self._lock:
                    if (size := self._sizes.get(digest)) is None:
                        continue
                    self._sizes.move_to_end(digest)
                try:
                    opened.append((digest, os.open(self._path(digest), os.O_RDONLY), size))
                except OSError:
                    self._discard(digest)
            if len(opened) > 1 and not _is_in_memory(opened[-1][1]):
                for _, descriptor, _ in opened:
                    with suppress(OSError):
                        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
            for digest, descriptor, size in opened:
                compressed = b""
                with suppress(OSError):
                    compressed = os.read(descriptor, size)
                if blake3(compressed).digest() == digest:
                    yield digest, compressed
                else:
                    self._discard(digest)
        finally:
            for _, descriptor, _ in opened:
                os.close(descriptor)

    def put(self, digest: bytes, compressed: bytes) -> None:
        """Cache a frame if possible. Without room on the disk, reads go to the store."""
        size = _on_disk(len(compressed))
        with self._lock:
            if digest in self._sizes or digest in self._busy or len(compressed) > self.limit:
                return
            evicted = self._make_room(size)
            self._busy.add(digest)
        self._delete(evicted)
        try:
            self._write(self._path(digest), compressed)
        except OSError as error:
            log.debug("cannot cache a frame: %s", error)
            with self._lock:
                self.used -= size
            self._delete([digest])
        else:
            with self._lock:
                self._sizes[digest] = size
                self._busy.remove(digest)

    def _discard(self, digest: bytes) -> None:
        with self._lock:
            if digest not in self._sizes:
                return
            self._forget(digest)
        self._delete([digest])

    def _make_room(self, size: int) -> list[bytes]:
        """Count a new frame in, and return the ones whose files must be deleted for it."""
        limit = max(self.limit, self.used)  # Much may be over it, and is left to `shrink`.
        evicted = []
        while self._sizes and self.used + size > limit:
            evicted.append(coldest := next(iter(self._sizes)))
            self._forget(coldest)
        self.used += size
        return evicted

    def _forget(self, digest: bytes) -> None:
        self.used -= self._sizes.pop(digest)
        self._busy.add(digest)

    def _delete(self, digests: list[bytes]) -> None:
        for digest in digests:
            with suppress(OSError):
                (path := Path(self._path(digest))).unlink()
                path.parent.rmdir()  # If it is empty. It takes an inode too.
            with self._lock:
                self._busy.discard(digest)

    def _write(self, path: str, compressed: bytes) -> None:
        for tries_left in reversed(range(MAX_CREATE_TRIES)):
            try:
                with FileIO(path, "w") as file:
                    if file.write(compressed) != len(compressed):
                        raise OSError(errno.ENOSPC, "the disk took only a part")
                return
            except FileNotFoundError:
                if not tries_left:
                    raise
                Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _path(self, digest: bytes) -> str:
        name = digest.hex()
        return f"{self._folder}/{name[:2]}/{name}"


def _is_in_memory(descriptor: int) -> bool:
    try:
        return bool(os.preadv(descriptor, [bytearray(1)], 0, os.RWF_NOWAIT))
    except OSError:
        return False


def _on_disk(length: int) -> int:
    return -(-length // BLOCK_SIZE) * BLOCK_SIZE
