"""The node that faults are injected into, and a list of what it must be able to restore."""

import itertools
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

from aenv.bench.procfs import descendants
from aenv.bench.soak import guest_probe
from aenv.bench.soak.model import with_part
from aenv.vm import linux
from tests.faults import leaks
from tests.faults.interceptors import SOCKET_VARIABLE
from tests.faults.volumes import Volumes
from tests.support.harness import Node, copy_store, eventually, is_alive

HERE = Path(__file__).parent
DISK_SIZE = "1g"  # Of the store and of the home, each a file system that a fault can fill.
CLUSTER = "127.0.0.1:0"
MAX_UNVERIFIED = 24
STOP_TIMEOUT = "10s"  # Short, since one fault outlasts it.


class FaultHarness:
    def __init__(self, folder, pristine_store):
        self.socket = folder / "steps"
        self.steps_by_operation = {}
        self.case = "the start"
        self.may_be_killed = set()  # The sandboxes that an operation has tried to kill.
        self.unverified = []  # The case, the kind of thing, its id, and what it may hold.
        self._checked = 0  # How much of the node's log has been read.
        self._cgroup = None  # That of all its VMMs, as of the last sandbox.
        self._seeds = itertools.count(1)
        self._disks = folder / "home", folder / "store"
        for disk in self._disks:
            disk.mkdir()
            linux.mount_tmpfs(disk, f"size={DISK_SIZE},mode=0700")
        copy_store(pristine_store, folder / "store")
        path = f"PYTHONPATH={HERE / 'hook'}:{HERE.parents[1]}"
        self.node = Node(
            folder / "home",
            ["env", path, f"{SOCKET_VARIABLE}={self.socket}"],
            store=str(folder / "store"),
            # Without a warm pool and metrics, every step belongs to the request under test.
            pool_size=0,
            metrics_interval="1h",
            stop_timeout=STOP_TIMEOUT,
        )
        self.peer = Node(folder / "peer", store=str(folder / "store"), cluster=CLUSTER, pool_size=0)
        self._start_node()
        first = self.node.create()
        self.template_contents = guest_probe.install(first)
        self.template = first.create_snapshot().snapshot_id
        first.kill()
        self.volumes = Volumes(self.node, self.template)
        if len(workers := self.node.workers()) > 1:  # A first fork connects them.
            for parent in [self.node.create() for _ in workers]:
                for each in *parent.fork(count=len(workers)), parent:
                    each.kill()
        self._idle_resources = leaks.count_resources(self.node, self._cgroup)

    def close(self):
        if self.node.process.poll() is None:
            self.node.stop(signal.SIGKILL)
        for disk in self._disks:
            linux.unmount(disk)

    @property
    def unchecked_log(self):
        return self.node.log[self._checked :]

    def new_seed(self):
        return next(self._seeds)

    def new_sandbox(self, volume=None):
        """Create a sandbox with memory and a file that no snapshot has. Return id and contents."""
        if volume:
            sandbox = self.volumes.mount(volume)
            contents = self.template_contents + self.volumes.FIRST_CONTENTS
        else:
            sandbox, contents = self.node.create(self.template), self.template_contents
        self._cgroup = leaks.parent_cgroup(self.node.vmm_of(sandbox))
        for part in guest_probe.MEMORY, guest_probe.FILES[0]:
            contents = self.change(sandbox, contents, part)
        return sandbox.sandbox_id, contents

    def change(self, sandbox, contents, part):
        guest_probe.change(sandbox, part, seed := self.new_seed())
        return with_part(contents, part, guest_probe.digest(guest_probe.pattern(seed)))

    def kill_node(self):
        children = descendants(self.node.pid)
        self.node.stop(signal.SIGKILL)
        eventually(lambda: not any(map(is_alive, children)), "its children to die with the node")
        eventually(
            lambda: not leaks.host_network_objects() & self._network_objects,
            "its link and table to go",
        )
        eventually(lambda: not (self._cgroup and self._cgroup.exists()), "its cgroups to go")

    def ensure_running(self, *, cache=True):
        if self.node.process.poll() is not None:
            if not cache:
                self.node.lose_cache()
            self._start_node()

    def restart(self, *, cache=True):
        """Kill and start the node, so that it has nothing open and must read the store."""
        self.kill_node()
        self.ensure_running(cache=cache)

    @contextmanager
    def clustered(self):
        """Give the node a drained peer. What runs there in the end is moved back."""
        self.node.settings["cluster"] = CLUSTER
        try:
            self.restart()
            self.drain(self.peer.start())
            eventually(lambda: len(self.node.api.get("/nodes").json()) == 2, "the nodes to meet")
            yield
            self.drain(self.node, drained=False)
            eventually(lambda: not self.drain(self.peer).json()["stayed"], "the peer to empty")
            assert self.peer.stop() == self.node.stop() == 0
            assert "Traceback" not in self.peer.log, self.peer.log
        finally:
            del self.node.settings["cluster"]
            if self.peer.process and self.peer.process.poll() is None:
                self.peer.stop(signal.SIGKILL)
        self.ensure_running()

    def drain(self, node, *, drained=True):
        path = f"/nodes/{(node.home / 'node-id').read_text().strip()}/drain"
        return node.api.request("POST" if drained else "DELETE", path).raise_for_status()

    def reset(self):
        self.ensure_running()
        self.restart()
        for sandbox_id in self.running():  # Those that a stop had suspended.
            self.kill(sandbox_id)
        self._checked = len(self.node.log)

    def is_disk_low(self):
        return self.node.api.get("/health").headers["X-Disk-State"] != "ok"

    def wait_for_room(self):
        eventually(lambda: not self.is_disk_low(), "the node to find room on its disk")

    def running(self):
        return [each["sandboxID"] for each in self.node.api.get("/sandboxes").json()]

    def kill(self, sandbox_id):
        assert self.node.api.delete(f"/sandboxes/{sandbox_id}").status_code in (204, 404)

    def contents_of(self, snapshot_id):
        sandbox = self.node.create(snapshot_id)
        contents = guest_probe.read(sandbox)
        sandbox.kill()
        return contents

    def expect_restorable(self, kind, name, *possible):
        """Record a paused `sandbox`, a `snapshot` or a `volume` for `verify_restorable`."""
        self.unverified.append((self.case, kind, name, possible))

    @property
    def is_verification_due(self):
        return len(self.unverified) >= MAX_UNVERIFIED

    def verify_restorable(self):
        """Restore all that is expected from the store alone, after a garbage collection."""
        self.restart(cache=False)
        self.node.api.post("/gc").raise_for_status()
        while self.unverified:
            self.case, kind, name, possible = self.unverified.pop(0)
            try:
                if kind == "sandbox":
                    assert self.node.api.get(f"/sandboxes/{name}").json()["state"] == "paused"
                    assert guest_probe.read(self.node.connect(name)) in possible
                    self.kill(name)
                elif kind == "volume":
                    assert self.volumes.read_as_writer(name) in possible
                    self.node.api.delete(f"/volumes/{name}").raise_for_status()
                else:
                    assert self.contents_of(name) in possible
                    self.node.api.delete(f"/templates/{name}")
            except Exception as error:
                error.add_note(f"The {kind} {name} is from {self.case}.")
                raise

    def require_no_leaks(self):
        """Check that the node holds no more than when it was idle. No sandbox may be running."""
        excess = None

        def is_clean():
            nonlocal excess
            excess = leaks.count_resources(self.node, self._cgroup) - self._idle_resources
            return not excess

        with suppress(AssertionError):
            eventually(is_clean)
        assert not excess, f"leaked: {dict(excess)}"

    def require_clean_log(self):
        """Check that the node has logged no traceback since the last check."""
        log = self.unchecked_log
        self._checked += len(log)
        assert "Traceback" not in log, log

    def _start_node(self):
        before = leaks.host_network_objects()
        self.node.start()
        self._network_objects = leaks.host_network_objects() - before
