"""Everything that a machine holds on the host."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from signal import SIGKILL

import trio

from aenv.errors import Damaged, VmmError
from aenv.sandbox.disks import Disks
from aenv.sandbox.metrics import Timing
from aenv.sandbox.pager import Pager
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.blocks.client import StackFile
from aenv.storage.pins import Pins
from aenv.storage.records import StackRecord
from aenv.vm.assets import Assets
from aenv.vm.drivers.base import Driver, Hardware, Vm
from aenv.vm.network.slots import Slot, SlotPool


class VmResources:
    """A VM's network slot, disks and VMM. They can be prepared before a sandbox needs them."""

    slot: Slot
    disks: Disks
    tools: StackFile
    pager: Pager
    captured_ram: StackFile  # The RAM that it began with, under the pages of every capture since.

    def __init__(self, driver: Driver, slots: SlotPool, assets: Assets) -> None:
        self.origin: Snapshot | None = None
        self._driver = driver
        self._slots = slots
        self._assets = assets
        self._vm: Vm | None = None
        self._exits = AsyncExitStack()
        self._pins = self._exits.enter_context(Pins())
        self._captured_pins = self._exits.enter_context(Pins())
        self._mapped_pins = self._exits.enter_context(Pins())

    @property
    def vm(self) -> Vm:
        assert self._vm is not None
        return self._vm

    @property
    def is_intact(self) -> bool:
        has_blocks = self.origin is None or not self.origin.lost.is_set()
        return has_blocks and not self.vm.process.ended.is_set()

    async def start_blank(self) -> None:
        await self._take_slot()
        self._vm = await self._driver.start_blank(self.slot)

    async def load(self, snapshot: Snapshot, timing: Timing) -> None:
        """Load a stopped VMM, on fresh overlays. A snapshot without memory will boot."""
        self.origin = self._pins.add(snapshot)
        memory, blocks = snapshot.memory, snapshot.disk.client
        await snapshot.prefetch()
        if self._vm is None:
            await self._take_slot()
        self.disks = Disks(snapshot)
        self._exits.push_async_callback(self.disks.detach)
        await self.disks.attach(self.slot.uid)
        if memory:
            ram, self.tools = memory.ram, memory.tools
        else:
            empty = StackRecord(size=snapshot.guest.memory, layers=())
            ram = await blocks.load(empty, self._pins)
            self.tools = await blocks.share_image(self._assets.tools)
        self.captured_ram = ram
        hardware = Hardware(
            slot=self.slot,
            cpus=snapshot.guest.cpus,
            memory=ram.size,
            ram=ram.path,
            disk=self.disks.root_path,
            tools=self.tools.path,
            drives=self.disks.drive_paths,
            systemd=snapshot.guest.systemd,
        )
        try:
            with timing.of("vmm"):
                if memory:
                    self._vm = await self._driver.restore(hardware, memory.vmm_state, self._vm)
                else:
                    self._vm = await self._driver.boot(hardware, self._vm)
                self.pager = Pager(self._vm, ram, self._mapped_pins)
                blocks.on_failed_page[self.slot.uid] = self._abort_if_ram
                self._exits.callback(blocks.on_failed_page.pop, self.slot.uid)
                if memory:
                    await self.pager.share_layers()
        except VmmError as error:
            if fault := await ram.fault() or await self.disks.fault():
                raise Damaged(fault) from error
            raise

    def set_origin(self, captured: Snapshot) -> None:
        """Count as loaded from a capture of its own guest, which has not run since."""
        self.origin = captured
        self._pins.replace(captured)

    def before_closing(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run this once the guest has ended, while its network still exists."""
        self._exits.push_async_callback(work)

    async def seal_ram(self) -> None:
        """Add the pages that the VMM has just saved to `captured_ram`."""
        with Pins() as pins:
            self.captured_ram = await self.captured_ram.extend(self.vm.changed_pages, pins)
            self._captured_pins.replace(self.captured_ram)
        self.vm.changed_pages.unlink()
        self.pager.record_capture()

    async def read_fault(self) -> str | None:
        for file in self.pager.files:
            if fault := await file.fault():
                return fault
        return await self.disks.fault()

    async def waits_for_reads(self) -> bool:
        files = *self.pager.files, self.tools, *self.disks.files()
        return await self.tools.client.has_slow_reads(*files)

    def abort(self) -> None:
        if self._vm is not None:
            self._vm.process.signal(SIGKILL)

    async def aclose(self) -> None:
        self.abort()
        with trio.CancelScope(shield=True):
            await self._exits.aclose()

    def _abort_if_ram(self, name: str) -> None:
        # A disk gives its guest an error, but KVM tries a page of RAM again for ever.
        if any(file.is_mapped_through(name) for file in self.pager.files):
            self.abort()

    async def _take_slot(self) -> None:
        self.slot = await self._exits.enter_async_context(self._slots.take())
        # After the disks are detached, since a VMM that waits for its disk cannot die.
        self._exits.push_async_callback(self._close_vm)

    async def _close_vm(self) -> None:
        if self._vm is not None:
            await self._vm.aclose()
