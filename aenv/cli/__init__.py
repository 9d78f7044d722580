"""The `aenv` command: its entry point, the table of commands, and a folder for each noun.

Only the module of the command that runs is loaded, so that it starts fast. Commands import
`client`; only those for a node's host may import the server.
"""

import atexit
import gc
import os
import platform
import sys
from importlib import import_module
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperGroup

from aenv.cli.output import print_error
from aenv.client.login import can_host
from aenv.errors import AenvError, HostError

CLIENT_GC_THRESHOLD = 200_000  # More objects than the imports make.
# Whatever follows the sandbox's id belongs to the guest's command, even if it looks like an option.
_TAKES_A_COMMAND = {"allow_interspersed_args": False}


class Command(NamedTuple):
    module: str
    attribute: str  # A function, or a `Typer` with commands of its own.
    settings: dict[str, bool] | None = None


# These commands need a node's host and libraries. All others are clients.
HOST_PANEL = "This host"
PANELS = {
    "Sandboxes": {
        "start": Command("sandbox.lifecycle", "start"),
        "ls": Command("sandbox.listing", "ls"),
        "pause": Command("sandbox.lifecycle", "pause"),
        "resume": Command("sandbox.lifecycle", "resume"),
        "label": Command("sandbox.labels", "label"),
        "timeout": Command("sandbox.lifecycle", "timeout"),
        "rm": Command("sandbox.lifecycle", "rm"),
        "logs": Command("sandbox.logs", "logs"),
        "history": Command("sandbox.history", "history"),
        "diff": Command("sandbox.diff", "diff"),
        "top": Command("sandbox.top", "top"),
    },
    "Inside a sandbox": {
        "connect": Command("sandbox.shell", "open_shell", _TAKES_A_COMMAND),
        "exec": Command("sandbox.execute", "execute", _TAKES_A_COMMAND),
        "cp": Command("sandbox.cp", "cp"),
    },
    "Forks and snapshots": {
        "fork": Command("sandbox.lifecycle", "fork"),
        "snapshot": Command("snapshot.commands", "app"),
        "rollback": Command("snapshot.commands", "rollback"),
        "tree": Command("snapshot.tree", "tree"),
    },
    "Templates": {
        "pull": Command("template.pull", "pull"),
        "build": Command("template.build", "build"),
        "build-interpreter": Command("template.interpreter", "build_interpreter"),
        "build-docker": Command("template.docker", "build_docker"),
        "export": Command("template.export", "export"),
        "template": Command("template.commands", "app"),
    },
    "Volumes": {"volume": Command("volume.commands", "app")},
    "Teams": {
        "team": Command("team.commands", "app"),
        "key": Command("team.keys", "app"),
        "audit": Command("team.audit", "audit"),
    },
    "Nodes": {
        "auth": Command("node.auth", "auth"),
        "nodes": Command("node.commands", "nodes"),
        "drain": Command("node.commands", "drain"),
        "gc": Command("node.commands", "gc"),
        "rotate-key": Command("node.auth", "rotate_key"),
    },
    HOST_PANEL: {
        "setup": Command("node.setup", "setup"),
        "doctor": Command("doctor.command", "doctor"),
        "config": Command("node.serve", "show_config"),
        "serve": Command("node.serve", "serve"),
        "env": Command("node.serve", "env"),
        "verify": Command("node.verify", "verify"),
        "bench": Command("node.bench", "bench"),
    },
}


class LazyCommands(TyperGroup):
    """The top-level group, which imports a command when it is first asked for."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._unloaded = {name: panel for panel, names in PANELS.items() for name in names}
        # Typer lists these names, and looks among them for the one that a typo meant.
        self.commands = {name: TyperCommand(name) for name in self._unloaded}

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if panel := self._unloaded.pop(cmd_name, None):
            self.commands[cmd_name] = _load(cmd_name, panel)
            _hide_flag_types(self.commands[cmd_name], ctx)
        return self.commands.get(cmd_name)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_flag_types(self, ctx)
        super().format_help(ctx, formatter)


def _hide_flag_types(command: Any, ctx: Any) -> None:
    """Give flags an empty metavar, or typer's help shows `<bool>` as if they took a value."""
    for param in command.get_params(ctx) if ctx else command.params:
        if getattr(param, "is_flag", False):
            param.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _hide_flag_types(subcommand, ctx)


def _load(name: str, panel: str) -> Any:
    module, attribute, settings = PANELS[panel][name]
    parent = typer.Typer()
    if panel == HOST_PANEL and not can_host():
        anything = {"allow_extra_args": True, "ignore_unknown_options": True}
        parent.command(name, context_settings=anything, rich_help_panel=panel)(_unsupported_host)
    elif isinstance(code := getattr(import_module(f"aenv.cli.{module}"), attribute), typer.Typer):
        parent.add_typer(code, name=name, rich_help_panel=panel)
    else:
        parent.command(name, context_settings=settings, rich_help_panel=panel)(code)
    return typer.main.get_group(parent).commands[name]


def _unsupported_host(context: typer.Context) -> None:
    """Needs Linux on x86_64."""
    raise HostError(
        f"`aenv {context.info_name}` is for a node's host, which needs Linux on x86_64; "
        f"on {sys.platform} {platform.machine()} aenv is only a client\n"
        "Run it on such a host, and point this client there with `aenv auth URL`."
    )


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
    """Declare the global options. Their callbacks do the work."""


def _fill_closed_streams() -> None:
    """Open closed standard streams on /dev/null, or the node's socket would take their place."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def _skip_needless_work(command: str) -> None:
    """Most of a client command's time goes into its imports and its exit."""
    unused = ["httpx._main"]  # httpx loads these if they are installed.
    if any(command in names for panel, names in PANELS.items() if panel != HOST_PANEL):
        unused += ["h2", "trio"]
        gc.set_threshold(CLIENT_GC_THRESHOLD)
    for name in unused:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    atexit.register(gc.freeze)  # Or Python would search every module for garbage.


def main() -> None:
    _fill_closed_streams()
    _skip_needless_work("".join(sys.argv[1:2]))
    try:
        app(prog_name="aenv", windows_expand_args=False)
    except AenvError as error:
        print_error(error)
        sys.exit(1)
