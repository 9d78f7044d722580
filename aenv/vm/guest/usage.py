"""Parses a guest's own report of its CPU, memory and disk use. No I/O."""

import re
from dataclasses import dataclass

from aenv.vm.guest.wire import Item, fields, violation

_CPU = re.compile(rb"cpu +" + rb" ".join([rb"(\d{1,20})"] * 8))


@dataclass(frozen=True, slots=True)
class Usage:
    """A guest's resource use. Ticks count from boot, over all CPUs. Sizes are in bytes."""

    cpu_busy_ticks: int
    cpu_total_ticks: int
    memory_total: int
    memory_used: int
    memory_cached: int
    disk_total: int
    disk_used: int


def _memory(meminfo: bytes, key: bytes) -> int:
    match = re.search(rb"^%b: +(\d{1,15}) kB$" % key, meminfo, re.MULTILINE)
    if match is None:
        raise violation(f"/proc/meminfo lacks {key.decode()}")
    return int(match[1]) << 10


def parse_usage(stat: bytes, meminfo: bytes, statfs: Item) -> Usage:
    cpu = _CPU.match(stat)
    if cpu is None:
        raise violation("/proc/stat is malformed")
    user, nice, system, idle, iowait, irq, softirq, steal = map(int, cpu.groups())
    busy = user + nice + system + irq + softirq
    memory_total = _memory(meminfo, b"MemTotal")
    _, disk_total, disk_free, _ = fields(statfs, int, int, int, int)
    return Usage(
        cpu_busy_ticks=busy,
        cpu_total_ticks=busy + idle + iowait + steal,
        memory_total=memory_total,
        memory_used=max(0, memory_total - _memory(meminfo, b"MemAvailable")),
        memory_cached=_memory(meminfo, b"Cached"),
        disk_total=max(0, disk_total),
        disk_used=max(0, disk_total - disk_free),
    )
