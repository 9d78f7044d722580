"""`aenv setup`, and its progress display."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from threading import get_ident

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn

from aenv.cli.options import ConfigOption
from aenv.config import load_config

# Seconds between the lines that a long step prints when there is no terminal.
LOG_INTERVAL = 10


def setup(config: ConfigOption = None) -> None:
    """Prepare the guest kernel, the base root file system and the VMM, once per host."""
    from aenv.vm.assets.prepare import prepare_assets

    progress = ConsoleProgress()
    settings = load_config(config)
    with progress.showing():
        assets = prepare_assets(settings.assets, settings.vmm, progress)
    progress.print_status(f"Assets are ready in {assets.folder} (Linux {assets.kernel_release}).")


class ConsoleProgress:
    """Shows progress: on a terminal a spinner and the latest output of each step, or else lines."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        line = TextColumn("{task.fields[line]}", style="dim", markup=False)
        self._spinners = Progress(
            *(SpinnerColumn(), "{task.description}", line), console=self._console, transient=True
        )
        self._steps: dict[int, TaskID] = {}  # By thread.
        self._last_printed = 0.0

    @contextmanager
    def showing(self) -> Iterator[None]:
        with self._spinners if self._console.is_terminal else nullcontext():
            yield

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        started = time.monotonic()
        if not self._console.is_terminal:
            self.print_status(f"{title} ...")
        self._steps[get_ident()] = self._spinners.add_task(title, line="")
        try:
            yield
        finally:
            self._spinners.remove_task(self._steps.pop(get_ident()))
        self.print_status(f"{title}: done in {time.monotonic() - started:.0f} s")

    def detail(self, line: str) -> None:
        if self._console.is_terminal:
            self._spinners.update(self._steps[get_ident()], line=line[: self._console.width // 2])
        elif time.monotonic() - self._last_printed > LOG_INTERVAL:
            self.print_status(f"  {line}")

    def warn(self, message: str) -> None:
        self._console.print(f"Warning: {message}", style="yellow")

    def print_status(self, message: str) -> None:
        self._last_printed = time.monotonic()
        self._console.print(message)
