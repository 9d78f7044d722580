"""Users of the SDK, and a collector, which keep a cluster busy while its nodes are replaced."""

import random
import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from e2b import Sandbox, SandboxNotFoundException

from aenv.bench.soak import guest_probe
from tests.support.harness import AENV, WAIT_TIMEOUT, eventually

LIFETIME = 86_400
MAX_SANDBOXES, MAX_SNAPSHOTS = 3, 2


def release_of(node):
    return "new" if node.aenv is AENV else "old"


class Balancer:
    """Spreads requests over the nodes that serve, as a load balancer would."""

    def __init__(self, nodes):
        self.counts = Counter()
        self.replacements = 0  # Rises as one begins and as it ends, so it is odd meanwhile.
        self._serving = list(nodes)
        self._requests = Counter()
        self._lock = threading.Lock()

    def count(self, what, number=1):
        with self._lock:
            self.counts[what] += number

    @contextmanager
    def any_node(self):
        with self._lock:
            self._requests[node := random.choice(self._serving)] += 1
        try:
            yield node
        finally:
            with self._lock:
                self._requests[node] -= 1

    @contextmanager
    def without(self, node):
        with self._lock:
            self._serving.remove(node)
        eventually(lambda: not self._requests[node], "its requests to end")
        self.replacements += 1
        yield
        self.replacements += 1
        self._serving.append(node)

    def ask(self, request):
        """Make a request through any node. Only a replacement may fail it, and never for long."""
        deadline = time.monotonic() + WAIT_TIMEOUT
        while True:
            began = self.replacements
            try:
                with self.any_node() as node:
                    return request(node)
            except (AssertionError, SandboxNotFoundException):
                raise
            except Exception as error:
                is_calm = began == self.replacements and began % 2 == 0
                if is_calm or time.monotonic() > deadline:
                    raise
                self.count(f"retries after {type(error).__name__}")
                time.sleep(1)

    def collect(self):
        with self.any_node() as node:
            began, reply = self.replacements, node.api.post("/gc")
            if reply.is_success:
                self.count(f"collections by {release_of(node)} nodes")
                self.count(f"objects deleted by {release_of(node)} nodes", reply.json()["objects"])
            else:
                assert began % 2 or began != self.replacements, reply.text
                self.count("collections that a replacement cut short")


@dataclass
class Expected:
    contents: tuple[str, ...]  # The digests of a process's memory and of three files.
    state: str = "running"
    source: str | None = None  # Of a snapshot.


