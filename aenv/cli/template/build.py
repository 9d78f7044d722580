"""`aenv build` and `aenv build-interpreter`."""

import re
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.output import LEVEL_STYLES, console, printable, transfer_bar, warn
from aenv.client.api import connect
from aenv.client.builds import Build
from aenv.errors import InvalidRequest

INTERPRETER = "code-interpreter-v1"
INTERPRETER_MEMORY_MIB = 1024

_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")
_STEP_TITLE = re.compile(r"\[(\d+)/(\d+)\] ")
_DOWNLOAD = re.compile(r"(layer \d+/\d+): (\d+\.\d) of (\d+\.\d) MiB")

NoCacheOption = Annotated[bool, typer.Option("--no-cache", help="Run every step again.")]


def build(
    dockerfile: Annotated[Path, typer.Argument(help="The file, or the folder that it is in.")],
    name: options.TemplateNameOption,
    context: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where COPY reads; by default beside it.")
    ] = None,
    build_arg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For ARG; may be repeated.")
    ] = None,
    start_cmd: Annotated[str | None, typer.Option(help="In place of CMD and ENTRYPOINT.")] = None,
    ready_cmd: Annotated[str | None, typer.Option(help="Succeeds once that has started.")] = None,
    cpus: options.CpusOption = None,
    memory: options.MemoryOption = None,
    disk: options.DiskOption = None,
    no_cache: NoCacheOption = False,
) -> None:
    """Build a template from a Dockerfile."""
    dockerfile = dockerfile / "Dockerfile" if dockerfile.is_dir() else dockerfile
    _build(
        dockerfile,
        context or dockerfile.parent,
        name,
        arguments=options.parse_pairs(build_arg, "--build-arg"),
        sizes={"cpuCount": cpus, "memoryMB": memory, "diskSizeMB": disk},
        overrides=options.omit_none(startCmd=start_cmd, readyCmd=ready_cmd, force=no_cache),
    )


def build_interpreter(
    name: options.TemplateNameOption = INTERPRETER,
    package: Annotated[
        list[str] | None, typer.Option(metavar="REQUIREMENT", help="One more; may be repeated.")
    ] = None,
    wheels: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Take packages from here, not an index.")
    ] = None,
    cpus: options.CpusOption = None,
    memory: options.MemoryOption = None,
    no_cache: NoCacheOption = False,
) -> None:
    """Build the template that e2b_code_interpreter's run_code needs."""
    from aenv.cli.template.interpreter import READY_COMMAND, stage_interpreter

    with connect() as client:
        client.call("GET", "/templates/aliases/base")  # Fail before the downloads, not after.
    with tempfile.TemporaryDirectory(prefix="aenv-interpreter-") as folder:
        dockerfile = stage_interpreter(Path(folder), package or [], wheels)
        sizes = {"cpuCount": cpus, "memoryMB": memory or INTERPRETER_MEMORY_MIB}
        overrides = {"readyCmd": READY_COMMAND, "force": no_cache}
        _build(dockerfile, Path(folder), name, arguments={}, sizes=sizes, overrides=overrides)


def _build(
    path: Path,
    folder: Path,
    name: str,
    *,
    arguments: Mapping[str, str],
    sizes: Mapping[str, int | None],
    overrides: Mapping[str, object],
) -> None:
    from aenv.client.dockerfile.context import Context
    from aenv.client.dockerfile.parser import decode, parse_dockerfile

    try:
        dockerfile = parse_dockerfile(decode(path.read_bytes()), arguments)
        context = Context(folder, path)
        selections = [context.select(step) if step.sources else None for step in dockerfile.steps]
        digests = [selection.digest() if selection else None for selection in selections]
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}") from None
    except OSError as error:
        raise InvalidRequest(f"cannot read {error.filename}: {error.strerror}") from None
    for warning in dockerfile.warnings:
        warn(warning)

    with connect() as client:
        created = Build(client, name, **sizes)
        steps = []
        for step, selection, digest in zip(dockerfile.steps, selections, digests, strict=True):
            args = step.args
            if selection and digest:
                progress = partial(transfer_bar, f"Files for line {step.line}")
                created.upload(digest, selection.write, progress)
                args = [selection.source, *args]
            steps.append({"type": step.kind, "args": args, "filesHash": digest, "line": step.line})
        recipe = {"fromImage": dockerfile.image, "dockerfileEscape": dockerfile.escape}
        commands = {"startCmd": dockerfile.start_command, **overrides}
        run_build(created, {**recipe, "steps": steps, **commands})


def run_build(build: Build, recipe: Mapping[str, object]) -> None:
    """Start a build, show its log and progress until it ends, and print the template's name."""
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    build.start(recipe)
    screen = console(stderr=True)
    description = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), description, BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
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
