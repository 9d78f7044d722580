"""The requests that faults are injected into, and what each must leave behind."""

from aenv.bench.soak import guest_probe
from aenv.storage.envelope import unwrap
from tests.faults.client import Client, Unacknowledged
from tests.support.harness import eventually

LIFETIME = 3600


class Operation:
    """A request under test. Each has a sandbox, which it either acts on or must leave alone."""

    starts_cold = False  # With an empty cache.
    starts_paused = False
    empty_reads = ()  # The prefixes of its reads that find nothing.
    reads_whole_store = False
    last_step_before_reply = None  # If it goes on after its reply.

    def __init__(self, harness):
        self.harness, self.node, self.client = harness, harness.node, Client(harness.node)
        self.prepare()
        self.path = f"/sandboxes/{self.sandbox_id}"
        self.states = {"running"}  # That the sandbox may be in.
        self.last_snapshots = {harness.template_contents}  # What its last snapshot may hold.
        self.started = []  # New sandboxes that were acknowledged.
        self.new_contents = {self.contents}  # What a new one may hold.

    @property
    def possible_contents(self):
        """What the sandbox may hold."""
        return {self.contents}

    def prepare(self):
        self.sandbox_id, self.contents = self.new_sandbox()

    def new_sandbox(self):
        return self.harness.new_sandbox()

    def perform(self):
        raise NotImplementedError

    def check(self):
        """Make any further checks, once the fault has passed."""

    def check_at_rest(self):
        """Make the last checks, once every sandbox has been paused or has ended."""


class Create(Operation):
    def perform(self):
        self.new_contents = {self.harness.template_contents}
        reply = self.client.post(
            "/v2/sandboxes", templateID=self.harness.template, timeout=LIFETIME
        )
        self.started.append(reply["sandboxID"])


class Pause(Operation):
    def perform(self):
        self.states.add("paused")
        self.last_snapshots.add(self.contents)
        self.client.post(f"{self.path}/pause")
        self.states = {"paused"}


class Resume(Operation):
    """Resumes on a node that has neither the snapshot open nor its frames."""

    starts_cold = starts_paused = True

    def prepare(self):
        super().prepare()
        self.client.post(f"/sandboxes/{self.sandbox_id}/pause")
        self.harness.restart(cache=False)

    def perform(self):
        self.states.add("paused")
        self.last_snapshots = {self.contents}
        self.client.post(f"{self.path}/connect", timeout=LIFETIME)
        self.states = {"running"}


class Snapshot(Operation):
    empty_reads = ("store.get.templates.",)
    is_acknowledged = False

    def perform(self):
        self.name = f"snapshot-{self.harness.new_seed()}"
        self.last_snapshots.add(self.contents)
        self.client.post(f"{self.path}/snapshots", name=self.name)
        self.is_acknowledged = True

    def check(self):
        """A snapshot that is visible must be complete, acknowledged or not."""
        if self.is_acknowledged or self.node.api.get(f"/snapshots/{self.name}").is_success:
            self.harness.expect_restorable("snapshot", self.name, self.contents)


class Fork(Operation):
    last_step_before_reply = "guest.send.hello.1"

    def perform(self):
        self.last_snapshots.add(self.contents)
        children = self.client.post(f"{self.path}/fork", count=2, timeout=LIFETIME)
        self.started += [each["sandbox"]["sandboxID"] for each in children if "sandbox" in each]
        eventually(self._is_committed, "the fork's background commit")
        if errors := [each["error"] for each in children if "error" in each]:
            raise Unacknowledged(errors)

    def _is_committed(self):
        """Whether the commit has ended, or failed for now. Asking the node would add steps."""
        has_failed = "cannot commit" in self.harness.unchecked_log
        manifests = (self.node.store / "snapshots").iterdir()
        is_there = any(path not in self.manifests for path in manifests)
        return is_there or has_failed or self.node.process.poll() is not None

    def prepare(self):
        super().prepare()
        self.manifests = set((self.node.store / "snapshots").iterdir())


class Build(Operation):
    last_step_before_reply = "store.compare_and_swap.builds.1"
    empty_reads = ("store.get.cached.", "store.get.templates.")
    build = None

    def perform(self):
        seed, part = self.harness.new_seed(), guest_probe.FILES[-1]
        self.name = f"build-{seed}"
        self.built = (
            *self.harness.template_contents[:part],
            guest_probe.digest(f"{seed}\n".encode()),
        )
        build = self.client.post("/v3/templates", name=self.name)
        self.build = build["templateID"], build["buildID"]
        self.client.post(
            "/v2/templates/{}/builds/{}".format(*self.build),
            fromTemplate=self.harness.template,
            steps=[{"type": "RUN", "args": [f"echo {seed} > {guest_probe.FOLDER}/part{part}"]}],
            startCmd=guest_probe.START,
            readyCmd=guest_probe.ASK.format(seed=""),
        )
        eventually(self._has_ended, "the build")
        if self._recorded_status() != "ready":
            raise Unacknowledged("the build failed")

    def check(self):
        if self.build is None:
            return
        path = "/templates/{}/builds/{}/status".format(*self.build)
        eventually(lambda: self.node.api.get(path).json()["status"] != "building", "an outcome")
        is_ready = self.node.api.get(path).json()["status"] == "ready"
        if is_ready or self.node.api.get(f"/snapshots/{self.name}").is_success:
            self.harness.expect_restorable("snapshot", self.name, self.built)

    def _has_ended(self):
        """Whether the build has ended, or cannot record its end. Asking the node adds steps."""
        is_stuck = "cannot record the end" in self.harness.unchecked_log
        is_dead = self.node.process.poll() is not None
        return is_stuck or is_dead or self._recorded_status() != "building"

    def _recorded_status(self):
        content = self.node.store.joinpath("builds", *self.build).read_bytes()
        return unwrap("builds", content, name="the build")["status"]


class Gc(Operation):
    """Collects a store where a deleted snapshot's layers lie under one that is kept."""

    reads_whole_store = True

    def prepare(self):
        super().prepare()
        take = f"/sandboxes/{self.sandbox_id}/snapshots"
        self.node.api.delete(f"/templates/{self.client.post(take)['snapshotID']}")
        sandbox = self.node.connect(self.sandbox_id)
        self.contents = self.harness.change(sandbox, self.contents, guest_probe.MEMORY)
        self.harness.expect_restorable(
            "snapshot", self.client.post(take)["snapshotID"], self.contents
        )
        garbage = self.node.create(self.harness.template)
        garbage.pause()
        garbage.kill()

    def perform(self):
        self.last_snapshots = {self.contents}
        self.client.post("/gc")


SANDBOX_OPERATIONS = {
    "create": Create,
    "pause": Pause,
    "resume": Resume,
    "snapshot": Snapshot,
    "fork": Fork,
    "build": Build,
    "gc": Gc,
}
