"""Runs the processes that read guests' disks, a few at a time."""

import json
import os
import pickle
import signal
import sys
from contextlib import suppress

from aenv.errors import AenvError, TooLarge, Unavailable
from aenv.node.diffs.jobs import MAX_CPU_SECONDS, DiffJob, IndexJob
from aenv.sandbox.team_slots import Slots
from aenv.storage.ext4 import UnreadableDisk
from aenv.tasks import time_limit
from aenv.vm.isolation.child_processes import Child, Launcher

MIN_CONCURRENT_READERS = 8  # A larger host has one for each core.
TIMEOUT = 900.0  # With the waits for the store, and for a client that reads slowly.
MAX_MESSAGE_LENGTH = 4000


class Readers:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._slots = Slots(max(MIN_CONCURRENT_READERS, len(os.sched_getaffinity(0))))

    async def run(self, team: str, job: IndexJob | DiffJob) -> None:
        async with self._slots.hold(team):
            child = await self._spawn(job)
            try:
                with time_limit(TIMEOUT, Unavailable(f"the diff took over {TIMEOUT:.0f} s")):
                    await child.ended.wait()
            finally:
                await child.kill()
        if child.returncode:
            raise _failure(child)

    async def _spawn(self, job: IndexJob | DiffJob) -> Child:
        # The other variables may hold the store's credentials.
        kept = [
            f"{name}={x}" for name, x in os.environ.items() if name.startswith(("PYTHON", "LD_"))
        ]
        command = "env", "-i", *kept, sys.executable, "-P", "-m", "aenv.node.diffs"
        descriptors = [*(job.base.segments if job.base else ())]
        descriptors += [job.output] if isinstance(job, IndexJob) else []
        with open(os.memfd_create("job"), "r+b") as file:  # noqa: ASYNC230
            pickle.dump(job, file)
            file.seek(0)
            return await self._launcher.spawn(command, stdin=file.fileno(), pass_fds=descriptors)


def _failure(child: Child) -> AenvError:
    if child.returncode == -signal.SIGXCPU:
        return TooLarge(f"the diff took over {MAX_CPU_SECONDS} s of CPU")
    with suppress(ValueError):
        match json.loads(child.output.rstrip().rpartition("\n")[2]):
            case [UnreadableDisk.__name__, str(message)]:
                return UnreadableDisk(f"the disk cannot be read: {message[:MAX_MESSAGE_LENGTH]}")
            case [TooLarge.__name__, str(message)]:
                return TooLarge(message[:MAX_MESSAGE_LENGTH])
            case [_, str(message)]:
                return Unavailable(message[:MAX_MESSAGE_LENGTH])
    last_words = child.output[-MAX_MESSAGE_LENGTH:]
    return Unavailable(f"the diff's process ended with status {child.returncode}: {last_words}")
