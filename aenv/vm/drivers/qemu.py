"""The QEMU driver: a microvm under software emulation, for hosts without KVM."""

import itertools
import json
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import trio

from aenv import sockets
from aenv.config import MIB
from aenv.errors import VmmError
from aenv.vm import linux
from aenv.vm.assets import Assets
from aenv.vm.drivers.base import KERNEL_ARGUMENTS, RAM, STATE, Driver, Hardware, Vm, parse_version
from aenv.vm.drivers.guest_ram import GuestRam
from aenv.vm.drivers.private_pages import PrivatePages
from aenv.vm.isolation import seccomp
from aenv.vm.isolation.jail import VM_FOLDER, Jail
from aenv.vm.isolation.jailed_process import JailedProcess, VmmContext
from aenv.vm.network.nics import LINKS

MAX_MESSAGE_SIZE = 1 * MIB

_ARGUMENTS = f"{KERNEL_ARGUMENTS} reboot=t mitigations=off tsc=reliable"
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"


class QemuVm(Vm):
    forbids_remap = False

    def __init__(self, jailed: JailedProcess, memory: int, monitor: trio.SocketStream) -> None:
        super().__init__(jailed)
        self.ram = GuestRam(self.process.pid, VM_FOLDER / RAM, [memory])
        self._pages = PrivatePages(self.ram)
        self._monitor = monitor
        self._received = b""
        self._is_frozen = False  # By `save`.
        self._numbers = itertools.count()

    @property
    def can_continue(self) -> bool:
        return self._pages.are_remembered

    async def resume(self) -> None:
        await self.call("cont")

    async def stop(self) -> None:
        await self.call("stop")

    async def save(self) -> bytes:
        # Despite its name this needs no Xen. It saves everything but RAM.
        await self.call("xen-save-devices-state", filename=STATE, live=False)
        await trio.to_thread.run_sync(self._pages.copy_changed, self.changed_pages)
        # Even a stopped QEMU takes packets from its taps, and they may be its successor's.
        self.process.signal(signal.SIGSTOP)
        self._is_frozen = True
        return self._take_state()

    async def load(self, source: str) -> None:
        events = [{"capability": "events", "state": True}]
        await self._send("qmp_capabilities", {})  # All at once, while it is still starting.
        await self._send("migrate-set-capabilities", {"capabilities": events})
        await self._send("migrate-incoming", {"uri": source})
        while (await self._receive()).get("data", {}).get("status") != "completed":
            pass  # If it fails, the process ends.

    async def call(self, command: str, **arguments: object) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        number = await self._send(command, arguments)
        while (await self._receive()).get("id") != number:
            pass

    async def _send(self, command: str, arguments: dict[str, object]) -> int:
        if self._is_frozen:
            self._is_frozen = False
            self.process.signal(signal.SIGCONT)
        number = next(self._numbers)
        message = json.dumps({"execute": command, "arguments": arguments, "id": number})
        try:
            if rest := sockets.send_now(self._monitor.socket, message.encode()):
                await self._monitor.send_all(rest)
        except trio.BrokenResourceError:
            raise await self._connection_error() from None
        return number

    async def _receive(self) -> dict[str, Any]:
        while b"\n" not in self._received:
            try:
                chunk = await sockets.receive(self._monitor.socket)
            except OSError:
                chunk = b""
            if not chunk or len(self._received) > MAX_MESSAGE_SIZE:
                raise await self._connection_error()
            self._received += chunk
        line, _, self._received = self._received.partition(b"\n")
        message: dict[str, Any] = json.loads(line)
        if "error" in message:
            raise VmmError(f"QEMU refused an order: {message['error']['desc']}")
        return message

    async def _disconnect(self) -> None:
        await self._monitor.aclose()


