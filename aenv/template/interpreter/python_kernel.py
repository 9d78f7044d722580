"""One Python context: IPython, taking cells from a socket and sending events back.

What a cell prints goes to the real descriptors 1 and 2, which C libraries and children share.
"""

import io
import json
import os
import random
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.formatters import DisplayFormatter
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from .values import as_text, structure_of

# Carries a value's structured form from the formatter to whatever sends its bundle.
_STRUCTURE = "application/x-aenv-structure"
_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}


class Channel:
    """Sends events to the server. An interrupt is deferred meanwhile, so none is cut in half."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)
        self.in_cell = False
        self._sending = threading.Lock()
        self._is_interrupt_pending = False
        signal.signal(signal.SIGINT, self._interrupt)

    def send(self, kind: str, **fields: object) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            with suppress(ValueError, OSError):  # A cell may have closed it.
                if stream:
                    stream.flush()
        line = json.dumps({"type": kind, **fields}, default=as_text)
        with self._sending:
            self.socket.sendall(f"{line}\n".encode())
        if self._is_interrupt_pending:
            self._is_interrupt_pending = False
            signal.raise_signal(signal.SIGINT)

    def send_result(self, bundle: Mapping[str, Any], *, main: bool) -> None:
        known = {_FIELDS[kind]: value for kind, value in bundle.items() if kind in _FIELDS}
        extra = {kind: value for kind, value in bundle.items() if kind not in _FIELDS}
        fields = extra.pop(_STRUCTURE, {}) | known
        self.send("result", is_main_result=main, extra=extra or None, **fields)

    def _interrupt(self, *_: object) -> None:
        if self.in_cell and self._sending.locked():
            self._is_interrupt_pending = True
        elif self.in_cell:
            raise KeyboardInterrupt


class Formatter(DisplayFormatter):  # type: ignore[misc]
    """Formats a last expression and what `display` is given alike."""

    def format(self, obj: object, *args: object, **options: object) -> tuple[object, object]:
        bundle, metadata = super().format(obj, *args, **options)
        if bundle and (structure := structure_of(obj)):
            bundle[_STRUCTURE] = structure
        return bundle, metadata


class MainResult(DisplayHook):  # type: ignore[misc]
    def write_output_prompt(self) -> None:
        """Print no prompt, since results are sent as events."""

    def write_format_data(self, format_dict: Mapping[str, object], md_dict: object = None) -> None:
        self.shell.channel.send_result(format_dict, main=True)


class Displays(DisplayPublisher):  # type: ignore[misc]
    def publish(self, data: Mapping[str, object], *_: object, **__: object) -> None:
        self.shell.channel.send_result(data, main=False)

    def clear_output(self, wait: bool = False) -> None:
        """Do nothing, since sent output cannot be withdrawn."""


class Shell(InteractiveShell):  # type: ignore[misc]
    channel: Channel
    _traceback = ""

    def init_display_formatter(self) -> None:
        self.display_formatter = Formatter(parent=self)
        self.configurables.append(self.display_formatter)

    def enable_gui(self, gui: str | None = None) -> None:
        """Ignore matplotlib's request for an event loop, since inline figures need none."""

    def ask_exit(self) -> None:
        raise SystemExit

    def _showtraceback(self, etype: object, evalue: object, stb: list[str]) -> None:
        self._traceback = "\n".join(stb)

    def execute(self, code: str) -> None:
        self._traceback = ""
        try:
            self.channel.in_cell = True
            self.channel.send("started")
            outcome = self.run_cell(code, store_history=True)
            error = outcome.error_before_exec or outcome.error_in_exec
            self.channel.in_cell = False
        except KeyboardInterrupt as interruption:  # It came between IPython's own handlers.
            self.channel.in_cell = False
            error = interruption
        if error is not None:
            name, value = type(error).__name__, as_text(error)
            self.channel.send("error", name=name, value=value, traceback=self._traceback)
        elif self._traceback:  # The cell succeeded, and something that it displayed did not.
            print(self._traceback, file=sys.stderr)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    yield
    for name, value in before.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    channel = Channel(int(sys.argv.pop()))
    config = Config(
        {"HistoryManager": {"enabled": False}, "InteractiveShell": {"colors": "nocolor"}}
    )
    shell = Shell.instance(config=config, displayhook_class=MainResult, display_pub_class=Displays)
    shell.channel = channel
    shell.run_cell("pass", silent=True)  # Its first cell imports a good deal.
    sys.path.insert(0, "")
    channel.send("done")
    for number, line in enumerate(channel.socket.makefile("rb")):
        if number == 0:
            random.seed()  # Until now, this process was the same in every sandbox.
        cell = json.loads(line)
        os.environ.update(cell["lasting"])
        with _environment(cell["passing"]):
            shell.execute(cell["code"])
        channel.send("done")


if __name__ == "__main__":
    main()
