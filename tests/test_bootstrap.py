"""What scripts/bootstrap installs on a machine that has nothing. Its installers only take notes."""

import os
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
REAL = "bash cat chmod dirname env flock grep install mkdir mktemp nice readlink rm sha256sum tail"
FAKE = {
    "bin/dpkg-query": "",
    "bin/apt-get": 'echo "apt-get $*" >>"$NOTES"; [ "$1" != install ] || [ "$SYSTEMD_OFFLINE" ]',
    "bin/dpkg-deb": "mkdir -p usr/bin; : >usr/bin/docker-registry",
    ".venv/bin/pip": "",
    ".venv/bin/python": 'echo "python $*" >>"$NOTES"',
    ".venv/bin/aenv": 'exit "${SETUP_STATUS-0}"',
    "scripts/build-agent": "",
    "scripts/build-spawn": "",
    "aenv/vm/agent/main.c": "",
    "aenv/vm/drivers/remap.c": "",
    "aenv/vm/isolation/spawn.c": "",
    "aenv/vm/isolation/tracee.h": "",
    "aenv/vm/network/nftables.c": "",
    "pyproject.toml": "",
    "pins.txt": "",
}


@pytest.fixture
def run(tmp_path):
    for name, script in FAKE.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    for name in REAL.split():
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    for name in "bootstrap", "demo":
        shutil.copy(ROOT / "scripts" / name, tmp_path / "scripts")

    def run(script, *flags, flag="fpu", status=0, **variables):
        """Run a script on a CPU with that flag, and return the installers' arguments by program."""
        (notes := tmp_path / "notes").write_text("")
        (tmp_path / "cpuinfo").write_text(f"flags\t\t: {flag}\n")
        on_cpu = 'mount --bind cpuinfo /proc/cpuinfo; PATH=$PWD/bin; exec "$@"'
        ended = subprocess.run(
            ["unshare", "--mount", "sh", "-ec", on_cpu, "sh", f"scripts/{script}", *flags],
            cwd=tmp_path,
            env={"PATH": os.environ["PATH"], "NOTES": str(notes), **variables},
        )
        assert ended.returncode == status
        installed = defaultdict(set)
        for line in map(str.split, notes.read_text().splitlines()):
            if "install" in line:
                installed[line[0]].update(line)
        return installed

    return run


def test_the_demo_gets_no_tool_of_the_tests_and_qemu_only_to_emulate(run):
    installed = run("bootstrap", "--demo", flag="vmx")
    assert not installed["apt-get"] & {"docker-registry", "qemu-system-x86", "skopeo", "fio"}
    assert ".[bench]" in installed["python"]
    assert "qemu-system-x86" in run("bootstrap", "--demo")["apt-get"]
    assert "qemu-system-x86" in run("bootstrap", "--demo", flag="svm", AENV_VMM="qemu")["apt-get"]


def test_the_demo_ends_if_setup_fails(run):
    assert "skopeo" not in run("demo", SETUP_STATUS="1", status=1)["apt-get"]


def test_a_deployment_has_the_system_packages_that_a_checkout_runs_with(run):
    words = run("bootstrap", "--node")["apt-get"] - {
        "apt-get",
        "install",
        "gcc",
        "libc6-dev",
        "python3-venv",
    }
    packages = {word for word in words if not word.startswith(("-", "DPkg"))}
    assert {"skopeo", "qemu-system-x86"} <= packages
    assert packages <= set((ROOT / "deploy/packages.txt").read_text().split())


def test_the_tests_get_their_tools_after_the_demo_and_the_registry_is_no_service(run, tmp_path):
    assert " scripts/bootstrap\n" in (ROOT / "scripts/test").read_text()
    run("bootstrap", "--demo")
    installed = run("bootstrap")
    assert {"skopeo", "umoci", "fio", "qemu-system-x86"} <= installed["apt-get"]
    assert ".[bench,dev]" in installed["python"]
    assert "docker-registry" not in installed["apt-get"]
    assert os.access(tmp_path / ".venv/bin/docker-registry", os.X_OK)
