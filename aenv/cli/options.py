"""Options that several commands share, with their parsers and shell completions."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated
from urllib.parse import quote, urlencode

import typer

from aenv.cli.output import short_name
from aenv.client.api import PAGE_SIZE, Json, connect
from aenv.errors import AenvError

COMPLETION_TIMEOUT = 3.0

# Some shells evaluate the completions that they are offered.
_SAFE_COMPLETION = re.compile(r"[\w./:-]+", re.ASCII)
# The path has no colon, or a mistyped mode would pass for a part of it, and mount it writable.
_MOUNT = re.compile(r"(?P<name>[^:]+):(?P<path>/[^:]*)(?P<mode>:ro|:private|:rw)?")


def parse_seconds(text: str) -> int:
    """Parse a duration. As in the API, a bare number counts seconds."""
    from aenv.config import parse_duration

    try:
        return parse_duration(f"{text}s" if text.isdigit() else text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def parse_mebibytes(text: str) -> int:
    """Parse a size. As in the API, a bare number counts MiB."""
    from aenv.config import MIB, parse_size

    try:
        return max(1, round(parse_size(f"{text}MiB" if text.isdigit() else text) / MIB))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def parse_pairs(texts: list[str] | None, option: str) -> dict[str, str]:
    for each in texts or ():
        if "=" not in each[1:]:
            raise typer.BadParameter(f"{each!r} should read NAME=VALUE", param_hint=option)
    return dict(each.split("=", 1) for each in texts or ())


def parse_mount(text: str) -> dict[str, str]:
    """Parse `--volume` into an entry of `volumeMounts`, where the mode follows the name."""
    if not (found := _MOUNT.fullmatch(text)):
        raise typer.BadParameter(
            f"{text!r} should read NAME[@VERSION]:/PATH[:ro|:private|:rw]", param_hint="--volume"
        )
    return {"name": found["name"] + (found["mode"] or ""), "path": found["path"]}


def metadata_filter(texts: list[str] | None) -> str | None:
    """Encode `--metadata` for a query. As in the SDKs, it is escaped twice before the URL's own."""
    wanted = parse_pairs(texts, "--metadata").items()
    escape = partial(quote, errors="surrogateescape")
    return urlencode({escape(key): escape(value) for key, value in wanted}) or None


def guest_command(words: list[str] | None) -> list[str]:
    if words and words[0] == "--":
        return words[1:]
    if words and words[0].startswith("-"):
        raise typer.BadParameter(f"put {words[0]} before the sandbox's id", param_hint="COMMAND")
    return words or []


def omit_none(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def only_true(**fields: bool) -> dict[str, object]:
    """Leave out switches that are off, which a node of an earlier release would not know."""
    return {name: True for name, value in fields.items() if value}


def _completer(path: str, names_of: Callable[[Json], list[str]]) -> Callable[[str], list[str]]:
    """Complete from one of the node's lists. Without a prompt answer, offer nothing."""

    def complete(incomplete: str) -> list[str]:
        query = {} if path in ("/nodes", "/teams", "/volumes") else {"limit": PAGE_SIZE}
        try:
            with connect(timeout=COMPLETION_TIMEOUT) as client:
                page = client.call("GET", path, params=query)
        except AenvError:
            return []
        names = (name for each in page for name in names_of(each) if name.startswith(incomplete))
        return list(filter(_SAFE_COMPLETION.fullmatch, names))

    return complete


complete_sandboxes = _completer("/v2/sandboxes", lambda each: [each["sandboxID"]])
complete_snapshots = _completer("/snapshots", lambda each: [short_name(each["snapshotID"])])
complete_templates = _completer("/v2/templates", lambda each: each["names"])
complete_volumes = _completer("/volumes", lambda each: [each["name"]])
complete_teams = _completer("/teams", lambda each: [each["name"]])
complete_nodes = _completer("/nodes", lambda each: [each["nodeID"]])


def complete_origins(incomplete: str) -> list[str]:
    return complete_templates(incomplete) + complete_snapshots(incomplete)


sandbox_argument = partial(typer.Argument, metavar="ID", autocompletion=complete_sandboxes)
snapshot_argument = partial(typer.Argument, metavar="SNAPSHOT", autocompletion=complete_snapshots)
template_argument = partial(typer.Argument, metavar="NAME[:TAG]", autocompletion=complete_templates)
volume_argument = partial(typer.Argument, metavar="VOLUME", autocompletion=complete_volumes)
team_argument = partial(typer.Argument, metavar="NAME", autocompletion=complete_teams)
team_option = partial(typer.Option, metavar="NAME", autocompletion=complete_teams)

ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="TOML settings file.")
]
HomeOption = Annotated[
    Path | None, typer.Option("--home", metavar="DIR", help="The node's own folder.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, as in a pipe.")]
