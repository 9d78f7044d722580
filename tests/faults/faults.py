"""What can go wrong at a step. `strike` runs while that step waits, and may give it a verdict."""

import os
import shutil
import signal
import time
from contextlib import suppress

from aenv.storage.blocks.server import SLOW_READ
from tests.support.harness import eventually, is_alive

READS = ("store.get.", "store.get_range.")
WRITES = ("store.put.", "store.put_if_absent.", "store.compare_and_swap.", "store.delete.")
NOTICE = 0.2  # For a node to see that its client is gone. If it is slower, a later step is hit.
OUTAGE = 2.0


class Fault:
    steps = ("",)  # How the names of those begin that it can strike at.
    end_reason = None  # What may become of a running sandbox.

    def __init__(self, rig, caller):
        self.rig, self.node, self.caller = rig, rig.node, caller

    def strike(self):
        raise NotImplementedError

    def linger(self, label):
        """The verdict on a later step."""

    def heal(self):
        """Undo what would not pass by itself."""


def kill(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_alive(pid), f"process {pid} to die")


class KillNode(Fault):
    end_reason = "node_lost"

    def strike(self):
        self.rig.kill_node()


class KillBlockServer(Fault):
    end_reason = "crashed"

    def strike(self):
        kill(self.node.block_server())


class KillVmm(Fault):
    """That of the sandbox which ran before the request."""

    end_reason = "crashed"

    def __init__(self, rig, caller):
        super().__init__(rig, caller)
        self.earlier = self.node.vmms()

    def strike(self):
        for pid in self.earlier & self.node.vmms():
            kill(pid)


class KillNewVmm(KillVmm):
    """Those that the request has started."""

    def strike(self):
        for pid in self.node.occupants().keys() - self.earlier:
            kill(pid)


class HangUpBefore(Fault):
    def strike(self):
        self.caller.hang_up()
        time.sleep(NOTICE)


class HangUpDuring(Fault):
    def strike(self):
        self.caller.hang_up()


class FullStore(Fault):
    steps = WRITES

    @property
    def filler(self):
        return self.node.store / ".filler"

    def strike(self):
        with self.filler.open("ab") as file:
            while free := shutil.disk_usage(self.filler).free:
                with suppress(OSError):  # The node took some of it meanwhile.
                    os.posix_fallocate(file.fileno(), self.filler.stat().st_size, free)

    def heal(self):
        self.filler.unlink(missing_ok=True)


class FullCache(FullStore):
    """The tops of disks are on that file system too."""

    steps = ("",)

    @property
    def filler(self):
        return self.node.home / ".filler"


class SlowStore(Fault):
    steps = ("store.",)

    def strike(self):
        time.sleep(SLOW_READ * 1.25)


class FailingStore(Fault):
    """Every request fails for a while."""

    steps = ("store.",)
    until = float("inf")

    def strike(self):
        self.until = time.monotonic() + OUTAGE
        return "fail"

    def linger(self, label):
        return "fail" if label.startswith("store.") and time.monotonic() < self.until else None


class LostReply(Fault):
    steps = WRITES

    def strike(self):
        return "lose"


class TruncatedRead(Fault):
    steps = READS

    def strike(self):
        return "truncate"


class FlippedRead(Fault):
    steps = READS

    def strike(self):
        return "flip"


FAULTS = {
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
