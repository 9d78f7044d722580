"""`aenv nodes`, `aenv drain` and `aenv gc`."""

from operator import itemgetter
from typing import Annotated

import typer

from aenv.cli import options, output
from aenv.cli.lookup import expand_prefix
from aenv.cli.output import Column, mebibytes, plural, printable, size
from aenv.client.api import Json, connect, segment
from aenv.errors import AenvError

NODE_ID_LENGTH = 6
_STATE_STYLES = {"ready": "green", "drained": "yellow"}


def _free_memory(node: Json) -> str:
    return f"{mebibytes(node['availableMemoryMB'])} of {mebibytes(node['memoryMB'])}"


NODE_COLUMNS = (
    Column("NODE", itemgetter("nodeID")),
    Column("STATE", lambda each: "drained" if each["drained"] else "ready", _STATE_STYLES),
    Column("RUNNING", itemgetter("sandboxCount"), is_number=True),
    Column("CPUS", lambda each: f"{each['allocatedCPU']} on {each['cpuCount']}", is_number=True),
    Column("GIVEN", lambda each: mebibytes(each["allocatedMemoryMB"]), is_number=True, rank=1),
    Column("FREE", _free_memory, is_number=True),
    Column("CACHE", lambda each: size(each["cacheBytes"]), is_number=True, rank=2),
    Column("AENV", itemgetter("version"), rank=3),
    Column("VMM", lambda each: f"{each['vmm']} {each['vmmVersion']}"),
)


def nodes(as_json: options.JsonOption = False) -> None:
    """List the nodes and their load."""
    with connect() as client:
        found = client.list_all("/nodes", paged=False)
    output.show_list(found, NODE_COLUMNS, as_json=as_json, if_none="No node answers.")
    output.warn_if_incomplete(client)


def drain(
    node: Annotated[
        str | None,
        typer.Argument(
            metavar="NODE",
            help="By default the node that is asked.",
            autocompletion=options.complete_nodes,
        ),
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Have it take sandboxes again.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Move a node's running sandboxes to the others, and have it start no more."""
    with connect(timeout=None) as client:
        if node is None or len(node) < NODE_ID_LENGTH:
            ids = [each["nodeID"] for each in client.list_all("/nodes", paged=False)]
            node = ids[0] if node is None else expand_prefix(node, ids, "node", "aenv nodes")
        with output.spinner(f"{'Opening' if undo else 'Draining'} node {node}"):
            path = f"/nodes/{segment(node)}/drain"
            reply = client.call("DELETE" if undo else "POST", path)
    report = reply or {"moved": {}, "stayed": {}}
    if output.wants_json(as_json):
        output.print_json({"nodeID": node, "drained": not undo, **report})
    elif undo:
        print(f"Node {node} takes sandboxes again.")
    else:
        for sandbox_id, target in report["moved"].items():
            print(f"{sandbox_id} moved to node {target}")
        for sandbox_id, reason in report["stayed"].items():
            print(f"{sandbox_id} stayed: {printable(reason)}")
        if not report["stayed"]:
            print(f"Node {node} is drained, and can be stopped.")
    if report["stayed"]:
        raise AenvError(
            f"node {node} still runs {plural(len(report['stayed']), 'sandbox', 'sandboxes')}\n"
            "Make room on another node and try again, or stop it, which pauses them."
        )


def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and delete nothing.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Delete from the store what nothing refers to."""
    # No timeout, since a large store may take very long.
    with connect(timeout=None) as client, output.spinner("Looking for garbage"):
        report = client.call("POST", "/gc", json={"dryRun": dry_run})
    if output.wants_json(as_json):
        return output.print_json(report)
    for folder, amount in report["folders"].items():
        if amount["objects"]:
            print(f"{folder + ':':<12}{_describe(amount)}")
    return print(f"{'would delete' if dry_run else 'deleted'} {_describe(report)}")


def _describe(amount: dict[str, int]) -> str:
    return f"{plural(amount['objects'], 'object')}, {size(amount['bytes'])}"