class Qemu(Driver):
    name = "qemu"
    # QEMU opens RAM for writing even to map it privately.
    shared_file_mode = 0o666
    starts_blank = False
    footprint = 96 * MIB

    def __init__(self, context: VmmContext, assets: Assets, program: Path, version: str) -> None:
        prefix = program.parents[1]
        own = [prefix / part for part in ("lib", "share/qemu", "share/seabios")]
        jail = Jail(program, [*own, assets.kernel, assets.initramfs])
        super().__init__(context, jail, version, "emulated")
        self._program = [str(program), "-sandbox", _SANDBOX]
        for folder in assets.qemu_firmware:
            self._program += ["-L", str(folder)]
        self._images = ["-kernel", str(assets.kernel), "-initrd", str(assets.initramfs)]

    async def boot(self, hardware: Hardware, blank: Vm | None = None) -> Vm:
        # The guest reads the host's cycle counter, and is too slow to measure its rate itself.
        rate = await trio.to_thread.run_sync(linux.measure_tsc_khz)
        arguments = f"{_ARGUMENTS} tsc_early_khz={rate}{hardware.boot_arguments}"
        async with self._start(hardware, [*self._images, "-append", arguments]) as vm:
            await vm.call("qmp_capabilities")
            return vm

    async def restore(self, hardware: Hardware, state: bytes, blank: Vm | None = None) -> Vm:
        if parse_version(self.version) >= (8, 2):
            async with self._start(hardware, ["-incoming", "defer"]) as vm:
                vm.write_state(state)
                await vm.load(f"file:{STATE}")
                return vm
        with open(os.memfd_create(STATE), "w+b", buffering=0) as file:  # noqa: ASYNC230
            os.pwrite(file.fileno(), state, 0)
            async with self._start(hardware, ["-incoming", "defer"], file.fileno()) as vm:
                await vm.load(f"fd:{file.fileno()}")
                return vm

    @asynccontextmanager
    async def _start(
        self, hardware: Hardware, options: list[str], *descriptors: int
    ) -> AsyncIterator[QemuVm]:
        taps = hardware.slot.open_taps()
        ours, theirs = trio.socket.socketpair()
        try:
            machine = _machine(hardware, taps, theirs.fileno(), self._context)
            async with JailedProcess(self._context, self._jail, hardware.slot).starting(
                [*self._program, *machine, *options],
                hardware.files,
                [*taps, theirs.fileno(), *descriptors],
                # To free a page, QEMU first punches a hole in the RAM file, which others share.
                seccomp.skipping("fallocate"),
                (hardware.cpus, hardware.memory),
            ) as jailed:
                theirs.close()
                yield QemuVm(jailed, hardware.memory, trio.SocketStream(ours))
        except BaseException:
            ours.close()
            theirs.close()
            raise


def _machine(hardware: Hardware, taps: list[int], monitor: int, context: VmmContext) -> list[str]:
    size = f"{hardware.memory // MIB}M"
    # A restore would otherwise empty the disks' page caches, which takes as long as they are big.
    drive = "if=none,format=raw,cache=unsafe,file.locking=off,file.drop-cache=off"
    drive += f",throttling.bps-total={context.disk_rate}" if context.disk_rate else ""
    options = f"""
        -S -nodefaults -no-user-config -no-reboot -display none -serial stdio
        -chardev socket,id=monitor,fd={monitor} -mon chardev=monitor,mode=control
        -accel tcg,tb-size={context.code_cache // MIB} -cpu max -smp {hardware.cpus} -m {size}
        -machine microvm,memory-backend=ram,rtc=on,pic=off,pit=off,suppress-vmdesc=on
        -object memory-backend-file,id=ram,size={size},mem-path={RAM},share=off
        -global virtio-mmio.force-legacy=false
        -global migration.store-global-state=off -global migration.send-configuration=off
    """
    for name, disk in hardware.disks.items():
        options += f" -drive {drive},id={name},file={name}" + ",readonly=on" * disk.read_only
        options += f" -device virtio-blk-device,drive={name}"
    for link, tap in zip(LINKS, taps, strict=True):
        options += f" -netdev tap,id={link.tap},fd={tap}"
        options += f" -device virtio-net-device,netdev={link.tap},mac={link.guest_mac}"
    return [*options.split(), "-device", "virtio-balloon-device,free-page-reporting=on"]
