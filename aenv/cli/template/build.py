"""`aenv build`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.output import LEVEL_STYLES, console, printable, transfer_bar, warn
from aenv.cli.sandbox.signals import exit_on_signal
from aenv.client.api import connect
from aenv.client.builds import Build
from aenv.errors import InvalidRequest

MAX_SECRET_SIZE = 500 << 10  # As in Docker.

_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")
_STEP_TITLE = re.compile(r"\[(\d+)/(\d+)\] ")
_DOWNLOAD = re.compile(r"(layer \d+/\d+): (\d+\.\d) of (\d+\.\d) MiB")


@dataclass(frozen=True)
class BuildOptions:
    sizes: Mapping[str, int | None]  # Fields of `POST /v3/templates`.
    overrides: Mapping[str, object]  # Fields of the request that starts the build.
    arguments: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None
    secrets: Mapping[str, bytes] = field(default_factory=dict)
    with_logins: bool = False


def build(
    dockerfile: Annotated[Path, typer.Argument(help="The file, or the folder that it is in.")],
    name: options.TemplateNameOption,
    context: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where COPY reads; by default beside it.")
    ] = None,
    build_arg: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="For ARG; may be repeated.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="STAGE", help="By default the last.")
    ] = None,
    secret: Annotated[
        list[str] | None,
        typer.Option(metavar="id=ID[,src=FILE|,env=NAME]", help="For RUN; may be repeated."),
    ] = None,
    start_cmd: Annotated[str | None, typer.Option(help="In place of CMD and ENTRYPOINT.")] = None,
    ready_cmd: options.ReadyOption = None,
    entrypoint: options.EntrypointOption = False,
    systemd: options.SystemdOption = False,
    disk_only: Annotated[
        bool, typer.Option("--disk-only", help="Keep the image as built: no boot, no additions.")
    ] = False,
    cpus: options.CpusOption = None,
    memory: options.MemoryOption = None,
    disk: options.DiskOption = None,
    no_cache: options.NoCacheOption = False,
    with_registry_auth: options.RegistryAuthOption = False,
) -> None:
    """Build a template from a Dockerfile."""
    dockerfile = dockerfile / "Dockerfile" if dockerfile.is_dir() else dockerfile
    switches = options.only_true(runEntrypoint=entrypoint, systemd=systemd, diskOnly=disk_only)
    wanted = BuildOptions(
        sizes={"cpuCount": cpus, "memoryMB": memory, "diskSizeMB": disk},
        overrides=options.omit_none(
            startCmd=start_cmd, readyCmd=ready_cmd, force=no_cache, **switches
        ),
        arguments=_arguments(build_arg or []),
        target=target,
        secrets=dict(map(_read_secret, secret or ())),
        with_logins=with_registry_auth,
    )
    build_dockerfile(dockerfile, context or dockerfile.parent, name, wanted)


def build_dockerfile(path: Path, folder: Path, name: str, wanted: BuildOptions) -> None:
    from aenv.client.dockerfile.planner import Options
    from aenv.client.dockerfile.request import BaseFinder, plan_dockerfile, recipe_of

    with connect() as client:
        bases = BaseFinder(client, with_logins=wanted.with_logins)
        options = Options(wanted.arguments, wanted.target, wanted.secrets.keys())
        planned = plan_dockerfile(path, folder, bases, options)
        for warning in planned.warnings:
            warn(warning)
        created = Build(client, name, **wanted.sizes)
        for digest, (files, line) in planned.uploads.items():
            created.upload(digest, files.write, partial(transfer_bar, f"Files for line {line}"))
        recipe = recipe_of(planned, bases, wanted.secrets)
        if planned.sets_command and not wanted.overrides.keys() & {"startCmd", "diskOnly"}:
            recipe["runEntrypoint"] = True
        run_build(created, recipe | dict(wanted.overrides))


def _arguments(texts: list[str]) -> dict[str, str]:
    """As in Docker, a name alone takes its value from the environment, if it has one there."""
    known = (text for text in texts if "=" in text or text in os.environ)
    pairs = [text if "=" in text else f"{text}={os.environ[text]}" for text in known]
    return options.parse_pairs(pairs, "--build-arg")


def _read_secret(text: str) -> tuple[str, bytes]:
    fields = options.parse_pairs(text.split(","), "--secret")
    if unknown := fields.keys() - {"id", "type", "src", "source", "env"}:
        raise typer.BadParameter(f"it has no option {min(unknown)}", param_hint="--secret")
    if not (name := fields.get("id")):
        raise typer.BadParameter("it needs id=ID", param_hint="--secret")
    source, kind = fields.get("src") or fields.get("source"), fields.get("type")
    if "env" in fields or kind == "env" or (not source and not kind and name in os.environ):
        if (variable := fields.get("env") or source or name) not in os.environ:
            raise InvalidRequest(
                f"the secret {name} needs the variable {variable}, which is not set"
            )
        value = os.fsencode(os.environ[variable])
    else:
        try:
            with Path(source or name).expanduser().open("rb") as file:
                value = file.read(MAX_SECRET_SIZE + 1)
        except OSError as error:
            raise InvalidRequest(f"cannot read {error.filename}: {error.strerror}") from None
    if len(value) > MAX_SECRET_SIZE:
        raise InvalidRequest(f"the secret {name} is over its limit of {MAX_SECRET_SIZE} bytes")
    return name, value


def run_build(build: Build, recipe: Mapping[str, object]) -> None:
    """Start a build, show its log and progress until it ends, and print the template's name."""
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    screen = console(stderr=True)
    description = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), description, BarColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal)
    with exit_on_signal(), build.cancelled_on_error(), bar:
        build.start(recipe)
        steps, download = bar.add_task(build.name, total=None), bar.add_task("", visible=False)
        for entry in build.follow():
            if screen.is_terminal and (read := _DOWNLOAD.fullmatch(entry["message"])):
                done, total = float(read[2]), float(read[3])
                bar.update(download, completed=done, total=total, description=read[0], visible=True)
                continue
            bar.update(download, visible=False)
            if entry["level"] != "error":  # The build's error repeats it.
                line = printable(_COLOURS.sub("", entry["message"]).expandtabs())
                screen.print(line, style=LEVEL_STYLES.get(entry["level"]), soft_wrap=True)
            if (title := _STEP_TITLE.match(entry["message"])) and title[1] == entry.get("step"):
                bar.update(steps, completed=int(title[1]), total=int(title[2]) + 1)
    print(build.name)
