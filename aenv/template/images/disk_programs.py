"""Runs a program of the host on a COW disk. The disk must never have been a guest's."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import trio

from aenv.errors import Busy, Damaged
from aenv.storage.blocks.client import CowDiskFile
from aenv.tasks import race
from aenv.vm.isolation.child_processes import Child, Launcher


async def run_on_disk(
    launcher: Launcher,
    disk: CowDiskFile,
    command: Sequence[str],
    *,
    stdin: int | None = None,
    wait: Callable[[Child], Awaitable[None]] = lambda child: child.ended.wait(),
) -> Child:
    """Return the process once it has ended. If this raises, the disk is of no more use."""
    child = await launcher.spawn(command, stdin=stdin)
    try:
        await race(partial(wait, child), partial(_fail_at_stall, disk))
    except BaseException:
        await disk.detach()  # A process that waits for its disk cannot die.
        await child.kill()
        raise
    if fault := await disk.fault():
        raise Damaged(fault)
    return child


async def _fail_at_stall(disk: CowDiskFile) -> None:
    """Give the room back. Stopping the program would not stop the kernel's writes for it."""
    if not disk.is_stalled:
        disk.watch_stalls((stalled := trio.Event()).set)
        await stalled.wait()
    raise Busy("the node's disk has no room for it")
