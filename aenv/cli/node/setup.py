"""`aenv setup`, and how its progress looks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from aenv.cli.options import ConfigOption
from aenv.config import load_config

if TYPE_CHECKING:
    from rich.status import Status

# How often a log that is not a terminal hears from a long step.
HEARTBEAT_SECONDS = 10


def setup(config: ConfigOption = None) -> None:
    """Prepare the guest kernel, the base root file system and the VMM, once per host."""
    from aenv.vm.assets.prepare import prepare_assets

    progress = ConsoleProgress()
    assets = prepare_assets(load_config(config).assets, progress)
    if assets.firecracker is None and assets.qemu is None:
        progress.warn("this host has no VMM: run `apt-get install qemu-system-x86`")
    progress.say(f"Assets are ready in {assets.folder} (Linux {assets.kernel_release}).")


class ConsoleProgress:
    """A spinner with the latest line of output on a terminal, and plain lines anywhere else."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._spinner: Status | None = None
        self._title = ""
        self._last_heard = 0.0

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        self._title = title
        started = time.monotonic()
        if self._console.is_terminal:
            with self._console.status(title) as self._spinner:
                yield
        else:
            self.say(f"{title} ...")
            yield
        self.say(f"{title}: done in {time.monotonic() - started:.0f} s")

    def detail(self, line: str) -> None:
        if self._spinner is not None:
            text = Text.assemble(f"{self._title}  ", (line, "dim"))
            text.truncate(self._console.width - 4, overflow="ellipsis")
            self._spinner.update(text)
        elif time.monotonic() - self._last_heard > HEARTBEAT_SECONDS:
            self.say(f"  {line}")

    def warn(self, message: str) -> None:
        self._console.print(f"Warning: {message}", style="yellow")

    def say(self, message: str) -> None:
        self._last_heard = time.monotonic()
        self._console.print(message)
