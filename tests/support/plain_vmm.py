"""A plain process that maps a file as a VMM maps RAM. It reads and writes where it is told to.

Run as a program, it is that process. Its filter kills it for the calls of a remap.
"""

import json
import mmap
import os
import signal
import sys
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import trio
from xxhash import xxh3_64_hexdigest

from aenv.vm import linux
from aenv.vm.drivers.base import Vm
from aenv.vm.drivers.guest_ram import PAGE, GuestRam
from aenv.vm.isolation import seccomp
from aenv.vm.isolation.child_processes import open_launcher

KILL_PROCESS, SOCKETPAIR = 0x8000_0000, 53


class PlainVm:
    forbids_remap = True
    remap, resident = Vm.remap, Vm.resident

    def __init__(self, process, orders, file, region_sizes):
        self.process, self.ram = process, GuestRam(process.pid, file, region_sizes)
        self._orders = orders

    async def order(self, *words):
        await self._orders.send_all(json.dumps(words).encode())
        return json.loads(await self._orders.receive_some() or '"ended"')


@asynccontextmanager
async def plain_vm(file, region_sizes):
    ours, theirs = trio.socket.socketpair(type=trio.socket.SOCK_STREAM)
    async with open_launcher(has_run_folder=True) as launcher, trio.SocketStream(ours) as orders:
        with theirs:
            os.set_blocking(theirs.fileno(), True)
            command = [sys.executable, __file__, file, *map(str, region_sizes)]
            process = await launcher.spawn(command, stdin=theirs.fileno())
        vm = PlainVm(process, orders, file, region_sizes)
        assert await vm.order("write", 0, 0, 0) is None, process.output
        yield vm


class Guest:
    def __init__(self, path, sizes):
        self.regions, offset = [], 0
        with Path(path).open("rb") as file:
            for size in sizes:
                self.regions.append(mmap.mmap(file.fileno(), size, mmap.MAP_PRIVATE, offset=offset))
                offset += size
        self.is_counting, self.counted = False, 0

    def find(self, page):
        for region in self.regions:
            if page < len(region) // PAGE:
                return region, page * PAGE
            page -= len(region) // PAGE
        raise IndexError(page)

    def write(self, start, end, value):
        for page in range(start, end):
            region, at = self.find(page)
            region[at : at + 8] = (value + page).to_bytes(8)

    def discard(self, page):
        """As the balloon does. The guest then writes all of it before it reads."""
        region, at = self.find(page)
        region.madvise(mmap.MADV_DONTNEED, at, PAGE)
        region[at : at + PAGE] = bytes(PAGE)

    def digest(self):
        return [xxh3_64_hexdigest(region) for region in self.regions]

    def start_counting(self, pages):
        """Add 1 to a counter in each of these pages, over and over."""

        def count():
            while self.is_counting:
                for region, at in map(self.find, pages):
                    region[at : at + 8] = (int.from_bytes(region[at : at + 8]) + 1).to_bytes(8)
                self.counted += 1

        for region, at in map(self.find, pages):
            region[at : at + 8] = bytes(8)
        self.is_counting, self.pages, self.thread = True, pages, threading.Thread(target=count)
        self.thread.start()

    def stop_counting(self):
        self.is_counting = False
        self.thread.join()
        counters = {int.from_bytes(x[at : at + 8]) for x, at in map(self.find, self.pages)}
        return self.counted, sorted(counters)

    def forbidden_call(self):
        trio.socket.socketpair()


def main():
    guest = Guest(sys.argv[1], list(map(int, sys.argv[2:])))
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR2])
    steps = [(seccomp.LOAD, 0, 0, seccomp.CALL_NUMBER), (seccomp.JUMP_IF_EQUAL, 0, 1, SOCKETPAIR)]
    steps += [(seccomp.RETURN, 0, 0, KILL_PROCESS), (seccomp.RETURN, 0, 0, seccomp.ALLOW)]
    linux.filter_system_calls(seccomp.encode(steps))
    while order := os.read(0, 1 << 20):
        name, *arguments = json.loads(order)
        os.write(0, json.dumps(getattr(guest, name)(*arguments)).encode())


if __name__ == "__main__":
    main()
