"""Reclaims the memory that reads and writes have used. It sleeps while there is none."""

import trio

from aenv.storage.blocks.files import File, Files
from aenv.storage.blocks.tuning import trim_heap
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.frame_reader import FrameReader
from aenv.storage.layers.slotted_disk import SlottedDisk
from aenv.storage.pins import Pins
from aenv.tasks import in_thread

RECLAIM_INTERVAL = 2.0
# Reads may bring an idle overlay's pages back, so several passes drop them.
OVERLAY_PASSES = 3
DECODED_FRAME_TTL = 6.0


class Reclaimer:
    def __init__(self, files: Files, frames: FrameReader) -> None:
        self._files = files
        self._frames = frames
        # These hold names, so that a file which was released is not kept.
        self._used: set[str] = set()
        self._overlays: dict[str, int] = {}  # With the passes since each was last written.
        self._stale: set[str] = set()
        self._woken: set[str] = set()  # Page files, whose pages the guest now has.
        self._idle: set[str] = set()  # Those whose overlays' pages are to be dropped.
        self._has_idle = trio.Event()
        self._has_work = trio.Event()
        self._has_stale = trio.Event()

    def wake(self) -> None:
        self._has_work.set()

    def record_read(self, file: File) -> None:
        # The pages of a stack stay, since they are a guest's RAM or shared between guests.
        if isinstance(file.content, CowDisk | SlottedDisk):
            self._used.add(file.name)
        elif file.page_file:
            self._woken.add(file.name)
        self._has_work.set()

    def record_write(self, file: File) -> None:
        self._used.add(file.name)
        self._overlays[file.name] = 0
        self._has_work.set()

    async def take_stale(self) -> list[str]:
        """Wait for COW disks whose pages only repeat what a guest has, for the node to drop."""
        await self._has_stale.wait()
        stale, self._stale, self._has_stale = self._stale, set(), trio.Event()
        return list(stale)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._drop_overlay_pages_forever)  # Apart, as it waits for the disk.
            await self._reclaim_forever()

    async def _reclaim_forever(self) -> None:
        while True:
            await self._has_work.wait()
            await trio.sleep(RECLAIM_INTERVAL)
            self._has_work = trio.Event()
            self._find_stale_disks()
            self._find_idle_overlays()
            self._frames.evict_decoded(unused_for=DECODED_FRAME_TTL)
            if self._used or self._overlays or self._frames.decoded_bytes:
                self._has_work.set()
            await self._drop_woken_pages()
            await in_thread(trim_heap)

    async def _drop_woken_pages(self) -> None:
        names, self._woken = self._woken, set()
        for name in names:
            if (file := self._files.by_name.get(name)) and (pages := file.page_file):
                with Pins(pages):
                    await in_thread(pages.drop_pages)

    def _find_stale_disks(self) -> None:
        self._used &= self._files.by_name.keys()
        # Skip a disk that waits for the store, since the node's flush would wait with it.
        ready = {name for name in self._used if not self._files.by_name[name].reads}
        self._used -= ready
        self._stale = (self._stale | ready) & self._files.by_name.keys()
        if self._stale:
            self._has_stale.set()

    def _find_idle_overlays(self) -> None:
        self._idle |= {name for name, passes in self._overlays.items() if passes}
        self._overlays = {name: n + 1 for name, n in self._overlays.items() if n < OVERLAY_PASSES}
        self._has_idle.set()

    async def _drop_overlay_pages_forever(self) -> None:
        while True:
            while not self._idle:
                await self._has_idle.wait()
                self._has_idle = trio.Event()
            name = self._idle.pop()
            file = self._files.by_name.get(name)
            if file and isinstance(file.content, CowDisk) and (overlay := file.content.overlay):
                await overlay.sync(drop_pages=True)
