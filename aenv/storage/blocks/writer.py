"""Carries guests' writes to their overlays in threads: in order for each disk, and side by side.

A write is answered once its overlay has it. Until then the kernel counts its pages as dirty, so
the mount's limit on those bounds what waits here.
"""

import errno
import mmap
import os
from collections import deque

import trio

from aenv.config import MIB
from aenv.storage.blocks import fuse_wire as wire
from aenv.storage.blocks.files import File, Files
from aenv.storage.blocks.memory_reclaimer import Reclaimer
from aenv.storage.blocks.stalls import Stalls
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.parts import Piece
from aenv.storage.pins import Pins

# One turn in a thread. The disk's budget is checked between turns, and other requests are served.
BATCH_SIZE, BATCH_WRITES = 2 * MIB, 128
MAX_SPARE_BUFFERS = 8

# The request's number, the first block, the content, and the buffer that this lies in.
_Request = tuple[int, int, Piece, memoryview | None]


class Writer:
    def __init__(
        self, device: int, files: Files, stalls: Stalls, reclaimer: Reclaimer, nursery: trio.Nursery
    ) -> None:
        self._device = device
        self._files = files
        self._stalls = stalls
        self._reclaimer = reclaimer
        self._nursery = nursery
        self._queues: dict[File, deque[_Request]] = {}  # Each has a task, until it is empty.
        self._spare_buffers: deque[memoryview] = deque(maxlen=MAX_SPARE_BUFFERS)

    def take_buffer(self) -> memoryview:
        """Return room for one request. Its pages come only as the kernel fills them."""
        if self._spare_buffers:
            return self._spare_buffers.pop()
        return memoryview(mmap.mmap(-1, wire.MAX_REQUEST, mmap.MAP_PRIVATE))

    def add(
        self, file: File, number: int, start: int, content: Piece, buffer: memoryview | None = None
    ) -> None:
        """Queue a write. A `buffer` that holds its content is used again afterwards."""
        if (queue := self._queues.get(file)) is None:
            queue = self._queues[file] = deque()
            self._nursery.start_soon(self._drain, file, queue)
        queue.append((number, start, content, buffer))

    async def _drain(self, file: File, queue: deque[_Request]) -> None:
        disk = file.content
        assert isinstance(disk, CowDisk)
        while queue:
            async with disk.changing:
                if file.name not in self._files.by_name:
                    break
                batch = _take_batch(queue)
                with Pins(disk):
                    await self._stalls.write(file.name, disk, [each[1:3] for each in batch])
            self._reclaimer.record_write(file)
            replies = [wire.written(number, len(content)) for number, _, content, _ in batch]
            self._spare_buffers += (buffer for _, _, _, buffer in batch if buffer)
            if self._stalls.must_wait(file.name, disk):
                self._nursery.start_soon(self._send_later, file.name, disk, replies)
            else:
                self._send(replies)
        del self._queues[file]
        # What is left is of a disk that was released.
        self._send([wire.reply_header(number, 0, errno.EIO) for number, *_ in queue])

    async def _send_later(self, name: str, disk: CowDisk, replies: list[bytes]) -> None:
        """Reply after the stall or the sync. Until then the limit on dirty pages holds it back."""
        await self._stalls.wait(name, disk)
        self._send(replies)

    def _send(self, replies: list[bytes]) -> None:
        for reply in replies:
            try:
                os.write(self._device, reply)
            except FileNotFoundError:
                continue  # The kernel has given the request up.


def _take_batch(queue: deque[_Request]) -> list[_Request]:
    batch: list[_Request] = []
    size = 0
    for _ in range(min(len(queue), BATCH_WRITES)):
        batch.append(request := queue.popleft())
        if (size := size + len(request[2])) >= BATCH_SIZE:
            break
    return batch
