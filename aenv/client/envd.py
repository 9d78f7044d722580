"""Commands in a sandbox, through E2B's envd protocol. Input and output each have a thread."""

import base64
import json
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from aenv.client.api import CONNECT_LIMIT, Client, Json, Refusal
from aenv.errors import AenvError, GuestGone, Unavailable

TOOLS = "/.aenv/bin"  # Every guest has busybox there, whatever its image.
INPUT_SIZE = 1 << 20
MAX_MESSAGE_SIZE = 32 << 20
MAX_KEPT_OUTPUT = 8 << 10
KEEPALIVE_EVERY, SILENCE_LIMIT = 30, 120
HOLD_EVERY, HOLD_FOR = 10, 30

_SERVICE = "/process.Process"
_HEAD = struct.Struct(">BI")
_LAST_MESSAGE = 2
# The protocol gives a signal by Linux's description of it. These are numbers 1 to 15.
_SIGNALS = (
    *("hangup", "interrupt", "quit", "illegal instruction", "trace/breakpoint trap", "aborted"),
    *("bus error", "floating point exception", "killed", "user defined signal 1"),
    *("segmentation fault", "user defined signal 2", "broken pipe", "alarm clock", "terminated"),
)
_OTHER_SIGNAL = 255


class Finished(NamedTuple):
    code: int
    stdout: bytes  # The beginning of each.
    stderr: bytes


