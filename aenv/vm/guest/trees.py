"""Kills a command with all that it started, whichever agent the guest has.

Today's agent gives each command a cgroup. Under an earlier one, each gets a random login uid as a
mark, which its descendants inherit, and a script in the guest finds them by that.
"""

import contextlib
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from importlib.resources import files
from signal import SIGKILL

from aenv.errors import GuestError, InvalidRequest, NotFound
from aenv.vm.guest.accounts import ROOT
from aenv.vm.guest.processes import Command, Exit, FilesChanged, Follower, Processes

MAX_REMEMBERED_MARKS = 1024
# The agent's own timeout would end the command before the script has seen that it is live.
BACKSTOP_MS = 30_000

_SCRIPT = (files("aenv.vm.guest") / "process_tree.sh").read_text()
_FOUND_NONE = 3
_MAX_WAIT = 1 << 30  # In seconds. bash counts them in 32 bits.
_FIRST_MARK, _MARK_COUNT = 3 << 30, (1 << 30) - 2  # No account has such a uid.
_NOTE = b',"mark":%d,"killTree":%b}'
_NOTE_PATTERN = re.compile(rb',"mark":(\d{10}),"killTree":(true|false)\}\Z')
_NOTE_SIZE = 64


class Trees:
    """Starts and signals users' commands. Their labels must be JSON objects, and not empty."""

    def __init__(self, processes: Processes) -> None:
        self.has_cgroups = False
        self._processes = processes
        # A label, which lasts through a pause, is gone once its command has ended.
        self._marks: dict[int, tuple[str, bool]] = {}

    def start(
        self, command: Command, *, if_unchanged: Mapping[str, bytes] | None = None
    ) -> contextlib.AbstractAsyncContextManager[Follower]:
        """As `Processes.start`."""
        if self.has_cgroups:
            return self._processes.start(command, if_unchanged=if_unchanged)
        return self._start_marked(command, if_unchanged)

    async def signal(self, pid: int, number: int, *, tree: bool) -> None:
        """Signal a command, and with `tree` or its own `kill_tree` all that it started."""
        if self.has_cgroups:
            return await self._processes.signal(pid, number, tree=tree)
        label = (await self._processes.labels()).get(pid)
        mark, kill_tree = self._marks.get(pid, ("", False)) if label is None else _read_note(label)
        if not (tree or kill_tree) or not (label or mark):
            return await self._processes.signal(pid, number)
        async with self._processes.start(_script("signal", number, mark, pid)) as script:
            while not isinstance(end := await script.next_event(), Exit):
                pass
        if label is None and end.code == _FOUND_NONE:
            raise NotFound(f"process with pid {pid} not found")
        if end.code not in (0, _FOUND_NONE):
            raise GuestError(f"cannot signal what process {pid} started: exit code {end.code}")
        if number == SIGKILL:  # It must end even if a stranger holds its pipes.
            with contextlib.suppress(NotFound):
                await self._processes.signal(pid, number)
        return None

    @contextlib.asynccontextmanager
    async def _start_marked(
        self, command: Command, if_unchanged: Mapping[str, bytes] | None
    ) -> AsyncIterator[Follower]:
        mark = _FIRST_MARK + secrets.randbelow(_MARK_COUNT)
        note = _NOTE % (mark, b"true" if command.kill_tree else b"false")
        marked = replace(command, mark=mark, kill_tree=False, label=command.label[:-1] + note)
        watchdog = None
        if command.kill_tree and command.timeout_ms:
            watchdog = await self._start_watchdog(mark, command.timeout_ms)
            marked = replace(marked, timeout_ms=command.timeout_ms + BACKSTOP_MS)
        process = None
        try:
            async with self._processes.start(marked, if_unchanged=if_unchanged) as process:
                self._remember(process.pid, str(mark), command.kill_tree)
                if watchdog:
                    with contextlib.suppress(NotFound):
                        await self._processes.write(watchdog, b"%d\n" % process.pid, terminal=False)
                yield process
        except (FilesChanged, InvalidRequest):
            if process is None:
                await self._dismiss(watchdog)
            raise
        if process.has_ended:
            await self._dismiss(watchdog)

    async def _start_watchdog(self, mark: int, timeout_ms: int) -> int:
        """It is in the guest, so that it lasts through a pause, and first, to beat a fork bomb."""
        seconds = min(timeout_ms / 1000, _MAX_WAIT)
        command = replace(_script("watch", f"{seconds:.3f}", mark), stdin=True)
        async with self._processes.start(command) as watchdog:
            return watchdog.pid

    async def _dismiss(self, watchdog: int | None) -> None:
        if watchdog:
            with contextlib.suppress(NotFound):
                await self._processes.close_stdin(watchdog)

    def _remember(self, pid: int, mark: str, kill_tree: bool) -> None:
        self._marks.pop(pid, None)
        self._marks[pid] = mark, kill_tree
        if len(self._marks) > MAX_REMEMBERED_MARKS:
            del self._marks[next(iter(self._marks))]


def _script(*arguments: object) -> Command:
    # In a variable, the script does not fill `ps`, nor match a careless `pkill -f`.
    argv = ["/.aenv/bin/bash", "-pc", 'eval "$SCRIPT"', "aenv-tree", *map(str, arguments)]
    return Command(argv, ROOT, {"SCRIPT": _SCRIPT})


def _read_note(label: bytes) -> tuple[str, bool]:
    """Return a command's mark and `kill_tree`. One that an earlier release started has neither."""
    found = _NOTE_PATTERN.search(label[-_NOTE_SIZE:])
    return (found[1].decode(), found[2] == b"true") if found else ("", False)
