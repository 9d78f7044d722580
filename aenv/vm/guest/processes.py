"""The guest's processes. Their table is in the agent, so it lasts through pause and fork."""

import contextlib
import errno
import os
import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from aenv.errors import Busy, GuestError, InvalidRequest, NotFound
from aenv.image_config import DEFAULT_PATH
from aenv.vm.guest import login_shell
from aenv.vm.guest.accounts import User
from aenv.vm.guest.exec_limits import check_command
from aenv.vm.guest.link import Connection, Link
from aenv.vm.guest.wire import Call, PreparedCall, Status, fields, violation

MAX_LISTING_SIZE = 33 << 20  # The agent holds 32 MiB of labels.
MAX_PATH_FOLDERS = 4096
INPUT_SIZE = 256 << 10

_FALLBACKS = {"/bin/bash": "/.aenv/bin/bash", "bash": "/.aenv/bin/bash"}
_NULL, _PIPE, _TERMINAL = range(3)
_START, _END = 0, 4
_MAX_PID = 1 << 22
_NO_LOGIN_UID = (1 << 32) - 1
_OPEN_LOGIN_UID = PreparedCall(
    ("open", "/proc/thread-self/loginuid", os.O_WRONLY | os.O_NOFOLLOW, 0)
)
_CLOSE = PreparedCall(("close",))


class Channel(IntEnum):
    STDOUT = 1
    STDERR = 2
    TERMINAL = 3


@dataclass(frozen=True, slots=True)
class TerminalSize:
    columns: int
    rows: int


@dataclass(frozen=True, slots=True)
class Command:
    argv: Sequence[str]
    user: User
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    """By default the user's home, or else the root."""
    stdin: bool = False
    terminal: TerminalSize | None = None
    timeout_ms: int = 0
    """After this much running time the agent kills it. 0 is never."""
    label: bytes = b""
    """Kept by the agent for `Processes.labels`."""
    kill_tree: bool = False
    """Whether its timeout and every signal hit all that it started. Start it through `Trees`."""
    mark: int | None = None
    """Its login uid, by which `Trees` finds its descendants."""


@dataclass(frozen=True, slots=True)
class Output:
    channel: Channel
    data: bytes


@dataclass(frozen=True, slots=True)
class Exit:
    code: int
    """As in `subprocess`: minus the signal's number, if one ended it."""
    core_dumped: bool = False


class FilesChanged(Exception):
    """A process was not started, since a file that it was planned from has changed."""


def find_programs(command: Command) -> list[str]:
    """The paths at which a command's program may be, in the order to try them."""
    if not command.argv or not (program := command.argv[0]):
        raise InvalidRequest("the command is empty")
    path = "" if "/" in program else command.env.get("PATH", DEFAULT_PATH)
    if path.count(":") >= MAX_PATH_FOLDERS:
        raise InvalidRequest(f"a program is looked for in at most {MAX_PATH_FOLDERS} folders")
    fallback = [_FALLBACKS[program]] if program in _FALLBACKS else []
    return [posixpath.join(folder, program) for folder in path.split(":")] + fallback


def without_login_shell(command: Command) -> Command:
    plain = login_shell.without_login(command.argv, command.env)
    return replace(command, argv=plain[0], env=plain[1]) if plain else command


def _start_calls(command: Command, if_unchanged: Mapping[str, bytes] | None) -> list[Call]:
    command = without_login_shell(command)
    reads_profile = command.env.get("BASH_ENV") == login_shell.READER_PATH
    spawn = _spawn_call(command)
    if if_unchanged is None:
        spawn = ("spawn_tree", [], *spawn[1:]) if command.kill_tree else spawn
        return [*(login_shell.INSTALL_CALLS if reads_profile else ()), spawn]
    reader = [(login_shell.READER_PATH, login_shell.PROFILE_READER)] if reads_profile else []
    name = "spawn_tree" if command.kill_tree else "spawn_if"
    return [(name, [*if_unchanged.items(), *reader], *spawn[1:])]


def _mark_calls(mark: int | None) -> list[Call]:
    """Set the login uid of the connection's thread in the agent. What that spawns inherits it."""
    return [_OPEN_LOGIN_UID, ("write", b"%d" % (mark or _NO_LOGIN_UID)), _CLOSE]


def _spawn_call(command: Command) -> Call:
    user = command.user
    env = {"PATH": DEFAULT_PATH, "HOME": user.home, "USER": user.name, "LOGNAME": user.name}
    env.update(command.env)
    check_command(command.argv, env)
    size = command.terminal or TerminalSize(0, 0)
    return (
        "spawn",
        find_programs(command),
        list(command.argv),
        [f"{name}={value}" for name, value in env.items()],
        [user.resolve(command.cwd)] if command.cwd else [user.home, "/"],
        user.uid,
        user.gid,
        user.groups,
        _TERMINAL if command.terminal else _PIPE if command.stdin else _NULL,
        size.columns,
        size.rows,
        command.timeout_ms,
        command.label,
    )