class Guest:
    def __init__(self, client: Client, sandbox: Json, user: str | None = None) -> None:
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
    ) -> Iterator["Process"]:
        """Leaving early does not end the process."""
        command = {"cmd": argv[0], "args": argv[1:], "envs": env, "cwd": cwd}
        pty = {"size": terminal} if terminal else None
        request = json.dumps({"process": command, "stdin": stdin, "pty": pty}).encode()
        headers = self._headers | {"Content-Type": "application/connect+json"}
        headers["Keepalive-Ping-Interval"] = str(KEEPALIVE_EVERY)
        if self._user is not None:
            login = base64.b64encode(f"{self._user}:".encode(errors="surrogateescape"))
            headers["Authorization"] = f"Basic {login.decode()}"
        http, content = self._client.http, _HEAD.pack(0, len(request)) + request
        prepared = http.build_request(
            "POST", f"{_SERVICE}/Start", content=content, headers=headers, timeout=SILENCE_LIMIT
        )
        with self._client.reaching():
            reply = http.send(prepared, stream=True)
        try:
            if not reply.is_success:
                with self._explaining_loss():
                    reply.read()
                    self._client.check(reply)
            yield Process(self, self._events(reply.iter_bytes()), has_terminal=bool(terminal))
        finally:
            reply.close()

    def run(self, argv: Sequence[str], stdin: Iterable[bytes] | None = None) -> Finished:
        kept = {"stdout": b"", "stderr": b""}
        with self.start(argv, stdin=stdin is not None) as process, process.killed_on_error():
            if stdin is not None:
                process.feed(stdin)
            for channel, data in process.output():
                kept[channel] = (kept[channel] + data)[:MAX_KEPT_OUTPUT]
        return Finished(process.code, **kept)

    def call(self, method: str, timeout: float | None = CONNECT_LIMIT, **message: object) -> None:
        path = f"{_SERVICE}/{method}"
        self._client.request("POST", path, json=message, headers=self._headers, timeout=timeout)

    def as_root(self) -> "Guest":
        return Guest(self._client, self._sandbox, "root")

    @contextmanager
    def held(self) -> Iterator[None]:
        """The sandbox does not reach its deadline during the block."""
        done = threading.Event()

        def hold() -> None:
            while not done.is_set():
                with suppress(AenvError):  # Whoever reads from the guest will hear of it.
                    self._refresh(HOLD_FOR)
                done.wait(HOLD_EVERY)

        in_background(hold)
        try:
            yield
        finally:
            done.set()

    def _refresh(self, seconds: int) -> None:
        self._client.call("POST", f"/sandboxes/{self.id}/refreshes", json={"duration": seconds})

    def _events(self, chunks: Iterator[bytes]) -> Iterator[Json]:
        buffer = bytearray()
        with self._explaining_loss():
            for chunk in chunks:
                buffer += chunk
                while len(buffer) >= _HEAD.size:
                    flags, size = _HEAD.unpack_from(buffer)
                    if size > MAX_MESSAGE_SIZE:
                        raise AenvError(f"a message of the node is over {MAX_MESSAGE_SIZE} bytes")
                    if len(buffer) < (end := _HEAD.size + size):
                        break
                    message = json.loads(buffer[_HEAD.size : end])
                    del buffer[:end]
                    if flags != _LAST_MESSAGE:
                        yield message["event"]
                    elif "error" in message:
                        raise AenvError(message["error"]["message"])
            raise Unavailable("the stream has ended before the command")

    @contextmanager
    def _explaining_loss(self) -> Iterator[None]:
        try:
            with self._client.reaching():
                yield
        except (Unavailable, Refusal) as error:
            if isinstance(error, Refusal) and error.status != 502:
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
        self.code: int  # Once `output` has ended.
        self._guest = guest
        self._events = events
        self._has_terminal = has_terminal
        self._input_failure: Exception | None = None

    def output(self) -> Iterator[tuple[str, bytes]]:
        """Pieces of `stdout`, `stderr` or `pty`, until it ends."""
        for event in self._events:
            for channel, data in event.get("data", {}).items():
                yield channel, base64.b64decode(data)
            if "end" in event:
                self.code = _exit_code(event["end"])
                break
        if self._input_failure:
            raise self._input_failure

    def feed(self, chunks: Iterable[bytes]) -> None:
        """In the background. If that fails, the process is killed and `output` raises why."""

        def send_all() -> None:
            try:
                for chunk in chunks:
                    data = base64.b64encode(chunk).decode()
                    message = {"pty" if self._has_terminal else "stdin": data}
                    self._call("SendInput", timeout=None, input=message)
                if not self._has_terminal:
                    self._call("CloseStdin")
            except Refusal as refusal:
                # Any other means that it wants no more, or that `output` has worse to tell.
                if refusal.status in (429, 503):
                    raise

        def give_up(error: Exception) -> None:
            self._input_failure = error
            self.kill()  # To close its input would pass off a part as the whole.

        in_background(send_all, give_up)

    def resize(self, size: Mapping[str, int]) -> None:
        with suppress(AenvError):
            self._call("Update", pty={"size": size})

    def signal(self, name: str) -> None:
        """Signal its process group. envd has only SIGTERM and SIGKILL, and for the leader alone."""
        command = [f"{TOOLS}/kill", f"-{name.removeprefix('SIG')}", f"-{self.pid}"]
        with suppress(AenvError):
            self._guest.as_root().run(command)

    def kill(self) -> None:
        with suppress(AenvError):
            self._call("SendSignal", signal="SIGNAL_SIGKILL")

    @contextmanager
    def killed_on_error(self) -> Iterator[None]:
        try:
            yield
        except GuestGone:  # After a rollback, the pid may be another's.
            raise
        except BaseException:
            self.kill()
            raise

    def _call(self, method: str, timeout: float | None = CONNECT_LIMIT, **message: object) -> None:
        self._guest.call(method, timeout, process={"pid": self.pid}, **message)


def in_background(
    work: Callable[[], object], on_error: Callable[[Exception], object] = lambda _: None
) -> None:
    """The thread may be stuck in a read for good, so the process does not wait for it."""

    def run() -> None:
        try:
            work()
        except Exception as error:
            with suppress(RuntimeError):  # The command has ended, and closed its client.
                on_error(error)

    threading.Thread(target=run, daemon=True).start()


def signal_exit_code(number: int) -> int:
    """The exit code that a shell reports for a death by that signal."""
    return 128 + number


def _exit_code(end: Json) -> int:
    if end["exited"]:
        return int(end["exitCode"])
    name = end["status"].removeprefix("signal: ").removesuffix(" (core dumped)")
    return signal_exit_code(_SIGNALS.index(name) + 1) if name in _SIGNALS else _OTHER_SIGNAL
