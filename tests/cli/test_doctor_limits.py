"""`aenv doctor` on hosts whose settings would hurt. Their /proc, /sys and systemd are fakes."""

import re
from functools import partial
from pathlib import Path

import pytest
import trio

from aenv.cli.doctor import limits, service, snapshots
from aenv.cli.doctor.findings import run_check
from aenv.config import Config
from aenv.storage.records import GuestSettings, Manifest, MemoryRecord, Platform, StackRecord
from aenv.storage.stores.directory import DirectoryStore
from aenv.storage.table import Table

CONFIG = Config(vmm="firecracker", home="/proc/home")  # On no temporary file system.
UNIT = {
    "LoadState": "loaded",
    "TimeoutStopUSec": "20min",
    "KillMode": "mixed",
    "LimitNOFILE": "1048576",
    "TasksMax": "infinity",
}
OVERFLOWS = "entries table_fulls\n00000400 00000000\n00000400 0000000a"
MULTIHIT = "sys/devices/system/cpu/vulnerabilities/itlb_multihit"


@pytest.fixture(autouse=True)
def set_unit(tmp_path, monkeypatch):
    def set_unit(**changes):
        lines = "\n".join(f"{name}={value}" for name, value in (UNIT | changes).items())
        (tmp_path / "systemctl").write_text(f"#!/bin/sh\necho '{lines}'\n")
        (tmp_path / "systemctl").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    set_unit()
    return set_unit


@pytest.fixture
def check_host(tmp_path):
    def check_host(files, config=CONFIG):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return run_check("limits", partial(limits.check, config, tmp_path))

    return check_host


def sysctl(name):
    return f"proc/sys/{name.replace('.', '/')}"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("net.netfilter.nf_conntrack_max", 65536),
        ("net.ipv4.neigh.default.gc_thresh3", 1024),
        ("kernel.pid_max", 8192),
        ("kernel.threads-max", 8192),
        ("fs.file-max", 8192),
        ("vm.overcommit_memory", 2),
        *((f"user.max_{kind}_namespaces", 1000) for kind in ("net", "mnt", "ipc", "uts")),
    ],
)
def test_a_sysctl_is_named_and_its_fix_is_enough(check_host, name, value):
    finding = check_host({sysctl(name): value, "proc/net/stat/arp_cache": OVERFLOWS})
    assert finding.status == "warning"
    ((named, wanted),) = re.findall(r"\n  sysctl -w (.*)=(\d+)", finding.message)
    assert named == name
    assert check_host({sysctl(name): wanted}).status == "ok"


def test_the_needs_follow_the_size_of_the_node(check_host):
    small = {
        sysctl("net.netfilter.nf_conntrack_max"): 65536,
        sysctl("kernel.pid_max"): 8192,
        sysctl("net.ipv4.neigh.default.gc_thresh3"): 1024,
        "proc/net/stat/arp_cache": OVERFLOWS.replace("0a", "00"),
    }
    assert check_host(small, Config(max_sandboxes=100)).status == "ok"


def test_the_limits_are_the_services_or_else_this_processs(check_host, set_unit, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (1024, 4096))
    cgroups = {
        "proc/self/cgroup": "0::/pod/node",
        "sys/fs/cgroup/pod/pids.max": 2048,
        "sys/fs/cgroup/pod/node/pids.max": "max",
    }
    assert check_host(cgroups).status == "ok"
    set_unit(LimitNOFILE="8192", TasksMax="4915")
    assert re.search(
        r"(?s)8192 files.*LimitNOFILE=.*4915 threads.*TasksMax", check_host({}).message
    )
    set_unit(LoadState="not-found")
    assert re.search(r"(?s)4096 files.*ulimit.*2048 threads.*pids-limit", check_host({}).message)


@pytest.mark.parametrize(
    ("files", "fix"),
    [
        ({MULTIHIT: "Not affected"}, "boot with `kvm.nx_huge_pages=never`"),
        ({}, "  mount -o remount,favordynmods /sys/fs/cgroup"),
        ({"proc/mounts": "tmpfs /sys/fs/cgroup tmpfs rw"}, "`cgroup_favordynmods=true`"),
        ({"proc/mounts": "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods"}, None),
        ({"sys/module/kvm/parameters/nx_huge_pages": "never"}, None),
        ({sysctl("kernel.osrelease"): "5.15.0"}, None),
    ],
)
def test_linux_6_1_gets_the_fix_that_is_safe_on_its_cpu(check_host, files, fix):
    stock = {
        sysctl("kernel.osrelease"): "6.1.0-28-amd64",
        "proc/mounts": "cgroup2 /sys/fs/cgroup cgroup2 rw",
        MULTIHIT: "KVM: Mitigation: Split huge pages",
    }
    finding = check_host(stock | files)
    assert finding.message.endswith(fix) if fix else finding.status == "ok"
    assert check_host({}, Config(vmm="qemu")).status == "ok"


@pytest.mark.parametrize(
    ("unit", "stop_timeout", "fix"),
    [
        ({}, 600, None),
        ({"TimeoutStopUSec": "infinity"}, 86400, None),
        ({"TimeoutStopUSec": "1h 10min"}, 3600, None),
        ({"TimeoutStopUSec": "1min 30s"}, 600, "`TimeoutStopSec=1200`"),
        ({"TimeoutStopUSec": "500ms"}, 600, "`TimeoutStopSec=1200`"),
        ({}, 3600, "`TimeoutStopSec=4200`"),
        ({"KillMode": "control-group"}, 600, "`KillMode=mixed`"),
    ],
)
def test_a_service_that_would_cut_a_stop_short(set_unit, unit, stop_timeout, fix):
    set_unit(**unit)
    config = CONFIG.model_copy(update={"stop_timeout": stop_timeout})
    finding = run_check("stop", partial(service.check, config))
    assert fix in finding.message if fix else finding.status == "ok"


def test_a_home_that_a_reboot_would_empty(mount_tmpfs):
    finding = run_check("stop", partial(service.check, Config(home=mount_tmpfs("1m") / "home")))
    assert finding.status == "warning"
    assert "is on tmpfs" in finding.message
    assert "frees no memory" in finding.message


def test_snapshots_from_a_newer_host_kernel(tmp_path, monkeypatch):
    def add(name, vmm, host_kernel):
        stack = StackRecord(size=0, layers=())
        platform = Platform(vmm=vmm, vmm_version="1", cpu="", kernel="6.12", agent_protocol=1)
        memory = MemoryRecord(
            platform=platform, ram=stack, tools=stack, vmm_state=b"", host_kernel=host_kernel
        )
        history = {"created_at": 0, "parent": None, "sandbox_id": None}
        guest = GuestSettings(cpus=1, memory=1)
        manifest = Manifest(id=name, guest=guest, disk=stack, memory=memory, **history)
        trio.run(Table(DirectoryStore(tmp_path / "store"), Manifest).put, name, manifest)

    monkeypatch.setattr("platform.release", lambda: "6.8.0-51-generic")
    check = partial(snapshots.check, Config(home=tmp_path))
    add("same", "firecracker", "6.8.12")
    add("unknown", "firecracker", None)
    add("emulated", "qemu", "7.0.1")
    Path(tmp_path, "store/snapshots/damaged").write_bytes(b"rubbish")
    assert run_check("snapshots", check).status == "ok"
    add("newer", "firecracker", "6.12.9")
    finding = run_check("snapshots", check)
    assert finding.status == "warning"
    assert re.search("1 were made on a newer Linux.*boot 6.12.9", finding.message)
