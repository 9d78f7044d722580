"""Measures other processes, and drops files from the page cache."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from aenv.config import KIB, MIB
from aenv.vm import linux

# A VMM maps RAM from the file in its folder, or from those of the block server.
RAM_FILE = r"/vm/ram|/.*/[0-9a-f]{32}"


def descendants(ancestor: int) -> dict[int, str]:
    """Map the pid of each descendant to its command line."""
    found = {}
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(ancestor).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found[process.pid] = " ".join(process.as_dict(["cmdline"])["cmdline"] or ())
    return found


def cpu_ms(pids: Iterable[int]) -> float:
    """Total CPU time, including threads that have ended. psutil's would be in 10 ms ticks."""
    return sum(map(linux.cpu_seconds, pids)) * 1000


def written_mib(pids: Iterable[int]) -> float:
    """What processes have sent to the host's disks."""
    return sum(psutil.Process(pid).io_counters().write_bytes for pid in pids) / MIB


def status_mib(pid: int, field: str) -> float:
    """Read a size from /proc/PID/status, which has fields that psutil lacks."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * KIB / MIB if found else 0


def private_guest_mib(vmm: int) -> float:
    """The pages that a VMM has copied out of its files of RAM."""
    mappings = psutil.Process(vmm).memory_maps(grouped=False)
    of_ram = (x for x in mappings if re.fullmatch(RAM_FILE, x.path) and "x" not in x.perms)
    return sum(each.anonymous for each in of_ram) / MIB


def programs_mib(pids: Iterable[int]) -> float:
    """The resident size of the programs and libraries that processes map, each counted once."""
    resident: dict[tuple[str, str], int] = {}
    for pid in pids:
        with suppress(OSError):
            smaps = Path(f"/proc/{pid}/smaps").read_text()
            mappings = re.findall(
                r"^\w+-\w+ r-\S+ (\w+) \S+ \d+ +(/.*)\n(?:.*\n)*?Rss:\s+(\d+) kB", smaps, re.M
            )
            for offset, path, size in mappings:
                resident[path, offset] = max(int(size), resident.get((path, offset), 0))
    return sum(resident.values()) * KIB / MIB


def drop_page_cache(folder: Path) -> None:
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
