"""The Firecracker driver. It uses Diff snapshots, and the File backend for RAM."""

import json
import os
import re
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import pairwise
from pathlib import Path

import trio

from aenv import sockets
from aenv.config import GIB, KIB, MIB
from aenv.errors import VmmError
from aenv.vm.assets import Assets
from aenv.vm.drivers.base import CHANGED_PAGES, KERNEL_ARGUMENTS, RAM, STATE, Driver, Hardware, Vm
from aenv.vm.drivers.guest_ram import GuestRam
from aenv.vm.isolation.jail import VM_FOLDER, Jail
from aenv.vm.isolation.jailed_process import JailedProcess, VmmContext
from aenv.vm.network.nics import LINKS
from aenv.vm.network.slots import Slot

API_SOCKET = "api"
MAX_REPLY_SIZE = 64 * KIB
# It maps RAM in pieces, which end at these offsets of its file: devices have the gaps between.
REGION_EDGES = 3 * GIB, 255 * GIB
# Firecracker takes a few milliseconds to listen, and does not signal when it does.
FIRST_CONNECT_DELAY, CONNECT_DELAY_GROWTH, MAX_CONNECT_DELAY = 0.001, 1.25, 0.05

_ARGUMENTS = f"{KERNEL_ARGUMENTS} reboot=k i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd"
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3}) ")
_LENGTH = re.compile(rb"\r\nContent-Length: (\d{1,9})")


