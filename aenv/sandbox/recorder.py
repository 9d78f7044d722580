"""Writes a machine's commands and file operations to its history, as the node relays them."""

import math
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import trio

from aenv.config import MIB
from aenv.errors import AenvError
from aenv.sandbox.command_record import MAX_TEXT_SIZE, CommandRecord
from aenv.sandbox.history import FileAction, History
from aenv.sandbox.masking import Values, encode, mask, values_of
from aenv.vm.guest import Guest
from aenv.vm.guest.processes import Channel, Command, Exit, Output

MAX_EARLIER_VALUES = 64
# The node follows a command that no client does, to learn how it ends, within these limits.
MAX_UNATTENDED, MAX_UNATTENDED_OUTPUT = 32, 16 * MIB

Observer = Callable[[Output | Exit], None]


@dataclass(eq=False)
class _Followed:
    record: CommandRecord
    deadline: float = math.inf
    readers: list[object] = field(default_factory=list)  # All see its output. The first records.


class Recorder:
    """Without a history it does nothing."""

    def __init__(
        self,
        history: History | None,
        guest: Guest,
        variables: Mapping[str, str],
        background: trio.Nursery,
    ) -> None:
        self._history = history
        self._guest = guest
        self._values = self._sandbox_values = values_of(variables) if history else {}
        self._earlier_values: dict[bytes, str] = {}  # Of its commands' own variables.
        self._background = background
        self._followed: dict[int, _Followed] = {}
        self._unattended: dict[_Followed, trio.CancelScope] = {}

    def add_file(self, action: FileAction, path: str, user: str, **details: str | int) -> None:
        if self._history:
            values = self._values
            masked = {
                x: _masked(y, values) if isinstance(y, str) else y for x, y in details.items()
            }
            self._history.add_file(action, _masked(path, values), user, **masked)

    def add_command(
        self, pid: int, command: Command, own_variables: Mapping[str, str], deadline: float
    ) -> None:
        """Record a command's start. `reading` must follow at once."""
        if self._history is None:
            return
        values = self._values
        if own_variables:
            own = values_of(own_variables)
            values = {**values, **own}
            earlier = [x for x in self._earlier_values.items() if x[0] not in own]
            self._earlier_values = dict([*earlier, *own.items()][-MAX_EARLIER_VALUES:])
            self._values = self._earlier_values | self._sandbox_values
        text, record = encode(_text_of(command)), CommandRecord(values)
        kept = mask(text, values, 0, MAX_TEXT_SIZE)
        cwd = command.user.resolve(command.cwd) if command.cwd else command.user.home
        self._history.add_command(
            pid,
            record,
            command=kept or b"",
            omitted=len(text) if kept is None else max(0, len(text) - MAX_TEXT_SIZE),
            user=command.user.name,
            cwd=_masked(cwd, values),
            terminal=command.terminal is not None,
        )
        self._followed[pid] = _Followed(record, deadline)

    @contextmanager
    def reading(self, pid: int) -> Iterator[Observer]:
        """Give a function to call with each event that a client is sent of a command."""
        followed = self._followed.get(pid)
        if not followed and self._history and (record := self._history.continue_command(pid)):
            followed = self._followed[pid] = _Followed(record)
        if followed is None:
            yield lambda event: None
            return

        def observe(event: Output | Exit) -> None:
            if followed.readers[0] is observe or isinstance(event, Exit):
                _record(followed, event)

        # Beside a fast reader, the agent would drop a slow client and not make the command wait.
        if scope := self._unattended.pop(followed, None):
            scope.cancel()
        followed.readers.append(observe)
        try:
            yield observe
        finally:
            if followed.readers[0] is observe and not followed.record.has_ended:
                followed.record.missed_output = True  # What was on its way to this reader.
            followed.readers.remove(observe)
            if not followed.readers:
                self._leave(pid, followed)

    def _leave(self, pid: int, followed: _Followed) -> None:
        if not followed.record.has_ended and trio.current_time() >= followed.deadline:
            followed.record.end("timeout", -1)
        if followed.record.has_ended or len(self._unattended) >= MAX_UNATTENDED:
            self._release(pid, followed)
        else:
            scope = self._unattended[followed] = trio.CancelScope()
            self._background.start_soon(self._follow, pid, followed, scope)

    async def _follow(self, pid: int, followed: _Followed, scope: trio.CancelScope) -> None:
        room = MAX_UNATTENDED_OUTPUT
        with scope, suppress(AenvError), self._guest.while_running():
            async with self._guest.processes.follow(pid) as process:
                while room > 0 and not followed.record.has_ended:
                    _record(followed, event := await process.next_event())
                    room -= max(len(event.data), 1024) if isinstance(event, Output) else 0
        if self._unattended.get(followed) is scope:
            del self._unattended[followed]
            self._release(pid, followed)

    def _release(self, pid: int, followed: _Followed) -> None:
        assert self._history
        self._history.release(pid, followed.record)
        if self._followed.get(pid) is followed:
            del self._followed[pid]


def _record(followed: _Followed, event: Output | Exit) -> None:
    record = followed.record
    if isinstance(event, Output):
        record.add_output("stderr" if event.channel is Channel.STDERR else "stdout", event.data)
    elif trio.current_time() >= followed.deadline:  # Whatever its code, as a client is told.
        record.end("timeout", -1)
    else:
        record.end("exited" if event.code >= 0 else "signaled", max(event.code, -1))


def _text_of(command: Command) -> str:
    """Give the script that the user wrote, without the shell that the SDKs put around it."""
    match command.argv:
        case [_, "-l", "-c", script]:
            return script
    return shlex.join(command.argv)


def _masked(path: str, values: Values) -> str:
    text = encode(path)
    return (mask(text, values, 0, len(text)) or b"").decode(errors="replace")
