"""`aenv build` and `aenv build-interpreter`."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from aenv.cli.options import CpusOption, DiskOption, MemoryOption, TemplateNameOption, given, pairs
from aenv.cli.output import say
from aenv.client.api import connect
from aenv.errors import InvalidRequest

INTERPRETER = "code-interpreter-v1"
INTERPRETER_MEMORY_MIB = 1024

NoCacheOption = Annotated[bool, typer.Option("--no-cache", help="Run every step again.")]


def build(
    dockerfile: Annotated[Path, typer.Argument(help="The file, or the folder that it is in.")],
    name: TemplateNameOption,
    context: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where COPY reads; by default beside it.")
    ] = None,
    build_arg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For ARG; may be repeated.")
    ] = None,
    start_cmd: Annotated[str | None, typer.Option(help="In place of CMD and ENTRYPOINT.")] = None,
    ready_cmd: Annotated[str | None, typer.Option(help="Succeeds once that has started.")] = None,
    cpus: CpusOption = None,
    memory: MemoryOption = None,
    disk: DiskOption = None,
    no_cache: NoCacheOption = False,
) -> None:
    """Build a template from a Dockerfile."""
    dockerfile = dockerfile / "Dockerfile" if dockerfile.is_dir() else dockerfile
    _build(
        dockerfile,
        context or dockerfile.parent,
        name,
        arguments=pairs(build_arg, "--build-arg"),
        sizes={"cpuCount": cpus, "memoryMB": memory, "diskSizeMB": disk},
        options=given(startCmd=start_cmd, readyCmd=ready_cmd, force=no_cache),
    )


def build_interpreter(
    name: TemplateNameOption = INTERPRETER,
    package: Annotated[
        list[str] | None, typer.Option(metavar="REQUIREMENT", help="One more; may be repeated.")
    ] = None,
    wheels: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Take packages from here, not an index.")
    ] = None,
    cpus: CpusOption = None,
    memory: MemoryOption = None,
    no_cache: NoCacheOption = False,
) -> None:
    """Build the template that e2b_code_interpreter's run_code needs."""
    from aenv.cli.template.interpreter import READY_COMMAND, stage_interpreter

    with connect() as client:
        client.call("GET", "/templates/aliases/base")  # Fail before the downloads, not after.
    with tempfile.TemporaryDirectory(prefix="aenv-interpreter-") as folder:
        dockerfile = stage_interpreter(Path(folder), package or [], wheels)
        sizes = {"cpuCount": cpus, "memoryMB": memory or INTERPRETER_MEMORY_MIB}
        options = {"readyCmd": READY_COMMAND, "force": no_cache}
        _build(dockerfile, Path(folder), name, arguments={}, sizes=sizes, options=options)


def _build(
    path: Path,
    folder: Path,
    name: str,
    *,
    arguments: Mapping[str, str],
    sizes: Mapping[str, int | None],
    options: Mapping[str, object],
) -> None:
    from aenv.client.builds import follow_build, request_build, start_build, upload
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
        say(f"Warning: {warning}")

    with connect() as client:
        requested = request_build(client, name, **sizes)
        steps = []
        for step, selection, digest in zip(dockerfile.steps, selections, digests, strict=True):
            args = step.args
            if selection and digest:
                upload(client, requested, digest, selection.write, f"Files for line {step.line}")
                args = [selection.source, *args]
            steps.append({"type": step.kind, "args": args, "filesHash": digest, "line": step.line})
        recipe = {"fromImage": dockerfile.image, "dockerfileEscape": dockerfile.escape}
        commands = {"startCmd": dockerfile.start_command, **options}
        start_build(client, requested, {**recipe, "steps": steps, **commands})
        follow_build(client, requested)
    print(name)
