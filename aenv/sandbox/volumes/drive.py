"""The one drive through which a guest has all its volumes.

A restored VMM can get no new device. So every guest boots with this drive, empty, and a start puts
a COW disk of each volume in one of its slots.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Self

from aenv.config import GIB, MAX_VOLUME_SIZE
from aenv.errors import GuestUnresponsive
from aenv.sandbox.snapshot import VolumeView
from aenv.storage.blocks.client import BlockClient, CowDiskFile, SlottedFile
from aenv.storage.pins import Pins
from aenv.storage.records import DriveMount, StackRecord, VolumeMount
from aenv.tasks import gather, time_limit
from aenv.vm.guest import Guest
from aenv.vm.guest.volumes import Partition

# Guests' memory holds this geometry, so it can never change.
SLOTS, SLOT_SIZE = 16, 1 << 42
UNUSED_SLOTS = 1  # Or a kernel that boots would take a partition table from the first volume.
assert MAX_VOLUME_SIZE <= SLOT_SIZE

# In a manifest it is an empty drive that is not mounted, which any release can restore.
MOUNT = DriveMount(id=".volumes", path="", read_only=False)
STACK = StackRecord(size=(UNUSED_SLOTS + SLOTS) * SLOT_SIZE, layers=())

GROWTH_STEP, STEP_TIMEOUT = 32 * GIB, 120.0


class VolumeDrive:
    def __init__(self, file: SlottedFile, device: str, owner: int, exits: AsyncExitStack) -> None:
        self.file = file
        self.disks: list[CowDiskFile] = []  # By slot.
        self._mounts: list[VolumeMount] = []
        self._device = device
        self._owner = owner
        self._exits = exits

    @classmethod
    @asynccontextmanager
    async def attach(cls, blocks: BlockClient, device: str, owner: int) -> AsyncIterator[Self]:
        # Its file goes first, so that no write to it finds a disk missing.
        async with (
            AsyncExitStack() as exits,
            blocks.attach_slotted(STACK.size, SLOT_SIZE, owner) as file,
        ):
            yield cls(file, device, owner, exits)

    @property
    def writable_slots(self) -> list[int]:
        return [slot for slot, mount in enumerate(self._mounts) if mount.mode != "ro"]

    async def bind(self, views: Sequence[VolumeView]) -> None:
        """Put volumes in the next slots, before the guest runs.

        A read-only one gets an overlay too: the guest's root could write to it whatever its mount.
        """
        for view in views:
            disk = await self._exits.enter_async_context(view.stack.attach(self._owner))
            await self.file.bind(UNUSED_SLOTS + len(self.disks), disk)
            self.disks.append(disk)
            self._mounts.append(view.mount)

    async def mount(self, guest: Guest, first_slot: int) -> None:
        slots = range(first_slot, len(self.disks))
        await guest.volumes.mount(self._device, [self._partition(slot) for slot in slots])

    async def grow_towards(self, guest: Guest, slot: int, size: int) -> None:
        """Grow a volume by one step. The guest cannot freeze it meanwhile, so steps are short."""
        await self.disks[slot].grow(min(size, self.disks[slot].size + GROWTH_STEP))
        with time_limit(
            STEP_TIMEOUT, GuestUnresponsive("the guest did not grow the volume in time")
        ):
            await guest.volumes.grow(self._device, self._partition(slot))

    async def flush(self) -> None:
        if self.disks:
            await self.file.flush()

    async def seal(self, pins: Pins, slots: Sequence[int] | None = None) -> list[VolumeView]:
        """Seal some slots, or all. The guest must be stopped, or have frozen them."""
        slots = range(len(self.disks)) if slots is None else slots
        await self.flush()
        stacks = await gather(partial(self.disks[slot].seal, pins) for slot in slots)
        return [VolumeView(self._mounts[slot], x) for slot, x in zip(slots, stacks, strict=True)]

    def _partition(self, slot: int) -> Partition:
        mount = self._mounts[slot]
        size, is_read_only = self.disks[slot].size, mount.mode == "ro"
        return Partition(slot, (UNUSED_SLOTS + slot) * SLOT_SIZE, size, mount.path, is_read_only)
