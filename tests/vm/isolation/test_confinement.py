"""A VMM's identity, files and limits, as the host's kernel reports them."""

import os
import stat
from pathlib import Path

import pytest

from aenv.config import MIB
from aenv.vm.isolation.cgroups import MAX_THREADS, VMM_MEMORY
from aenv.vm.isolation.jail import MAX_OPEN_FILES
from aenv.vm.network.slots import FIRST_UID
from tests.support.harness import cgroups_of, descriptors, eventually, run

pytestmark = pytest.mark.vm


@pytest.fixture(scope="module")
def pair(node):
    """The VMMs of a sandbox that has been captured, and of its child."""
    source = node.create()
    (child,) = source.fork()
    yield node.vmm_of(source), node.vmm_of(child)
    source.kill()
    child.kill()


def status_of(task):
    return dict(line.split(":\t") for line in (task / "status").read_text().splitlines())


def setting(folder, *names):
    """Read a cgroup setting by its name in v2, or else in v1."""
    return next(
        (folder / name).read_text().split()[0] for name in names if (folder / name).exists()
    )


def test_each_has_a_user_and_namespaces_of_its_own(node, pair):
    assert len({status_of(Path(f"/proc/{pid}"))["Uid"] for pid in pair}) == 2
    for kind in "net", "mnt", "ipc", "uts":
        assert len({Path(f"/proc/{pid}/ns/{kind}").readlink() for pid in (*pair, node.pid)}) == 3
    for pid in pair:
        assert Path(f"/proc/{pid}/environ").read_bytes() == b""
        assert Path(f"/proc/{pid}/ns/pid").readlink() != Path("/proc/self/ns/pid").readlink()


def test_every_thread_is_unprivileged_and_under_the_vmms_own_filter(pair):
    for task in (task for pid in pair for task in Path(f"/proc/{pid}/task").iterdir()):
        try:
            status = status_of(task)
        except (FileNotFoundError, ProcessLookupError):  # QEMU's workers come and go.
            continue
        assert min(map(int, status["Uid"].split() + status["Gid"].split())) >= FIRST_UID
        assert not status["Groups"].strip()
        assert int(status["CapEff"], 16) == int(status["CapPrm"], 16) == 0
        assert status["NoNewPrivs"] == "1"
        if not status["Name"].startswith("kvm-"):  # The kernel's own.
            # Under QEMU one more filter is aenv's.
            is_qemu = b"qemu" in (task / "cmdline").read_bytes()
            assert int(status["Seccomp_filters"]) >= 1 + is_qemu


def test_it_sees_its_own_files_and_no_others(node, pair):
    source, child = (Path(f"/proc/{pid}/root") for pid in pair)
    assert {each.name for each in (child / "vm").iterdir()} - {"api"} == {
        *("ram", "disk", "tools", "drive0", "state", "occupant")
    }
    assert not (child / "vm/disk").samefile(source / "vm/disk")
    assert not (child / "vm/drive0").samefile(source / "vm/drive0")  # That of its volumes.
    assert {each.name for each in (child / "dev").iterdir()} <= {"null", "urandom", "kvm", "net"}
    for path in "/proc", "/sys", "/run", "/etc/passwd", "/bin/sh", node.home, node.store:
        assert not os.path.lexists(f"{child}{path}")
    mounts = [line.split() for line in Path(f"/proc/{pair[1]}/mountinfo").read_text().splitlines()]
    writable = {fields[4] for fields in mounts if "rw" in fields[5].split(",")}
    assert writable == {"/vm", "/vm/ram", "/vm/disk", "/vm/tools", "/vm/drive0"}
    for each in Path(f"/proc/{pair[1]}/fd").iterdir():
        assert not stat.S_ISDIR(each.stat().st_mode)
    assert not [each for each in descriptors(pair[1]) if each.startswith(("mnt:", "net:"))]


def test_cgroups_limit_it(node, pair):
    first, groups = map(cgroups_of, pair)
    assert not {*first.values()} & {*groups.values(), *cgroups_of(node.pid).values()}
    (listed, *_) = node.api.get("/v2/sandboxes").json()
    assert int(setting(groups["pids"], "pids.max")) == MAX_THREADS
    quota = setting(groups["cpu"], "cpu.max", "cpu.cfs_quota_us")
    assert int(quota) == (listed["cpuCount"] + 0.5) * 100_000
    limit = setting(groups["memory"], "memory.max", "memory.limit_in_bytes")
    assert int(limit) == 2 * listed["memoryMB"] * MIB + VMM_MEMORY


def test_a_vmm_over_its_memory_ends_alone_and_says_why(node, sandbox):
    (neighbour,) = sandbox.fork()
    folder = cgroups_of(node.vmm_of(sandbox))["memory"]
    is_v2 = (folder / "memory.max").exists()
    used = int(setting(folder, "memory.current", "memory.usage_in_bytes"))
    (folder / ("memory.max" if is_v2 else "memory.limit_in_bytes")).write_text(f"{used + 48 * MIB}")
    (folder / ("memory.swap.max" if is_v2 else "memory.swappiness")).write_text("0")
    sandbox.commands.run("sleep 1; head -c 200M /dev/zero >/dev/shm/x", background=True, timeout=0)
    assert eventually(lambda: node.info(sandbox).get("endReason")) == "out_of_memory"
    last = node.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").json()["logs"][-1]
    assert "the host's kernel ended the VMM" in last["message"]
    assert run(neighbour, "echo ok") == "ok"
    eventually(lambda: not folder.exists())


def test_it_does_not_inherit_the_nodes_limit_on_files(pair):
    limits = Path(f"/proc/{pair[0]}/limits").read_text().partition("Max open files")[2].split()
    assert limits[:2] == [str(MAX_OPEN_FILES)] * 2
