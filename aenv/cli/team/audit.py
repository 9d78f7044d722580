"""`aenv audit`."""

from operator import itemgetter
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.output import Column, show_list, warn_if_incomplete
from aenv.client.api import MAX_LISTED, connect

_COLUMNS = (
    Column("TIME", lambda each: each["time"][:19] + "Z"),
    Column("TEAM", itemgetter("team")),
    Column("KEY", itemgetter("keyID"), rank=1),
    Column("STATUS", lambda each: each["status"] or "-", is_number=True),
    Column("ACTION", itemgetter("action")),
    Column("OBJECTS", lambda each: " ".join(each["objects"])),
)


def audit(
    team: Annotated[str | None, options.team_option(help="Only this team's.")] = None,
    limit: Annotated[
        int, typer.Option("--limit", "-n", metavar="N", min=1, max=MAX_LISTED, help="How many.")
    ] = 100,
    as_json: options.JsonOption = False,
) -> None:
    """Show who did what to which object, newest first."""
    with connect() as client:
        found = client.list_all("/audit", most=limit, team=team)
    show_list(found, _COLUMNS, as_json=as_json, if_none="Nothing was done yet.")
    warn_if_incomplete(client)
