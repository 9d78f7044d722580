"""Reads frames from memory, the cache, peers, and last the store. Every frame is verified.

Only memory is read on the event loop. Threads read and write the cache, hash and decompress.
"""

import logging
import math
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import dropwhile, takewhile
from typing import Protocol

import trio
from cachetools import TTLCache
from outcome import Error, Outcome

from aenv.config import MIB
from aenv.errors import Damaged, Unavailable
from aenv.retry import delays
from aenv.storage.layers.decoded_frames import DecodedFrames
from aenv.storage.layers.format import FRAME_SIZE, Frame, LayerIndex, layer_key
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.frame_decoder import FrameDecoder
from aenv.storage.layers.parts import FilePart, Part, Piece, cut_frames, digests_of, files_of
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.spans import spans
from aenv.storage.pins import Pins
from aenv.storage.stores.base import MAX_READ_TRIES, Store
from aenv.tasks import gather, in_thread, race

# Reads that somebody waits for have their own threads: more than cores, as they wait for the disk.
MAX_READ_THREADS = 32
MAX_AHEAD_THREADS = min(max(len(os.sched_getaffinity(0)) - 1, 1), 8)  # A core is left for faults.
DECODE_BATCH = 16  # Frames for one turn in a thread. A reader of one of them waits for all.
# A sequential reader has up to twice this many decoded ahead, and asks each time it has read them.
STREAM_BATCH = 32
MAX_CONCURRENT_DECODE_AHEADS = 8
# Up to this size, it is quicker to look for all of a layer in the cache than to plan a prefetch.
MAX_CHECKED_FRAMES = 4096
PEER_SEARCH_INTERVAL = 1.0
WARNING_INTERVAL = 1.0  # In an outage, hundreds of reads may wait.
UPLOAD_TIMEOUT = 900.0
SEQUENTIAL_AFTER = 4
MAX_PREFETCH_FRAMES = 8 * MIB // FRAME_SIZE
MAX_CONCURRENT_PREFETCHES = 8
# A reader that has gone this far in order keeps only its last few frames decoded. So it does not
# push out those of RAM, and decodes into memory that it has just used, which is twice as fast.
STREAM_AFTER, STREAM_WINDOW = 64, 8
MAX_STREAKS = 1024
MAX_CONCURRENT_SPANS = 8
CACHE_SHARE = 4  # One working set, or one preview, may fill this part of the cache.

log = logging.getLogger(__name__)


class FramePeers(Protocol):
    """The caches of other nodes. It returns only verified frames, and never raises."""

    served_bytes: int

    def hint(self, peers_by_layer: Mapping[str, Sequence[str]]) -> None: ...

    async def fetch(self, frames: Sequence[Frame]) -> dict[bytes, bytes]:
        """Fetch those frames of one layer that peers have at hand, and return them by digest."""

    async def search(self, frame: Frame) -> bytes | None:
        """Ask even the peers that are unlikely to help."""


