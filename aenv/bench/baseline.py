"""The baseline: the same VMM, kernel and agent, driven directly from plain warm files.

It has no HTTP and no layers. Whatever it needs beyond the VMM (a network, a copy of the disk, one
file of all the RAM) is made while no clock runs.
"""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import trio

from aenv.config import MIB
from aenv.errors import GuestError
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.sparse_file import SparseFile
from aenv.storage.pins import Pins
from aenv.template.boot import warm_up
from aenv.vm.drivers.base import Driver, Hardware, Vm
from aenv.vm.guest import Guest
from aenv.vm.network.slots import SlotPool

USER = "user"
COPY_BLOCKS = 4 * MIB // BLOCK_SIZE


@dataclass(frozen=True)
class BareSnapshot:
    """A snapshot as plain files."""

    cpus: int
    ram: Path
    disk: Path
    state: bytes | None

    def delete(self) -> None:
        self.ram.unlink()
        self.disk.unlink()


class BareVm:
    def __init__(self, driver: Driver, hardware: Hardware, state: bytes | None) -> None:
        self.hardware = hardware
        self.state = state
        self.vm: Vm
        self.guest: Guest
        self._driver = driver

    async def start(self) -> None:
        self.guest = Guest(self.hardware.slot.new_socket)
        if self.state is None:
            self.vm = await self._driver.boot(self.hardware)
            await self.vm.resume()
            await self.guest.wait_booted()
            await self.guest.prepare()
        else:
            self.vm = await self._driver.restore(self.hardware, self.state)
            await self.vm.resume()
        await self.guest.reset({"E2B_SANDBOX": "true"})

    async def run(self, command: str) -> None:
        """Run a command as the SDK would."""
        result = await self.guest.run(["/bin/bash", "-l", "-c", command], user=USER)
        if result.exit_code:
            raise GuestError(f"`{command}` failed on the bare VMM: {result.stderr!r}")

    async def start_and_run(self) -> None:
        await self.start()
        await self.run("true")

    async def save(self) -> None:
        """Make an incremental capture, which leaves the guest stopped."""
        await self.vm.stop()
        self.state = await self.vm.save()

    async def save_and_resume(self) -> None:
        await self.save()
        await self.vm.resume()

    async def aclose(self) -> None:
        if hasattr(self, "vm"):
            self.guest.close()
            await self.vm.aclose()


class BareVmm:
    def __init__(self, driver: Driver, slots: SlotPool, folder: Path, tools: Path) -> None:
        self._driver = driver
        self._slots = slots
        self._folder = folder
        self._tools = tools

    async def make_template(self, base: Path, cpus: int, memory: int) -> BareSnapshot:
        async with self.boot(base, cpus, memory) as machine:
            await warm_up(machine.guest, USER)
            return await self._capture(machine)

    @asynccontextmanager
    async def boot(self, disk: Path, cpus: int, memory: int) -> AsyncIterator[BareVm]:
        with (blank := self._new_file()).open("wb") as file:
            file.truncate(memory)
        async with self.prepare(BareSnapshot(cpus, blank, disk, None)) as machine:
            await machine.start()
            yield machine
        blank.unlink()

    @asynccontextmanager
    async def prepare(self, snapshot: BareSnapshot) -> AsyncIterator[BareVm]:
        """Prepare a VM that only has to be started."""
        async with self.prepare_many(snapshot, 1) as (machine,):
            yield machine

    @asynccontextmanager
    async def prepare_many(self, snapshot: BareSnapshot, count: int) -> AsyncIterator[list[BareVm]]:
        """Prepare VMs that share one copy of the disk. Of several, none may write to it.

        A copy for each would not fit a small host's page cache, and cold files would slow them.
        """
        async with AsyncExitStack() as stack:
            disk = await self.copy(snapshot.disk)
            stack.callback(disk.unlink)
            disk.chmod(0o666)
            machines, memory = [], snapshot.ram.stat().st_size
            for _ in range(count):
                slot = await stack.enter_async_context(self._slots.take())
                hardware = Hardware(slot, snapshot.cpus, memory, snapshot.ram, disk, self._tools)
                machines.append(BareVm(self._driver, hardware, snapshot.state))
                stack.push_async_callback(machines[-1].aclose)
            yield machines

    async def capture_of(self, snapshot: BareSnapshot, command: str = "true") -> BareSnapshot:
        """Restore a snapshot, run one command, and capture the result."""
        async with self.prepare(snapshot) as machine:
            await machine.start()
            await machine.run(command)
            return await self._capture(machine)

    async def _capture(self, machine: BareVm) -> BareSnapshot:
        await machine.save()
        await machine.vm.process.kill()
        return await self.export(machine)

    async def export(self, machine: BareVm) -> BareSnapshot:
        """Copy what the VM's `save` saved to new files. The guest must not have run since."""
        ram = await self.copy(machine.hardware.ram, machine.vm.changed_pages)
        disk = await self.copy(machine.hardware.disk)
        return BareSnapshot(machine.hardware.cpus, ram, disk, machine.state)

    async def copy(self, *sources: Path) -> Path:
        """Copy the first file to a new sparse one, and write the others' blocks over it."""
        target = self._new_file()
        await trio.to_thread.run_sync(_merge_files, sources, target)
        return target

    def _new_file(self) -> Path:
        path = self._folder / secrets.token_hex(8)
        path.touch()
        path.chmod(self._driver.shared_file_mode | 0o200)
        return path


def _merge_files(sources: tuple[Path, ...], target: Path) -> None:
    with target.open("r+b", buffering=0) as copy, Pins() as pins:
        copy.truncate(sources[0].stat().st_size)
        for source in (pins.add(SparseFile.open(path)) for path in sources):
            for start, end in source.runs:
                for first in range(start, end, COPY_BLOCKS):
                    copy.seek(first * BLOCK_SIZE)
                    copy.write(source.read(first, min(end, first + COPY_BLOCKS)))
        os.fsync(copy.fileno())  # Or its write-back would slow whatever is timed next.
