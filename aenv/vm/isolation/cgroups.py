"""Limits on the CPU, memory and threads of each VMM, in cgroups v2 or v1. Every call blocks."""

import errno
import logging
import os
import re
import secrets
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from aenv.config import MIB
from aenv.vm import linux
from aenv.vm.isolation.spawning import Step

CONTROLLERS = ("cpu", "memory", "pids")
MAX_THREADS = 256
# Added to the guest's own, for the VMM's devices, and its share of the disks' unwritten pages.
VMM_CPUS, VMM_MEMORY = 0.5, 512 * MIB
PERIOD_MICROSECONDS = 100_000

log = logging.getLogger(__name__)


class Cgroup:
    """A cgroup, as a folder for each controller that the host offers. In v2 they are the same."""

    def __init__(self, folders: Mapping[str, Path | str], *, is_v2: bool) -> None:
        # Text, since `Path` would cost each start as much as the kernel's work does.
        self.by_controller = {controller: str(path) for controller, path in folders.items()}
        self.folders = sorted(set(self.by_controller.values()))
        self.is_v2 = is_v2
        self._guest_memory = 0

    @classmethod
    def none(cls) -> "Cgroup":
        return cls({}, is_v2=False)

    @classmethod
    def for_vmms(cls, *, warn_if_shared: bool = True) -> "Cgroup":
        """Create the VMMs' parent group, as near ours as possible so that our limits apply."""
        try:
            group = _parent_of_vmms(warn_if_shared).child(f"aenv-{secrets.token_hex(8)}")
            if group.is_v2:
                for folder in group.folders:
                    _delegate_controllers(Path(folder))
        except OSError as error:
            log.warning("nothing bounds the VMMs, because no cgroup can be made: %s", error)
            return cls.none()
        for missing in sorted({*CONTROLLERS} - group.by_controller.keys()):
            log.warning("the cgroup controller %s is missing, and so are its bounds", missing)
        return group

    def child(self, name: str) -> "Cgroup":
        folders = {controller: f"{path}/{name}" for controller, path in self.by_controller.items()}
        child = Cgroup(folders, is_v2=self.is_v2)
        try:
            for folder in child.folders:
                os.mkdir(folder)  # noqa: PTH102
        except OSError:
            child.remove()
            raise
        return child

    def entry(self, exits: ExitStack) -> list[Step]:
        """Return the steps by which a new process joins the group, valid until `exits` closes."""
        self._write("pids", "pids.max", MAX_THREADS)
        # In v1 a thread can move itself without the lock that stops every fork on the host.
        name, steps = "cgroup.procs" if self.is_v2 else "tasks", list[Step]()
        for folder in self.folders:
            exits.callback(os.close, members := os.open(f"{folder}/{name}", os.O_WRONLY))
            steps.append(("write", members, b"0", 1))
        return steps

    def set_limits(self, cpus: int, memory: int) -> None:
        """Set the CPU and memory limits for a guest of this size."""
        quota = round((cpus + VMM_CPUS) * PERIOD_MICROSECONDS)
        if self.is_v2:
            self._write("cpu", "cpu.max", f"{quota} {PERIOD_MICROSECONDS}")
            self._write("cpu", "cpu.weight", 100 * cpus)
        else:
            try:
                self._write("cpu", "cpu.cfs_quota_us", quota)
            except OSError as error:
                if error.errno != errno.EINVAL:  # A parent has a lower quota, which applies.
                    raise
            self._write("cpu", "cpu.shares", 1024 * cpus)
        self._guest_memory = memory
        self._limit_memory(captured=0)

    def reserve_for_capture(self) -> None:
        """Raise the memory limit by earlier captures' pages: on tmpfs, they count until commit."""
        with suppress(OSError):  # The old limit is enough for the guest and most captures.
            self._limit_memory(captured=self._count("memory.stat", "shmem"))

    def throttle_after(self, growth: int) -> None:
        """Slow the group down once it has taken so much more that cannot be dropped. Needs v2."""
        if folder := self.by_controller.get("memory"):
            used = int(linux.read_file(f"{folder}/memory.current"))
            cache = self._count("memory.stat", "(?:in)?active_file")
            self._write("memory", "memory.high", max(0, used - cache) + growth)

    @property
    def ran_out_of_memory(self) -> bool:
        return self._count("memory.events" if self.is_v2 else "memory.oom_control", "oom_kill") > 0

    def remove(self) -> bool:
        """Remove the group, and return whether it is gone. A process in it would prevent that."""
        left = set(self.folders)
        for folder in self.folders:
            with suppress(OSError):
                os.rmdir(folder)  # noqa: PTH106
                left.remove(folder)
        return not left

    def remove_children(self, prefix: str) -> bool:
        """Remove those whose names begin with this, and return whether none is left."""
        children = [child for folder in self.folders for child in Path(folder).glob(f"{prefix}*")]
        return Cgroup({str(each): each for each in children}, is_v2=self.is_v2).remove()

    def _limit_memory(self, captured: int) -> None:
        name = "memory.max" if self.is_v2 else "memory.limit_in_bytes"
        # Twice, because a capture copies every changed page.
        self._write("memory", name, 2 * self._guest_memory + captured + VMM_MEMORY)

    def _write(self, controller: str, name: str, value: object) -> None:
        # A kernel may be built without one of the files, such as those for CPU quotas.
        if folder := self.by_controller.get(controller):
            with suppress(FileNotFoundError):
                linux.write_file(f"{folder}/{name}", str(value).encode())

    def _count(self, name: str, key: str) -> int:
        with suppress(KeyError, OSError):
            text = linux.read_file(f"{self.by_controller['memory']}/{name}").decode()
            return sum(map(int, re.findall(rf"^{key} (\d+)", text, re.MULTILINE)))
        return 0


