"""`aenv logs`."""

import json
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.lookup import find_sandbox
from aenv.cli.output import LEVEL_STYLES, console, printable, wants_json
from aenv.client.api import ApiError, Client, Json, connect
from aenv.errors import NotFound

POLL_INTERVAL = 1.0


def logs(
    sandbox: options.SandboxArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object a line, as in a pipe.")
    ] = False,
) -> None:
    """Show what has happened to a sandbox, even one that has ended."""
    with connect() as client:
        try:
            sandbox_id = find_sandbox(client, sandbox)
        except NotFound as error:
            raise NotFound(f"{error} One that has ended needs its whole id.") from None
        for entry in _follow(client, sandbox_id) if follow else _read(client, sandbox_id):
            if wants_json(as_json):
                print(json.dumps(entry), flush=True)
            else:
                _show(entry)


def _read(client: Client, sandbox_id: str) -> list[Json]:
    return list(client.call("GET", f"/v2/sandboxes/{sandbox_id}/logs")["logs"])


def _follow(client: Client, sandbox_id: str) -> Iterator[Json]:
    # The log is short. A cursor would miss entries from a node whose clock is slow.
    seen: set[str] = set()
    while True:
        has_ended = _has_ended(client, sandbox_id)  # First, so that its last entry is read too.
        entries = {json.dumps(entry): entry for entry in _read(client, sandbox_id)}
        yield from (entry for key, entry in entries.items() if key not in seen)
        if has_ended:
            return
        seen = set(entries)
        time.sleep(POLL_INTERVAL)


def _has_ended(client: Client, sandbox_id: str) -> bool:
    try:
        client.call("GET", f"/sandboxes/{sandbox_id}")
    except ApiError as error:
        if error.status != 404:
            raise
        return True
    return False


def _show(entry: Json) -> None:
    from rich.text import Text

    moment = datetime.fromisoformat(entry["timestamp"]).astimezone()
    fields = "".join(f" {name}={value}" for name, value in entry["fields"].items())
    line = Text.assemble(
        (f"{moment:%Y-%m-%d %H:%M:%S} ", "dim"),
        (printable(entry["message"]), LEVEL_STYLES.get(entry["level"], "")),
        (printable(fields), "dim"),
    )
    console().print(line, soft_wrap=True)
