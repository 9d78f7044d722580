"""Measures the CPU time of a node's own processes: all but its VMMs."""

import re
import shlex
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from aenv.bench.node import BenchNode
from aenv.bench.procfs import cpu_ms
from aenv.vm.network.slots import FIRST_UID

# The kernel adds the time of an ended helper to that of the ended VMMs, so each reports its own.
HELPERS = ("nft",)


class Reading(NamedTuple):
    """Milliseconds so far: on the wall, of each lasting process, and of all ended helpers."""

    wall: float
    processes: dict[int, float]
    helpers: float

    def since(self, earlier: "Reading") -> "Reading":
        used = {pid: now - earlier.processes.get(pid, 0) for pid, now in self.processes.items()}
        return Reading(self.wall - earlier.wall, used, self.helpers - earlier.helpers)

    @property
    def total(self) -> float:
        return sum(self.processes.values()) + self.helpers

    @property
    def busiest(self) -> float:
        return max(self.processes.values())


class CpuMeter:
    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        """Make `folder` for the helpers' wrappers. The node must run with `self.environment`."""
        folder.mkdir()
        self._times = folder / "times"
        self._times.touch()
        for name in HELPERS:
            real, log = shlex.quote(shutil.which(name) or name), shlex.quote(str(self._times))
            script = f'#!/bin/bash\n{real} "$@"\nstatus=$?\ntimes >> {log}\nexit $status\n'
            (folder / name).write_text(script)
            (folder / name).chmod(0o755)
        self.environment = {**environment, "PATH": f"{folder}:{environment['PATH']}"}

    def read(self, node: BenchNode) -> Reading:
        processes = {}
        for pid in node.processes():
            with suppress(OSError, psutil.NoSuchProcess):
                if psutil.Process(pid).uids().real < FIRST_UID:
                    processes[pid] = cpu_ms([pid])
        return Reading(time.perf_counter() * 1000, processes, helper_ms(self._times.read_text()))


def helper_ms(printed: str) -> float:
    """Add up what `times` has printed of children: the second line of each pair."""
    amounts = re.findall(r"(\d+)m(\d+)[.,](\d{3})s", " ".join(printed.splitlines()[1::2]))
    return sum(60_000 * int(m) + 1000 * int(s) + int(ms) for m, s, ms in amounts)
