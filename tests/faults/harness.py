"""A node to break, and the account of what it has promised."""

import itertools
import shutil
import signal
from contextlib import suppress
from pathlib import Path

from aenv.bench.procfs import descendants
from aenv.bench.soak import guest_probe
from aenv.vm import linux
from tests.faults import leaks
from tests.faults.seams import SOCKET_VARIABLE
from tests.support.harness import Node, eventually, is_alive

HERE = Path(__file__).parent
DISK_SIZE = "1g"  # Of the store and of the home, each a file system that a fault can fill.
MAX_UNAUDITED = 24


class Rig:
    def __init__(self, folder, pristine_store):
        self.socket = folder / "steps"
        self.discovered = {}  # The steps of each operation.
        self.case = "the start"
        self._judged = 0  # How much of the node's log has been read.
        self._cgroup = None  # That of all its VMMs, as of the last sandbox.
        self._seeds = itertools.count(1)
        self._disks = folder / "home", folder / "store"
        self._promised = []  # The case, the kind of thing, its id, and what it may hold.
        for disk in self._disks:
            disk.mkdir()
            linux.mount_tmpfs(disk, f"size={DISK_SIZE},mode=0700")
        others = shutil.ignore_patterns(".*", "leases", "holdings")
        shutil.copytree(pristine_store, folder / "store", ignore=others, dirs_exist_ok=True)
        path = f"PYTHONPATH={HERE / 'hook'}:{HERE.parents[1]}"
        self.node = Node(
            folder / "home",
            ["env", path, f"{SOCKET_VARIABLE}={self.socket}"],
            store=str(folder / "store"),
            # Without spares and samples, every step belongs to the request under test.
            pool_size=0,
            metrics_interval="1h",
        )
        self._start_node()
        first = self.node.create()
        self.template_contents = guest_probe.install(first)
        self.template = first.create_snapshot().snapshot_id
        first.kill()
        self._idle_holdings = leaks.held_by(self.node, self._cgroup)

    def close(self):
        if self.node.process.poll() is None:
            self.node.stop(signal.SIGKILL)
        for disk in self._disks:
            linux.unmount(disk)

    @property
    def unjudged_log(self):
        return self.node.log[self._judged :]

    def new_seed(self):
        return next(self._seeds)

    def new_sandbox(self):
        """With memory and a file that no snapshot has yet. Gives its id and its contents."""
        sandbox, contents = self.node.create(self.template), self.template_contents
        self._cgroup = leaks.cgroup_above(self.node.vmm_of(sandbox))
        for part in guest_probe.MEMORY, guest_probe.FILES[0]:
            contents = self.change(sandbox, contents, part)
        return sandbox.sandbox_id, contents

    def change(self, sandbox, contents, part):
        guest_probe.change(sandbox, part, seed := self.new_seed())
        return (
            *contents[:part],
            guest_probe.digest(guest_probe.pattern(seed)),
            *contents[part + 1 :],
        )

    def kill_node(self):
        family = descendants(self.node.pid)
        self.node.stop(signal.SIGKILL)
        eventually(lambda: not any(map(is_alive, family)), "its children to die with the node")
        eventually(lambda: not leaks.on_the_host() & self._on_host, "its link and table to go")
        eventually(lambda: not (self._cgroup and self._cgroup.exists()), "its cgroups to go")

    def revive(self, *, cache=True):
        if self.node.process.poll() is not None:
            if not cache:
                self.node.lose_cache()
            self._start_node()

    def restart(self, *, cache=True):
        """So that it has nothing open, and must read the store."""
        self.kill_node()
        self.revive(cache=cache)

    def start_over(self):
        self.revive()
        self.restart()
        self._judged = len(self.node.log)

    def running(self):
        return [each["sandboxID"] for each in self.node.api.get("/sandboxes").json()]

    def kill(self, sandbox_id):
        assert self.node.api.delete(f"/sandboxes/{sandbox_id}").status_code in (204, 404)

    def contents_of(self, snapshot_id):
        sandbox = self.node.create(snapshot_id)
        contents = guest_probe.read(sandbox)
        sandbox.kill()
        return contents

    def promise(self, kind, name, *possible):
        """A paused `sandbox` or a `snapshot`, which the next audit restores."""
        self._promised.append((self.case, kind, name, possible))

    def audit_if_due(self):
        if len(self._promised) >= MAX_UNAUDITED:
            self.audit()

    def audit(self):
        """From the store alone, after a collection has taken all that it thinks is garbage."""
        promised, self._promised = self._promised, []
        self.restart(cache=False)
        self.node.api.post("/gc").raise_for_status()
        for case, kind, name, possible in promised:
            try:
                if kind == "sandbox":
                    assert self.node.api.get(f"/sandboxes/{name}").json()["state"] == "paused"
                    assert guest_probe.read(self.node.connect(name)) in possible
                    self.kill(name)
                else:
                    assert self.contents_of(name) in possible
                    self.node.api.delete(f"/templates/{name}")
            except Exception as error:
                error.add_note(f"The {kind} {name} is from {case}.")
                raise

    def require_no_leaks(self):
        """Nothing may be running."""
        excess = None

        def is_clean():
            nonlocal excess
            excess = leaks.held_by(self.node, self._cgroup) - self._idle_holdings
            return not excess

        with suppress(AssertionError):
            eventually(is_clean)
        assert not excess, f"leaked: {dict(excess)}"

    def require_clean_log(self):
        """Each line is judged once."""
        log = self.unjudged_log
        self._judged += len(log)
        assert "Traceback" not in log, log

    def _start_node(self):
        before = leaks.on_the_host()
        self.node.start()
        self._on_host = leaks.on_the_host() - before
