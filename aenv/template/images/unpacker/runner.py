"""The node's side of the unpacker: one stack in, the same under one more layer out."""

import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import trio

from aenv import errors
from aenv.config import Config
from aenv.errors import Damaged, HostError, TooLarge
from aenv.storage.blocks.client import StackFile
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.pins import Pins
from aenv.tasks import time_limit
from aenv.template.images.unpacker.request import Interrupted, Order
from aenv.vm.isolation.launcher import Child, Launcher

MAX_UNPACKERS = 4
TIME_LIMIT = 3 * 3600
PROGRESS_INTERVAL = 1.0


class Unpacker:
    def __init__(self, launcher: Launcher, config: Config) -> None:
        # Held from the start of a download, so that no connection idles in the queue.
        self.turns = trio.CapacityLimiter(MAX_UNPACKERS)
        self._launcher = launcher
        self._max_size = config.max_image_size // BLOCK_SIZE * BLOCK_SIZE
        self._scratch = str(config.home)

    async def run(
        self,
        base: StackFile,
        pins: Pins,
        *,
        pipe: int = subprocess.DEVNULL,
        on_progress: Callable[[int], None] = lambda read: None,
        **wishes: Any,
    ) -> StackFile:
        """`wishes` are fields of `Order`. A `base` of no size gets a new file system."""
        roomy = await base.grown(max(self._max_size, base.size), pins)
        async with roomy.attach(owner=0) as volume:
            order = Order(str(volume.path), base.size, roomy.size, self._scratch, **wishes)
            module = "aenv.template.images.unpacker"
            command = [sys.executable, "-P", "-X", "utf8", "-m", module, json.dumps(order)]
            child = await self._launcher.spawn(command, stdin=pipe)
            try:
                with time_limit(TIME_LIMIT, TooLarge(f"it took over {TIME_LIMIT} s to convert")):
                    await _follow(child, on_progress)
            except BaseException:
                await volume.detach()  # A process that waits for its disk cannot die.
                await child.kill()
                raise
            if fault := await volume.fault():
                raise Damaged(fault)
            sealed = await volume.seal(pins)
        size = _outcome(child)
        # Nothing was written past the end of the file system, so the disk can end there too.
        return await base.client.load((await sealed.commit()).replace(size=size), pins)


async def _follow(child: Child, on_progress: Callable[[int], None]) -> None:
    while not child.ended.is_set():
        with trio.move_on_after(PROGRESS_INTERVAL):
            await child.ended.wait()
        if read := _last_report(child).get("read"):
            on_progress(read)


def _outcome(child: Child) -> int:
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
