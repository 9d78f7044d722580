"""Counts what a node's guests take of the host's memory, from outside and for any release."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from aenv.bench.context import NotRun
from aenv.bench.node import BenchNode
from aenv.bench.procfs import RAM_FILE, status_mib
from aenv.config import MIB
from aenv.vm.isolation.child_processes import RUN_FOLDER

_RAM_MAPPING = re.compile(rf"^0*(\w+)-0*(\w+) rw.p .* ({RAM_FILE})\b", re.MULTILINE)


def require_fincore() -> None:
    if shutil.which("fincore") is None:
        raise NotRun("it needs `fincore`; run `apt-get install util-linux-extra`")


def guest_memory_mib(node: BenchNode) -> float:
    """The VMMs' anonymous pages, the cached pages of their RAM's files, and the node's tmpfs."""
    anonymous, paths = 0.0, list[Path]()
    for pid in node.vmms():
        with suppress(OSError):  # It has just ended.
            anonymous += status_mib(pid, "RssAnon")
            paths += _ram_files(pid)
    for pid in node.block_server():
        paths += _scratch_files(pid, node.home)
    tmpfs = os.statvfs(f"/proc/{node.pid}/root{RUN_FOLDER}")
    return anonymous + ((tmpfs.f_blocks - tmpfs.f_bfree) * tmpfs.f_frsize + _cached(paths)) / MIB


def _ram_files(vmm: int) -> list[Path]:
    mappings = _RAM_MAPPING.findall(Path(f"/proc/{vmm}/maps").read_text())
    one_of_each = {name: f"{low}-{high}" for low, high, name in mappings}
    mapped = [Path(f"/proc/{vmm}/map_files/{addresses}") for addresses in one_of_each.values()]
    return [Path(f"/proc/{vmm}/cwd/ram"), *mapped]


def _scratch_files(block_server: int, home: Path) -> list[Path]:
    """Those under sleeping guests' files. Disks' overlays are there too, and count as well."""
    found = []
    for path in Path(f"/proc/{block_server}/fd").iterdir():
        with suppress(OSError):
            found += [path] * path.readlink().is_relative_to(home / "scratch")
    return found


def _cached(paths: list[Path]) -> int:
    """Add up the bytes in the page cache, of each file once."""
    with ExitStack() as exits:
        opened: dict[tuple[int, int], int] = {}
        for path in paths:
            with suppress(OSError):  # It was released.
                exits.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
                status = os.fstat(descriptor)
                opened[status.st_dev, status.st_ino] = descriptor
        names = [f"/proc/self/fd/{each}" for each in opened.values()]
        command = ["fincore", "--bytes", "--noheadings", "--output=RES", *names]
        printed = subprocess.run(command, pass_fds=[*opened.values()], capture_output=True).stdout
        return sum(map(int, printed.split()))
