"""Real nodes for tests, and ways to see what they hold on the host."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from e2b import Sandbox

from aenv.home import read_client_variables

# The outer VM emulates everything twice over, and its seconds are four times as long.
WAIT_TIMEOUT = 150 if os.environ.get("AENV_OUTER_VM") else 90
BASE_CPUS = int(os.environ.get("AENV_BASE_CPUS", 2))
WORKER = "aenv.node.workers.worker"
AENV = [sys.executable, "-m", "aenv"]


def eventually(condition, what="the condition"):
    deadline = time.monotonic() + WAIT_TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def run(sandbox, command, **options):
    return sandbox.commands.run(command, timeout=WAIT_TIMEOUT, **options).stdout.strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Node:
    """An `aenv serve` process, which can be stopped and started again."""

    def __init__(self, home, wrapper=(), aenv=AENV, **settings):
        self.home = home
        self.aenv = aenv
        self.wrapper = wrapper
        self.port = free_port()
        self.settings = {"home": str(home), "listen": f"127.0.0.1:{self.port}", **settings}
        self.log_file = home.with_suffix(".log")
        self.process = None

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def store(self):
        return Path(self.settings.get("store", self.home / "store"))

    def start(self):
        config = self.home.with_suffix(".toml")
        config.write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in self.settings.items()))
        ready_before = self.log.count(" is ready on ") if self.log_file.exists() else 0
        with self.log_file.open("a") as log:
            command = [*self.wrapper, *self.aenv, "serve", "--config", config]
            self.process = subprocess.Popen(command, stderr=log)

        def ready():
            assert self.process.poll() is None, self.log
            return self.log.count(" is ready on ") > ready_before

        try:
            eventually(ready, "the node")
        except BaseException:
            self.process.kill()  # No fixture knows of it yet.
            raise
        self.variables = read_client_variables(self.home)
        self.url, self.key = self.variables["E2B_API_URL"], self.variables["E2B_API_KEY"]
        self.api = httpx.Client(
            base_url=self.url, headers={"X-API-Key": self.key}, timeout=WAIT_TIMEOUT
        )
        # Options that point one call of the SDK at this node.
        self.sdk = {"api_url": self.url, "sandbox_url": self.url, "api_key": self.key}
        self.sdk["request_timeout"] = WAIT_TIMEOUT
        return self

    def stop(self, how=signal.SIGTERM):
        workers = set(self.workers()) - {self.pid} if self.process.poll() is None else ()
        self.process.send_signal(how)
        status = self.process.wait(WAIT_TIMEOUT)
        eventually(lambda: not any(map(is_alive, workers)), "its workers to end")
        return status

    def lose_cache(self):
        """Delete the cache, renaming it first, since a running node may be writing there."""
        shutil.rmtree((self.home / "cache").rename(self.home / "lost-cache"))

    def create(self, template=None, timeout=3600, **options):
        return Sandbox.create(template, timeout=timeout, **self.sdk, **options)

    def connect(self, sandbox):
        """Connect to a sandbox through this node."""
        return Sandbox.connect(getattr(sandbox, "sandbox_id", sandbox), timeout=3600, **self.sdk)

    def describe(self):
        return self.api.get(f"/nodes/{(self.home / 'node-id').read_text().strip()}").json()

    def info(self, sandbox):
        return self.api.get(f"/sandboxes/{sandbox.sandbox_id}").json()

    def wait_until_stored(self, *sandboxes):
        """Wait until the store lists them as running. A loss before that leaves no trace."""

        def are_stored():
            with suppress(FileNotFoundError):  # That of an earlier start is being deleted.
                states = b"".join(path.read_bytes() for path in self.store.glob("holdings/[!.]*"))
                return all(each.sandbox_id.encode() in states for each in sandboxes)

        eventually(are_stored, "the node's state")

    def sandbox_ids(self):
        listed = self.api.get("/v2/sandboxes", params={"limit": 1000}).json()
        return {each["sandboxID"] for each in listed}

    def children(self):
        """Map the pid of each child process, and of each worker's, to its command line."""
        found = {}
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(self.pid).children()
            for child in children:
                with suppress(psutil.NoSuchProcess):  # A zombie has no command line.
                    found[child.pid] = " ".join(child.as_dict(["cmdline"])["cmdline"] or ())
                    children += child.children() if WORKER in found[child.pid] else ()
        return found

    def workers(self):
        """The pids of the processes that run sandboxes."""
        return [pid for pid, line in self.children().items() if WORKER in line] or [self.pid]

    def occupants(self):
        """Map each VMM's pid to its sandbox's id, or to None if it is in the warm pool."""
        found = {}
        for pid, line in self.children().items():
            if "qemu-system" in line or "--api-sock" in line:  # Firecracker may have any name.
                try:
                    found[pid] = Path(f"/proc/{pid}/cwd/occupant").read_text()
                except OSError:
                    found[pid] = None
        return found

    def vmms(self):
        return {pid for pid, occupant in self.occupants().items() if occupant is not None}

    def spare_vmms(self):
        return {pid for pid, occupant in self.occupants().items() if occupant is None}

    def vmm_of(self, sandbox):
        (pid,) = (pid for pid, name in self.occupants().items() if name == sandbox.sandbox_id)
        return pid

    def block_server(self):
        return next(
            pid for pid, line in self.children().items() if re.search("blocks?.server", line)
        )


def descriptors(pid):
    """What each descriptor of a process refers to. psutil would list only regular files."""
    targets = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(str(path.readlink()))
    return targets


def cgroups_of(pid):
    """A process's cgroup folder, for each of the controllers that limit a VMM."""
    lines = Path(f"/proc/{pid}/cgroup").read_text().split()
    groups = {names: own for _, names, own in (line.split(":", 2) for line in lines)}
    found = {}
    for controller in "cpu", "memory", "pids":
        names = next((names for names in groups if controller in names.split(",")), "")
        found[controller] = Path(f"/sys/fs/cgroup/{names}/{groups[names]}")
    return found


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def copy_store(source, target):
    """Copy a directory store, without what its nodes wrote of themselves."""
    others = shutil.ignore_patterns(".*", "leases", "holdings")
    shutil.copytree(source, target, ignore=others, dirs_exist_ok=True)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
