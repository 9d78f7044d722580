"""`aenv key`."""

from operator import itemgetter
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.lookup import expand_prefix, for_each
from aenv.cli.output import Column, age, duration, print_json, seconds_until, show_list
from aenv.client.api import Json, connect, segment
from aenv.errors import InvalidRequest

app = typer.Typer(help="Create, list and revoke the keys of teams.", no_args_is_help=True)


def _expiry(key: Json) -> str:
    if key["expiresAt"] is None:
        return "never"
    left = seconds_until(key["expiresAt"])
    return f"in {duration(left)}" if left > 0 else "expired"


_COLUMNS = (
    Column("ID", itemgetter("keyID")),
    Column("TEAM", itemgetter("team")),
    Column("ACCESS", lambda each: "read-only" if each["readOnly"] else "full"),
    Column("AGE", lambda each: age(each["createdAt"]), is_number=True, rank=1),
    Column("EXPIRES", _expiry, {"expired": "red"}),
    Column("NAME", itemgetter("name")),
)


@app.command()
def create(
    team: Annotated[str, options.team_option(help="Whose it is.")],
    name: Annotated[str, typer.Option(metavar="TEXT", help="Who or what will have it.")] = "",
    read_only: Annotated[
        bool, typer.Option("--read-only", help="It can list and describe, and no more.")
    ] = False,
    expires: Annotated[
        int | None,
        typer.Option(metavar="DURATION", parser=options.parse_seconds, help="After, like 30d."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not only the key.")] = False,
) -> None:
    """Make a key and print it. Nothing can show it again."""
    body = {"team": team, "name": name, "readOnly": read_only, "expiresInSeconds": expires}
    with connect() as client:
        key = client.call("POST", "/api-keys", json=body)
    if as_json:
        print_json(key)
    else:
        print(key["apiKey"])


@app.command("ls", hidden=True)
@app.command("list")
def list_keys(
    team: Annotated[str | None, options.team_option(help="Only this team's.")] = None,
    as_json: options.JsonOption = False,
) -> None:
    """List keys, oldest first."""
    with connect() as client:
        found = client.list_all("/api-keys", paged=False, team=team)
    show_list(found, _COLUMNS, as_json=as_json, if_none="No keys. `aenv key create` makes one.")


@app.command()
def revoke(
    ids: Annotated[
        list[str], typer.Argument(metavar="ID", help="From `aenv key list`; or the key itself.")
    ],
) -> None:
    """Revoke keys on every node."""
    from aenv.key_ids import id_of_key

    with connect() as client:
        known = [each["keyID"] for each in client.list_all("/api-keys", paged=False)]

        def revoke_one(text: str) -> None:
            if text.startswith("e2b_") and (text := id_of_key(text)) not in known:
                raise InvalidRequest("that is no team's key; `aenv rotate-key` replaces the node's")
            key_id = expand_prefix(text, known, "key", "aenv key list")
            client.call("DELETE", f"/api-keys/{segment(key_id)}")
            print(key_id)

        for_each(ids, revoke_one)
