"""`aenv gc`."""

from typing import Annotated

import typer

from aenv.cli.options import JsonOption
from aenv.cli.output import counted, print_json, size, waiting, wants_json
from aenv.client.api import connect


def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and delete nothing.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete from the store what nothing refers to."""
    # A large store takes as long as it takes.
    with connect(patience=None) as client, waiting("Looking for garbage"):
        report = client.call("POST", "/gc", json={"dryRun": dry_run})
    if wants_json(as_json):
        return print_json(report)
    for folder, amount in report["folders"].items():
        if amount["objects"]:
            print(f"{folder + ':':<12}{_describe(amount)}")
    return print(f"{'would delete' if dry_run else 'deleted'} {_describe(report)}")


def _describe(amount: dict[str, int]) -> str:
    return f"{counted(amount['objects'], 'object')}, {size(amount['bytes'])}"
