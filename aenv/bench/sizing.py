"""Decides what a report may run on this host, so that it never overloads it."""

import resource
from pathlib import Path
from typing import NamedTuple

from aenv.bench.host_facts import Emulation, emulation_of, usable_cpus
from aenv.config import CPUS_PER_WORKER, GIB, MIB
from aenv.sandbox.host import Host
from aenv.storage.layers.disk_budget import Capacity

GUESTS_PER_CPU: dict[Emulation | None, int] = {None: 50, "QEMU": 16, "an outer VM": 10}
MEMORY_SHARE = 0.5  # Of what is available. The rest is for the nodes, and the host's own work.
MEMORY_PER_WORKER = GIB  # Of what is available. Two nodes run at once, and a worker takes a tenth.
# A guest that has run a command takes this beyond its VMM's footprint, and as much of the disk.
COMMAND_MEMORY = 16 * MIB
MIN_MEMORY, MIN_DISK = 256 * MIB, 3 * GIB
FILES_PER_GUEST, OTHER_FILES = 16, 512


class Need(NamedTuple):
    """The most that something takes at once."""

    guests: int = 0
    each: int = 0  # Memory that each guest changes. A sleep or a capture puts it on the disk too.
    memory: int = 0
    disk: int = 0


class Room(NamedTuple):
    """What the host has to spare."""

    cpus: int
    memory: int
    disk: int
    files: int
    emulation: Emulation | None
    footprint: int  # Of one VMM.

    @classmethod
    def of(cls, host: Host, folder: Path) -> "Room":
        return cls(
            cpus=usable_cpus(),
            memory=host.memory_pressure.refresh().available,
            disk=Capacity.of(folder).free,
            files=resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            emulation=emulation_of(host.driver.name),
            footprint=host.driver.footprint,
        )

    @property
    def workers(self) -> int:
        """The most workers that the memory and a cgroup's CPU quota allow."""
        return max(1, min(self.memory // MEMORY_PER_WORKER, self.cpus // CPUS_PER_WORKER))

    def shortage(self, need: Need) -> str | None:
        """Say why that does not fit, if it does not."""
        if need.guests > (most := self.cpus * GUESTS_PER_CPU[self.emulation]):
            kind = "emulated guests" if self.emulation else "guests"
            cpus = "1 CPU" if self.cpus == 1 else f"{self.cpus} CPUs"
            return f"it needs {need.guests} {kind} at once, and the limit for {cpus} is {most}"
        changed = need.guests * (COMMAND_MEMORY + need.each)
        memory = (MIN_MEMORY + need.memory + need.guests * self.footprint + changed) / MEMORY_SHARE
        if memory > self.memory:
            return f"it needs {_gib(memory)} of available memory, and there is {_gib(self.memory)}"
        if (disk := MIN_DISK + need.disk + changed) > self.disk:
            return f"it needs {_gib(disk)} of free disk space, and there is {_gib(self.disk)}"
        if (files := OTHER_FILES + need.guests * FILES_PER_GUEST) > self.files:
            return f"it needs {files} open files, and `ulimit -Hn` is {self.files}"
        return None


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
