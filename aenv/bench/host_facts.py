"""Describes the host and the software of a run, with nothing that identifies the host."""

import json
import os
import platform
import re
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Literal

import psutil

import aenv
from aenv.config import GIB, MIB, Config
from aenv.sandbox.host import Host
from aenv.vm.isolation.cgroups import own_folders
from aenv.vm.isolation.jail import is_dynamic

Emulation = Literal["QEMU", "an outer VM"]

GIT_TIMEOUT = 60.0


def emulation_of(vmm: str) -> Emulation | None:
    """Say what emulates the guests, if anything does. `sudo` may have dropped the variable."""
    if os.environ.get("AENV_OUTER_VM") or "QEMU TCG" in _cpu_field("model name"):
        return "an outer VM"
    return "QEMU" if vmm == "qemu" else None


def usable_cpus() -> int:
    """Count the CPUs that this process may use, by its affinity and its cgroups' quotas."""
    count, own = len(os.sched_getaffinity(0)), own_folders()
    if folder := own.get("cpu", own.get("")):
        for group in folder, *folder.parents:
            v1 = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
            quota, period = _read(group / "cpu.max").split() or v1
            if quota.isdecimal():
                count = min(count, max(1, int(quota) // int(period)))
    return count


def pages_out_early() -> bool:
    """Whether DAMON runs, which may drop unused page cache and so flatter figures of memory."""
    return "on" in map(_read, Path("/sys/kernel/mm/damon/admin/kdamonds").glob("*/state"))


def describe_hardware() -> str:
    ram = psutil.virtual_memory().total / GIB
    return f"{usable_cpus()} CPUs ({_cpu_model()}), {ram:.0f} GiB, Linux {_kernel()}"


def describe_host(host: Host, folder: Path) -> dict[str, str]:
    memory, swap = host.memory_pressure.refresh(), psutil.swap_memory().total
    cpus = f"{usable_cpus()} usable of {os.cpu_count()}: {_cpu_model()}"
    if governor := _read("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"):
        cpus += f", governor {governor}"
    is_virtual = "hypervisor" in _cpu_field("flags").split()
    facts = {
        "CPUs": cpus,
        "Machine": "virtual" if is_virtual else "bare metal",
        "Memory": f"{memory.total / GIB:.1f} GiB, {memory.available / GIB:.1f} available, "
        + (f"{swap / GIB:.1f} GiB of swap" if swap else "no swap"),
        "Disk": _describe_disk(folder),
        "System": f"{_distribution()}, Linux {_kernel()}, cgroup v{2 if '' in own_folders() else 1}"
        + ", DAMON on" * pages_out_early(),
    }
    if host.driver.name == "firecracker":
        huge_pages = _read("/sys/module/kvm/parameters/nx_huge_pages") or "unknown"
        favoured = "on" if "favordynmods" in _read("/proc/mounts") else "off"
        facts["KVM"] = "nested, " * is_virtual + f"nx_huge_pages {huge_pages}, "
        facts["KVM"] += f"favordynmods {favoured}"
    return facts


def describe_software(host: Host, config: Config) -> dict[str, str]:
    vmm, program = f"{host.driver.name} {host.driver.version}", host.assets.firecracker
    if host.driver.name == "firecracker" and program:
        vmm += ", glibc, without seccomp filters" if is_dynamic(program) else ", musl"
    return {
        "aenv": f"{metadata.version('aenv')}, commit {find_commit(Path(aenv.__file__).parents[1])}",
        "VMM": vmm,
        "Guests": f"{config.base_cpus} CPUs, {config.base_memory // MIB} MiB, "
        f"Linux {host.assets.kernel_release}",
        "Workers": str(config.worker_count),
        "Client": f"E2B SDK {metadata.version('e2b')}, Python {platform.python_version()}",
    }


def find_commit(root: Path) -> str:
    """Name the commit of the checkout at `root`, or of the git URL that pip installed."""

    def git(*arguments: str) -> str:
        # Root must leave a user's index as it is.
        command = ["git", "--no-optional-locks", "-c", f"safe.directory={root}", "-C", str(root)]
        return subprocess.check_output(
            [*command, *arguments], text=True, stderr=subprocess.DEVNULL, timeout=GIT_TIMEOUT
        ).strip()

    if (root / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            is_changed = bool(git("status", "--porcelain", "--", "aenv"))
            return git("rev-parse", "--short=12", "HEAD") + " with changes" * is_changed
    origin = json.loads(metadata.distribution("aenv").read_text("direct_url.json") or "{}")
    return str(origin.get("vcs_info", {}).get("commit_id", ""))[:12] or "unknown (please add it)"


def _describe_disk(folder: Path) -> str:
    mounts = (x for x in psutil.disk_partitions(all=True) if folder.is_relative_to(x.mountpoint))
    kind = max(reversed([*mounts]), key=lambda mount: len(mount.mountpoint), default=None)
    number = folder.stat().st_dev
    device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    # Only the driver's prefix, such as nvme: whoever made a logical volume chose its name.
    driver = re.match(r"nvme|xvd|vd|sd|md|dm|loop", device.name)
    text = (kind.fstype if kind else "unknown") + (f" ({driver[0]})" if driver else "")
    return f"{text}, {psutil.disk_usage(str(folder)).free / GIB:.0f} GiB free"


def _distribution() -> str:
    with suppress(OSError):
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    return "unknown"


def _kernel() -> str:
    """Leave out the local version, in which a builder may have put a name."""
    return re.split(r"[^\d.]", platform.release())[0]


def _cpu_model() -> str:
    return _cpu_field("model name") or platform.machine()


def _cpu_field(name: str) -> str:
    found = re.search(rf"^{name}\s*: (.*)", _read("/proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else ""


def _read(path: Path | str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace").strip()
    return ""
