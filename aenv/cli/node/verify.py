"""`aenv verify`. It reads the store itself, since damage may keep every node from starting."""

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from aenv.cli.options import ConfigOption, HomeOption, JsonOption, StoreOption
from aenv.cli.output import plural, print_error, print_json, printable, wants_json
from aenv.client.api import Json
from aenv.config import load_config
from aenv.errors import AenvError, HostError

if TYPE_CHECKING:
    from aenv.storage.verify_store import Report

FOUND_PROBLEMS, COULD_NOT_CHECK = 1, 2
MAX_DEPENDENTS = 20


def verify(
    store: StoreOption = None,
    home: HomeOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every object in a store, and name what is damaged and what depends on it.

    Exits with 1 if it finds a problem, and with 2 if it cannot read the store.
    """
    try:
        report = _check(load_config(config, home=home, store=store).store_location)
    except AenvError as error:
        print_error(error)
        raise typer.Exit(COULD_NOT_CHECK) from None
    if wants_json(as_json):
        print_json(_as_json(report))
    else:
        print(format_report(report))
    raise typer.Exit(FOUND_PROBLEMS if report.problems else 0)


def _check(location: str) -> "Report":
    import trio

    from aenv.storage import verify_store
    from aenv.storage.records import KINDS
    from aenv.storage.stores.locations import open_store

    # A mistyped location must neither be made into a store, nor pass for a healthy one.
    no_store = HostError(f"{location} holds no store; name one with --store, --home or --config")
    try:
        if "://" not in location and KINDS.keys().isdisjoint(
            path.name for path in Path(location).iterdir()
        ):
            raise no_store
    except OSError as error:
        raise HostError(f"cannot read the store {location}: {error.strerror}") from None
    report = trio.run(verify_store.verify, open_store(location))
    if not report.objects:
        raise no_store
    return report


def _as_json(report: "Report") -> Json:
    problems = [
        {**vars(problem), "dependents": [each._asdict() for each in problem.dependents]}
        for problem in report.problems
    ]
    return {"objects": report.objects, "bytes": report.size, "problems": problems}


def format_report(report: "Report") -> str:
    lines = []
    for problem in report.problems:
        lines.append(problem.message)
        lines += [f"  affects {kind} {name}" for kind, name in problem.dependents[:MAX_DEPENDENTS]]
        if (more := len(problem.dependents) - MAX_DEPENDENTS) > 0:
            lines.append(f"  and {more:,} more, which --json lists")
    verdict = plural(len(report.problems), "problem") if report.problems else "no problems"
    lines.append(f"{verdict} in {sum(report.objects.values()):,} objects")
    return "\n".join(map(printable, lines))