class FrameReader:
    def __init__(
        self,
        store: Store,
        cache: FrameCache,
        nursery: trio.Nursery,
        peers: FramePeers | None = None,
    ) -> None:
        self.peers = peers
        self.hits = self.misses = 0  # Reads of a frame that was on this node, and that was not.
        self.cache_read_bytes = 0
        self.fetched_bytes = 0
        self.peer_bytes = 0  # The part of those that came from peers.
        self._store = store
        self._cache = cache
        self._nursery = nursery
        self._decoded = DecodedFrames()
        self._claims: dict[bytes, trio.Event] = {}  # The frames being fetched or decoded.
        self._read_threads = trio.CapacityLimiter(MAX_READ_THREADS)
        self._ahead_threads = trio.CapacityLimiter(MAX_AHEAD_THREADS)
        self._decoder = FrameDecoder(cache)
        self._uploading = TTLCache[str, None](math.inf, UPLOAD_TIMEOUT, trio.current_time)
        self._prefetches = self._decode_aheads = 0
        self._warned_at = -math.inf
        self._spans = trio.Semaphore(MAX_CONCURRENT_SPANS)
        # For the frame that a sequential reader would want next: how many it has read in a row.
        self._streaks = OrderedDict[tuple[str, int], int]()

    async def resolve(self, parts: list[Part], *, read_ahead: bool = True) -> list[Piece]:
        """Resolve the parts, however long that takes."""
        pieces: list[Piece] = []
        with Pins(*files_of(parts)):
            for part in parts:
                if isinstance(part, FilePart):
                    file, start, end = part
                    pieces.append(await file.read_in_thread(start, end, self._read_threads))
                elif isinstance(part, tuple):
                    index, number, start, end = part
                    pieces.append(
                        (await self.read(index, number, read_ahead=read_ahead))[start:end]
                    )
                else:
                    pieces.append(part)
        return pieces

    def resolve_decoded(
        self, parts: list[Part], *, read_ahead: bool, fetch_after: int = 0
    ) -> list[Piece] | None:
        """Resolve the parts from memory, or return None.

        Nothing is fetched ahead of a reader until it has read `fetch_after` frames in order.
        """
        pieces: list[Piece] = []
        found: dict[tuple[LayerIndex, int], memoryview] = {}
        now, is_whole = trio.current_time(), True
        for part in parts:
            if not isinstance(part, tuple):
                pieces.append(part)
                continue
            if isinstance(part, FilePart):
                return None
            index, number, start, end = part
            if (view := found.get((index, number))) is None:
                view = self._decoded.get(index.digest(number), now)
                if read_ahead and (view is None or (index.id, number) in self._streaks):
                    self._prefetch_if_sequential(index, number, fetch_after)
                if view is None:
                    is_whole = False  # The other frames still count towards a streak.
                    continue
                found[index, number] = view
            pieces.append(view[start:end])
        if not is_whole:
            return None
        self.hits += len(found)
        return pieces

    def resolve_cached(
        self, parts: list[Part], use: Callable[[list[Piece]], None], otherwise: Callable[[], None]
    ) -> bool:
        """Start a thread that resolves the parts from the cache, and return whether it could.

        That thread calls `use`, so a page fault waits for no further turn of the event loop. If
        the cache fails it, the loop calls `otherwise`.
        """
        if files_of(parts) or not self._read_threads.available_tokens:
            return False
        found, wanted = self._find_decoded(parts)
        if not all(map(self._can_decode, wanted)):
            return False
        claim, token = self._claim(wanted), trio.lowlevel.current_trio_token()
        self._read_threads.acquire_on_behalf_of_nowait(claim)
        claim.callback(self._read_threads.release_on_behalf_of, claim)
        decoded: dict[bytes, memoryview] = {}

        def work() -> int | None:
            read_size = self._decoder.decode_cached(wanted, decoded)
            if len(decoded) < len(wanted):
                return None
            use(cut_frames(parts, found | decoded))
            return read_size

        def finish(result: Outcome[int | None]) -> None:
            with claim:
                self._decoded.add(decoded)
            if isinstance(result, Error) or (read_size := result.unwrap()) is None:
                otherwise()
            else:
                self.hits += len(found) + len(decoded)
                self.cache_read_bytes += read_size

        def deliver(result: Outcome[int | None]) -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(finish, result)

        try:
            trio.lowlevel.start_thread_soon(work, deliver)
        except RuntimeError:  # The host has no thread to spare.
            claim.close()
            return False
        return True

    async def resolve_local(self, reads: list[list[Part]]) -> list[list[Piece] | None]:
        """Resolve reads that nobody waits for. Those with a frame that is not here give None."""
        parts = [part for read in reads for part in read]
        with Pins(*files_of(parts)):
            found, wanted = self._find_decoded(parts)
            found |= await self._decode_in_background(wanted)
            results: list[list[Piece] | None] = []
            for read in reads:
                try:
                    results.append(
                        cut_frames([await self._read_file(part) for part in read], found)
                    )
                except (KeyError, OSError):
                    results.append(None)
        self.hits += len(found)
        return results

    def has_cached(self, index: LayerIndex) -> bool:
        """Whether a layer is known to be wholly in the cache."""
        count = index.frame_count
        return count <= MAX_CHECKED_FRAMES and self._cache.has_all(index.digests(0, count))

    @property
    def decoded_bytes(self) -> int:
        return self._decoded.size

    def evict_decoded(self, *, unused_for: float) -> None:
        self._decoded.evict(unused_for=unused_for)

    def expect_upload(self, layer_id: str) -> None:
        """Have reads wait for a layer that another node is uploading, and not call it missing."""
        self._uploading[layer_id] = None

    async def load(self, frames: Iterable[Frame]) -> None:
        """Bring frames into the cache, the first ones first, until the store fails."""
        wanted, room = [], self._cache.limit // CACHE_SHARE
        for frame in frames:
            if (room := room - max(frame.length, BLOCK_SIZE)) < 0:
                break
            if frame not in self._cache:
                wanted.append(frame)
        loads = (partial(self._load_span, span) for span in spans(wanted))
        with suppress(Unavailable):
            await gather(loads, limit=MAX_CONCURRENT_SPANS)

    async def _load_span(self, span: list[Frame]) -> None:
        async with self._spans:
            if missing := list(filter(self._is_missing, span)):
                with self._claim([frame.digest for frame in missing]):
                    await self._fetch_together(missing)
        for frame in span:  # Those that others had claimed.
            if (fetching := self._claims.get(frame.digest)) is not None:
                await fetching.wait()

    async def read(self, index: LayerIndex, number: int, *, read_ahead: bool = True) -> memoryview:
        """Return a decoded frame, waiting for as long as the store is unavailable.

        It does not give up, since a failed read of mapped RAM kills the guest.
        """
        frame = index.frame(number)
        if read_ahead and (
            frame.digest not in self._decoded or (index.id, number) in self._streaks
        ):
            self._prefetch_if_sequential(index, number, 0)
        if frame.digest in self._decoded or frame in self._cache:
            self.hits += 1
        else:
            self.misses += 1
        while (content := self._decoded.get(frame.digest, trio.current_time())) is None:
            if (claim := self._claims.get(frame.digest)) is not None:
                await claim.wait()
            elif frame in self._cache:
                await self._decode([frame.digest], self._read_threads)
            else:
                with self._claim([frame.digest]):
                    keep = partial(self._decoder.cache_and_decode, frame, await self._fetch(frame))
                    content = await in_thread(keep, limiter=self._read_threads)
                    self._decoded.add({frame.digest: content})
        return content

    async def _read_file(self, part: Part) -> Part:
        if isinstance(part, FilePart):
            return await part.file.read_in_thread(part.start, part.end, self._ahead_threads)
        return part

    def _find_decoded(self, parts: list[Part]) -> tuple[dict[bytes, memoryview], list[bytes]]:
        """Return the frames of these parts that are in memory, and the digests of the others."""
        found, wanted, now = {}, [], trio.current_time()
        for digest in digests_of(parts):
            if (content := self._decoded.get(digest, now)) is None:
                wanted.append(digest)
            else:
                found[digest] = content
        return found, wanted

    async def _decode_in_background(self, digests: list[bytes]) -> dict[bytes, memoryview]:
        """Decode those frames that are cached, in parallel, and return them."""
        found: dict[bytes, memoryview] = {}

        async def decode(batch: list[bytes]) -> None:
            async with self._ahead_threads:  # Claimed only now, so no reader waits in this queue.
                await self._decode(list(filter(self._can_decode, batch)), trio.CapacityLimiter(1))
            for digest in batch:
                if self._cache.has(digest) and (claim := self._claims.get(digest)) is not None:
                    await claim.wait()
                if content := self._decoded.get(digest, trio.current_time()):
                    found[digest] = content

        starts = range(0, len(digests), DECODE_BATCH)
        batches = (partial(decode, digests[start : start + DECODE_BATCH]) for start in starts)
        await gather(batches, limit=MAX_AHEAD_THREADS)
        return found

    async def _decode(self, digests: list[bytes], threads: trio.CapacityLimiter) -> None:
        """Bring cached frames into memory. A damaged one leaves the cache instead."""
        if digests:
            decoded: dict[bytes, memoryview] = {}
            with self._claim(digests):
                work = partial(self._decoder.decode_cached, digests, decoded)
                read_size = await in_thread(work, limiter=threads)
                self.cache_read_bytes += read_size
                self._decoded.add(decoded)

    def _prefetch_if_sequential(self, index: LayerIndex, number: int, fetch_after: int) -> None:
        if (index.id, number + 1) in self._streaks and (index.id, number) not in self._streaks:
            return  # It has been counted.
        streak = self._streaks[index.id, number + 1] = self._streaks.pop((index.id, number), 0) + 1
        if len(self._streaks) > MAX_STREAKS:
            self._streaks.popitem(last=False)
        if streak < SEQUENTIAL_AFTER:
            return
        if streak > STREAM_AFTER:
            self._decoded.discard(index.digest(number - STREAM_WINDOW))
        is_due = streak % STREAM_BATCH == 0 or streak in (STREAM_BATCH // 4, STREAM_BATCH // 2)
        if is_due and self._decode_aheads < MAX_CONCURRENT_DECODE_AHEADS:
            self._decode_aheads += 1
            digests = index.digests(number + 1, number + 1 + 2 * min(streak, STREAM_BATCH))
            self._nursery.start_soon(self._decode_ahead, digests)
        if streak < fetch_after:
            return
        # Never more than it has read so far, so that at most half of what is fetched is waste.
        window = min(streak, MAX_PREFETCH_FRAMES, self._cache.limit // FRAME_SIZE // 16)
        step = max(1, window // 4)  # Looking ahead at every frame would cost more than decoding it.
        if streak % step or self._cache.has_all(index.digests(number + 1, number + 1 + window)):
            return
        ahead = list(
            map(index.frame, range(number + 1, min(number + 1 + window, index.frame_count)))
        )
        if self._prefetches >= MAX_CONCURRENT_PREFETCHES:
            return
        missing = list(
            takewhile(self._is_missing, dropwhile(lambda f: not self._is_missing(f), ahead))
        )
        # A short run at the end of the window will grow, so it can wait.
        if missing and (len(missing) >= window // 2 or missing[-1] is not ahead[-1]):
            self._prefetches += 1
            self._nursery.start_soon(
                self._prefetch, missing, self._claim([frame.digest for frame in missing])
            )

    async def _decode_ahead(self, digests: list[bytes]) -> None:
        try:
            await self._decode(list(filter(self._can_decode, digests)), self._read_threads)
        finally:
            self._decode_aheads -= 1

    async def _prefetch(self, frames: list[Frame], claim: ExitStack) -> None:
        with claim, suppress(Unavailable):
            try:
                await self._fetch_together(frames)
            finally:
                self._prefetches -= 1

    async def _fetch_together(self, frames: list[Frame]) -> None:
        """Fetch neighbouring frames in one request. Damaged ones are left for a reader to find."""
        if found := await self._ask_peers(frames):
            await in_thread(self._cache_all, found)
        if not (rest := [frame for frame in frames if frame.digest not in found]):
            return
        first, last = rest[0], rest[-1]
        length = last.offset + last.length - first.offset
        span = await self._store.get_range(layer_key(first.layer_id), first.offset, length)
        self.fetched_bytes += len(span or b"")
        await in_thread(self._cache_intact, rest, span or b"")

    def _cache_all(self, found: dict[bytes, bytes]) -> None:
        for digest, compressed in found.items():
            self._cache.put(digest, compressed)

    def _cache_intact(self, frames: list[Frame], span: bytes) -> None:
        for frame in frames:
            start = frame.offset - frames[0].offset
            if frame.matches(compressed := span[start : start + frame.length]):
                self._cache.put(frame.digest, compressed)

    def _is_missing(self, frame: Frame) -> bool:
        return frame not in self._cache and frame.digest not in self._claims

    def _can_decode(self, digest: bytes) -> bool:
        """Whether a frame is in the cache, and nobody has decoded it or is doing so."""
        return self._cache.has(digest) and not (digest in self._claims or digest in self._decoded)

    def _claim(self, digests: list[bytes]) -> ExitStack:
        """Mark frames as being fetched or decoded. Others wait until the result is closed."""
        done, claim = trio.Event(), ExitStack()
        self._claims |= (claimed := dict.fromkeys(digests, done))

        @claim.callback
        def release() -> None:
            for digest in claimed:
                del self._claims[digest]
            done.set()

        return claim

    async def _fetch(self, frame: Frame) -> bytes:
        if self.peers is None:
            return await self._fetch_from_store(frame)
        if found := await self._ask_peers([frame]):
            return found[frame.digest]
        return await race(
            partial(self._fetch_from_store, frame), partial(self._search, self.peers, frame)
        )

    async def _ask_peers(self, frames: list[Frame]) -> dict[bytes, bytes]:
        found = await self.peers.fetch(frames) if self.peers else {}
        self._count_from_peers(sum(map(len, found.values())))
        return found

    async def _search(self, peers: FramePeers, frame: Frame) -> bytes:
        """Keep asking peers for a frame, for as long as the store keeps its read waiting."""
        while True:
            await trio.sleep(PEER_SEARCH_INTERVAL)
            if (compressed := await peers.search(frame)) is not None:
                self._count_from_peers(len(compressed))
                return compressed

    def _count_from_peers(self, size: int) -> None:
        self.fetched_bytes += size
        self.peer_bytes += size

    async def _fetch_from_store(self, frame: Frame) -> bytes:
        for _ in range(MAX_READ_TRIES):
            compressed = await self._get_with_retries(frame)
            if compressed is None:
                raise Damaged(f"layer {frame.layer_id} is missing from the store")
            self.fetched_bytes += len(compressed)
            if frame.matches(compressed):
                return compressed
        raise Damaged(f"layer {frame.layer_id} is damaged at byte {frame.offset}")

    async def _get_with_retries(self, frame: Frame) -> bytes | None:
        """Unlike `retry`, this never raises an outage, even under a caller's deadline."""
        key, waits, has_warned = layer_key(frame.layer_id), delays(), False
        while True:
            try:
                compressed = await self._store.get_range(key, frame.offset, frame.length)
                if compressed is not None or frame.layer_id not in self._uploading:
                    return compressed
            except Unavailable as error:
                if not has_warned and trio.current_time() >= self._warned_at + WARNING_INTERVAL:
                    log.warning("a read waits for the store: %s", error)
                    has_warned, self._warned_at = True, trio.current_time()
            await trio.sleep(next(waits))
