"""A context's kernel process, and the thread that reads its output."""

import codecs
import json
import os
import queue
import select
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

READ_SIZE = 1 << 20  # No less than a pipe holds, so one read empties it.
MAX_QUEUED_EVENTS = 64
POLL_INTERVAL = 0.1

_FOLDER = Path(__file__).parent

Event = dict[str, Any]
Variables = Mapping[str, str]


def _json_cell(code: str, sandbox_env: Variables, cell_env: Variables) -> str:
    return json.dumps({"code": code, "lasting": sandbox_env, "passing": cell_env}) + "\n"


def _bash_cell(code: str, sandbox_env: Variables, cell_env: Variables) -> str:
    def assignments(variables: Variables) -> list[str]:
        usable = (name for name in variables if name.isidentifier() and name.isascii())
        return [f"{name}={shlex.quote(variables[name])}" for name in usable]

    exports = "".join(f"export {assignment}; " for assignment in assignments(sandbox_env))
    # Sourced, so that an interruption has something to return from.
    script = shlex.quote(code.replace("\0", ""))
    return f"{exports}{' '.join(assignments(cell_env))} source <(printf %s {script})\0"


class Language(NamedTuple):
    argv: list[str]
    encode: Callable[[str, Variables, Variables], str]


LANGUAGES = {
    "python": Language([sys.executable, "-P", "-m", f"{__package__}.python_kernel"], _json_cell),
    "javascript": Language(["node", str(_FOLDER / "javascript_kernel.js")], _json_cell),
    "bash": Language(["/bin/bash", str(_FOLDER / "bash_kernel.sh")], _bash_cell),
}


class Kernel:
    """A process that runs cells. The caller must run only one at a time."""

    def __init__(self, language: str, cwd: str) -> None:
        self.is_dead = False
        self._language = LANGUAGES[language]
        self._cells = 0
        self._given: Variables = {}
        self._events: queue.Queue[Event] = queue.Queue(MAX_QUEUED_EVENTS)
        self._in_cell = True  # Its start counts as one.
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*self._language.argv, str(theirs.fileno())],
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=self._listen, daemon=True).start()
        printed = "".join(event.get("text", "") for event in self._follow(lambda: False))
        if self.is_dead:
            raise ChildProcessError(f"the {language} context ended as it started: {printed}")

    def run(
        self,
        code: str,
        sandbox_env: Variables,
        cell_env: Variables,
        is_abandoned: Callable[[], bool],
    ) -> Iterator[Event]:
        """Run a cell, and interrupt it if abandoned. The events must be read to their end."""
        changed = {
            name: value for name, value in sandbox_env.items() if self._given.get(name) != value
        }
        self._given, self._in_cell = sandbox_env, True
        self._cells += 1
        with suppress(OSError):  # The listener reports a death.
            cell = self._language.encode(code, changed, cell_env)
            self._channel.sendall(cell.encode(errors="replace"))
        yield {"type": "number_of_executions", "execution_count": self._cells}
        yield from self._follow(is_abandoned)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            if not self.is_dead:
                os.killpg(self._process.pid, number)

    def _follow(self, is_abandoned: Callable[[], bool]) -> Iterator[Event]:
        can_interrupt = False
        while not (self.is_dead and self._events.empty()):
            if can_interrupt and is_abandoned():
                self.signal(signal.SIGINT)
                can_interrupt = False
            with suppress(queue.Empty):
                event = self._events.get(timeout=POLL_INTERVAL)
                if event["type"] == "done":
                    return
                if event["type"] == "started":
                    can_interrupt = True
                else:
                    yield event
        code = self._process.returncode
        how = f"with exit status {code}" if code >= 0 else f"by signal {-code}"
        value = f"the context's process ended {how}, and its state is lost"
        yield {"type": "error", "name": "DeadKernelError", "value": value, "traceback": ""}

    def _listen(self) -> None:
        """Read output and events, between cells too, or a background job would block on a pipe."""
        assert self._process.stdout and self._process.stderr
        names = {self._process.stdout.fileno(): "stdout", self._process.stderr.fileno(): "stderr"}
        decoders = {pipe: codecs.getincrementaldecoder("utf-8")("replace") for pipe in names}
        channel, ended = self._channel.fileno(), os.pidfd_open(self._process.pid)
        watched, unfinished = {*names, channel, ended}, bytearray()

        def read(descriptor: int) -> bytes:
            with suppress(ConnectionResetError):
                if data := os.read(descriptor, READ_SIZE):
                    return data
            watched.remove(descriptor)
            return b""

        while ended in watched:
            ready, _, _ = select.select(watched, [], [])
            data = read(channel) if channel in ready else b""
            # Whatever was printed before an event is in the pipes by now, and goes out first.
            for pipe in select.select(watched & names.keys(), [], [], 0)[0]:
                if text := decoders[pipe].decode(read(pipe)):
                    self._emit({"type": names[pipe], "text": text, "timestamp": time.time_ns()})
            unfinished += data
            if b"\n" in data:
                *lines, unfinished = unfinished.split(b"\n")
                for line in lines:
                    with suppress(ValueError):  # Children of a cell's can write across each other.
                        self._emit(json.loads(line))
            if ended in ready:
                watched.remove(ended)
        os.close(ended)
        with self._process, self._channel:
            self._process.wait()
        self.is_dead = True

    def _emit(self, event: Event) -> None:
        if self._in_cell:
            self._in_cell = event["type"] != "done"
            self._events.put(event)
