"""What the kernel tells of other processes."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from aenv.config import KIB, MIB

_SCHEDULER_CLOCK = 2


def descendants(ancestor: int) -> dict[int, str]:
    """The command line of each, by its pid."""
    children: dict[int, list[Path]] = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = int((path / "stat").read_text().rpartition(")")[2].split()[1])
            children.setdefault(parent, []).append(path)
    found, parents = {}, [ancestor]
    for parent in parents:
        for path in children.get(parent, ()):
            with suppress(OSError):
                found[int(path.name)] = (path / "cmdline").read_text()
                parents.append(int(path.name))
    return found


def cpu_ms(pids: Iterable[int]) -> float:
    """The sum of schedstat over their threads, even those that have ended, in one call each."""
    # That is how clock_getcpuclockid, which Python lacks, names the clock of a process.
    return sum(time.clock_gettime(~pid << 3 | _SCHEDULER_CLOCK) for pid in pids) * 1000


def status_mib(pid: int, field: str) -> float:
    """A line of /proc/PID/status."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * KIB / MIB if found else 0


def private_guest_mib(vmm: int) -> float:
    """The pages that a VMM has copied out of its file of RAM."""
    smaps = Path(f"/proc/{vmm}/smaps").read_text()
    sizes = re.findall(r" /vm/ram\n(?:.*\n)*?Anonymous:\s+(\d+) kB", smaps)
    return sum(map(int, sizes)) * KIB / MIB


def programs_mib(pids: Iterable[int]) -> float:
    """What is resident of the programs and libraries that they map, each counted once."""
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
