"""Fetches frames from other nodes' caches, and serves this node's cache to them."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

import trio

from aenv.errors import AenvError
from aenv.p2p.frames import frame_wire
from aenv.p2p.frames.peer_selection import PeerSelector
from aenv.p2p.frames.tls_port import FramePort, FrameStream
from aenv.p2p.wire import BadMessage
from aenv.storage.layers.format import Frame
from aenv.storage.layers.frame_cache import FrameCache
from aenv.tasks import KeyedLock, in_thread

# For each frame of a reply. A guest's page fault waits this long before it tries elsewhere.
STALL_TIMEOUT = 1.0
# For each kind of request. Each needs a connection, whose handshake costs as much as ten frames.
MAX_REQUESTS_PER_PEER = 4
MAX_PRECONNECTS_PER_HINT = 4
PRECONNECT_TIMEOUT = 5.0
CLOSE_IDLE_INTERVAL = 30.0
# For a caller to send its next request and read the reply.
SERVE_TIMEOUT = 120.0
SERVE_BATCH = 16  # Frames that one turn in a thread reads for a peer.
MAX_SERVE_THREADS = 8

# Each kind has its own limit, so that a page fault never waits behind the others.
Kind = Literal["fault", "prefetch", "search"]

log = logging.getLogger(__name__)


class FrameExchange:
    def __init__(
        self, port: FramePort, cache: FrameCache, nursery: trio.Nursery, *, fetches: bool
    ) -> None:
        self.served_bytes = 0
        self._port = port
        self._cache = cache
        self._threads = trio.CapacityLimiter(MAX_SERVE_THREADS)
        self._nursery = nursery
        self._fetches = fetches
        self._sources = PeerSelector()
        self._limits = KeyedLock[tuple[str, Kind]](lambda: trio.Semaphore(MAX_REQUESTS_PER_PEER))
        # Opening a stream costs two round trips, which would triple the time of a page fault.
        self._idle_streams: dict[str, list[FrameStream]] = {}

    def hint(self, peers_by_layer: Mapping[str, Sequence[str]]) -> None:
        if self._fetches:
            self._sources.hint(peers_by_layer)
            best = dict.fromkeys(node_ids[0] for node_ids in peers_by_layer.values() if node_ids)
            for node_id in list(best)[:MAX_PRECONNECTS_PER_HINT]:
                if node_id not in self._idle_streams:
                    self._idle_streams[node_id] = []
                    self._nursery.start_soon(self._preconnect, node_id)

    async def fetch(self, frames: Sequence[Frame]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        start = trio.current_time()
        for node_id in self._sources.likely(frames[0].layer_id, start):
            async with self._limits.hold((node_id, "fault" if len(frames) == 1 else "prefetch")):
                if not self._sources.is_backing_off(node_id, trio.current_time()):
                    await self._ask(node_id, frames, found)
            # However many peers stall, one read waits for only one of them.
            is_late = trio.current_time() - start >= STALL_TIMEOUT
            if is_late or all(frame.digest in found for frame in frames):
                break
        return found

    async def search(self, frame: Frame) -> bytes | None:
        found: dict[bytes, bytes] = {}
        for node_id in self._sources.candidates(frame.layer_id):
            with trio.move_on_after(STALL_TIMEOUT) as queueing:  # A stalled peer has a long queue.
                async with self._limits.hold((node_id, "search")):
                    queueing.deadline = math.inf
                    await self._ask(node_id, [frame], found)
            if found:
                break
        return found.get(frame.digest)

    async def close_idle_streams(self) -> None:
        """Close idle connections periodically, so that none outlasts its peer's lease."""
        while True:
            try:
                await trio.sleep(CLOSE_IDLE_INTERVAL)
            finally:
                for node_id in list(self._idle_streams):
                    self._close_idle_of(node_id)

    async def serve(self, stream: FrameStream, node_id: str) -> None:
        """Answer a peer's requests, from the cache only: it can read the store itself."""
        while True:
            with trio.fail_after(SERVE_TIMEOUT):
                request = await stream.receive_message(frame_wire.MAX_REQUEST_SIZE)
                digests = list(frame_wire.decode_request(request))
                for start in range(0, len(digests), SERVE_BATCH):
                    read = partial(self._read_cache, digests[start : start + SERVE_BATCH])
                    for compressed in await in_thread(read, limiter=self._threads):
                        self.served_bytes += len(compressed)
                        await stream.send_message(compressed)

    def _read_cache(self, digests: list[bytes]) -> list[bytes]:
        return [self._cache.get(digest) or b"" for digest in digests]

    async def _preconnect(self, node_id: str) -> None:
        """Connect before the first read, which has no time to wait for both sides' leases."""
        with trio.move_on_after(PRECONNECT_TIMEOUT), suppress(AenvError):
            stream = await self._port.open(node_id)
            self._idle_streams.setdefault(node_id, []).append(stream)

    async def _ask(self, node_id: str, frames: Sequence[Frame], found: dict[bytes, bytes]) -> None:
        """Fetch the frames that `found` still lacks from one peer, and record how it answered."""
        wanted = [frame for frame in frames if frame.digest not in found][: frame_wire.MAX_FRAMES]
        before = len(found)
        try:
            await self._request(node_id, wanted, found)
        except BadMessage as error:
            log.warning("node %s sent wrong bytes, and is avoided for now: %s", node_id, error)
            self._sources.record_corruption(node_id, trio.current_time())
        except (AenvError, trio.BrokenResourceError, trio.TooSlowError) as error:
            log.debug("no frames from node %s: %r", node_id, error)
            self._sources.record_failure(node_id, trio.current_time())
            self._close_idle_of(node_id)
        else:
            layer_id, had_any = frames[0].layer_id, len(found) > before
            self._sources.record_answer(node_id, layer_id, trio.current_time(), had_any=had_any)

    async def _request(self, node_id: str, frames: list[Frame], found: dict[bytes, bytes]) -> None:
        idle = self._idle_streams.setdefault(node_id, [])
        with trio.fail_after(STALL_TIMEOUT) as stall:
            stream = idle.pop() if idle else await self._port.open(node_id)
            try:
                await stream.send_message(frame_wire.encode_request(frames))
                for frame in frames:
                    if compressed := await stream.receive_message(frame.length):
                        if not frame.matches(compressed):
                            raise BadMessage(f"a frame of layer {frame.layer_id} fails its hash")
                        found[frame.digest] = compressed
                        stall.relative_deadline = STALL_TIMEOUT
            except BaseException:
                stream.close()
                raise
        if self._idle_streams.get(node_id) is idle:
            idle.append(stream)
        else:  # The others were closed meanwhile.
            stream.close()

    def _close_idle_of(self, node_id: str) -> None:
        for stream in self._idle_streams.pop(node_id, ()):
            stream.close()