class User:
    """Does one operation at a time on sandboxes of its own. Each is safe to repeat."""

    def __init__(self, name, balancer):
        self.steps = 0
        self.paused_by_a_stop = 0
        self._name = name
        self._balancer = balancer
        self._sandboxes, self._snapshots = {}, {}
        self._names = (f"{name}-{number}" for number in count())
        self._operations = []
        self._turn = threading.Lock()

    def step(self):
        with self._turn:
            if not self._sandboxes:
                self._create_from_base(None)
            sandbox_id = random.choice(list(self._sandboxes))
            operation = self._next_operation(sandbox_id)
            operation(sandbox_id)
            self._balancer.count(f"operations:{operation.__name__.replace('_', ' ')}")
            self.steps += 1
        time.sleep(0.1)  # Or `check_all` might never get its turn.

    def check_all(self):
        """Read every sandbox, paused or not, and compare the list with them."""
        with self._turn:
            for sandbox_id, expected in self._sandboxes.items():
                if expected.state == "paused":
                    self._resume(sandbox_id)
                    self._pause(sandbox_id)
                else:
                    self._check(sandbox_id)
            # A start that was repeated may have left a twin.
            for twin in self._listed() - self._sandboxes.keys():
                self._sdk(Sandbox.kill, twin)
                self._balancer.count("sandboxes that a retry started twice")
            eventually(lambda: self._listed() == self._sandboxes.keys(), "a whole list")

    def finish(self):
        """Check every snapshot too, and leave all paused."""
        self.check_all()
        for sandbox_id in [x for x, each in self._sandboxes.items() if each.state == "running"]:
            self._pause(sandbox_id)
        for name in self._snapshots:
            self._kill(self._start_from(name))

    def _next_operation(self, sandbox_id):
        """Draw from a shuffled deck, so that a short run has every kind too."""
        if self._sandboxes[sandbox_id].state == "paused":
            return self._resume
        if len(self._sandboxes) > MAX_SANDBOXES:
            return self._kill
        if not self._operations:
            self._operations = [self._change_memory, self._upload, self._write_and_sync] * 2
            self._operations += [self._pause, self._fork] * 2 + [self._snapshot, self._roll_back]
            self._operations += [self._create_from_base, self._create_from_snapshot]
            random.shuffle(self._operations)
        return self._operations.pop()

    def _create_from_base(self, _):
        def create(node):
            sandbox = node.create(timeout=LIFETIME, metadata={"user": self._name})
            return sandbox.sandbox_id, Expected(guest_probe.install(sandbox))

        self._sandboxes.update([self._balancer.ask(create)])

    def _create_from_snapshot(self, sandbox_id):
        self._start_from(random.choice(list(self._snapshots) or [self._snapshot(sandbox_id)]))

    def _start_from(self, name):
        new = self._sdk(Sandbox.create, name, timeout=LIFETIME, metadata={"user": self._name})
        return self._adopt(new.sandbox_id, self._snapshots[name])

    def _fork(self, sandbox_id):
        def fork(sandbox):
            (child,) = sandbox.fork(timeout=LIFETIME)
            if isinstance(child, Exception):
                raise child
            return child.sandbox_id

        self._adopt(self._use(sandbox_id, fork), self._sandboxes[sandbox_id])

    def _change_memory(self, sandbox_id):
        self._change(sandbox_id, guest_probe.MEMORY, guest_probe.change)

    def _upload(self, sandbox_id):
        self._change(sandbox_id, random.choice(guest_probe.FILES), guest_probe.change)

    def _write_and_sync(self, sandbox_id):
        write = partial(guest_probe.write_synced, size=guest_probe.PART_SIZE)
        self._change(sandbox_id, random.choice(guest_probe.FILES), write)

    def _pause(self, sandbox_id):
        self._sdk(Sandbox.pause, sandbox_id)
        self._sandboxes[sandbox_id].state = "paused"

    def _resume(self, sandbox_id):
        assert self._sdk(Sandbox.get_info, sandbox_id).state == "paused"
        self._sdk(Sandbox.connect, sandbox_id, timeout=LIFETIME)
        self._sandboxes[sandbox_id].state = "running"
        self._check(sandbox_id)

    def _snapshot(self, sandbox_id):
        name = next(self._names)
        self._use(sandbox_id, lambda sandbox: sandbox.create_snapshot(name))
        self._snapshots[name] = replace(self._sandboxes[sandbox_id], source=sandbox_id)
        for oldest in list(self._snapshots)[:-MAX_SNAPSHOTS]:
            self._sdk(Sandbox.delete_snapshot, oldest)
            del self._snapshots[oldest]
        return name

    def _roll_back(self, sandbox_id):
        own = [name for name, each in self._snapshots.items() if each.source == sandbox_id]
        body = {"snapshotID": (name := random.choice(own or [self._snapshot(sandbox_id)]))}
        self._change_memory(sandbox_id)
        path = f"/sandboxes/{sandbox_id}/rollback"
        self._balancer.ask(lambda node: node.api.post(path, json=body).raise_for_status())
        self._adopt(sandbox_id, self._snapshots[name])

    def _kill(self, sandbox_id):
        self._check(sandbox_id)
        self._sdk(Sandbox.kill, sandbox_id)
        del self._sandboxes[sandbox_id]

    def _adopt(self, sandbox_id, origin):
        self._sandboxes[sandbox_id] = Expected(origin.contents)
        self._check(sandbox_id)
        return sandbox_id

    def _change(self, sandbox_id, part, how):
        seed, expected = random.getrandbits(48), self._sandboxes[sandbox_id]
        self._use(sandbox_id, partial(how, part=part, seed=seed))
        digest = guest_probe.digest(guest_probe.pattern(seed))
        expected.contents = (*expected.contents[:part], digest, *expected.contents[part + 1 :])

    def _check(self, sandbox_id):
        found = self._use(sandbox_id, guest_probe.read)
        assert found == self._sandboxes[sandbox_id].contents, sandbox_id
        self._balancer.count("checks of memory and files")

    def _use(self, sandbox_id, work):
        """Reach a sandbox that should be running, and note it if it is not."""

        def use(node):
            self.paused_by_a_stop += Sandbox.get_info(sandbox_id, **node.sdk).state == "paused"
            return work(Sandbox.connect(sandbox_id, timeout=LIFETIME, **node.sdk))

        return self._balancer.ask(use)

    def _listed(self):
        def read(node):
            return node.api.get(f"/v2/sandboxes?metadata=user%3D{self._name}").raise_for_status()

        return {each["sandboxID"] for each in self._balancer.ask(read).json()}

    def _sdk(self, function, *arguments, **options):
        return self._balancer.ask(lambda node: function(*arguments, **options, **node.sdk))
