"""Runs commands in a sandbox, through E2B's envd protocol. Input is sent from a thread."""

import base64
import json
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from aenv.client.api import CONNECT_TIMEOUT, ApiError, Client, Json
from aenv.client.threads import in_background
from aenv.errors import AenvError, Forbidden, GuestGone, Unavailable

TOOLS_DIR = "/.aenv/bin"  # Every guest has busybox there, whatever its image.
CHUNK_SIZE = 1 << 20
MAX_MESSAGE_SIZE = 32 << 20
MAX_KEPT_OUTPUT = 8 << 10
PING_INTERVAL, IDLE_TIMEOUT = 30, 120
REFRESH_INTERVAL, REFRESH_DURATION = 10, 30

_SERVICE = "/process.Process"
_HEADER = struct.Struct(">BI")
_END_STREAM = 2
# The protocol gives a signal by Linux's description of it. These are numbers 1 to 15.
_SIGNALS = (
    *("hangup", "interrupt", "quit", "illegal instruction", "trace/breakpoint trap", "aborted"),
    *("bus error", "floating point exception", "killed", "user defined signal 1"),
    *("segmentation fault", "user defined signal 2", "broken pipe", "alarm clock", "terminated"),
)
_OTHER_SIGNAL = 255


class TimedOut(AenvError):
    """A command has run for its whole timeout, and is killed."""


class CommandResult(NamedTuple):
    code: int
    stdout: bytes  # Both are cut to MAX_KEPT_OUTPUT.
    stderr: bytes


class Guest:
    def __init__(self, client: Client, sandbox: Json, user: str | None = None) -> None:
        if not sandbox["envdAccessToken"]:
            raise Forbidden("this key is read-only, so it cannot reach into a sandbox")
        self.id = sandbox["sandboxID"]
        self._client = client
        self._sandbox = sandbox
        self._user = user
        self._headers = {"E2b-Sandbox-Id": self.id, "X-Access-Token": sandbox["envdAccessToken"]}

    @contextmanager
    def start(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        stdin: bool = False,
        terminal: Mapping[str, int] | None = None,
        timeout: int | None = None,
        kill_tree: bool = False,
    ) -> Iterator["Process"]:
        """Start a process. Leaving the block early does not end it, nor cancel its `timeout`."""
        command = {"cmd": argv[0], "args": argv[1:], "envs": env, "cwd": cwd}
        pty = {"size": terminal} if terminal else None
        message = {"process": command, "stdin": stdin, "pty": pty, "killTree": kill_tree}
        request = json.dumps(message).encode()
        headers = self._headers | {"Content-Type": "application/connect+json"}
        headers["Keepalive-Ping-Interval"] = str(PING_INTERVAL)
        if timeout:
            headers["Connect-Timeout-Ms"] = str(timeout * 1000)
        if self._user is not None:
            login = base64.b64encode(f"{self._user}:".encode(errors="surrogateescape"))
            headers["Authorization"] = f"Basic {login.decode()}"
        http, content = self._client.http, _HEADER.pack(0, len(request)) + request
        prepared = http.build_request(
            "POST", f"{_SERVICE}/Start", content=content, headers=headers, timeout=IDLE_TIMEOUT
        )
        with self._client.translating_errors():
            reply = http.send(prepared, stream=True)
        try:
            if not reply.is_success:
                with self._diagnosing_disconnects():
                    reply.read()
                    self._client.raise_for_status(reply)
            yield Process(self, self._events(reply.iter_bytes()), has_terminal=bool(terminal))
        finally:
            reply.close()

    def run(self, argv: Sequence[str], stdin: Iterable[bytes] | None = None) -> CommandResult:
        kept = {"stdout": b"", "stderr": b""}
        with self.start(argv, stdin=stdin is not None) as process, process.killed_on_error():
            if stdin is not None:
                process.feed(stdin)
            for channel, data in process.output():
                kept[channel] = (kept[channel] + data)[:MAX_KEPT_OUTPUT]
        return CommandResult(process.code, **kept)

    def call(self, method: str, timeout: float | None, **message: object) -> None:
        path = f"{_SERVICE}/{method}"
        self._client.request("POST", path, json=message, headers=self._headers, timeout=timeout)

    def exists(self, path: str) -> bool:
        route, message = "/filesystem.Filesystem/Stat", {"path": path}
        try:
            self._client.request("POST", route, json=message, headers=self._headers)
        except ApiError as error:
            if error.status != 404:
                raise
            return False
        return True

    def as_user(self, user: str | None) -> "Guest":
        return Guest(self._client, self._sandbox, user)

    def as_root(self) -> "Guest":
        return self.as_user("root")

    @contextmanager
    def keep_alive(self) -> Iterator[None]:
        """Keep extending the sandbox's deadline during the block."""
        done = threading.Event()

        def refresh() -> None:
            while not done.is_set():
                with suppress(AenvError):  # The reader of the output reports it.
                    self._refresh(REFRESH_DURATION)
                done.wait(REFRESH_INTERVAL)

        in_background(refresh)
        try:
            yield
        finally:
            done.set()

    def _refresh(self, seconds: int) -> None:
        self._client.call("POST", f"/sandboxes/{self.id}/refreshes", json={"duration": seconds})

    def _events(self, chunks: Iterator[bytes]) -> Iterator[Json]:
        buffer = bytearray()
        with self._diagnosing_disconnects():
            for chunk in chunks:
                buffer += chunk
                while len(buffer) >= _HEADER.size:
                    flags, size = _HEADER.unpack_from(buffer)
                    if size > MAX_MESSAGE_SIZE:
                        raise AenvError(f"a message of the node is over {MAX_MESSAGE_SIZE} bytes")
                    if len(buffer) < (end := _HEADER.size + size):
                        break
                    message = json.loads(buffer[_HEADER.size : end])
                    del buffer[:end]
                    if flags != _END_STREAM:
                        yield message["event"]
                    elif "error" in message:
                        is_late = message["error"]["code"] == "deadline_exceeded"
                        raise (TimedOut if is_late else AenvError)(message["error"]["message"])
            raise Unavailable("the stream has ended before the command")

    @contextmanager
    def _diagnosing_disconnects(self) -> Iterator[None]:
        try:
            with self._client.translating_errors():
                yield
        except (Unavailable, ApiError) as error:
            if isinstance(error, ApiError) and error.status != 502:
                raise
            try:
                self._refresh(0)  # It waits out a pause that is under way, and names the state.
            except AenvError as cause:
                raise GuestGone(str(cause)) from None
            raise GuestGone(
                f"the connection to sandbox {self.id} was cut, as by a rollback or a move\n"
                f"`aenv logs {self.id}` tells what happened."
            ) from None


