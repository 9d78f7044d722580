"""`aenv connect`: a terminal in a sandbox."""

import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from queue import Queue
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.lookup import find_sandbox
from aenv.cli.output import duration, print_status, seconds_until, spinner
from aenv.cli.sandbox.signals import Relay, catch_signals
from aenv.cli.sandbox.terminal import is_interactive, raw_screen, read_input, terminal_size
from aenv.client.api import Client, Json, connect
from aenv.client.envd import Guest, Process, signal_exit_code
from aenv.client.threads import in_background
from aenv.errors import AenvError, HostError

READ_SIZE, MAX_READS_AHEAD = 4096, 1024
SHELL = ("/bin/bash", "-i", "-l")  # For an image without bash, the node finds aenv's.
# Few images describe any other terminal, and nearly every other understands xterm's sequences.
_COMMON_TERMINALS = ("dumb", "linux", "vt100", "xterm", "screen", "screen-256color")


def open_shell(
    sandbox: options.SandboxArgument,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="By default a login shell.")
    ] = None,
    user: options.UserOption = None,
    workdir: options.WorkdirOption = None,
    env: options.EnvOption = None,
) -> None:
    """Open a shell, resuming the sandbox if it is paused.

    If it hangs, type Enter, ~ and a dot to leave.
    """
    argv, variables = options.guest_command(command), options.parse_pairs(env, "--env")
    if not is_interactive():
        need = "WSL on Windows" if sys.platform == "win32" else "a terminal"
        raise HostError(f"a shell needs {need}\nUse `aenv exec {sandbox} COMMAND`.")
    with connect() as client:
        path = f"/sandboxes/{find_sandbox(client, sandbox)}"
        found = client.call("GET", path)
        if found["state"] == "paused":
            with spinner(f"Resuming {found['sandboxID']}"):
                client.call("POST", f"{path}/connect")
        raise typer.Exit(attach(client, found, argv or SHELL, user, workdir, variables))


def attach(
    client: Client,
    sandbox: Json,
    argv: Sequence[str] = SHELL,
    user: str | None = None,
    workdir: str | None = None,
    env: Mapping[str, str] | None = None,
) -> int:
    """Run a command on a terminal in the sandbox, and return its exit code."""
    guest, ours = Guest(client, sandbox, user), os.environ.get("TERM")
    term = ours if ours in _COMMON_TERMINALS else "xterm-256color"
    env = {"TERM": term, "LANG": "C.UTF-8", **(env or {})}
    size = terminal_size()
    with guest.start(argv, env=env, cwd=workdir, terminal=size) as process, guest.keep_alive():
        if ended_by := _interact(process, size):
            process.signal("SIGHUP")
            return signal_exit_code(ended_by)
    if argv is SHELL:
        _print_next_steps(client, guest.id)
    return process.code


def _interact(process: Process, size: Mapping[str, int]) -> signal.Signals | None:
    """Relay keys and output. Return the local signal that ended the session, if one did."""
    relay = Relay()

    def keys() -> Iterator[bytes]:
        with suppress(OSError):  # The terminal has gone.
            yield from until_escape(read_input(READ_SIZE))
        relay.interrupt(signal.SIGHUP)

    with catch_signals(relay.interrupt, "SIGWINCH"), raw_screen() as screen:
        if terminal_size() != size:
            relay.interrupt(signal.SIGWINCH)
        process.feed(_read_ahead(keys()))
        try:
            for caught in relay.run(process, lambda _, data: screen.write(data)):
                if caught != signal.SIGWINCH:
                    return caught
                process.resize(terminal_size())
        except OSError:
            return signal.SIGHUP
    return None


def until_escape(typed: Iterator[bytes]) -> Iterator[bytes]:
    """Pass keys on until ssh's escape: at the start of a line, `~.` ends and `~~` is one tilde."""
    is_line_start, holds_tilde = True, False
    for chunk in typed:
        passed = bytearray()
        for key in map(chr, chunk):
            if holds_tilde and key == ".":
                yield from [bytes(passed)] if passed else []
                return
            if holds_tilde and key != "~":
                passed += b"~"
            holds_tilde = is_line_start and key == "~"
            is_line_start = key in "\r\n"
            if not holds_tilde:
                passed.append(ord(key))
        if passed:
            yield bytes(passed)


def _read_ahead(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Read keys in the background, so that the escape works while the guest takes none."""
    pending: Queue[bytes] = Queue(MAX_READS_AHEAD)

    def read() -> None:
        for chunk in chunks:
            pending.put(chunk)

    in_background(read)
    while True:
        batch = [pending.get()]
        while not pending.empty():
            batch.append(pending.get())
        yield b"".join(batch)


def _print_next_steps(client: Client, sandbox_id: str) -> None:
    with suppress(AenvError):
        sandbox = client.call("GET", f"/sandboxes/{sandbox_id}")
        action = "pauses" if sandbox["lifecycle"]["onTimeout"] == "pause" else "ends"
        print_status(
            f"Sandbox {sandbox_id} {action} in {duration(seconds_until(sandbox['endAt']))}.\n"
            "`aenv connect` goes back in, and `aenv rm` ends it."
        )
