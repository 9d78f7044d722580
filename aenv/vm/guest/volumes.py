"""The volumes that a guest has mounted, each a partition of its volume drive."""

import contextlib
import errno
import os
from collections.abc import Iterable
from typing import NamedTuple

from aenv.errors import GuestError, InvalidRequest
from aenv.vm.guest.files import DIRECTORY_MODE, ancestors_of
from aenv.vm.guest.freezes import frozen_by
from aenv.vm.guest.link import Link
from aenv.vm.guest.transfers import LargeBuffers
from aenv.vm.guest.volume_files import VolumeFiles
from aenv.vm.guest.wire import Call, Status

_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOATIME = 1, 2, 4, 1024
# The first two keep an idle mount from reading and writing all over its disk.
_OPTIONS = "noinit_itable,no_prefetch_block_bitmaps,errors=remount-ro"
_DAMAGED = (errno.EINVAL, errno.EUCLEAN, errno.EBADMSG)


class Partition(NamedTuple):
    """Where a volume is on the drive, in bytes, and where the guest sees it."""

    slot: int
    offset: int
    size: int
    path: str
    read_only: bool


class Volumes:
    def __init__(self, link: Link, buffers: LargeBuffers) -> None:
        self._link = link
        self._buffers = buffers

    async def mount(self, device: str, partitions: Iterable[Partition]) -> None:
        """Mount them in one round trip, making their folders if need be."""
        calls = [(each, call) for each in partitions for call in _mount_calls(device, each)]
        replies = await self._link.exchange(*(call for _, call in calls), reserved=True)
        for (partition, call), reply in zip(calls, replies, strict=True):
            if reply.status.errno and (call[0], reply.status.errno) != ("mkdir", errno.EEXIST):
                cause = _cause_of(reply.status)
                raise InvalidRequest(f"cannot mount a volume at '{partition.path}': {cause}")

    async def grow(self, device: str, partition: Partition) -> None:
        """Extend a mounted partition to its new size, and then its file system."""
        call = "grow_volume", partition.slot, device, partition.offset, partition.size
        (reply,) = await self._link.exchange(call, reserved=True)
        if reply.status.errno:
            cause = os.strerror(reply.status.errno).lower()
            raise GuestError(f"cannot grow the file system at '{partition.path}': {cause}")

    def frozen(self, slot: int) -> contextlib.AbstractAsyncContextManager[None]:
        """Freeze a volume in a clean state. A guest captured meanwhile thaws at its reset."""
        return frozen_by(self._link, ("freeze_volume", slot), "the volume")

    def files(self, slot: int) -> VolumeFiles:
        return VolumeFiles(self._link, self._buffers, slot)


def _mount_calls(device: str, partition: Partition) -> list[Call]:
    slot, offset, size, path, read_only = partition
    # Only the mount is read-only, since it may have to replay the journal.
    flags = _MS_NOSUID | _MS_NODEV | _MS_NOATIME | (_MS_RDONLY if read_only else 0)
    return [
        *(("mkdir", folder, DIRECTORY_MODE, 0, 0) for folder in ancestors_of(path)),
        ("mount_volume", slot, device, offset, size, path, flags, _OPTIONS),
    ]


def _cause_of(status: Status) -> str:
    cause = os.strerror(status.errno).lower()
    if status.step == "partition":
        return f"its partition cannot be added: {cause}"
    if status.step == "mount" and status.errno in _DAMAGED:
        return "its file system is damaged; mount an earlier version"
    if status.errno == errno.EXDEV:
        return "the path is a link to '/'"
    return cause
