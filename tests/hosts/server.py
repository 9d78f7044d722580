"""A server's root under its own systemd, which is the first process of a set of namespaces."""

import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import httpx
import psutil
from e2b import Sandbox

from tests.support.harness import WAIT_TIMEOUT, WORKER, eventually

ENTER = Path(__file__).parents[2] / "scripts/hosts/enter"
CGROUPS = Path("/sys/fs/cgroup")
POWER_OFF = signal.SIGRTMIN + 4
POLL_INTERVAL = 5  # Under emulation, each look takes CPU from the node.
# Its group becomes the root of the tree that it mounts. Any other process there would keep it from
# handing controllers down.
INIT = """
    echo 0 >"$0/cgroup.procs"
    umount /sys/fs/cgroup
    exec unshare --cgroup env container=other /sbin/init
"""


class Server:
    def __init__(self, root):
        assert os.environ.get("AENV_OUTER_VM"), "this systemd could change a real host's settings"
        self.root = root
        self.cgroup = CGROUPS / f"server-{root.name}"

    def boot(self):
        (CGROUPS / "cgroup.subtree_control").write_text("+cpu +memory +pids")
        self.cgroup.mkdir()
        command = [ENTER, self.root, "sh", "-ec", INIT, self.cgroup]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL)

        def systemd():
            assert self._process.poll() is None, "systemd ended"
            return [
                x for x in psutil.Process(self._process.pid).children() if x.name() == "systemd"
            ]

        (self._init,) = eventually(systemd, "systemd")
        state = "systemctl is-system-running --wait 2>/dev/null || true"
        eventually(lambda: self.run(state) in ("running", "degraded"), "the boot")

    def power_off(self):
        self._init.send_signal(POWER_OFF)
        self._process.wait(WAIT_TIMEOUT)
        for folder, _, _ in os.walk(self.cgroup, topdown=False):
            Path(folder).rmdir()

    def run(self, script):
        """Run a script as root, and return what it prints."""
        command = ["nsenter", f"--target={self._init.pid}", "--all", "sh", "-ec", script]
        path = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root"}
        return subprocess.check_output(command, env=path, text=True).strip()

    def service(self, name):
        """Return a property of the service."""
        return self.run(f"systemctl show --value --property={name} aenv")

    def count_workers(self):
        lines = [each.as_dict(["cmdline"])["cmdline"] for each in self._init.children(True)]
        return sum(WORKER in (line or ()) for line in lines)

    def log(self):
        """Return what the service has logged since it last started."""
        invocation = f"_SYSTEMD_INVOCATION_ID={self.service('InvocationID')}"
        return self.run(f"journalctl --quiet --output=cat {invocation}")

    def wait_for_node(self):
        def is_ready():
            time.sleep(POLL_INTERVAL)
            assert self.service("ActiveState") == "active", self.run("journalctl -u aenv")
            return " is ready on " in self.log()

        eventually(is_ready, "the node")
        exports = dict(shlex.split(x)[1].split("=", 1) for x in self.run("aenv env").splitlines())
        url, key = exports["E2B_API_URL"], exports["E2B_API_KEY"]
        self._sdk = {"api_url": url, "sandbox_url": url, "api_key": key}
        self._sdk |= {"request_timeout": WAIT_TIMEOUT, "timeout": 24 * 3600}
        self.api = httpx.Client(base_url=url, headers={"X-API-Key": key}, timeout=WAIT_TIMEOUT)

    def create(self):
        return Sandbox.create(**self._sdk)

    def connect(self, sandbox):
        return Sandbox.connect(sandbox.sandbox_id, **self._sdk)
