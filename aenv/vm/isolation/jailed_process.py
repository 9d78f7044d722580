"""One VMM's process, with what confines it: a user, a folder, a jail and a cgroup."""

import os
import secrets
import shutil
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import trio

from aenv.config import QEMU_CODE_CACHE
from aenv.tasks import in_own_thread, in_thread
from aenv.vm import linux
from aenv.vm.isolation import seccomp, spawning
from aenv.vm.isolation.cgroups import Cgroup
from aenv.vm.isolation.child_processes import RUN_FOLDER, Child, Launcher
from aenv.vm.isolation.jail import Jail, add_files
from aenv.vm.network.slots import Slot

# Should the host run out of memory, its kernel ends one guest and not the node with all of them.
OOM_SCORE = 500


class VmmContext(NamedTuple):
    """What all the VMMs of a node share."""

    launcher: Launcher
    cgroup: Cgroup
    disk_rate: int | None  # Bytes a second, for each disk.
    shard: int = 0  # Of the process that starts them.
    code_cache: int = QEMU_CODE_CACHE  # For what an emulator has translated.


def folder_prefix(shard: int) -> str:
    """Begin the names of a process's folders and cgroups, by which another can remove them."""
    return f"vm-{shard & 0xFF:02x}"


def lower_oom_score() -> None:
    """Lower the OOM score that Kubernetes gives most containers, here and in later children."""
    score = Path("/proc/self/oom_score_adj")
    with suppress(OSError):
        score.write_text(str(min(0, int(score.read_text()))))


class JailedProcess:
    process: Child

    def __init__(self, context: VmmContext, jail: Jail, slot: Slot) -> None:
        self.uid = slot.uid
        self.folder = RUN_FOLDER / f"{folder_prefix(context.shard)}{secrets.token_hex(7)}"
        self.cgroup = Cgroup.none()
        self._context = context
        self._jail = jail
        self._slot = slot

    @asynccontextmanager
    async def starting(
        self,
        command: Sequence[str | Path],
        files: Mapping[str, Path],
        pass_fds: Sequence[int] = (),
        call_filter: Sequence[seccomp.Step] = (),
        size: tuple[int, int] | None = None,
    ) -> AsyncIterator[Self]:
        """Start the VMM in its jail, with `files` in its folder. Kill it if the body fails.

        Without the `size` of its guest, in CPUs and bytes, `configure` must follow.
        """

        def confine(exits: ExitStack) -> list[spawning.Step]:
            self.folder.mkdir(mode=0o700)
            os.chown(self.folder, self.uid, self.uid)
            self.cgroup = self._context.cgroup.child(self.folder.name)
            if size:
                self.cgroup.set_limits(*size)
            steps = self.cgroup.entry(exits)
            steps += self._jail.entry(self.folder, files, self._slot.namespace, self.uid, exits)
            if call_filter:
                steps.append(spawning.filter_system_calls(seccomp.encode(call_filter)))
            return steps

        try:
            launcher = self._context.launcher
            self.process = await launcher.spawn(command, pass_fds=pass_fds, confine=confine)
            with suppress(OSError):  # It may have ended already.
                linux.write_file(f"/proc/{self.process.pid}/oom_score_adj", b"%d" % OOM_SCORE)
            yield self
        except BaseException:
            await self.aclose()
            raise

    async def configure(self, cpus: int, memory: int, files: Mapping[str, Path]) -> None:
        """Set the limits for a guest of this size and mount its files, before it runs."""

        def work() -> None:
            self.cgroup.set_limits(cpus, memory)
            add_files(self.process.pid, self.folder, files)

        await in_own_thread(work)

    async def aclose(self) -> None:
        if hasattr(self, "process"):
            await self.process.kill()
            self._slot.is_reusable &= self.process.ended.is_set()
        with trio.CancelScope(shield=True):
            if not await in_thread(self._remove):
                self._slot.is_reusable = False  # A process may remain in its namespace.

    def _remove(self) -> bool:
        shutil.rmtree(self.folder, ignore_errors=True)
        cgroup, self.cgroup = self.cgroup, Cgroup.none()
        return cgroup.remove()
