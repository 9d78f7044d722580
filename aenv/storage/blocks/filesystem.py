"""Serves /dev/fuse: one folder, which cannot be listed, of stacks and COW disks.

A request is answered on the spot, from one buffer and without a task, if memory has the answer.
All that waits for a disk or the store, and all decoding, is left to tasks and threads. What has no
handler here gets ENOSYS, after which the kernel opens, closes and syncs files without asking. It
still writes out their pages, and an overlay need not outlive its node.

A request that is answered on the spot needs no pin: it cannot be interleaved with a release.
"""

import errno
import logging
import os
import stat
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import trio

from aenv.errors import AenvError
from aenv.storage.blocks import SPECULATIVE
from aenv.storage.blocks import fuse_wire as wire
from aenv.storage.blocks.files import File, Files
from aenv.storage.blocks.fuse_wire import Attributes, Opcode
from aenv.storage.blocks.memory_reclaimer import Reclaimer
from aenv.storage.blocks.request_reader import RequestReader
from aenv.storage.blocks.stalls import Stalls
from aenv.storage.blocks.writer import Writer
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.frame_reader import FrameReader
from aenv.storage.layers.parts import Part, Piece, files_of
from aenv.storage.layers.runs import BLOCK_SIZE, Run
from aenv.storage.layers.slotted_disk import SlottedDisk
from aenv.storage.pins import Pins
from aenv.tasks import in_thread

# How long requests may keep the node's calls and the fetches waiting.
TIME_SLICE = 0.001
# How many speculative reads have their frames decoded together.
SPECULATIVE_BATCH = 32
# In frames. A dataset is read a sample at a time, and what lies behind one is seldom wanted next.
VOLUME_FETCH_AFTER = 32

# Takes the request's number, its inode and its body. Returns the reply, or None to reply later.
Handler = Callable[[int, int, memoryview], Sequence[Piece] | None]

log = logging.getLogger(__name__)


class _Read(NamedTuple):
    number: int
    file: File
    offset: int
    size: int
    user: int

    @property
    def blocks(self) -> Run:
        return self.offset // BLOCK_SIZE, -(-(self.offset + self.size) // BLOCK_SIZE)

    def trim(self, pieces: list[Piece]) -> list[Piece]:
        """Cut whole blocks down to the bytes asked for, which differ only in a direct read."""
        skip = self.offset % BLOCK_SIZE
        if skip or self.size % BLOCK_SIZE:
            return [b"".join(pieces)[skip : skip + self.size]]
        return pieces


