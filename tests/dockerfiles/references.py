"""Debian's Docker and Buildah, run from the tree that `install-sdks builders` makes."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.api.helpers import SDKS
from tests.support.harness import WAIT_TIMEOUT, eventually

TREE = SDKS / "builders/root"
# The tree is shared, so each run writes to an overlay. The network is the tests' own.
_START = r"""
    work=$1 root=$1/root
    mkdir "$work"/{root,upper,overlay,lib}
    mount -t overlay -o "lowerdir=$2,upperdir=$work/upper,workdir=$work/overlay" overlay "$root"
    mkdir -p "$root$3"
    mount --bind "$3" "$root$3"
    mount --bind "$work/lib" "$root/var/lib"
    mount -t proc proc "$root/proc"
    for each in dev sys; do mount --rbind /$each "$root/$each"; done
    cd "$root" && pivot_root . mnt && umount --lazy /mnt
    exec dockerd --bridge=none --iptables=false --ip6tables=false --ip-forward=false \
        --feature containerd-snapshotter --cgroup-parent="$4"
"""


class References:
    def __init__(self, pid):
        self._enter = ["nsenter", f"--target={pid}", "--mount", "--pid"]

    def run(self, *command):
        env = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root"}
        return subprocess.run(
            [*self._enter, *command], env=env, capture_output=True, text=True, timeout=WAIT_TIMEOUT
        )

    def build(self, builder, context, options, layout):
        if builder == "buildah":
            command = ["buildah", "build", "--isolation=chroot", "--tls-verify=false"]
            command += ["--identity-label=false", "--tag", f"oci:{layout}:latest"]
        else:
            command = ["docker", "build", "--provenance=false", "--tag=case:latest"]
            command += ["--output", f"type=oci,tar=false,dest={layout}"]
        return self.run(*command, "--network=host", *options, context)


@contextmanager
def run_references(work, shared):
    """`shared` is a folder that they see under the same path."""
    assert TREE.exists(), "run scripts/install-sdks builders"
    cgroup = f"aenv-test-builders-{os.getpid()}"
    unshare = ["unshare", "--mount", "--pid", "--kill-child", "bash", "-euc", _START, "start"]
    with (work / "log").open("w") as log:
        process = subprocess.Popen([*unshare, work, TREE, shared, f"/{cgroup}"], stderr=log)

    def started():
        assert process.poll() is None, (work / "log").read_text()
        return "API listen on" in (work / "log").read_text()

    try:
        eventually(started, "Docker's daemon")
        (daemon,) = psutil.Process(process.pid).children()
        yield References(daemon.pid)
        daemon.terminate()
        process.wait(WAIT_TIMEOUT)
    finally:
        process.kill()
        process.wait()
        cgroups = Path("/sys/fs/cgroup")
        for top in (cgroups / cgroup, *cgroups.glob(f"*/{cgroup}")):
            for folder, _, _ in os.walk(top, topdown=False):
                with suppress(OSError):
                    Path(folder).rmdir()
