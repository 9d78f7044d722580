"""The shipped unit and installer under a real systemd. `scripts/test-hosts service` runs this."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.hosts.server import Server
from tests.support.harness import WAIT_TIMEOUT, eventually, run

ROOTS = os.environ.get("HOST_ROOTS")
WORKERS = 2
SETTINGS = 'vmm = "firecracker"\nbase_cpus = 1\npool_size = 0\n'
FIRECRACKER = "/usr/local/bin/firecracker"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(10 * WAIT_TIMEOUT),
    pytest.mark.skipif(not ROOTS, reason="it needs the roots that scripts/test-hosts makes"),
]


@contextmanager
def booted(name):
    """Configure a root in which `install.sh --no-start` has run, and boot it."""
    root = Path(ROOTS, name)
    shutil.copy(os.environ["AENV_FIRECRACKER"], f"{root}{FIRECRACKER}")
    (root / "etc/aenv/environment").write_text(f"AENV_FIRECRACKER={FIRECRACKER}\n")
    (root / "etc/aenv/config.toml").write_text(SETTINGS)
    if name == "new":
        add_workers(root)
    server = Server(root)
    server.boot()
    try:
        server.wait_for_node()
        yield server
        journal = server.run("journalctl --unit=aenv")
        assert "Traceback" not in journal, journal
    finally:
        print(server.run("journalctl --unit=aenv"))
        server.power_off()


def add_workers(root):
    with (root / "etc/aenv/config.toml").open("a") as config:
        config.write(f"workers = {WORKERS}\n")


def start_work(server):
    """Make a sandbox with a process, which only a restore of its memory keeps."""
    sandbox = server.create()
    process = sandbox.commands.run("exec sleep infinity", background=True, timeout=0)
    process.disconnect()
    return sandbox, process.pid


def check_work(server, work):
    sandbox, pid = work
    assert run(server.connect(sandbox), f"cat /proc/{pid}/comm") == "sleep"


def state_of(server, work):
    return server.api.get(f"/sandboxes/{work[0].sandbox_id}").json()["state"]


def vmm_cgroups(server):
    return list(server.cgroup.glob("system.slice/aenv.service/aenv-*/vm-*"))


@pytest.fixture(scope="class")
def server():
    with booted("new") as server:
        yield server


@pytest.fixture(scope="class")
def works(server):
    return [start_work(server) for _ in range(WORKERS)]


class TestAnInstall:
    def test_each_vmm_is_limited_inside_the_service(self, server, works):
        (node,) = server.api.get("/nodes").json()
        assert node["vmm"] == "firecracker"
        assert server.count_workers() == WORKERS
        server.run("systemctl daemon-reload")  # It would undo limits that were not delegated.
        groups = vmm_cgroups(server)
        assert len(groups) == len(works)
        for group in groups:
            for name in "cpu.max", "memory.max", "pids.max":
                assert (group / name).read_text().split()[0].isdecimal()
        assert "cgroup" not in server.log()

    def test_a_restart_keeps_the_sandboxes_running(self, server, works):
        server.run("systemctl stop aenv")
        assert (server.service("Result"), vmm_cgroups(server)) == ("success", [])
        server.run("systemctl start aenv")
        server.wait_for_node()
        for work in works:
            eventually(lambda work=work: state_of(server, work) == "running", "the resume")
            check_work(server, work)

    def test_the_doctor_passes_beside_other_processes(self, server):
        """As in a login session, it has a cgroup that it shares with its shell."""
        as_service = "systemd-run --quiet --pipe --wait -p EnvironmentFile=/etc/aenv/environment"
        findings = json.loads(server.run(f"{as_service} sh -c 'aenv doctor; true'"))
        found = {each["check"]: each for each in findings}
        # These depend on the outer VM, whose root is an overlay.
        assert "the service allows 20min" in found.pop("stop")["message"]
        assert "unit" not in found.pop("limits")["message"]
        assert [each for each in found.values() if each["status"] != "ok"] == []

    def test_a_reboot_keeps_the_sandboxes(self, server, works):
        server.power_off()
        server.boot()
        server.wait_for_node()
        for work in works:
            check_work(server, work)

    def test_a_killed_node_is_started_again_with_what_it_had_paused(self, server, works):
        server.connect(works[0][0]).pause()
        server.run(f"kill -KILL {server.service('MainPID')}")
        eventually(lambda: server.service("NRestarts") == "1", "systemd's restart")
        eventually(lambda: server.service("ActiveState") == "active", "the new process")
        server.wait_for_node()
        check_work(server, works[0])


def test_the_installer_upgrades_the_first_release_while_it_runs():
    with booted("old") as server:
        work = start_work(server)
        add_workers(server.root)
        offline = "PIP_NO_INDEX=1 PIP_FIND_LINKS=/root/wheels PIP_COMPILE=0"
        # The outer VM's file server keeps a descriptor for each file that this kernel remembers.
        Path("/proc/sys/vm/drop_caches").write_text("2")
        server.run(f"{offline} /root/aenv/deploy/install.sh")
        server.wait_for_node()
        assert len(server.run("ls /opt/aenv").split()) == 1
        assert (server.service("TimeoutStopUSec"), server.count_workers()) == ("20min", WORKERS)
        check_work(server, work)
        check_work(server, start_work(server))
