"""`aenv team`."""

from collections.abc import Callable
from operator import itemgetter
from typing import Annotated, Any

import typer

from aenv.cli import options
from aenv.cli.lookup import for_each
from aenv.cli.output import (
    Column,
    mebibytes,
    print_json,
    printable,
    show_list,
    spinner,
    warn_if_incomplete,
)
from aenv.client.api import Json, connect, segment
from aenv.errors import InvalidRequest

NO_LIMIT = "none"

app = typer.Typer(help="Create teams, set their quotas and see their usage.", no_args_is_help=True)


def _limit_option(flag: str, metavar: str, meaning: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{meaning}, or `{NO_LIMIT}`.")


Name = Annotated[str, options.team_argument(help="A team.")]
MaxSandboxes = Annotated[str | None, _limit_option("--max-sandboxes", "N", "Running at once")]
MaxCpus = Annotated[str | None, _limit_option("--max-cpus", "N", "Of its running sandboxes")]
MaxMemory = Annotated[str | None, _limit_option("--max-memory", "SIZE", "Likewise, like 64GiB")]
MaxBuilds = Annotated[str | None, _limit_option("--max-builds", "N", "Builds at once")]
MaxStorage = Annotated[str | None, _limit_option("--max-storage", "SIZE", "Stored by its volumes")]


def _used(field: str, limit: str, show: Callable[[int], str] = str) -> Callable[[Json], str]:
    def cell(team: Json) -> str:
        used = show(team["usage"][field])
        return used if team[limit] is None else f"{used} of {show(team[limit])}"

    return cell


_COLUMNS = (
    Column("TEAM", lambda each: each["name"] + " (being deleted)" * each["isBeingDeleted"]),
    Column("SANDBOXES", _used("sandboxes", "maxSandboxes"), is_number=True),
    Column("CPUS", _used("cpus", "maxCPUs"), is_number=True),
    Column("MEMORY", _used("memoryMB", "maxMemoryMB", mebibytes), is_number=True),
    Column("BUILDS", _used("builds", "maxBuilds"), is_number=True),
    Column("STORAGE", _used("storageMB", "maxStorageMB", mebibytes), is_number=True),
    Column("ID", itemgetter("teamID"), rank=1),
)


@app.command()
def create(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="Lower-case letters, digits, - and _.")
    ],
    max_sandboxes: MaxSandboxes = None,
    max_cpus: MaxCpus = None,
    max_memory: MaxMemory = None,
    max_builds: MaxBuilds = None,
    max_storage: MaxStorage = None,
    as_json: options.FullReplyOption = False,
) -> None:
    """Create a team. `aenv key create` then gives it a key."""
    body = {"name": name, **_limits(max_sandboxes, max_cpus, max_memory, max_builds, max_storage)}
    with connect() as client:
        _show(client.call("POST", "/teams", json=body), as_json)


@app.command()
def update(
    name: Name,
    max_sandboxes: MaxSandboxes = None,
    max_cpus: MaxCpus = None,
    max_memory: MaxMemory = None,
    max_builds: MaxBuilds = None,
    max_storage: MaxStorage = None,
    as_json: options.FullReplyOption = False,
) -> None:
    """Change a team's quota. What runs already goes on."""
    if not (limits := _limits(max_sandboxes, max_cpus, max_memory, max_builds, max_storage)):
        raise InvalidRequest("name a limit to change, like --max-sandboxes 100")
    with connect() as client:
        _show(client.call("PATCH", f"/teams/{segment(name)}", json=limits), as_json)


@app.command("ls", hidden=True)
@app.command("list")
def list_teams(as_json: options.JsonOption = False) -> None:
    """List the teams with their usage and quotas. A team's key lists only its own."""
    with connect() as client:
        found = client.list_all("/teams", paged=False)
    show_list(found, _COLUMNS, as_json=as_json, if_none="No teams.")
    warn_if_incomplete(client)


@app.command("rm", hidden=True)
@app.command()
def delete(
    names: Annotated[list[str], options.team_argument(help="Teams.")],
    force: Annotated[
        bool, typer.Option("--force", help="With their sandboxes, templates, volumes and secrets.")
    ] = False,
) -> None:
    """Delete teams and their keys."""
    with connect() as client:

        def delete_one(name: str) -> None:
            with spinner(f"Deleting team {name}"):
                client.call("DELETE", f"/teams/{segment(name)}", params={"force": force})
            print(printable(name))

        for_each(names, delete_one)


def _limits(
    sandboxes: str | None,
    cpus: str | None,
    memory: str | None,
    builds: str | None,
    storage: str | None,
) -> dict[str, int | None]:
    given = {
        "maxSandboxes": (sandboxes, _parse_count),
        "maxCPUs": (cpus, _parse_count),
        "maxMemoryMB": (memory, options.parse_mebibytes),
        "maxBuilds": (builds, _parse_count),
        "maxStorageMB": (storage, options.parse_mebibytes),
    }
    return {
        field: None if text == NO_LIMIT else parse(text)
        for field, (text, parse) in given.items()
        if text is not None
    }


def _parse_count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise typer.BadParameter(f"{text!r} is neither a whole number nor `{NO_LIMIT}`")
    return int(text)


def _show(team: Json, as_json: bool) -> None:
    if as_json:
        print_json(team)
    else:
        print(team["name"])