class FirecrackerVm(Vm):
    forbids_remap = True

    def __init__(self, jailed: JailedProcess) -> None:
        super().__init__(jailed)
        self.has_guest = False
        self.disk_rates: dict[str, int] = {}
        self._api: trio.socket.SocketType | None = None

    async def resume(self) -> None:
        if self.has_guest:
            await self.call("PATCH", "/vm", state="Resumed")
        else:
            await self.call("PUT", "/actions", action_type="InstanceStart")
            self.has_guest = True
        for name, rate in self.disk_rates.items():
            await self._limit_disk(name, rate)

    async def stop(self) -> None:
        await self.call("PATCH", "/vm", state="Paused")

    async def save(self) -> bytes:
        for name in self.disk_rates:  # Or the snapshot would carry this node's limit to others.
            await self._limit_disk(name, 0)
        # Where the file exists, Firecracker adds to it.
        files = {"snapshot_path": STATE, "mem_file_path": CHANGED_PAGES}
        await self.call("PUT", "/snapshot/create", snapshot_type="Diff", **files)
        return self._take_state()

    async def call(self, method: str, target: str, **fields: object) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        # Taken out while in use, so that a cancelled call leaves no half-read reply behind.
        api, self._api = self._api or await self._connect(), None
        body = json.dumps(fields)
        request = f"{method} {target} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        try:
            rest = sockets.send_now(api, request.encode())
            while rest:
                rest = rest[await api.send(rest) :]
            status, reply = await read_reply(api)
        except BaseException as error:
            api.close()
            if isinstance(error, OSError):
                raise await self._connection_error() from error
            raise
        self._api = api
        if status >= 300:
            raise VmmError(f"Firecracker refused {target}: {reply.decode(errors='replace')}")

    async def _limit_disk(self, name: str, rate: int) -> None:
        # A bucket refills only once it is empty, so after a rest it lets twice its size through.
        limiter = {"bandwidth": {"size": rate // 2, "refill_time": 500}}
        await self.call("PATCH", f"/drives/{name}", drive_id=name, rate_limiter=limiter)

    async def _connect(self) -> trio.socket.SocketType:
        delay = FIRST_CONNECT_DELAY
        while not self.process.ended.is_set():
            with suppress(FileNotFoundError, ConnectionRefusedError, BlockingIOError):
                return connect_now(f"{self.folder}/{API_SOCKET}")
            await trio.sleep(delay)
            delay = min(delay * CONNECT_DELAY_GROWTH, MAX_CONNECT_DELAY)
        raise await self._connection_error()

    async def _disconnect(self) -> None:
        if self._api is not None:
            self._api.close()


def connect_now(path: str) -> trio.socket.SocketType:
    """Connect to a Unix socket, which never waits. A link could name any, and is not followed."""
    found = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as api:
            api.connect(f"/proc/self/fd/{found}")
            return trio.socket.socket(api.family, api.type, api.proto, api.detach())
    finally:
        os.close(found)


async def read_reply(api: trio.socket.SocketType) -> tuple[int, bytes]:
    """Read a status and a body. Firecracker's replies have one form, so they need no h11."""
    received = b""
    while len(received) < MAX_REPLY_SIZE and (chunk := await sockets.receive(api)):
        head, is_whole, body = (received := received + chunk).partition(b"\r\n\r\n")
        if is_whole and (status := _STATUS.match(head)):
            length = _LENGTH.search(head)
            if not length or len(body) >= int(length[1]):
                return int(status[1]), body
    raise ConnectionError("Firecracker's reply is cut short, or is no HTTP")


class Firecracker(Driver):
    name = "firecracker"
    shared_file_mode = 0o444
    starts_blank = True
    footprint = 16 * MIB

    def __init__(self, context: VmmContext, assets: Assets, program: Path, version: str) -> None:
        devices = Path("/dev/kvm"), Path("/dev/net/tun")
        jail = Jail(program, [assets.kernel, assets.initramfs], devices)
        super().__init__(context, jail, version, _host_cpu())
        # It puts each of its threads under a seccomp filter unless told not to.
        self._command = [str(program), "--api-sock", API_SOCKET, "--level", "Error"]
        self._kernel, self._initramfs = assets.kernel, assets.initramfs

    async def start_blank(self, slot: Slot) -> FirecrackerVm:
        jailed = JailedProcess(self._context, self._jail, slot)
        async with jailed.starting(self._command, {}):
            return FirecrackerVm(jailed)  # Its first call connects, so a spare is never polled.

    async def boot(self, hardware: Hardware, blank: Vm | None = None) -> Vm:
        async with self._configured(hardware, None, blank) as vm:
            size = {"vcpu_count": hardware.cpus, "mem_size_mib": hardware.memory // MIB}
            await vm.call("PUT", "/machine-config", track_dirty_pages=True, **size)
            images = {"kernel_image_path": str(self._kernel), "initrd_path": str(self._initramfs)}
            arguments = _ARGUMENTS + hardware.boot_arguments
            await vm.call("PUT", "/boot-source", boot_args=arguments, **images)
            for name, disk in hardware.disks.items():
                drive = {"drive_id": name, "path_on_host": name, "is_read_only": disk.read_only}
                await vm.call("PUT", f"/drives/{name}", is_root_device=False, **drive)
            for link in LINKS:
                nic = {"iface_id": link.tap, "host_dev_name": link.tap, "guest_mac": link.guest_mac}
                await vm.call("PUT", f"/network-interfaces/{link.tap}", **nic)
            balloon = {"amount_mib": 0, "deflate_on_oom": False, "free_page_reporting": True}
            await vm.call("PUT", "/balloon", **balloon)
            return vm

    async def restore(self, hardware: Hardware, state: bytes, blank: Vm | None = None) -> Vm:
        async with self._configured(hardware, state, blank) as vm:
            await vm.call(
                "PUT",
                "/snapshot/load",
                snapshot_path=STATE,
                mem_backend={"backend_type": "File", "backend_path": RAM},
                # Without this, a Diff holds whatever happens to be in the page cache.
                track_dirty_pages=True,
            )
            vm.has_guest = True
            return vm

    @asynccontextmanager
    async def _configured(
        self, hardware: Hardware, state: bytes | None, blank: Vm | None
    ) -> AsyncIterator[FirecrackerVm]:
        vm = blank or await self.start_blank(hardware.slot)
        assert isinstance(vm, FirecrackerVm)
        try:
            await vm.jailed.configure(hardware.cpus, hardware.memory, hardware.files)
            file = None if state is None else VM_FOLDER / RAM
            vm.ram = GuestRam(vm.process.pid, file, _region_sizes(hardware.memory))
            if state is not None:
                vm.write_state(state)
            if rate := self._context.disk_rate:
                vm.disk_rates = dict.fromkeys(hardware.disks, rate)
            yield vm
        except BaseException:
            await vm.aclose()
            raise


def _region_sizes(memory: int) -> list[int]:
    edges = [0, *(edge for edge in REGION_EDGES if edge < memory), memory]
    return [end - start for start, end in pairwise(edges)]


def _host_cpu() -> str:
    first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    cpu = {key.strip(): value.strip() for key, value in re.findall(r"(.*?):(.*)", first)}
    # Skylake and Cascade Lake differ in their instructions, and in nothing here but the stepping.
    return "{vendor_id} family {cpu family} model {model} stepping {stepping}".format_map(cpu)
