"""`aenv ls`, and the cells that other views of sandboxes share."""

from enum import StrEnum
from operator import itemgetter
from typing import Annotated

import typer

from aenv.cli import options, output
from aenv.cli.output import STATE_STYLES, Column, age, duration, mebibytes, seconds_until
from aenv.client.api import Json, connect


class State(StrEnum):
    running = "running"
    paused = "paused"


def template_of(sandbox: Json) -> str:
    return str(sandbox.get("alias") or sandbox["templateID"])


def metadata_of(sandbox: Json) -> str:
    return " ".join(f"{key}={value}" for key, value in sandbox["metadata"].items())


def time_left(sandbox: Json) -> str:
    """The time until its deadline or, while it is paused, until it is deleted."""
    end = sandbox["endAt" if sandbox["state"] == "running" else "expiresAt"]
    return duration(seconds_until(end)) if end else "-"


SANDBOX_COLUMNS = (
    Column("ID", itemgetter("sandboxID")),
    Column("STATE", itemgetter("state"), STATE_STYLES),
    Column("TEMPLATE", template_of, rank=1),
    Column("CPUS", itemgetter("cpuCount"), is_number=True, rank=4),
    Column("MEMORY", lambda each: mebibytes(each["memoryMB"]), is_number=True, rank=3),
    Column("AGE", lambda each: age(each["startedAt"]), is_number=True, rank=2),
    Column("LEFT", time_left, is_number=True),
    Column("NODE", itemgetter("nodeID"), rank=5),
    Column("METADATA", metadata_of),
)


def ls(
    state: Annotated[State | None, typer.Option("--state", "-s", help="Only in this.")] = None,
    template: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only of this.", autocompletion=options.complete_origins),
    ] = None,
    metadata: options.FilterOption = None,
    quiet: options.QuietOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """List sandboxes, newest first."""
    wanted = options.metadata_filter(metadata)
    with connect() as client:
        found = client.list_all("/v2/sandboxes", state=state, template=template, metadata=wanted)
    if quiet:
        for each in found:
            print(each["sandboxID"])
    else:
        is_filtered = state or template or wanted
        if_none = "No sandbox matches." if is_filtered else "No sandboxes. `aenv start` makes one."
        output.show_list(found, SANDBOX_COLUMNS, as_json=as_json, if_none=if_none)
    output.warn_if_incomplete(client)
