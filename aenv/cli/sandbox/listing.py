"""`aenv ls` and `aenv nodes`."""

from enum import StrEnum
from operator import itemgetter
from typing import Annotated

import typer

from aenv.cli import completion, options
from aenv.cli.output import (
    STATE_STYLES,
    Column,
    age,
    mebibytes,
    seconds_until,
    show_list,
    size,
    span,
    warn_if_incomplete,
)
from aenv.client.api import Json, connect


class State(StrEnum):
    running = "running"
    paused = "paused"


def template_of(sandbox: Json) -> str:
    return str(sandbox.get("alias") or sandbox["templateID"])


def metadata_of(sandbox: Json) -> str:
    return " ".join(f"{key}={value}" for key, value in sandbox["metadata"].items())


def time_left(sandbox: Json) -> str:
    """Until its deadline, or while it is paused until it is deleted."""
    end = sandbox["endAt" if sandbox["state"] == "running" else "expiresAt"]
    return span(seconds_until(end)) if end else "-"


def _free_memory(node: Json) -> str:
    return f"{mebibytes(node['availableMemoryMB'])} of {mebibytes(node['memoryMB'])}"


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
NODE_COLUMNS = (
    Column("NODE", itemgetter("nodeID")),
    Column(
        "STATE",
        lambda each: "drained" if each["drained"] else "ready",
        {"ready": "green", "drained": "yellow"},
    ),
    Column("RUNNING", itemgetter("sandboxCount"), is_number=True),
    Column("CPUS", lambda each: f"{each['allocatedCPU']} on {each['cpuCount']}", is_number=True),
    Column("GIVEN", lambda each: mebibytes(each["allocatedMemoryMB"]), is_number=True, rank=1),
    Column("FREE", _free_memory, is_number=True),
    Column("CACHE", lambda each: size(each["cacheBytes"]), is_number=True, rank=2),
    Column("AENV", itemgetter("version"), rank=3),
    Column("VMM", lambda each: f"{each['vmm']} {each['vmmVersion']}"),
)


def ls(
    state: Annotated[State | None, typer.Option("--state", "-s", help="Only in this.")] = None,
    template: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only of this.", autocompletion=completion.origins),
    ] = None,
    metadata: options.FilterOption = None,
    quiet: options.QuietOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """List sandboxes, newest first."""
    wanted = options.metadata_filter(metadata)
    with connect() as client:
        found = client.collect("/v2/sandboxes", state=state, template=template, metadata=wanted)
    if quiet:
        for each in found:
            print(each["sandboxID"])
    else:
        is_filtered = state or template or wanted
        if_none = "No sandbox matches." if is_filtered else "No sandboxes. `aenv start` makes one."
        show_list(found, SANDBOX_COLUMNS, as_json=as_json, if_none=if_none)
    warn_if_incomplete(client)


def nodes(as_json: options.JsonOption = False) -> None:
    """List the nodes and their load."""
    with connect() as client:
        found = client.collect("/nodes", paged=False)
    show_list(found, NODE_COLUMNS, as_json=as_json, if_none="No node answers.")
    warn_if_incomplete(client)
