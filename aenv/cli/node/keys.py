"""`aenv rotate-key`."""

from typing import Annotated

import typer

from aenv.cli.options import parse_seconds
from aenv.client.api import connect
from aenv.client.login import read_saved, save


def rotate_key(
    grace: Annotated[
        int | None,
        typer.Option(
            metavar="DURATION", parser=parse_seconds, help="How long the old key still works."
        ),
    ] = None,
) -> None:
    """Replace the API key on every node: eval "$(aenv rotate-key)"."""
    with connect() as client:
        key = client.call("POST", "/api-key", json={"graceSeconds": grace or 0})["apiKey"]
    print(f"export E2B_API_KEY={key}", flush=True)
    if (saved := read_saved()) and saved.key == client.login.key:
        save(saved._replace(key=key))
