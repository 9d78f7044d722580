"""`aenv top`."""

import time
from collections.abc import Callable
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated

import typer

from aenv.cli import options, output
from aenv.cli.node.commands import NODE_COLUMNS
from aenv.cli.output import Column, console, printable, size, table
from aenv.cli.sandbox.listing import metadata_of, template_of, time_left
from aenv.cli.sandbox.signals import exit_on_signal
from aenv.cli.sandbox.terminal import single_keys
from aenv.client.api import CONNECT_TIMEOUT, Client, Json, connect
from aenv.errors import AenvError

if TYPE_CHECKING:
    from rich.console import RenderableType

MAX_IDS_PER_REQUEST = 1000  # They go in the URL.
REDRAW_INTERVAL = 0.25
_SORT_KEYS = {"c": "cpuUsedPct", "m": "memUsed", "d": "diskUsed"}
_KEYS = "q quits; c, m and d sort by CPU, memory and disk"


def _measured(show: Callable[[Json], str]) -> Callable[[Json], str]:
    return lambda sandbox: show(sandbox["metrics"]) if sandbox["metrics"] else "-"


def _host_memory(field: str) -> Callable[[Json], str]:
    return _measured(lambda now: size(now[field]) if field in now else "-")


_COLUMNS = (
    Column("ID", itemgetter("sandboxID")),
    Column("TEMPLATE", template_of, rank=1),
    Column("CPU", _measured(lambda now: f"{now['cpuUsedPct']:.0f}%"), is_number=True),
    Column("MEMORY", _measured(lambda now: size(now["memUsed"])), is_number=True),
    Column("OF", _measured(lambda now: size(now["memTotal"])), is_number=True, rank=3),
    Column("PRIVATE", _host_memory("memPrivate"), is_number=True, rank=5),
    Column("ASLEEP", _host_memory("memAsleep"), is_number=True, rank=5),
    Column("DISK", _measured(lambda now: size(now["diskUsed"])), is_number=True, rank=2),
    Column("LEFT", time_left, is_number=True),
    Column("NODE", itemgetter("nodeID"), rank=4),
    Column("METADATA", metadata_of),
)


def top(
    metadata: options.FilterOption = None,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, max=3600, help="Between two looks.")
    ] = 2,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one look as JSON, as in a pipe.")
    ] = False,
) -> None:
    """Watch the load of the nodes and of running sandboxes."""
    wanted = options.metadata_filter(metadata)
    with connect(timeout=CONNECT_TIMEOUT) as client:
        load = _read_load(client, wanted)
        if output.wants_json(as_json):
            output.print_json(load)
            output.warn_if_incomplete(client)
        else:
            with exit_on_signal():
                _watch(client, wanted, load, interval)


def _read_load(client: Client, metadata: str | None) -> Json:
    client.forget_unreachable_nodes()
    nodes = client.list_nodes() or []
    running = client.list_all("/v2/sandboxes", state="running", metadata=metadata)
    samples: Json = {}
    for first in range(0, len(running), MAX_IDS_PER_REQUEST):
        ids = ",".join(each["sandboxID"] for each in running[first : first + MAX_IDS_PER_REQUEST])
        reply = client.call("GET", "/sandboxes/metrics", params={"sandbox_ids": ids})
        samples |= reply["sandboxes"]
    measured = [{**each, "metrics": samples.get(each["sandboxID"])} for each in running]
    return {"nodes": nodes, "sandboxes": measured}


def _watch(client: Client, metadata: str | None, load: Json, interval: float) -> None:
    from rich.live import Live

    screen, sort_by, error_line = console(), _SORT_KEYS["c"], ""
    due, drawn = time.monotonic() + interval, None
    with single_keys() as next_key, Live(console=screen, screen=True, auto_refresh=False) as live:
        while True:
            if (state := (due, sort_by, screen.size)) != drawn:
                live.update(_draw(load, sort_by, error_line, *screen.size), refresh=True)
                drawn = state
            key = next_key(REDRAW_INTERVAL)
            if key == "q":
                return
            sort_by = _SORT_KEYS.get(key or "", sort_by)
            if time.monotonic() >= due:
                try:
                    load = _read_load(client, metadata)
                    unreachable = client.unreachable_nodes
                    error_line = unreachable and f"no answer from {unreachable}"
                except AenvError as error:  # A node that restarts is worth waiting for.
                    error_line = f"not current: {str(error).splitlines()[0]}"
                due = time.monotonic() + interval


def _draw(load: Json, sort_by: str, error_line: str, width: int, height: int) -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    nodes = load["nodes"][: max(1, height // 3)]
    room = max(1, height - len(nodes) - 4)
    busiest = sorted(load["sandboxes"], key=lambda each: -(each["metrics"] or {}).get(sort_by, 0))
    summary = f"{len(busiest):,} running; {_KEYS}"
    heading = Text(printable(error_line), "red") if error_line else Text(summary, "dim")
    heading.truncate(width, overflow="ellipsis")
    of_nodes = (table(NODE_COLUMNS, nodes, width), "") if nodes else ()
    return Group(heading, *of_nodes, table(_COLUMNS, busiest[:room], width))