FullReplyOption = Annotated[bool, typer.Option("--json", help="Print JSON, not only the id.")]
QuietOption = Annotated[bool, typer.Option("--quiet", "-q", help="Print only ids, one a line.")]
OnlyNamesOption = Annotated[bool, typer.Option("--quiet", "-q", help="Print only names.")]
SandboxArgument = Annotated[str, sandbox_argument(help="A sandbox.")]
SandboxesArgument = Annotated[list[str] | None, sandbox_argument(help="Sandboxes.")]
VolumeArgument = Annotated[str, volume_argument(help="A name or an id.")]
TimeoutOption = Annotated[
    int | None,
    typer.Option(
        "--timeout",
        "-t",
        metavar="DURATION",
        parser=parse_seconds,
        help="How long to run, like 90s or 2h.",
    ),
]
TemplateNameOption = Annotated[
    str, typer.Option("--name", metavar="NAME[:TAG]", help="What to call the template.")
]
CpusOption = Annotated[int | None, typer.Option(metavar="N", min=1, help="Virtual CPUs.")]
MemoryOption = Annotated[
    int | None,
    typer.Option(metavar="SIZE", parser=parse_mebibytes, help="RAM, like 2GiB or 2048."),
]
DiskOption = Annotated[
    int | None,
    typer.Option(metavar="SIZE", parser=parse_mebibytes, help="Disk, like 8GiB or 8192."),
]
DiskOnlyOption = Annotated[
    bool, typer.Option("--disk-only", help="Keep no memory, so that the next start boots.")
]
EntrypointOption = Annotated[
    bool, typer.Option("--entrypoint", help="Run the image's ENTRYPOINT and CMD.")
]
ReadyOption = Annotated[str | None, typer.Option(help="Succeeds once the command has started.")]
SystemdOption = Annotated[
    bool, typer.Option("--systemd", help="Make the image's systemd its init.")
]
RegistryAuthOption = Annotated[
    bool, typer.Option("--with-registry-auth", help="Lend the node your `docker login`.")
]
NoCacheOption = Annotated[bool, typer.Option("--no-cache", help="Run every step again.")]
FilterOption = Annotated[
    list[str] | None,
    typer.Option("--metadata", "-m", metavar="KEY=VALUE", help="Only with this; may be repeated."),
]
LabelOption = Annotated[
    list[str] | None,
    typer.Option("--metadata", "-m", metavar="KEY=VALUE", help="A label; may be repeated."),
]
EnvOption = Annotated[
    list[str] | None,
    typer.Option("--env", "-e", metavar="NAME=VALUE", help="A variable; may be repeated."),
]
UserOption = Annotated[
    str | None, typer.Option("--user", "-u", metavar="NAME", help="By default the template's.")
]
WorkdirOption = Annotated[
    str | None, typer.Option("--workdir", "-w", metavar="DIR", help="By default the template's.")
]
ListenOption = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="By default 127.0.0.1:8000.")
]
StoreOption = Annotated[
    str | None, typer.Option(metavar="DIR|URL", help="By default `store` in the node's home.")
]
ClusterOption = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Join the nodes on the store; peers reach it here."),
]
