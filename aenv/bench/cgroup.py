"""A memory cgroup around a node, which tells its memory from whatever else the host runs."""

import errno
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import trio

from aenv.config import MIB
from aenv.errors import HostError
from aenv.vm.isolation.cgroups import own_folders

ROOT = Path("/sys/fs/cgroup")
EMPTY_LIMIT = 30.0


@dataclass(frozen=True)
class MemoryGroup:
    folder: Path

    @property
    def prefix(self) -> list[str]:
        """For a command that is to be in the group from its first page on."""
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self.folder / "cgroup.procs")]

    def used_mib(self) -> float:
        """With the page cache, tmpfs and the kernel's own memory, and what is swapped out."""
        if self._is_v1:
            return self._read("memory.memsw.usage_in_bytes") or self._read("memory.usage_in_bytes")
        return self._read("memory.current") + self._read("memory.swap.current")

    def page_cache_mib(self) -> float:
        counts = dict(map(str.split, (self.folder / "memory.stat").read_text().splitlines()))
        return int(counts["total_cache" if self._is_v1 else "file"]) / MIB

    @property
    def _is_v1(self) -> bool:
        return not (self.folder / "memory.current").exists()

    def _read(self, name: str) -> float:
        """A kernel may not account for swap."""
        path = self.folder / name
        return int(path.read_text()) / MIB if path.exists() else 0


@asynccontextmanager
async def memory_group() -> AsyncIterator[MemoryGroup]:
    try:
        folder = _parent() / f"aenv-bench-{os.urandom(4).hex()}"
        folder.mkdir()
    except OSError as error:
        raise HostError(f"cannot make a memory cgroup: {error}") from error
    try:
        yield MemoryGroup(folder)
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(_remove, folder)


def _parent() -> Path:
    """As near to our own group as can be, so that the limits on that go on holding."""
    own = own_folders()
    if "memory" in own:
        return own["memory"]
    # In v2 only the root may both have processes and hand a controller down.
    folder = own[""]
    while "memory" not in (folder / "cgroup.subtree_control").read_text().split():
        if folder == ROOT:
            (ROOT / "cgroup.subtree_control").write_text("+memory")
            break
        folder = folder.parent
    return folder


def _remove(folder: Path) -> None:
    """The children of a killed node take a moment to end."""
    deadline = time.monotonic() + EMPTY_LIMIT
    while True:
        try:
            for path, _, _ in os.walk(folder, topdown=False):
                Path(path).rmdir()
            return
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.ENOENT) or time.monotonic() > deadline:
                raise
        time.sleep(0.05)
