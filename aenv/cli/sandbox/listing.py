"""`aenv ls`, and the cells that other views of sandboxes share."""

import math
from enum import StrEnum
from operator import itemgetter
from typing import Annotated

import typer

from aenv.cli import options, output
from aenv.cli.output import STATE_STYLES, Column, age, duration, mebibytes, quoted, seconds_until
from aenv.client.api import Json, connect

MAX_LABEL_WIDTH, MAX_MOUNTS_WIDTH = 32, 48


class State(StrEnum):
    running = "running"
    paused = "paused"
    ended = "ended"


def template_of(sandbox: Json) -> str:
    return str(sandbox.get("alias") or sandbox["templateID"])


def metadata_of(sandbox: Json) -> str:
    """Quote what could pass for another label."""
    pairs = sandbox["metadata"].items()
    return " ".join(f"{quoted(key, also='=')}={quoted(value)}" for key, value in pairs)


def mounts_of(sandbox: Json) -> str:
    mounts = sandbox.get("volumeMounts") or ()
    return " ".join(quoted(f"{each['name']}:{each['path']}:{each['mode']}") for each in mounts)


def time_left(sandbox: Json) -> str:
    """The time until its deadline or, while it is paused, until it is deleted."""
    if sandbox["state"] == "ended":
        return "-"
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
    with_ended: Annotated[
        bool, typer.Option("--all", "-a", help="Also those that ended in the last hour.")
    ] = False,
    label: Annotated[
        list[str] | None,
        typer.Option("--label", "-L", metavar="KEY", help="Give it a column; may be repeated."),
    ] = None,
    sort: Annotated[
        str | None, typer.Option(metavar="KEY", help="Sort by this label, lowest first.")
    ] = None,
    reverse: Annotated[bool, typer.Option("--reverse", "-r", help="Reverse the order.")] = False,
    quiet: options.QuietOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """List sandboxes, newest first."""
    wanted = options.metadata_filter(metadata)
    states = state.value if state else None
    if with_ended and state is not State.ended:
        states = f"{states or 'running,paused'},ended"
    with connect() as client:
        found = client.list_all("/v2/sandboxes", state=states, template=template, metadata=wanted)
    if sort is not None:
        found = sorted_by_label(found, sort, reverse=reverse)
    elif reverse:
        found.reverse()
    if quiet:
        for each in found:
            print(each["sandboxID"])
    else:
        is_filtered = state or template or wanted
        if_none = "No sandbox matches." if is_filtered else "No sandboxes. `aenv start` makes one."
        keys = list(dict.fromkeys([*(label or ()), *([] if sort is None else [sort])]))
        output.show_list(found, _columns(found, keys), as_json=as_json, if_none=if_none)
    output.warn_if_incomplete(client)


def sorted_by_label(sandboxes: list[Json], key: str, *, reverse: bool) -> list[Json]:
    """Numbers come first, by value, then text, and then those without it, in either order."""
    numbers, texts, missing = [], [], []
    for each in sandboxes:
        if (value := each["metadata"].get(key)) is None:
            missing.append(each)
        elif (number := _as_number(value)) is None:
            texts.append((value, each))
        else:
            numbers.append((number, each))
    numbers.sort(key=itemgetter(0), reverse=reverse)
    texts.sort(key=itemgetter(0), reverse=reverse)
    return [each for _, each in (*numbers, *texts)] + missing


def _as_number(text: str) -> float | None:
    try:
        return None if math.isnan(number := float(text)) else number
    except ValueError:
        return None


def _columns(sandboxes: list[Json], keys: list[str]) -> list[Column]:
    """The usual columns, with one for each of these labels, and more where any needs them."""

    def of_label(key: str) -> Column:
        def cell(sandbox: Json) -> str:
            value = sandbox["metadata"].get(key)
            return "-" if value is None else output.cut(quoted(value), MAX_LABEL_WIDTH)

        return Column(output.cut(output.printable(key.upper()), MAX_LABEL_WIDTH), cell)

    def other_labels(sandbox: Json) -> str:
        others = {key: value for key, value in sandbox["metadata"].items() if key not in keys}
        return metadata_of({"metadata": others})

    identity, state, *details, metadata = SANDBOX_COLUMNS
    reason = Column("REASON", lambda each: each.get("endReason") or "-")
    reasons = [reason] if any(each["state"] == "ended" for each in sandboxes) else []
    if any(map(mounts_of, sandboxes)):
        details.append(
            Column(
                "VOLUMES", lambda each: output.cut(mounts_of(each), MAX_MOUNTS_WIDTH) or "-", rank=2
            )
        )
    labels = map(of_label, keys)
    return [identity, state, *reasons, *labels, *details, metadata._replace(cell=other_labels)]
