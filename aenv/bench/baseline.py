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
from aenv.template.boot import warm_up
from aenv.vm.drivers.base import Driver, Hardware, Vm
from aenv.vm.guest import Guest
from aenv.vm.network.slots import SlotPool

USER = "user"
COPY_BLOCKS = 4 * MIB // BLOCK_SIZE


@dataclass(frozen=True)
class Image:
    """A snapshot as plain files."""

    cpus: int
    ram: Path
    disk: Path
    state: bytes | None


class BareMachine:
    def __init__(self, bare: "Bare", hardware: Hardware, state: bytes | None) -> None:
        self.hardware = hardware
        self._bare = bare
        self._state = state
        self.vm: Vm
        self.guest: Guest

    async def start(self) -> None:
        driver, self.guest = self._bare.driver, Guest(self.hardware.slot.new_socket)
        if self._state is None:
            self.vm = await driver.boot(self.hardware)
            await self.vm.resume()
            await self.guest.wait_booted()
            await self.guest.prepare()
        else:
            self.vm = await driver.restore(self.hardware, self._state)
            await self.vm.resume()
        await self.guest.reset({"E2B_SANDBOX": "true"})

    async def run(self, command: str) -> None:
        """As the SDK runs it."""
        result = await self.guest.run(["/bin/bash", "-l", "-c", command], user=USER)
        if result.exit_code:
            raise GuestError(f"`{command}` failed on the bare VMM: {result.stderr!r}")

    async def start_and_answer(self) -> None:
        await self.start()
        await self.run("true")

    async def save(self) -> None:
        """An incremental capture, which leaves the guest stopped."""
        await self.vm.stop()
        self._state = await self.vm.save()

    async def save_and_proceed(self) -> None:
        await self.save()
        await self.vm.resume()

    async def save_and_end(self) -> None:
        await self.save()
        await self.vm.process.kill()

    async def image(self) -> Image:
        """What `save` saved. The guest must not have run since."""
        ram = await self._bare.copy(self.hardware.ram, self.vm.changed_pages)
        return Image(
            self.hardware.cpus, ram, await self._bare.copy(self.hardware.disk), self._state
        )


class Bare:
    def __init__(self, driver: Driver, slots: SlotPool, folder: Path, tools: Path) -> None:
        self.driver = driver
        self._slots = slots
        self._folder = folder
        self._tools = tools

    async def make_template(self, base: Path, cpus: int, memory: int) -> Image:
        async with self.boot(base, cpus, memory) as machine:
            await warm_up(machine.guest, USER)
            await machine.save_and_end()
            return await machine.image()

    @asynccontextmanager
    async def boot(self, disk: Path, cpus: int, memory: int) -> AsyncIterator[BareMachine]:
        with (blank := self._new_file()).open("wb") as file:
            file.truncate(memory)
        async with self.prepare(Image(cpus, blank, disk, None)) as machine:
            await machine.start()
            yield machine
        blank.unlink()

    @asynccontextmanager
    async def prepare(self, image: Image) -> AsyncIterator[BareMachine]:
        """A machine that only has to be started."""
        async with self.prepare_many(image, 1) as (machine,):
            yield machine

    @asynccontextmanager
    async def prepare_many(self, image: Image, count: int) -> AsyncIterator[list[BareMachine]]:
        """They share one copy of the disk, so of several none may be told to write to it.

        A copy for each would not fit a small host's page cache, and cold files would slow them.
        """
        async with AsyncExitStack() as stack:
            disk = await self.copy(image.disk)
            stack.callback(disk.unlink)
            disk.chmod(0o666)
            yield [await stack.enter_async_context(self._on(disk, image)) for _ in range(count)]

    @asynccontextmanager
    async def _on(self, disk: Path, image: Image) -> AsyncIterator[BareMachine]:
        async with self._slots.take() as slot:
            memory = image.ram.stat().st_size
            hardware = Hardware(slot, image.cpus, memory, image.ram, disk, self._tools)
            machine = BareMachine(self, hardware, image.state)
            try:
                yield machine
            finally:
                if hasattr(machine, "vm"):
                    machine.guest.close()
                    await machine.vm.aclose()

    async def capture_of(self, image: Image, command: str = "true") -> Image:
        """Of a machine that has run one command."""
        async with self.prepare(image) as machine:
            await machine.start()
            await machine.run(command)
            await machine.save_and_end()
            return await machine.image()

    async def copy(self, *sources: Path) -> Path:
        """A new sparse file of the first, with the blocks of the others written over it."""
        target = self._new_file()
        await trio.to_thread.run_sync(_overlay, sources, target)
        return target

    def discard(self, image: Image) -> None:
        image.ram.unlink()
        image.disk.unlink()

    def _new_file(self) -> Path:
        path = self._folder / secrets.token_hex(8)
        path.touch()
        path.chmod(self.driver.shared_file_mode | 0o200)
        return path


def _overlay(sources: tuple[Path, ...], target: Path) -> None:
    with target.open("r+b", buffering=0) as copy:
        copy.truncate(sources[0].stat().st_size)
        for source in map(SparseFile.open, sources):
            for start, end in source.runs:
                for first in range(start, end, COPY_BLOCKS):
                    copy.seek(first * BLOCK_SIZE)
                    copy.write(source.read(first, min(end, first + COPY_BLOCKS)))
        os.fsync(copy.fileno())  # Or its write-back would slow whatever is timed next.
