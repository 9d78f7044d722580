"""`aenv drain`."""

from typing import Annotated

import typer

from aenv.cli import completion
from aenv.cli.options import JsonOption
from aenv.cli.output import counted, print_json, printable, waiting, wants_json
from aenv.cli.sandbox.lookup import complete
from aenv.client.api import connect, segment
from aenv.errors import AenvError

NODE_ID_LENGTH = 6


def drain(
    node: Annotated[
        str | None,
        typer.Argument(
            metavar="NODE",
            help="By default the node that is asked.",
            autocompletion=completion.nodes,
        ),
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Have it take sandboxes again.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Move a node's running sandboxes to the others, and have it start no more."""
    with connect(patience=None) as client:
        if node is None or len(node) < NODE_ID_LENGTH:
            ids = [each["nodeID"] for each in client.collect("/nodes", paged=False)]
            node = ids[0] if node is None else complete(node, ids, "node", "aenv nodes")
        with waiting(f"{'Opening' if undo else 'Draining'} node {node}"):
            path = f"/nodes/{segment(node)}/drain"
            reply = client.call("DELETE" if undo else "POST", path)
    report = reply or {"moved": {}, "stayed": {}}
    if wants_json(as_json):
        print_json({"nodeID": node, "drained": not undo, **report})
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
            f"node {node} still runs {counted(len(report['stayed']), 'sandbox', 'sandboxes')}\n"
            "Make room on another node and try again, or stop it, which pauses them."
        )
