"""Says whether the host has memory for another machine, by real use and not by promises."""

import math
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import trio

from aenv.config import GIB, MIB
from aenv.vm import linux
from aenv.vm.isolation.cgroups import own_folders

READ_INTERVAL = 0.1
MIN_RESERVE, MAX_RESERVE = 256 * MIB, 16 * GIB
# Shared guest RAM counts as available, so a host can thrash on it with plenty to show.
MAX_STALLED_PERCENT = 20.0

_TOTALS = re.compile(r"^Mem(?:Total|Available): +(\d+) kB", re.MULTILINE)
# The limit, the usage, and the lines of memory.stat that give the page cache.
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"
_CGROUP_V2 = "memory.max", "memory.current", r"^(?:in)?active_file (\d+)"


class Reading(NamedTuple):
    total: int
    available: int
    stalled_percent: float  # Of the last 10 s, in which all tasks waited for memory.


class MemoryPressure:
    def __init__(self, reserve: int | None, per_start: int, root: Path = Path("/")) -> None:
        self._root = root
        self._per_start = per_start
        self._cgroups = _memory_cgroups(root)
        self._reading, self._read_at = self._read(), -math.inf
        by_default = min(max(self._reading.total // 10, MIN_RESERVE), MAX_RESERVE)
        self.reserve = by_default if reserve is None else reserve

    @property
    def reading(self) -> Reading:
        if trio.current_time() >= self._read_at + READ_INTERVAL:
            with suppress(OSError):  # Out of descriptors, the last reading has to do.
                self._reading, self._read_at = self._read(), trio.current_time()
        return self._reading

    def shortage(self, starting: int = 0) -> str | None:
        """Say why one more machine cannot start. `starting` have yet to take their memory."""
        _, available, stalled = self.reading
        if available - (starting + 1) * self._per_start < self.reserve:
            return (
                f"the node is short of memory: {available // MIB} MiB is available, {starting} "
                f"machines are starting, and it keeps {self.reserve // MIB} MiB (memory_reserve)"
            )
        if stalled > MAX_STALLED_PERCENT:
            return f"the node is short of memory: it waits for it {stalled:.0f}% of the time"
        return None

    @property
    def is_ample(self) -> bool:
        """Whether there is memory for what only saves time. That goes before starts are refused."""
        _, available, stalled = self.reading
        return (
            available >= 2 * self.reserve + self._per_start and stalled <= MAX_STALLED_PERCENT / 2
        )

    def _read(self) -> Reading:
        meminfo = _read_text(f"{self._root}/proc/meminfo")
        total, available = (int(x[1]) << 10 for x in islice(_TOTALS.finditer(meminfo), 2))
        for folder, (limit_file, usage_file, cache_lines) in self._cgroups:
            with suppress(OSError, ValueError):  # "max" is no limit.
                if (limit := int(_read_text(f"{folder}/{limit_file}"))) < total:
                    cache = _sum(cache_lines, (folder / "memory.stat").read_text())
                    left = limit - int((folder / usage_file).read_text()) + cache
                    total, available = limit, min(available, max(0, left))
        return Reading(total, available, self._stalled_percent())

    def _stalled_percent(self) -> float:
        with suppress(OSError):  # Some kernels do not count it.
            stalls = _read_text(f"{self._root}/proc/pressure/memory")
            if found := re.search(r"^full avg10=([\d.]+)", stalls, re.MULTILINE):
                return float(found[1])
        return 0.0


def _memory_cgroups(root: Path) -> list[tuple[Path, tuple[str, str, str]]]:
    """List the memory cgroups above the node, and last its own."""
    own = own_folders(root)
    files, folder = (_CGROUP_V1, own["memory"]) if "memory" in own else (_CGROUP_V2, own.get(""))
    chain = [*reversed(folder.parents), folder] if folder else []
    return [(each, files) for each in chain if (each / files[0]).exists()]


def _read_text(path: str) -> str:
    return linux.read_file(path).decode()


def _sum(pattern: str, text: str) -> int:
    return sum(map(int, re.findall(pattern, text, re.MULTILINE)))
