"""The `aenv` command. It loads only the module of the command that runs, so that it starts fast."""

import os
import sys
from typing import Annotated

import typer

from aenv.cli.commands import LazyCommands
from aenv.cli.output import complain
from aenv.errors import AenvError

app = typer.Typer(
    cls=LazyCommands,
    help="Self-hosted microVM sandboxes that pause, resume and fork.",
    epilog="An ID may be cut to any unique prefix. Lists are JSON in a pipe.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"aenv {version('aenv')}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """The callbacks of the options do all that there is to do."""


def _fill_closed_streams() -> None:
    """Or the connection to the node would take such a descriptor, and be read or written as one."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def main() -> None:
    _fill_closed_streams()
    # httpx loads its own command line if it can, which is slow.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    try:
        app(prog_name="aenv", windows_expand_args=False)
    except AenvError as error:
        complain(error)
        sys.exit(1)
