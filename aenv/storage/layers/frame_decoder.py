"""The part of reading a frame that worker threads do: the cache's I/O, and decompression."""

import threading

import zstandard

from aenv.storage.layers.format import Frame
from aenv.storage.layers.frame_cache import FrameCache


class FrameDecoder:
    def __init__(self, cache: FrameCache) -> None:
        self._cache = cache
        self._of_thread = threading.local()

    def decode_cached(self, digests: list[bytes], decoded: dict[bytes, memoryview]) -> int:
        """Add frames of the cache to `decoded`. Returns how many bytes it read."""
        read_size = 0
        for digest, compressed in self._cache.get_all(digests):
            read_size += len(compressed)
            decoded[digest] = self._decompress(compressed)
        return read_size

    def cache_and_decode(self, frame: Frame, compressed: bytes) -> memoryview:
        self._cache.put(frame.digest, compressed)
        return self._decompress(compressed)

    def _decompress(self, compressed: bytes) -> memoryview:
        """Decompress a frame that has been verified. Threads cannot share a decompressor."""
        if not hasattr(self._of_thread, "decompressor"):
            self._of_thread.decompressor = zstandard.ZstdDecompressor()
        return memoryview(self._of_thread.decompressor.decompress(compressed))
