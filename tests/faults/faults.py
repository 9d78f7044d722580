"""The faults that can be injected at a step."""

import os
import signal
import threading
import time
from contextlib import suppress

from aenv.bench.soak.full_disk import fill
from aenv.storage.blocks.server import SLOW_READ_THRESHOLD
from tests.faults.interceptors import effect_marker
from tests.support.harness import eventually, is_alive

READS = ("store.get.", "store.get_range.")
WRITES = ("store.put.", "store.put_if_absent.", "store.compare_and_swap.", "store.delete.")
CACHE_WRITES = ("store.get_range.", "blocks.call.commit.")  # Frames are written just after these.
# For a node to see that its client is gone. If it is slower, a later step is hit.
HANG_UP_DELAY = 0.2
OUTAGE = 2.0
FULL_TIME = 5.0  # At most, since a request may wait for room.


class Fault:
    step_prefixes = ("",)  # Of the steps that it applies to.
    end_reason = None  # How it may end a running sandbox.
    needs_peer = False

    def __init__(self, harness, client, step):
        self.harness, self.node, self.client, self.step = harness, harness.node, client, step
        self._marker = effect_marker(harness.socket)
        self._marker.unlink(missing_ok=True)

    @classmethod
    def applicable_steps(cls, steps):
        return [step for step in steps if step.startswith(cls.step_prefixes)]

    @classmethod
    def promising_steps(cls, operation, steps):
        """The applicable steps at which it is likely to take effect. `steps` is in time order."""
        return cls.applicable_steps(steps)

    @property
    def fired(self):
        """Whether it took effect, which reaching its step does not prove."""
        return self._marker.exists()

    def inject(self):
        """Run while the step waits. May return an action for the step's interceptor."""
        raise NotImplementedError

    def action_for_later_step(self, label):
        return None

    def finish(self):
        """Wait for the end of an injected fault, while later steps are still intercepted."""

    def check(self):
        """Make any checks of its own, once it has been injected and has ended."""

    def clean_up(self):
        """Undo whatever would not pass by itself."""

    def _kill(self, *pids):
        for pid in filter(is_alive, pids):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                self._marker.touch()
            eventually(lambda pid=pid: not is_alive(pid), f"process {pid} to die")


class KillNode(Fault):
    end_reason = "node_lost"

    def inject(self):
        self._marker.touch()
        self.harness.kill_node()


class KillBlockServer(Fault):
    end_reason = "crashed"

    def inject(self):
        self._kill(self.node.block_server())


class KillVmm(Fault):
    """Kills the VMM that was running before the request."""

    end_reason = "crashed"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.earlier = self.node.vmms()

    @classmethod
    def promising_steps(cls, operation, steps):
        return [] if operation.starts_paused else steps

    def inject(self):
        self._kill(*self.earlier & self.node.vmms())


class KillNewVmm(KillVmm):
    """Kills the VMMs that the request has started."""

    @classmethod
    def promising_steps(cls, operation, steps):
        spawned = steps.index("vmm.spawn.1") if "vmm.spawn.1" in steps else len(steps)
        return steps[spawned + 1 :]

    def inject(self):
        self._kill(*self.node.occupants().keys() - self.earlier)


class HangUpDuring(Fault):
    @classmethod
    def promising_steps(cls, operation, steps):
        last = operation.last_step_before_reply
        return steps[: steps.index(last) + 1] if last else steps

    @property
    def fired(self):
        return self.client.was_cut_off

    def inject(self):
        self.client.hang_up()


class HangUpBefore(HangUpDuring):
    def inject(self):
        super().inject()
        time.sleep(HANG_UP_DELAY)


class FullStore(Fault):
    """Fills the store's file system. It has fired once a write has failed for lack of space."""

    step_prefixes = WRITES
    _timer = None

    @classmethod
    def promising_steps(cls, operation, steps):
        return [x for x in cls.applicable_steps(steps) if not x.startswith("store.delete.")]

    @property
    def filler(self):
        return self.node.store / ".filler"

    def inject(self):
        fill(self.filler)
        self._timer = threading.Timer(FULL_TIME, self._make_room)
        self._timer.start()

    def clean_up(self):
        if self._timer:
            self._timer.cancel()
            self._timer.join()
            self._make_room()

    def _make_room(self):
        self.filler.unlink(missing_ok=True)


class FullCache(FullStore):
    """Fills the file system of the node's home, which holds the disks' overlays too.

    It has also fired once the node says that its disk is low, since it then writes nothing.
    """

    step_prefixes = ("",)

    @classmethod
    def promising_steps(cls, operation, steps):
        return [step for step in steps if step.startswith(CACHE_WRITES)] or steps

    def inject(self):
        super().inject()
        if not self.step.startswith(CACHE_WRITES):  # Or the request would end before any effect.
            eventually(lambda: self._timer.finished.is_set() or self.harness.is_disk_low())

    @property
    def filler(self):
        return self.node.home / ".filler"

    def _make_room(self):
        if self.harness.is_disk_low():
            self._marker.touch()
        super()._make_room()
        self.harness.wait_for_room()


class SlowStore(Fault):
    step_prefixes = ("store.",)

    def inject(self):
        self._marker.touch()
        time.sleep(SLOW_READ_THRESHOLD * 1.25)


class FailingStore(Fault):
    """Fails every request to the store for a while."""

    step_prefixes = ("store.",)
    until = float("inf")

    def inject(self):
        self.until = time.monotonic() + OUTAGE
        return "fail"

    def action_for_later_step(self, label):
        return "fail" if label.startswith("store.") and time.monotonic() < self.until else None


class LostReply(Fault):
    step_prefixes = WRITES

    def inject(self):
        return "lose"


class DamagedRead(Fault):
    step_prefixes = READS

    @classmethod
    def promising_steps(cls, operation, steps):
        return [x for x in cls.applicable_steps(steps) if not x.startswith(operation.empty_reads)]


class TruncatedRead(DamagedRead):
    def inject(self):
        return "truncate"


class FlippedRead(DamagedRead):
    def inject(self):
        return "flip"


QUICK_FAULTS = {
    "kill-node": KillNode,
    "kill-block-server": KillBlockServer,
    "kill-vmm": KillVmm,
    "kill-new-vmm": KillNewVmm,
    "hang-up-before": HangUpBefore,
    "hang-up-during": HangUpDuring,
    "full-store": FullStore,
    "full-cache": FullCache,
    "slow-store": SlowStore,
    "failing-store": FailingStore,
    "lost-reply": LostReply,
    "truncated-read": TruncatedRead,
    "flipped-read": FlippedRead,
}