class Process:
    def __init__(self, guest: Guest, events: Iterator[Json], *, has_terminal: bool) -> None:
        self.pid: int = next(events)["start"]["pid"]
        self.code: int  # Set once `output` has ended.
        self.stderr = b""  # What `stdout` has set aside, cut to MAX_KEPT_OUTPUT.
        self._guest = guest
        self._events = events
        self._has_terminal = has_terminal
        self._input_failure: Exception | None = None

    def output(self) -> Iterator[tuple[str, bytes]]:
        """Yield each chunk with its channel (`stdout`, `stderr` or `pty`), until it exits."""
        for event in self._events:
            for channel, data in event.get("data", {}).items():
                yield channel, base64.b64decode(data)
            if "end" in event:
                self.code = _exit_code(event["end"])
                break
        if self._input_failure:
            raise self._input_failure

    def stdout(self) -> Iterator[bytes]:
        """Yield its standard output alone, until it exits."""
        for channel, data in self.output():
            if channel == "stdout":
                yield data
            else:
                self.stderr = (self.stderr + data)[:MAX_KEPT_OUTPUT]

    def feed(self, chunks: Iterable[bytes]) -> None:
        """Send input in the background. A failure kills the process, and `output` raises it."""

        def send_all() -> None:
            try:
                for chunk in chunks:
                    data = base64.b64encode(chunk).decode()
                    message = {"pty" if self._has_terminal else "stdin": data}
                    self._call("SendInput", timeout=None, input=message)
                if not self._has_terminal:
                    self._call("CloseStdin")
            except ApiError as error:
                # Otherwise it has closed its input, or `output` reports a worse error.
                if error.status in (429, 503):
                    raise

        def abort(error: Exception) -> None:
            self._input_failure = error
            self.kill()  # Closing its input would make partial input look complete.

        in_background(send_all, abort)

    def resize(self, size: Mapping[str, int]) -> None:
        with suppress(AenvError):
            self._call("Update", pty={"size": size})

    def signal(self, name: str) -> None:
        """Signal its process group. envd has only SIGTERM and SIGKILL, and for the leader alone."""
        command = [f"{TOOLS_DIR}/kill", f"-{name.removeprefix('SIG')}", f"-{self.pid}"]
        with suppress(AenvError):
            self._guest.as_root().run(command)

    def kill(self, *, tree: bool = False) -> None:
        with suppress(AenvError):
            self._call("SendSignal", signal="SIGNAL_SIGKILL", tree=tree)

    @contextmanager
    def killed_on_error(self) -> Iterator[None]:
        try:
            yield
        except GuestGone:  # After a rollback, the pid may be another's.
            raise
        except BaseException:
            self.kill()
            raise

    def _call(self, method: str, timeout: float | None = CONNECT_TIMEOUT, **fields: object) -> None:
        self._guest.call(method, timeout, process={"pid": self.pid}, **fields)


def signal_exit_code(number: int) -> int:
    """The exit code that a shell reports for a death by that signal."""
    return 128 + number


def _exit_code(end: Json) -> int:
    if end["exited"]:
        return int(end["exitCode"])
    name = end["status"].removeprefix("signal: ").removesuffix(" (core dumped)")
    return signal_exit_code(_SIGNALS.index(name) + 1) if name in _SIGNALS else _OTHER_SIGNAL