def own_folders(root: Path = Path("/")) -> dict[str, Path]:
    """Return this process's cgroup folders, by v1 controller name, or under "" for v2."""
    mount_point, found = root / "sys/fs/cgroup", dict[str, Path]()
    has_v1 = (mount_point / "memory").is_dir()
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        folder = mount_point / controllers / own.lstrip("/")
        # A container may have its own group mounted in place of the whole tree.
        folder = folder if folder.exists() else mount_point / controllers
        if folder.exists() and bool(controllers) == has_v1:
            found |= dict.fromkeys(controllers.split(","), folder)
    return found


def _parent_of_vmms(warn_if_shared: bool) -> Cgroup:
    own = own_folders()
    if "" not in own:
        return Cgroup({name: own[name] for name in CONTROLLERS if name in own}, is_v2=False)
    # In v2 a group may hold processes or delegate controllers. Only the host's root may do both.
    folder, mount_point = own[""], Path("/sys/fs/cgroup")
    while True:
        try:
            return Cgroup(dict.fromkeys(_delegate_controllers(folder), folder), is_v2=True)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EOPNOTSUPP):
                raise
        members = (folder / "cgroup.procs").read_text().split()
        if members and (members == [str(os.getpid())] or folder == mount_point):
            # It is ours alone: a service's, or a container's.
            (folder / "node").mkdir(exist_ok=True)
            with suppress(OSError):  # Kubernetes would have one OOM kill end all VMMs.
                (folder / "memory.oom.group").write_text("0")
            for pid in members:
                with suppress(ProcessLookupError):
                    (folder / "node/cgroup.procs").write_text(pid)
        elif folder == mount_point:
            raise OSError(errno.EBUSY, f"{mount_point} hands no controller down")
        else:
            if warn_if_shared and folder == own[""]:
                log.warning(
                    "other processes share the cgroup %s, so its limits will not bound the VMMs; "
                    "to have them do so, `exec` the node as the only process of a service",
                    folder,
                )
            folder = folder.parent


def _delegate_controllers(folder: Path) -> list[str]:
    """Enable the available controllers for a v2 group's children, and return their names."""
    available = (folder / "cgroup.controllers").read_text().split()
    enabled = [name for name in CONTROLLERS if name in available]
    (folder / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in enabled))
    return enabled
