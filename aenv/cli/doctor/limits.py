"""Checks the host's settings against what a full node needs. It only reads.

A setting that cannot be read, as in a container, passes.
"""

import logging
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from aenv.cli.doctor import service
from aenv.config import Config
from aenv.vm.assets.kvm import reason_to_emulate
from aenv.vm.isolation.cgroups import own_folders

# What a busy sandbox takes, and what the node and the rest of the host need besides.
FILES_PER_SANDBOX, OTHER_FILES = 16, 2048
THREADS_PER_SANDBOX, OTHER_THREADS = 16, 4096
CONNECTIONS_PER_SANDBOX, MIN_CONNECTIONS = 256, 65536
OTHER_NAMESPACES = 256
MIN_NEIGHBOURS, MIN_MAPPINGS = 8192, 65530
# The Linux releases in which making a VM waits for a lock on all cgroups.
SLOW_KVM = (6, 0), (6, 11)

log = logging.getLogger(__name__)


async def check(config: Config, root: Path = Path("/")) -> str:
    machines = config.max_sandboxes + config.pool_size
    files = machines * FILES_PER_SANDBOX + OTHER_FILES
    threads = machines * THREADS_PER_SANDBOX + OTHER_THREADS
    problems = [
        *_sysctls(root, machines, threads),
        *_process_limits(root, files, threads),
        *_slow_kvm(root, config),
    ]
    for problem in problems:
        log.warning("%s", problem)
    if problems:
        return (
            f"these would hurt a node of {config.max_sandboxes} sandboxes (`max_sandboxes`); "
            "to keep a sysctl, add it to /etc/sysctl.d"
        )
    return f"the host's limits suit {config.max_sandboxes} sandboxes"


def kernel_series(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)[:2]))


def _sysctls(root: Path, machines: int, threads: int) -> Iterator[str]:
    connections = max(machines * CONNECTIONS_PER_SANDBOX, MIN_CONNECTIONS)
    # The VMMs' own files count here too.
    files = 4 * machines * FILES_PER_SANDBOX + OTHER_FILES
    minimums = {
        "net.netfilter.nf_conntrack_max": (connections, "guests' connections would be dropped"),
        "kernel.pid_max": (threads, "VMMs would not start"),
        "kernel.threads-max": (threads, "VMMs would not start"),
        "fs.file-max": (files, "the host would run out of open files"),
        "vm.max_map_count": (MIN_MAPPINGS, "a VMM whose guest has slept could run out of mappings"),
    }
    for kind in "net", "mnt", "ipc", "uts":
        needed = machines + OTHER_NAMESPACES
        minimums[f"user.max_{kind}_namespaces"] = needed, "each sandbox takes one"
    # Sandboxes have only permanent entries, which do not count, but hooks and peers need room.
    if _neighbour_table_overflowed(root):
        harm = "the neighbour table has overflowed, which drops packets"
        minimums["net.ipv4.neigh.default.gc_thresh3"] = MIN_NEIGHBOURS, harm

    for name, (minimum, harm) in minimums.items():
        value = _read(root / "proc/sys" / name.replace(".", "/"))
        if _is_below(value, minimum):
            yield f"{name} is {value}, and {harm}:\n  sysctl -w {name}={minimum}"
    if _read(root / "proc/sys/vm/overcommit_memory") == "2":
        yield (
            "vm.overcommit_memory is 2, so each guest is charged all of its RAM, shared or not:"
            "\n  sysctl -w vm.overcommit_memory=0"
        )


def _neighbour_table_overflowed(root: Path) -> bool:
    rows = [line.split() for line in _read(root / "proc/net/stat/arp_cache").splitlines()]
    return any(int(dict(zip(rows[0], row, strict=False))["table_fulls"], 16) for row in rows[1:])


def _process_limits(root: Path, files: int, threads: int) -> Iterator[str]:
    """Check the limits of the service if there is one, and otherwise those of this process."""
    if unit := service.read_unit():
        max_files, max_threads = unit.get("LimitNOFILE", ""), [unit.get("TasksMax", "")]
    else:
        max_files = str(resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        max_threads = [_read(folder / "pids.max") for folder in _pids_cgroups(root)]
    if _is_below(max_files, files):
        yield (
            f"the node may open {max_files} files, and needs {files}; set `LimitNOFILE={files}` "
            f"in its unit, give its container `--ulimit nofile={files}`, or run `ulimit -n {files}`"
        )
    if too_low := [int(each) for each in max_threads if _is_below(each, threads)]:
        yield (
            f"the node's cgroup may have {min(too_low)} threads, and needs {threads}; set "
            "`TasksMax=infinity` in its unit, give its container `--pids-limit -1`, or raise the "
            "kubelet's `podPidsLimit`"
        )


def _pids_cgroups(root: Path) -> list[Path]:
    with suppress(OSError):
        folders = own_folders(root)
        if own := folders.get("pids", folders.get("")):
            return [own, *own.parents]
    return []


def _slow_kvm(root: Path, config: Config) -> Iterator[str]:
    series = kernel_series(release := _read(root / "proc/sys/kernel/osrelease"))
    if (
        reason_to_emulate(config.vmm)
        or not SLOW_KVM[0] <= series <= SLOW_KVM[1]
        or "favordynmods" in (mounts := _read(root / "proc/mounts"))
        or _read(root / "sys/module/kvm/parameters/nx_huge_pages") == "never"
    ):
        return
    problem = f"Linux {release} is slow to create each VM"
    # On any other CPU, this would switch off the defence against a guest that hangs the host.
    if _read(root / "sys/devices/system/cpu/vulnerabilities/itlb_multihit") == "Not affected":
        yield f"{problem}; boot with `kvm.nx_huge_pages=never`"
    elif " /sys/fs/cgroup cgroup2 " in mounts:
        yield f"{problem}; run this at each boot:\n  mount -o remount,favordynmods /sys/fs/cgroup"
    else:
        yield f"{problem}; boot with `cgroup_favordynmods=true`"


def _is_below(value: str, minimum: int) -> bool:
    """Compare a limit, which may also be "max", "infinity" or empty."""
    return value.isdecimal() and int(value) < minimum


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
