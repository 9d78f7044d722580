"""Runs shell commands in a guest that is becoming a template, and logs their output."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib.resources import files
from signal import SIGKILL
from typing import NoReturn

import trio

from aenv.errors import AenvError, GuestError, InvalidRequest, NotFound
from aenv.storage.records import GuestSettings, Startup
from aenv.tasks import gather, race, time_limit
from aenv.vm.guest import Guest
from aenv.vm.guest.processes import Channel, Command, Follower, Output

TOOLS = "/.aenv/bin"
MAX_LINE_SIZE = 2048
MAX_TAIL_LINES = 10
MAX_QUOTED = 200
# As on E2B, a start command that comes without a ready command is given this long.
DEFAULT_READY_DELAY = 20.0
SHELL_POLL_INTERVAL = 1.0
MIN_RETRY_DELAY, MAX_RETRY_DELAY = 0.1, 2.0

Log = Callable[[str], None]


class Transcript:
    """Splits a process's output into lines, and keeps the last few for an error message."""

    def __init__(self, log: Log | None = None) -> None:
        self._log = log
        self._last: deque[str] = deque(maxlen=MAX_TAIL_LINES)
        self._unfinished: dict[Channel, bytes] = {}

    @property
    def tail(self) -> str:
        return "".join(f"\n  {line}" for line in self._last)

    async def record(self, process: Follower) -> int:
        """Log the output until the process ends, and return its exit code."""
        try:
            while isinstance(event := await process.next_event(), Output):
                self.write(event.data, event.channel)
                await trio.lowlevel.checkpoint()
        finally:
            self.finish()
        return event.code

    def write(self, data: bytes, channel: Channel = Channel.STDOUT) -> None:
        # A progress bar redraws itself after a carriage return, which ends a line here too.
        lines = (self._unfinished.pop(channel, b"") + data).splitlines(keepends=True)
        if lines and len(lines[-1]) < MAX_LINE_SIZE and lines[-1][-1] not in b"\r\n":
            self._unfinished[channel] = lines.pop()
        self._add(*lines)

    def finish(self) -> None:
        self._add(*self._unfinished.values())
        self._unfinished.clear()

    def _add(self, *lines: bytes) -> None:
        for line in map(bytes.rstrip, lines):
            for start in range(0, len(line), MAX_LINE_SIZE):
                self._last.append(line[start : start + MAX_LINE_SIZE].decode(errors="replace"))
                if self._log:
                    self._log(self._last[-1])


async def run_shell(
    guest: Guest, settings: GuestSettings, script: str, transcript: Transcript
) -> int:
    """Run a script until its shell exits, even if a child still holds its output open."""

    async def end_stream_after(pid: int) -> NoReturn:
        with suppress(NotFound):
            while True:
                await trio.sleep(SHELL_POLL_INTERVAL)
                await guest.files.stat(f"/proc/{pid}", "user.")
        with suppress(NotFound):
            await guest.processes.signal(pid, SIGKILL)
        await trio.sleep_forever()

    async with guest.processes.start(await _in_login_shell(guest, settings, script)) as shell:
        return await race(partial(transcript.record, shell), partial(end_stream_after, shell.pid))


async def run_script(guest: Guest, name: str, *arguments: str) -> None:
    """Run one of aenv's scripts as root, with tools that do not depend on the image."""
    argv = [f"{TOOLS}/bash", "-euc", read_script(name), name, *arguments]
    done = await guest.run(argv, env={"PATH": TOOLS})
    if done.exit_code:
        raise GuestError(f"{name} failed: {quote(done.stderr.decode(errors='replace'))}")


async def unpack(guest: Guest, chunks: Iterator[bytes]) -> None:
    """Unpack a tar archive at the guest's root. Its chunks are read in a thread."""
    argv = [f"{TOOLS}/tar", "-x", "--numeric-owner", "-f", "-"]
    command = Command(argv, (await guest.files.accounts()).user("root"), cwd="/", stdin=True)
    processes, output = guest.processes, Transcript()
    async with processes.start(command) as tar:

        async def feed() -> None:
            while chunk := await trio.to_thread.run_sync(next, chunks, b""):
                try:
                    await processes.write(tar.pid, chunk, terminal=False)
                except AenvError:
                    break  # tar has failed, or will for lack of input, and reports why.
            with suppress(NotFound):
                await processes.close_stdin(tar.pid)

        async def watch() -> None:
            if await output.record(tar):
                raise GuestError(f"cannot unpack the files:{output.tail}")

        await gather([feed, watch])


async def wait_for_systemd(guest: Guest, timeout: float) -> None:
    late = GuestError(f"systemd did not finish starting within {timeout:.0f} s (ready_timeout)")
    with time_limit(timeout, late):
        done = await guest.run([f"{TOOLS}/bash", "-c", read_script("wait-for-systemd.sh")])
    if done.exit_code:
        raise InvalidRequest(done.stderr.decode(errors="replace").strip()[:MAX_QUOTED])


async def run_startup(
    guest: Guest, settings: GuestSettings, startup: Startup, timeout: float, log: Log | None = None
) -> None:
    """Launch the start command, and wait for the ready command to succeed."""
    settings = settings.replace(user=startup.user, workdir=startup.workdir)
    output, last_try = Transcript(log), "its first try has not ended"

    async def watch(process: Follower) -> None:
        if code := await output.record(process):
            command, status = quote(startup.command or ""), describe_exit(code)
            raise GuestError(f"the start command {command} ended with {status}{output.tail}")
        if startup.ready:  # It may have left a daemon behind.
            await trio.sleep_forever()

    async def poll(ready: str) -> None:
        nonlocal last_try
        script, delay = f"{read_script('ready.sh')}\n{ready}", MIN_RETRY_DELAY
        while code := await run_shell(guest, settings, script, attempt := Transcript()):
            last_try = f"its last try ended with {describe_exit(code)}{attempt.tail}"
            await trio.sleep(delay)
            delay = min(2 * delay, MAX_RETRY_DELAY)

    async def wait_until_ready() -> None:
        if not startup.ready:
            return await trio.sleep(DEFAULT_READY_DELAY)
        with trio.move_on_after(timeout):
            return await poll(startup.ready)
        printed = output.tail and f"\nThe start command printed:{output.tail}"
        raise GuestError(
            f"the ready command {quote(startup.ready)} did not succeed within {timeout:.0f} s "
            f"(ready_timeout): {last_try}{printed}"
        )

    if startup.command:
        command = await _in_login_shell(guest, settings, startup.command)
        async with guest.processes.start(command) as process:
            await race(wait_until_ready, partial(watch, process))
    elif startup.ready:
        await wait_until_ready()


def read_script(name: str) -> str:
    return (files("aenv.template") / "scripts" / name).read_text()


def describe_exit(code: int) -> str:
    return f"exit status {code}" if code >= 0 else f"signal {-code}"


def quote(command: str) -> str:
    return f"'{command[:MAX_QUOTED]}...'" if len(command) > MAX_QUOTED else f"'{command}'"


async def _in_login_shell(guest: Guest, settings: GuestSettings, script: str) -> Command:
    """Wrap a script in a login shell, as the SDKs do."""
    user = (await guest.files.accounts()).user(settings.user)
    return Command(["/bin/bash", "-l", "-c", script], user, settings.env, settings.workdir)
