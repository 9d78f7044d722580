"""`aenv exec`."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.lookup import find_sandbox
from aenv.cli.output import print_error, print_status
from aenv.cli.sandbox.signals import Relay, catch_signals
from aenv.cli.sandbox.terminal import STDERR, STDOUT, read_input, write_all
from aenv.client.api import connect
from aenv.client.envd import CHUNK_SIZE, Guest, Process, TimedOut, signal_exit_code
from aenv.client.threads import in_background
from aenv.errors import AenvError, HostError

# As in Docker, so that a script can tell it from the command's own failure.
COULD_NOT_RUN = 125
TIMED_OUT = 124  # As in timeout(1).
SIGPIPE = 13


def execute(
    sandbox: options.SandboxArgument,
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="Run as it is, with no shell.")
    ],
    user: options.UserOption = None,
    workdir: options.WorkdirOption = None,
    env: options.EnvOption = None,
    no_stdin: Annotated[
        bool, typer.Option("--no-stdin", "-n", help="Leave standard input unread.")
    ] = False,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Print its pid, and let it run.")
    ] = False,
    timeout: options.TimeoutOption = None,
    kill_tree: Annotated[
        bool,
        typer.Option("--kill-tree", help="At a timeout or a signal, kill all that it started."),
    ] = False,
) -> None:
    """Run a command, with its input, output and exit code."""
    argv, variables = options.guest_command(command), options.parse_pairs(env, "--env")
    if not argv:
        raise typer.BadParameter("it is missing", param_hint="COMMAND")
    has_stdin = not (no_stdin or detach)
    try:
        with connect() as client:
            found = client.call("GET", f"/sandboxes/{find_sandbox(client, sandbox)}")
            guest = Guest(client, found, user)
            with guest.start(
                argv,
                env=variables,
                cwd=workdir,
                stdin=has_stdin,
                timeout=timeout,
                kill_tree=kill_tree,
            ) as process:
                if detach:
                    return print(process.pid)
                if has_stdin:
                    process.feed(_standard_input())
                with guest.keep_alive():
                    code = _follow(process, kill_tree=kill_tree)
    except TimedOut:
        print_status(f"aenv: the command was killed after its timeout of {timeout}s")
        code = TIMED_OUT
    except AenvError as error:
        print_error(error)
        code = COULD_NOT_RUN
    raise typer.Exit(code)


def _standard_input() -> Iterator[bytes]:
    try:
        yield from read_input(CHUNK_SIZE)
    except OSError as error:
        raise HostError(f"cannot read standard input: {error.strerror}; try --no-stdin") from None


def _follow(process: Process, *, kill_tree: bool) -> int:
    """Copy its output, and return its exit code. A first signal is forwarded; a second kills."""

    def write(channel: str, data: bytes) -> None:
        write_all(STDERR if channel == "stderr" else STDOUT, data)

    def end_with(name: str | None) -> None:
        if name:
            process.signal(name)
        if kill_tree:
            process.kill(tree=True)

    relay, was_forwarded = Relay(), False
    try:
        with catch_signals(relay.interrupt):
            for caught in relay.run(process, write):
                if was_forwarded:
                    break
                in_background(partial(process.signal, caught.name))
                was_forwarded = True
            else:
                if was_forwarded:
                    end_with(None)
                return process.code
        end_with("SIGKILL")
        return signal_exit_code(caught)
    except BrokenPipeError:
        end_with("SIGPIPE")
        return signal_exit_code(SIGPIPE)
    except OSError as error:
        end_with("SIGKILL")
        raise HostError(f"cannot write the command's output: {error.strerror}") from None