def _check(status: Status, pid: int) -> None:
    if status.errno == errno.ESRCH:
        raise NotFound(f"process with pid {pid} not found")
    if status.errno == errno.ENOBUFS:
        raise Busy(f"this stream fell too far behind another reader of process {pid}")
    status.check(f"process {pid}")


class Follower:
    """Reads a process's output, from the moment that it attaches."""

    def __init__(self, connection: Connection, start: object) -> None:
        kind, pid = fields(start, int, int)
        if kind != _START or not 0 < pid <= _MAX_PID:
            raise violation("a process's stream lacks its start")
        self.pid: int = pid
        self._connection = connection
        self._exit: Exit | None = None

    @property
    def has_ended(self) -> bool:
        return self._exit is not None

    async def next_event(self) -> Output | Exit:
        """Receive the next event, of which `Exit` is the last. Cancellation loses no data."""
        while not isinstance(frame := await self._connection.next_frame(), Status):
            kind, value = fields(frame, int, object)
            if self._exit is None and Channel.STDOUT <= kind < _END and type(value) is bytes:
                return Output(Channel(kind), value)
            if self._exit or kind != _END or type(value) is not int or not 0 <= value < 1 << 16:
                raise violation("a process's event is malformed")
            code = -os.WTERMSIG(value) if os.WIFSIGNALED(value) else os.WEXITSTATUS(value)
            self._exit = Exit(code, os.WCOREDUMP(value))
        _check(frame, self.pid)
        if self._exit is None:
            raise violation("a process's stream lacks its end")
        return self._exit


class Processes:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._has_marked = False

    @contextlib.asynccontextmanager
    async def start(
        self,
        command: Command,
        *,
        reserved: bool = False,
        if_unchanged: Mapping[str, bytes] | None = None,
    ) -> AsyncIterator[Follower]:
        """Start a process and follow its output. Leaving early does not end the process.

        `if_unchanged` has the content that some files must have, or else it raises `FilesChanged`.
        """
        calls = _start_calls(command, if_unchanged)
        self._has_marked |= command.mark is not None
        if self._has_marked:  # A thread keeps the mark of its last command.
            calls = [*_mark_calls(command.mark), *calls]
        async with self._link.connection(reserved=reserved) as connection:
            await connection.send(*calls)
            for _ in calls[1:]:
                await connection.next_reply()
            first = await connection.next_frame()
            if if_unchanged and isinstance(first, Status) and first.step == "compare":
                raise FilesChanged
            if isinstance(first, Status) and first.step == "chdir":
                reason = "does not exist" if first.errno == errno.ENOENT else "cannot be entered"
                raise InvalidRequest(f"cwd '{command.cwd}' {reason}")
            if isinstance(first, Status):
                first.check(f"cannot start '{command.argv[0]}'")
            yield Follower(connection, first)

    @contextlib.asynccontextmanager
    async def follow(self, pid: int) -> AsyncIterator[Follower]:
        async with self._link.connection() as connection:
            await connection.send(("follow", pid))
            first = await connection.next_frame()
            if isinstance(first, Status):
                _check(first, pid)
            yield Follower(connection, first)

    async def labels(self) -> dict[int, bytes]:
        """Return the label of each live process by its pid, oldest first."""
        (reply,) = await self._link.exchange(("processes",), limit=MAX_LISTING_SIZE)
        reply.status.check("cannot list processes")
        pairs = (fields(item, int, bytes) for item in reversed(reply.items))
        return {pair[0]: pair[1] for pair in pairs}

    async def signal(self, pid: int, number: int, *, tree: bool = False) -> None:
        name = "signal_tree" if tree else "signal"
        _check((await self._link.call(name, pid, number)).status, pid)

    async def write(self, pid: int, data: bytes, *, terminal: bool) -> None:
        """Write to a process's input, and wait until its pipe or terminal has taken it all."""
        for start in range(0, len(data) or 1, INPUT_SIZE):
            piece = data[start : start + INPUT_SIZE]
            status = (await self._link.call("input", pid, terminal, piece)).status
            if status.errno == errno.ENOTTY:
                has = "has no terminal" if terminal else "takes its input from a terminal"
                raise GuestError(f"process {pid} {has}")
            if status.errno == errno.EBADF:
                raise GuestError(f"stdin of process {pid} is not enabled, or was closed")
            _check(status, pid)

    async def close_stdin(self, pid: int) -> None:
        status = (await self._link.call("close_input", pid)).status
        if status.errno == errno.ENOTTY:
            raise GuestError(f"process {pid} has a terminal: send Ctrl+D (0x04) instead")
        _check(status, pid)

    async def resize(self, pid: int, size: TerminalSize) -> None:
        status = (await self._link.call("resize", pid, size.columns, size.rows)).status
        if status.errno == errno.ENOTTY:
            raise GuestError(f"process {pid} has no terminal")
        _check(status, pid)
