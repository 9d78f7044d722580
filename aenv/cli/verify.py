"""`aenv verify`. It reads the store itself, since damage may keep every node from starting."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from aenv.cli.options import ConfigOption, HomeOption
from aenv.config import load_config
from aenv.errors import AenvError, HostError

if TYPE_CHECKING:
    from aenv.storage.verification import Report

FOUND_PROBLEMS, COULD_NOT_CHECK = 1, 2
DEPENDENTS_SHOWN = 20


def verify(
    store: Annotated[
        str | None,
        typer.Option(metavar="DIR|URL", help="By default the store that `aenv serve` would use."),
    ] = None,
    home: HomeOption = None,
    config: ConfigOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="The default in a pipe.")] = False,
) -> None:
    """Check every object in a store, and name what is damaged and what depends on it.

    Exits with 1 if it finds a problem, and with 2 if it cannot read the store.
    """
    try:
        report = _check(load_config(config, home=home, store=store).store_location)
    except AenvError as error:
        print(f"aenv: {error}", file=sys.stderr)
        raise typer.Exit(COULD_NOT_CHECK) from None
    print(_as_json(report) if as_json or not sys.stdout.isatty() else _as_text(report))
    raise typer.Exit(FOUND_PROBLEMS if report.problems else 0)


def _check(location: str) -> "Report":
    import trio

    from aenv.storage import verification
    from aenv.storage.locations import open_store
    from aenv.storage.records import KINDS

    # A mistyped place must neither be made into a store, nor pass for a sound one.
    no_store = HostError(f"{location} holds no store; name one with --store, --home or --config")
    try:
        if "://" not in location and KINDS.keys().isdisjoint(
            path.name for path in Path(location).iterdir()
        ):
            raise no_store
    except OSError as error:
        raise HostError(f"cannot read the store {location}: {error.strerror}") from None
    report = trio.run(verification.verify, open_store(location))
    if not report.objects:
        raise no_store
    return report


def _as_json(report: "Report") -> str:
    problems = [
        {**vars(problem), "dependents": [each._asdict() for each in problem.dependents]}
        for problem in report.problems
    ]
    return json.dumps({"objects": report.objects, "bytes": report.size, "problems": problems})


def _as_text(report: "Report") -> str:
    lines = []
    for problem in report.problems:
        lines.append(problem.message)
        lines += [
            f"  affects {kind} {name}" for kind, name in problem.dependents[:DEPENDENTS_SHOWN]
        ]
        if (more := len(problem.dependents) - DEPENDENTS_SHOWN) > 0:
            lines.append(f"  and {more:,} more, which --json lists")
    count = len(report.problems)
    verdict = f"{count or 'no'} problem{'' if count == 1 else 's'}"
    lines.append(f"{verdict} in {sum(report.objects.values()):,} objects")
    return "\n".join(lines)
