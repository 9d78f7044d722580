"""Gives back the memory that reads and writes leave behind. It sleeps while there is none."""

import ctypes

import trio

from aenv.storage.blocks.files import File, Files
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.frame_reader import FrameReader

SWEEP_EVERY = 2.0
# The first sweep that finds a top quiet has the kernel write its pages out, and only a later one
# can drop them.
TOP_SWEEPS = 3
DECODED_FOR = 6.0


class Reclaimer:
    def __init__(self, files: Files, frames: FrameReader) -> None:
        self._files = files
        self._frames = frames
        # By name, so that a file which was released is not kept.
        self._used: set[str] = set()
        self._tops: dict[str, int] = {}  # With the sweeps since each was last written.
        self._stale: set[str] = set()
        self._has_work = trio.Event()
        self._has_stale = trio.Event()

    def wake(self) -> None:
        self._has_work.set()

    def note_read(self, file: File) -> None:
        """The pages of a stack stay, since they are a guest's RAM or shared between guests."""
        if isinstance(file.content, CowDisk):
            self._used.add(file.name)
        self._has_work.set()

    def note_write(self, file: File) -> None:
        self._used.add(file.name)
        self._tops[file.name] = 0
        self._has_work.set()

    async def take_stale(self) -> list[str]:
        """Wait for volumes whose pages only repeat what a guest has, for the node to drop."""
        await self._has_stale.wait()
        stale, self._stale, self._has_stale = self._stale, set(), trio.Event()
        return list(stale)

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            await trio.sleep(SWEEP_EVERY)
            self._has_work = trio.Event()
            self._sweep_volumes()
            await self._sweep_tops()
            self._frames.forget_decoded(unused_for=DECODED_FOR)
            if self._used or self._tops or self._frames.decoded_bytes:
                self._has_work.set()
            await trio.to_thread.run_sync(_return_free_memory)

    def _sweep_volumes(self) -> None:
        self._used &= self._files.by_name.keys()
        # The node would have to wait with a write that waits for the store.
        ready = {name for name in self._used if not self._files.by_name[name].reads}
        self._used -= ready
        self._stale = (self._stale | ready) & self._files.by_name.keys()
        if self._stale:
            self._has_stale.set()

    async def _sweep_tops(self) -> None:
        quiet = [name for name, sweeps in self._tops.items() if sweeps]
        self._tops = {name: n + 1 for name, n in self._tops.items() if n < TOP_SWEEPS}
        for name in quiet:
            if (file := self._files.by_name.get(name)) and isinstance(file.content, CowDisk):
                await trio.to_thread.run_sync(file.content.drop_pages)


def _return_free_memory() -> None:
    """glibc by itself keeps all that lies below the last thing in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
