"""Runs a trial's commands and moves its files: in the sandbox itself, or in a container there."""

import os
import posixpath
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from aenv.client.archives.packing import Packer, coalesce
from aenv.client.archives.unpacking import unpack
from aenv.client.envd import MAX_KEPT_OUTPUT, TOOLS_DIR, Guest, Process
from aenv.client.threads import in_background
from aenv.errors import AenvError, GuestError
from aenv.integrations.harbor.threads import Cancellation

MAX_OUTPUT_SIZE = 64 << 20  # Of each stream. The rest is dropped.
WATCH_INTERVAL = 0.2
# A look at a process wakes a sleeping sandbox, so the looks grow rare.
FIRST_LOOK, MAX_LOOK_INTERVAL = 2.0, 60.0
EXIT_CANNOT_RUN = 126

OnOutput = Callable[[str, bytes], None]


class Command(NamedTuple):
    argv: Sequence[str]
    cwd: str | None = None
    env: Mapping[str, str] | None = None
    user: str | None = None
    timeout: float | None = None


class Result(NamedTuple):
    code: int
    stdout: str
    stderr: str

    def check(self, what: str) -> str:
        if self.code:
            printed = (self.stdout + self.stderr).strip()[-MAX_KEPT_OUTPUT:]
            raise GuestError(f"{what} failed with exit status {self.code}:\n{printed}")
        return self.stdout


class Shell:
    """The sandbox itself. Files move with aenv's own tools, so the image needs none."""

    _RECEIVE = 'mkdir -p "$1" && umask 0 && tar -x -o -f - -C "$1"'
    _SEND_FILE = 'cat -- "$1"'
    _SEND_FOLDER = 'tar -c -f - -C "$1" .'

    def __init__(self, guest: Guest) -> None:
        self._guest = guest

    def run(
        self, command: Command, cancellation: Cancellation, on_output: OnOutput | None = None
    ) -> Result:
        """Run a command until it exits, even if a child of it still holds its output open."""
        guest = self._guest.as_user(command.user)
        chunks = {"stdout": bytearray(), "stderr": bytearray()}
        try:
            with (
                guest.start(command.argv, env=command.env, cwd=command.cwd) as process,
                _Watch(guest, process, command.timeout, cancellation),
            ):
                for channel, data in process.output():
                    chunks[channel] += data[: MAX_OUTPUT_SIZE - len(chunks[channel])]
                    if on_output:
                        on_output(channel, data)
        except AenvError as error:
            if not str(error).startswith(("cwd '", "invalid username")):
                raise
            return Result(EXIT_CANNOT_RUN, "", f"{error}\n")  # As from `docker exec`.
        return Result(process.code, *(text.decode(errors="replace") for text in chunks.values()))

    def upload(self, source: Path, target: str, *, is_folder: bool) -> None:
        """Copy a file to a path, or a folder's contents into a folder."""
        folder, name = (target, ".") if is_folder else posixpath.split(target)
        packer = Packer(
            source.resolve(), name or source.name, is_contents=is_folder, on_skip=lambda _: None
        )
        argv = self._script(self._RECEIVE, folder or ".")
        done = self._guest.as_root().run(argv, coalesce(packer.blocks()))
        Result(done.code, "", done.stderr.decode(errors="replace")).check(f"the copy to {target}")

    def download_file(self, source: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".aenv-{os.urandom(8).hex()}")
        try:
            with draft.open("xb") as file:
                file.writelines(self._read(self._SEND_FILE, source))
            draft.replace(target)  # An earlier download may have left a link there.
        finally:
            draft.unlink(missing_ok=True)

    def download_folder(self, source: str, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        unpack(self._read(self._SEND_FOLDER, source), ".", target, ".", links_may_leave=False)

    def _script(self, text: str, path: str) -> list[str]:
        return [f"{TOOLS_DIR}/bash", "-c", f"PATH={TOOLS_DIR}:$PATH\n{text}", "copy", path]

    def _read(self, script: str, path: str) -> Iterator[bytes]:
        with self._guest.as_root().start(self._script(script, path)) as process:
            yield from process.stdout()
        errors = process.stderr.decode(errors="replace")
        Result(process.code, "", errors).check(f"the copy from {path}")


class ContainerShell(Shell):
    """One container of a Compose project. Only its folders' creation needs a tool of the image."""

    _RECEIVE = 'docker exec --user 0 "$2" mkdir -p "$1" && docker cp - "$2:$1"'
    _STAGE = """t=$(mktemp -d) && trap 'rm -rf "$t"' EXIT && docker cp --quiet --follow-link"""
    _SEND_FILE = f'{_STAGE} "$2:$1" "$t/file" && cat "$t/file"'
    _SEND_FOLDER = f'{_STAGE} "$2:$1/." "$t" && tar -c -f - -C "$t" .'

    def __init__(self, guest: Guest, container: str) -> None:
        super().__init__(guest)
        self._container = container

    def run(
        self, command: Command, cancellation: Cancellation, on_output: OnOutput | None = None
    ) -> Result:
        argv = ["docker", "exec", *(f"--env={k}={v}" for k, v in (command.env or {}).items())]
        argv += [f"--workdir={command.cwd}"] if command.cwd else []
        argv += [f"--user={command.user}"] if command.user else []
        outer = Command(
            [*argv, self._container, *command.argv], None, None, "root", command.timeout
        )
        return super().run(outer, cancellation, on_output)

    def stop(self, cancellation: Cancellation) -> None:
        command = Command(["docker", "stop", self._container], user="root")
        super().run(command, cancellation).check("docker stop")

    def _script(self, text: str, path: str) -> list[str]:
        return [*super()._script(text, path), self._container]


class _Watch:
    """Ends a process's stream when the process has exited, is overdue, or is cancelled."""

    def __init__(
        self, guest: Guest, process: Process, timeout: float | None, cancellation: Cancellation
    ) -> None:
        self._guest = guest
        self._process = process
        self._timeout = timeout
        self._cancellation = cancellation
        self._has_ended = self._is_overdue = False

    def __enter__(self) -> None:
        in_background(self._watch)

    def __exit__(self, *_: object) -> None:
        self._has_ended = True
        self._cancellation.sleep()
        if self._is_overdue:  # In the words of Harbor's own environment.
            raise RuntimeError(f"Command timed out after {self._timeout} seconds")

    def _watch(self) -> None:
        started, next_look = time.monotonic(), FIRST_LOOK
        while not self._cancellation.wait(WATCH_INTERVAL) and not self._has_ended:
            if self._timeout and time.monotonic() - started > self._timeout:
                self._is_overdue = True
                break
            if time.monotonic() - started > next_look:
                next_look += min(next_look, MAX_LOOK_INTERVAL)
                with suppress(AenvError):
                    if not self._guest.exists(f"/proc/{self._process.pid}"):
                        return self._process.kill()  # This ends only its stream.
        if not self._has_ended:
            self._process.signal("SIGKILL")
            self._process.kill()
        return None
