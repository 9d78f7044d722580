"""Says whether the host has memory for another machine, by real use and not by promises."""

import math
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import trio

from aenv.config import GIB, MIB
from aenv.tasks import in_thread
from aenv.vm import linux
from aenv.vm.isolation.cgroups import Cgroup, own_folders

READ_INTERVAL, THROTTLE_INTERVAL = 0.1, 2.0
MIN_RESERVE, MAX_RESERVE = 256 * MIB, 16 * GIB
# Shared guest RAM counts as available, so a host can thrash on it with plenty to show.
MAX_STALLED_PERCENT = 20.0

WAKING_SHARE = 10  # Starts leave room for one part in so many of what is asleep to wake at once.

_MEMINFO = re.compile(r"^(MemTotal|MemAvailable|Mapped|Shmem): +(\d+) kB", re.MULTILINE)


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    prefix: str  # Of the lines of memory.stat.
    mapped: str


_CGROUP_V1 = _CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_", "mapped_file")
_CGROUP_V2 = _CgroupFiles("memory.max", "memory.current", "", "file_mapped")


class Reading(NamedTuple):
    total: int
    available: int
    stalled_percent: float  # Of the last 10 s, in which all tasks waited for memory.
    # The part of `available` that no process maps. Guests would soon need the rest again.
    unused: int
    mapped: int


class Claims(NamedTuple):
    """Memory that is available now, and that guests are going to take."""

    asleep: int = 0
    capturing: int = 0


class MemoryPressure:
    def __init__(self, reserve: int | None, per_start: int, root: Path = Path("/")) -> None:
        self._root = root
        self._per_start = per_start
        self._cgroups = _memory_cgroups(root)
        self.last_reading, self._read_at = self._read(), -math.inf
        by_default = min(max(self.last_reading.total // 10, MIN_RESERVE), MAX_RESERVE)
        self.reserve = by_default if reserve is None else reserve
        # With less than this available, guests that grow are held.
        self.floor = min(max(self.reserve, MIN_RESERVE), by_default) // 2
        self.claims = Claims()  # Of all the node's processes.
        # Takes this process's claims, and returns those of all.
        self.total_claims: Callable[[Claims], Claims] = lambda own: own
        self._own_claims = Claims()

    @property
    def reading(self) -> Reading:
        if trio.current_time() >= self._read_at + READ_INTERVAL:
            self.refresh()
        return self.last_reading

    @property
    def room_for_wakes(self) -> int:
        return self.claims.asleep // WAKING_SHARE

    def refresh(self) -> Reading:
        with suppress(OSError):  # Out of descriptors, the last reading has to do.
            self.last_reading, self._read_at = self._read(), trio.current_time()
            self.claims = self.total_claims(self._own_claims)
        return self.last_reading

    def publish(self, own: Claims) -> None:
        if own != self._own_claims:
            self._own_claims, self.claims = own, self.total_claims(own)

    def shortage(self, starting: int = 0) -> str | None:
        """Say why one more machine cannot start. `starting` have yet to take their memory."""
        reading = self.reading
        if self._spare < starting * self._per_start:
            return (
                f"the node is short of memory: {reading.unused // MIB} MiB is available, "
                f"{starting} machines are starting, and it keeps {self.reserve // MIB} MiB "
                f"(memory_reserve) and {self.room_for_wakes // MIB} MiB for sleeping guests"
            )
        if (stalled := reading.stalled_percent) > MAX_STALLED_PERCENT:
            return f"the node is short of memory: it waits for it {stalled:.0f}% of the time"
        return None

    @property
    def is_ample(self) -> bool:
        """Whether there is memory for what only saves time. That goes first."""
        is_calm = self.reading.stalled_percent <= MAX_STALLED_PERCENT / 2
        return is_calm and self._spare >= self.reserve

    def is_low(self, wanted: int = 0) -> bool:
        """Whether idle guests should sleep early. That comes before starts are refused."""
        is_calm = self.reading.stalled_percent <= MAX_STALLED_PERCENT * 3 / 4
        return not is_calm or self._spare - wanted < self.reserve // 2

    @property
    def _spare(self) -> int:
        """What would be left above all claims after one more start."""
        unused = self.reading.unused
        return unused - self.room_for_wakes - self.claims.capturing - self.reserve - self._per_start

    def _read(self) -> Reading:
        meminfo = _read_text(f"{self._root}/proc/meminfo")
        host = Counter({name: int(kib) << 10 for name, kib in _MEMINFO.findall(meminfo)})
        total, available, mapped = host["MemTotal"], host["MemAvailable"], host["Mapped"]
        # Mapped pages of a tmpfs were never available.
        unused = available - max(0, mapped - host["Shmem"])
        for folder, files in self._cgroups:
            with suppress(OSError, ValueError):  # "max" is no limit.
                if (limit := int(_read_text(f"{folder}/{files.limit}"))) < total:
                    stat = _read_stat(f"{folder}/memory.stat", files.prefix)
                    left = limit - int(_read_text(f"{folder}/{files.usage}"))
                    left += stat["active_file"] + stat["inactive_file"]
                    total, available, mapped = limit, min(available, left), stat[files.mapped]
                    unused = min(unused, left - max(0, mapped - stat["shmem"]))
        return Reading(total, max(0, available), self._stalled_percent(), max(0, unused), mapped)

    def _stalled_percent(self) -> float:
        with suppress(OSError):  # Some kernels do not count it.
            stalls = _read_text(f"{self._root}/proc/pressure/memory")
            if found := re.search(r"^full avg10=([\d.]+)", stalls, re.MULTILINE):
                return float(found[1])
        return 0.0


async def throttle_near_floor(vmms: Cgroup, pressure: MemoryPressure) -> NoReturn:
    """Have the kernel slow all VMMs at half the floor, should the node be late to hold them."""
    while True:
        room = max(pressure.refresh().available - pressure.floor // 2, pressure.floor // 4)
        with suppress(OSError):
            await in_thread(vmms.throttle_after, room, abandon_on_cancel=True)
        await trio.sleep(THROTTLE_INTERVAL)


def _memory_cgroups(root: Path) -> list[tuple[Path, _CgroupFiles]]:
    """List the memory cgroups above the node, and last its own."""
    own = own_folders(root)
    files, folder = (_CGROUP_V1, own["memory"]) if "memory" in own else (_CGROUP_V2, own.get(""))
    chain = [*reversed(folder.parents), folder] if folder else []
    return [(each, files) for each in chain if (each / files.limit).exists()]


def _read_text(path: str) -> str:
    return linux.read_file(path).decode()


def _read_stat(path: str, prefix: str) -> Counter[str]:
    lines = re.findall(rf"^{prefix}(\w+) (\d+)", _read_text(path), re.MULTILINE)
    return Counter({name: int(count) for name, count in lines})
