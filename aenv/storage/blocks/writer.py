"""Carries guests' writes to their overlays in threads: in order for each disk, and side by side.

A write is answered once its overlay has it. Until then the kernel counts its pages as dirty, so
the mount's limit on those bounds what waits here.
"""

import errno
import os
from collections import deque
from collections.abc import Iterable

import trio

from aenv.config import MIB
from aenv.storage.blocks import fuse_wire as wire
from aenv.storage.blocks.files import File, Files
from aenv.storage.blocks.memory_reclaimer import Reclaimer
from aenv.storage.blocks.request_reader import PipedContent
from aenv.storage.blocks.stalls import Stalls
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.pins import Pins

# One turn in a thread. The disk's budget is checked between turns, and other requests are served.
BATCH_SIZE, BATCH_WRITES = 4 * MIB, 128

_Request = tuple[int, int, bytes | PipedContent]  # Its number, the first block, and the content.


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

    def add(self, file: File, number: int, start: int, content: bytes | PipedContent) -> None:
        if (queue := self._queues.get(file)) is None:
            queue = self._queues[file] = deque()
            self._nursery.start_soon(self._drain, file, queue)
        queue.append((number, start, content))

    async def _drain(self, file: File, queue: deque[_Request]) -> None:
        disk = file.content
        assert isinstance(disk, CowDisk)
        while queue:
            async with disk.changing:
                if file.name not in self._files.by_name:
                    break
                batch = _take_batch(queue)
                with Pins(disk):
                    await self._stalls.write(file.name, disk, [each[1:] for each in batch])
            _close_pipes(batch)
            self._reclaimer.record_write(file)
            replies = [wire.written(number, len(content)) for number, _, content in batch]
            if self._stalls.must_wait(file.name, disk):
                self._nursery.start_soon(self._send_later, file.name, disk, replies)
            else:
                self._send(replies)
        del self._queues[file]
        # What is left is of a disk that was released.
        self._send([wire.reply_header(number, 0, errno.EIO) for number, *_ in queue])
        _close_pipes(queue)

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


def _close_pipes(requests: Iterable[_Request]) -> None:
    for _, _, content in requests:
        if isinstance(content, PipedContent):
            content.close()


def _take_batch(queue: deque[_Request]) -> list[_Request]:
    batch: list[_Request] = []
    size = 0
    for _ in range(min(len(queue), BATCH_WRITES)):
        batch.append(request := queue.popleft())
        if (size := size + len(request[2])) >= BATCH_SIZE:
            break
    return batch