class BlockFilesystem:
    def __init__(
        self,
        device: int,
        files: Files,
        frames: FrameReader,
        reclaimer: Reclaimer,
        stalls: Stalls,
        nursery: trio.Nursery,
    ) -> None:
        self.wake_seconds = 0.0  # The waits for page files, added up over them.
        self._device = device
        self._files = files
        self._frames = frames
        self._reclaimer = reclaimer
        self._writer = Writer(device, files, stalls, reclaimer, nursery)
        self._requests = RequestReader(device)
        self._nursery = nursery
        # The kernel sends at most MAX_BACKGROUND_REQUESTS of these.
        self._speculative_reads: deque[_Read] = deque()
        # Those of them that wait for decoding. Each list has a task, which ends when it empties.
        self._undecoded: dict[File, list[tuple[_Read, list[Part], Pins]]] = {}
        self._failed_page = "", 0
        self._page_failed = trio.lowlevel.ParkingLot()
        self._handlers: dict[int, Handler] = {
            Opcode.INIT: lambda number, inode, body: [wire.accept_init(body)],
            Opcode.STATFS: lambda number, inode, body: [wire.STATFS],
            Opcode.LOOKUP: self._look_up,
            Opcode.GETATTR: self._get_attributes,
            Opcode.SETATTR: self._set_attributes,
            Opcode.READ: self._read,
            Opcode.WRITE: self._write,
        }

    async def serve(self) -> None:
        os.set_blocking(self._device, False)
        while True:
            if self._speculative_reads:
                await trio.lowlevel.checkpoint()
            else:
                await trio.lowlevel.wait_readable(self._device)
            deadline = time.perf_counter() + TIME_SLICE
            while self._step() and time.perf_counter() < deadline:
                pass

    async def invalidate(self, name: str) -> None:
        """Have the kernel drop a removed file's pages now, not when memory runs short."""
        with suppress(FileNotFoundError):  # It was never opened.
            await in_thread(os.write, self._device, wire.invalidate_entry(name))

    async def next_failed_page(self) -> tuple[str, int]:
        """Wait until the read of a single page fails, and return its file and its user id.

        A longer read is mostly read-ahead. If it fails, the kernel asks for the one page it needs.
        """
        await self._page_failed.park()
        return self._failed_page

    def _step(self) -> bool:
        """Serve one request, and return whether there may be more.

        Speculative reads alternate with the other requests, however many of them wait.
        """
        waiting = len(self._speculative_reads)
        try:
            request = self._requests.receive()
        except BlockingIOError:
            if not waiting:
                return False
        else:
            self._answer(request)
        if 0 < waiting == len(self._speculative_reads):
            self._answer_speculative(self._speculative_reads.popleft())
        return True

    def _answer(self, request: memoryview) -> None:
        opcode, number, inode = wire.HEADER.unpack_from(request)
        if (handler := self._handlers.get(opcode)) is None:
            if opcode not in wire.UNANSWERED:
                self._reply(number, (), errno.ENOSYS)
            return
        try:
            pieces = handler(number, inode, request[wire.HEADER.size :])
        except OSError as error:
            self._reply(number, (), error.errno or errno.EIO)
        else:
            if pieces is not None:
                self._reply(number, pieces)

    def _reply(self, number: int, pieces: Sequence[Piece], error: int = 0) -> None:
        header = wire.reply_header(number, sum(map(len, pieces)), error)
        try:
            os.writev(self._device, [header, *pieces])
        except FileNotFoundError:
            return  # The kernel has given the request up.

    def _look_up(self, number: int, inode: int, body: memoryview) -> list[Piece]:
        if file := self._files.by_name.get(wire.parse_name(body)):
            return [_attributes(file).as_entry()]
        raise _error(errno.ENOENT)

    def _get_attributes(self, number: int, inode: int, body: memoryview) -> list[Piece]:
        if inode == wire.ROOT:
            return [Attributes(inode, stat.S_IFDIR | 0o711).as_status()]
        return [_attributes(self._file(inode)).as_status()]

    def _set_attributes(self, number: int, inode: int, body: memoryview) -> list[Piece]:
        if not wire.sets_only_times(body):  # Write-back sends those, and they mean nothing here.
            raise _error(errno.EPERM)
        return self._get_attributes(number, inode, body)

    def _read(self, number: int, inode: int, body: memoryview) -> list[Piece] | None:
        file = self._file(inode)
        offset, size, flags = wire.TRANSFER.unpack_from(body)
        size = min(size, file.content.size - offset)
        if size <= 0:
            return []
        read = _Read(number, file, offset, size, self._requests.user)
        if flags & SPECULATIVE == SPECULATIVE:
            self._speculative_reads.append(read)
            return None
        if file.trace and not flags & os.O_DIRECT and not file.trace.admits(*read.blocks):
            raise _error(errno.EIO)
        self._reclaimer.record_read(file)
        file.working_set.add([read.blocks])
        parts = file.content.parts(*read.blocks, wait=False)
        fetch_after = VOLUME_FETCH_AFTER if isinstance(file.content, SlottedDisk) else 0
        pieces = self._frames.resolve_decoded(parts, read_ahead=True, fetch_after=fetch_after)
        if pieces is not None:
            return read.trim(pieces)
        use, otherwise = partial(self._send, read), partial(self._read_again, read)
        if not self._frames.resolve_cached(parts, use, otherwise):
            self._defer(read, parts)
        return None

    def _read_again(self, read: _Read) -> None:
        if read.file.inode in self._files.by_inode:
            self._defer(read, read.file.content.parts(*read.blocks, wait=False))
        else:
            self._send(read, None)

    def _defer(self, read: _Read, parts: list[Part]) -> None:
        waiting = trio.CancelScope()
        if not read.file.reads:
            read.file.waits_since = trio.current_time()
        read.file.reads[waiting] = trio.current_time()
        # A merge or a commit may replace them while the read waits.
        pins = Pins(*read.file.content.layers, *files_of(parts))
        self._nursery.start_soon(self._wait_for_frames, read, parts, waiting, pins)

    async def _wait_for_frames(
        self, read: _Read, parts: list[Part], waiting: trio.CancelScope, pins: Pins
    ) -> None:
        pieces = None
        with pins, waiting:
            try:
                # `_read` has counted it, with a volume's own rule for fetching ahead.
                is_volume = isinstance(read.file.content, SlottedDisk)
                pieces = await self._frames.resolve(parts, read_ahead=not is_volume)
            except (AenvError, OSError) as error:
                self._record_fault(read, error)
        del read.file.reads[waiting]
        if not read.file.reads:
            read.file.waited += (waited := trio.current_time() - read.file.waits_since)
            self.wake_seconds += waited if read.file.page_file else 0
        self._finish(read, pieces)

    def _record_fault(self, read: _Read, error: Exception) -> None:
        if read.file.fault is None:
            log.error("a guest's read failed: %s", error)
        read.file.fault = str(error)
        if read.size <= BLOCK_SIZE:
            self._failed_page = read.file.name, read.user
            self._page_failed.unpark_all()

    def _answer_speculative(self, read: _Read) -> None:
        file = read.file
        if file.inode not in self._files.by_inode:  # It was released while this was queued.
            return self._send(read, None)
        parts = file.content.parts(*read.blocks, wait=False)
        if (pieces := self._frames.resolve_decoded(parts, read_ahead=False)) is not None:
            return self._finish(read, pieces)
        if file not in self._undecoded:
            self._nursery.start_soon(self._decode_speculative, file)
        self._undecoded.setdefault(file, []).append((read, parts, Pins(*files_of(parts))))
        return None

    async def _decode_speculative(self, file: File) -> None:
        waiting = self._undecoded[file]
        while batch := waiting[:SPECULATIVE_BATCH]:
            del waiting[:SPECULATIVE_BATCH]
            results: Sequence[list[Piece] | None] = [None] * len(batch)
            if file.inode in self._files.by_inode:
                results = await self._frames.resolve_local([parts for _, parts, _ in batch])
            deadline = time.perf_counter() + TIME_SLICE
            for (read, _, pins), pieces in zip(batch, results, strict=True):
                pins.close()
                self._finish(read, pieces)
                if time.perf_counter() > deadline:
                    await trio.lowlevel.checkpoint()
                    deadline = time.perf_counter() + TIME_SLICE
        del self._undecoded[file]

    def _finish(self, read: _Read, pieces: list[Piece] | None) -> None:
        self._reclaimer.record_read(read.file)
        self._send(read, pieces)

    def _send(self, read: _Read, pieces: list[Piece] | None) -> None:
        """Answer a read, with an error if there are no pieces. Any thread may call this."""
        if pieces is None:
            self._reply(read.number, (), errno.EIO)
        else:
            self._reply(read.number, read.trim(pieces))

    def _write(self, number: int, inode: int, body: memoryview) -> list[Piece] | None:
        file = self._file(inode)
        offset, size, _ = wire.TRANSFER.unpack_from(body)
        if not isinstance(disk := file.content, CowDisk | SlottedDisk):
            raise _error(errno.EROFS)
        if offset % BLOCK_SIZE or size % BLOCK_SIZE or offset + size > disk.size:
            raise _error(errno.EINVAL)  # The page cache sends only whole pages.
        start = offset // BLOCK_SIZE
        if isinstance(disk, SlottedDisk):
            self._reclaimer.record_write(file)
            if (found := disk.locate(start, start + size // BLOCK_SIZE)) is None:
                # Kept, these would be without limit. Refused, they would fail the next flush.
                return [wire.WRITTEN_BODY.pack(size)]
            name, start = found
            if name not in self._files.by_name:
                raise _error(errno.EIO)
            file = self._files.by_name[name]
        self._writer.add(file, number, start, self._requests.take_content(body))
        return None

    def _file(self, inode: int) -> File:
        if file := self._files.by_inode.get(inode):
            return file
        raise _error(errno.EIO)


def _attributes(file: File) -> Attributes:
    return Attributes(file.inode, stat.S_IFREG | file.mode, file.owner, file.content.size)


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
