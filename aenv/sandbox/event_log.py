"""A sandbox's recent log entries and load samples, which its users can read."""

import logging
import time
import zlib
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import msgpack
import trio

from aenv.errors import AenvError
from aenv.vm.guest import Guest

MAX_LOG_ENTRIES = 1000
MAX_SAMPLES = 720
SAMPLE_TIMEOUT = 10.0

Level = Literal["info", "warn", "error"]

_NODE_LOG_LEVELS = {"info": logging.INFO, "warn": logging.WARNING, "error": logging.WARNING}

log = logging.getLogger(__name__)


class LogEntry(NamedTuple):
    time: float
    level: Level
    message: str
    fields: Mapping[str, str]


class Sample(NamedTuple):
    time: float
    cpus: int
    cpu_percent: float
    memory_total: int
    memory_used: int
    memory_cached: int
    disk_total: int
    disk_used: int


class EventLog:
    def __init__(self) -> None:
        self.entries: deque[LogEntry] = deque(maxlen=MAX_LOG_ENTRIES)
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._busy_ticks = self._total_ticks = 0

    def pack(self) -> bytes:
        content = [list(self.entries), list(self.samples)]
        return zlib.compress(msgpack.packb(content, unicode_errors="replace"), 1)

    def unpack(self, packed: bytes) -> None:
        """Take in what `pack` returned, unless it has been damaged since."""
        with suppress(zlib.error):
            entries, samples = msgpack.unpackb(zlib.decompress(packed))
            self.entries.extend(LogEntry(*entry) for entry in entries)
            self.samples.extend(Sample(*sample) for sample in samples)

    def add(self, message: str, level: Level = "info", /, **fields: str) -> None:
        self.entries.append(LogEntry(time.time(), level, message, fields))
        log.log(_NODE_LOG_LEVELS[level], "%s", message, extra={"fields": fields})

    def warn(self, message: str) -> None:
        self.add(message, "warn")

    async def sample(self, guest: Guest, cpus: int) -> Sample | None:
        """Record the guest's load. A guest that does not answer leaves a gap."""
        with trio.move_on_after(SAMPLE_TIMEOUT), suppress(AenvError):
            usage = await guest.usage()
            busy = usage.cpu_busy_ticks - self._busy_ticks
            total = usage.cpu_total_ticks - self._total_ticks
            self._busy_ticks, self._total_ticks = usage.cpu_busy_ticks, usage.cpu_total_ticks
            percent = min(100.0, max(0.0, round(100 * busy / total, 2))) if total else 0.0
            memory = usage.memory_total, usage.memory_used, usage.memory_cached
            disk = usage.disk_total, usage.disk_used
            self.samples.append(Sample(time.time(), cpus, percent, *memory, *disk))
            return self.samples[-1]
        return None
