"""Runs the unpacker from the node: takes a stack, and returns it with one more layer."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from aenv import errors
from aenv.config import Config
from aenv.errors import HostError, TooLarge
from aenv.fair_queue import FairLimiter
from aenv.storage.blocks.client import StackFile
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.pins import Pins
from aenv.tasks import time_limit
from aenv.template.images.disk_programs import run_on_disk
from aenv.template.images.unpacker.request import Interrupted, Request
from aenv.vm.isolation.child_processes import Child, Launcher

MAX_CONCURRENT_UNPACKERS = 4
TIMEOUT = 3 * 3600
PROGRESS_INTERVAL = 1.0

OnProgress = Callable[[int], None]  # Is given the number of bytes read so far.


class Unpacker:
    def __init__(self, launcher: Launcher, config: Config) -> None:
        # Held from the start of a download, so that no connection idles in the queue.
        self.slots = FairLimiter(MAX_CONCURRENT_UNPACKERS)
        self._launcher = launcher
        self._max_size = config.max_image_size // BLOCK_SIZE * BLOCK_SIZE

    async def run(
        self,
        base: StackFile,
        pins: Pins,
        *,
        pipe: int | None = None,
        on_progress: OnProgress = lambda read: None,
        **fields: Any,
    ) -> StackFile:
        """Unpack onto `base`, with these `Request` fields. An empty base is formatted first."""
        grown = await base.grow(max(self._max_size, base.size), pins)
        async with grown.attach(owner=0) as disk:
            request = Request(str(disk.path), base.size, grown.size, **fields)
            module = "aenv.template.images.unpacker"
            command = [sys.executable, "-P", "-X", "utf8", "-m", module, json.dumps(request)]
            wait = partial(_report_progress, on_progress)
            with time_limit(TIMEOUT, TooLarge(f"it took over {TIMEOUT} s to convert")):
                child = await run_on_disk(self._launcher, disk, command, stdin=pipe, wait=wait)
            sealed = await disk.seal(pins)
        size = _result_size(child)
        # Nothing was written past the end of the file system, so the disk can end there too.
        return await base.client.load((await sealed.commit()).replace(size=size), pins)


async def _report_progress(on_progress: OnProgress, child: Child) -> None:
    while not child.ended.is_set():
        with trio.move_on_after(PROGRESS_INTERVAL):
            await child.ended.wait()
        if read := _last_report(child).get("read"):
            on_progress(read)


def _result_size(child: Child) -> int:
    match _last_report(child):
        case {"size": int(size)}:
            return size
        case {"error": "Interrupted", "message": message}:
            raise Interrupted(message)
        case {"error": kind, "message": message}:
            raise getattr(errors, kind)(message)
    raise HostError(f"the unpacker ended with status {child.returncode}: {child.output[-1000:]}")


def _last_report(child: Child) -> dict[str, Any]:
    with suppress(ValueError):
        return dict(json.loads(child.output.rstrip().rpartition("\n")[2]))
    return {}
