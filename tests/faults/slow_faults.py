"""Faults that outlast a request: stops, a drain, a freeze, throttling, and a disk that stays full.

Each takes many seconds, so the default sample has them only with `--slow`.
"""

import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait

from aenv.bench.soak import guest_probe
from aenv.bench.soak.full_disk import fill
from aenv.bench.soak.model import UPLOADED
from aenv.storage.envelope import unwrap
from tests.faults.faults import FULL_TIME, OUTAGE, QUICK_FAULTS, FailingStore, Fault
from tests.support.harness import WAIT_TIMEOUT, eventually

GOSSIP_DELAY = 2.0  # For the node to hear that its peer has room. If not, it is drained again.


class ThrottledStore(FailingStore):
    """Refuses two of every three requests for a while, as S3 does with 503 SlowDown."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._actions = itertools.cycle(["throttle", None, "throttle"])

    def inject(self):
        self.until = time.monotonic() + 2 * OUTAGE
        return "throttle"

    def action_for_later_step(self, label):
        return super().action_for_later_step(label) and next(self._actions)


class FullDisk(Fault):
    """Fills the home while another guest writes much and syncs it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._filler = self.node.home / ".filler"
        sandbox_id, self._contents = self.harness.new_sandbox()
        self._writer, self._seed = self.node.connect(sandbox_id), self.harness.new_seed()
        self._threads = ThreadPoolExecutor()

    def inject(self):
        fill(self._filler)
        what = guest_probe.FILES[-1], self._seed, guest_probe.LARGE_SIZE
        self._write = self._threads.submit(guest_probe.write_synced, self._writer, *what)
        self._filling = self._threads.submit(self._keep_full)

    def _keep_full(self):
        until = time.monotonic() + 2 * FULL_TIME
        while time.monotonic() < until and wait([self._write], timeout=0.1).not_done:
            fill(self._filler)
            if self.node.describe()["stalledDisks"]:
                self._marker.touch()
        self._filler.unlink()
        self.harness.wait_for_room()

    def finish(self):
        self._filling.result()

    def check(self):
        """The write went through once there was room, and it outlives a pause."""
        self._write.result()
        written = guest_probe.digest(guest_probe.pattern(self._seed, guest_probe.LARGE_SIZE))
        expected = (*self._contents[:-1], written)
        assert guest_probe.read(self._writer) == expected
        assert self._writer.pause()
        assert guest_probe.read(self.node.connect(self._writer)) == expected

    def clean_up(self):
        self._filler.unlink(missing_ok=True)
        self.harness.kill(self._writer.sandbox_id)
        self.node.api.post("/gc")  # The store has room for only a few such guests.


class Unseen(Fault):
    """A fault that a running sandbox's user must not notice afterwards."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        sandboxes = map(self.node.connect, self.harness.running())
        self._before = [(each, self.node.info(each), guest_probe.read(each)) for each in sandboxes]

    def check(self):
        for sandbox, before, contents in self._before:
            after = self.node.info(sandbox)
            if "state" not in after and sandbox.sandbox_id in self.harness.may_be_killed:
                continue
            assert after.get("lifecycle") == before["lifecycle"], after
            if after["state"] == "running":  # The operation says whether it may be paused.
                assert after["endAt"] == before["endAt"]
                # With no `connect`. The operation says what an upload may have changed.
                assert guest_probe.read(sandbox)[:UPLOADED] == contents[:UPLOADED]


class Restart(Unseen):
    def inject(self):
        self.node.process.send_signal(signal.SIGTERM)
        self._marker.touch()

    def finish(self):
        assert self.node.process.wait(WAIT_TIMEOUT) == 0, self.harness.unchecked_log

    def check(self):
        self.harness.ensure_running()
        super().check()


class RestartThrottled(Restart):
    """Throttles the store for the first seconds of a stop. It fires once a request is refused."""

    action, duration = "throttle", OUTAGE
    _until = float("inf")

    def inject(self):
        self._until = time.monotonic() + self.duration
        self.node.process.send_signal(signal.SIGTERM)

    def action_for_later_step(self, label):
        is_hit = label.startswith("store.") and time.monotonic() < self._until
        return self.action if is_hit else None


class RestartWithoutStore(RestartThrottled):
    """Keeps the store away until the node has exited."""

    action, duration = "fail", float("inf")


class Drain(Unseen):
    """Drains a node that also runs another sandbox, since the operation may leave none to move."""

    needs_peer = True

    def __init__(self, harness, *arguments):
        self._other = harness.node.create(harness.template)
        super().__init__(harness, *arguments)

    def inject(self):
        self.harness.drain(self.harness.peer, drained=False)
        time.sleep(GOSSIP_DELAY)
        self._drain = ThreadPoolExecutor().submit(eventually, self._is_empty, "the drain")

    def _is_empty(self):
        report = self.harness.drain(self.node).json()
        if report["moved"]:
            self._marker.touch()
        return not report["stayed"]

    def finish(self):
        self._drain.result()

    def clean_up(self):
        self.harness.kill(self._other.sandbox_id)


class Freeze(Unseen):
    """Suspends the node until its peer has revoked its lease."""

    needs_peer = True
    end_reason = "node_lost"

    def inject(self):
        lease = self.node.store / "leases" / (self.node.home / "node-id").read_text().strip()
        self._vmms = self.node.vmms()
        self.node.process.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: unwrap("leases", lease.read_bytes(), name="it").get("released"))
            self._marker.touch()
        finally:
            self.node.process.send_signal(signal.SIGCONT)

    def check(self):
        for sandbox, _, _ in self._before:
            assert self.node.info(sandbox).get("state") != "running"
        eventually(lambda: not self._vmms & self.node.vmms(), "the fenced node's VMMs to end")
        eventually(self._has_rejoined, "the node to start sandboxes again")

    def _has_rejoined(self):
        reply = self.node.api.post("/v2/sandboxes", json={"templateID": self.harness.template})
        if reply.is_success:
            self.harness.kill(reply.json()["sandboxID"])
        return reply.is_success


SLOW_FAULTS = {
    "throttled-store": ThrottledStore,
    "full-disk": FullDisk,
    "restart": Restart,
    "restart-throttled": RestartThrottled,
    "restart-without-store": RestartWithoutStore,
    "drain": Drain,
    "freeze": Freeze,
}
FAULTS = QUICK_FAULTS | SLOW_FAULTS
