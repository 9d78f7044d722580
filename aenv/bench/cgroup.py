"""A memory cgroup around a node, which separates its memory from whatever else the host runs."""

import errno
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import trio

from aenv.bench.context import NotRun
from aenv.config import MIB
from aenv.vm.isolation.cgroups import own_folders

ROOT = Path("/sys/fs/cgroup")
REMOVE_TIMEOUT = 30.0


@dataclass(frozen=True)
class MemoryCgroup:
    folder: Path

    @property
    def prefix(self) -> list[str]:
        """A command prefix that joins the cgroup before the command allocates anything."""
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self.folder / "cgroup.procs")]

    def used_mib(self) -> float:
        """All memory in use, including the page cache, tmpfs, kernel memory and swap."""
        if self._is_v1:
            return self._read("memory.memsw.usage_in_bytes") or self._read("memory.usage_in_bytes")
        return self._read("memory.current") + self._read("memory.swap.current")

    def set_limit(self, mib: int) -> None:
        name = "memory.limit_in_bytes" if self._is_v1 else "memory.max"
        (self.folder / name).write_text(str(mib * MIB))

    def oom_kills(self) -> int:
        """In v1 a kill counts only in the victim's own group, which goes with it."""
        events = self.folder / ("memory.oom_control" if self._is_v1 else "memory.events")
        return int(dict(map(str.split, events.read_text().splitlines()))["oom_kill"])

    def page_cache_mib(self) -> float:
        counts = dict(map(str.split, (self.folder / "memory.stat").read_text().splitlines()))
        return int(counts["total_cache" if self._is_v1 else "file"]) / MIB

    @property
    def _is_v1(self) -> bool:
        return not (self.folder / "memory.current").exists()

    def _read(self, name: str) -> float:
        """Read a counter in MiB. A missing one is 0, since a kernel may not account for swap."""
        path = self.folder / name
        return int(path.read_text()) / MIB if path.exists() else 0


@asynccontextmanager
async def memory_cgroup() -> AsyncIterator[MemoryCgroup]:
    try:
        folder = _parent() / f"aenv-bench-{os.urandom(4).hex()}"
        folder.mkdir()
    except OSError as error:
        raise NotRun(f"no memory cgroup can be made: {error.strerror}") from error
    try:
        yield MemoryCgroup(folder)
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(_remove, folder)


def _parent() -> Path:
    """Find a parent as near to our own cgroup as possible, so that its limits still apply."""
    own = own_folders()
    if "memory" in own:
        return own["memory"]
    # In v2 only the root may both have processes and hand a controller down.
    folder = own.get("", ROOT)
    while "memory" not in (folder / "cgroup.subtree_control").read_text().split():
        if folder == ROOT:
            (ROOT / "cgroup.subtree_control").write_text("+memory")
            break
        folder = folder.parent
    return folder


def _remove(folder: Path) -> None:
    """Remove a cgroup tree, waiting for a killed node's children to end."""
    deadline = time.monotonic() + REMOVE_TIMEOUT
    while True:
        try:
            for path, _, _ in os.walk(folder, topdown=False):
                Path(path).rmdir()
            return
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.ENOENT) or time.monotonic() > deadline:
                raise
        time.sleep(0.05)
