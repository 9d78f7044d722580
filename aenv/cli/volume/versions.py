"""`aenv volume versions`, `commit` and `tag`."""

from operator import itemgetter
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.options import VolumeArgument, omit_none
from aenv.cli.output import Column, age, mebibytes, print_json, printable, show_list, spinner
from aenv.cli.volume.references import Reference, volume_path
from aenv.client.api import Json, connect
from aenv.errors import InvalidRequest

_COLUMNS = (
    Column("VERSION", itemgetter("version"), is_number=True),
    Column("SIZE", lambda each: mebibytes(each["sizeMB"]), is_number=True, rank=2),
    Column("AGE", lambda each: age(each["createdAt"]), is_number=True),
    Column("BY SANDBOX", lambda each: each["sandboxID"] or "-", rank=1),
    Column("NAME", lambda each: each["name"] or ""),
)


def list_versions(volume: VolumeArgument, as_json: options.JsonOption = False) -> None:
    """List a volume's versions, newest first."""
    with connect() as client:
        found = client.list_all(f"{volume_path(volume)}/versions", paged=False)
    show_list(found, _COLUMNS, as_json=as_json, if_none="No versions.")


def commit(
    volume: VolumeArgument,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Name the version, which keeps it.")
    ] = None,
    as_json: options.FullReplyOption = False,
) -> None:
    """Save what a volume's writer has written so far, and print the newest version."""
    path = f"{volume_path(volume)}/versions"
    with connect() as client, spinner(f"Committing {volume}"):
        version = client.call("POST", path, json=omit_none(name=name))
    _show(volume, version, as_json)


def tag(
    version: Annotated[
        str, options.volume_argument(metavar="VOLUME[@VERSION]", help="By default its newest.")
    ],
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Like v1.2.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take its name away.")] = False,
    as_json: options.FullReplyOption = False,
) -> None:
    """Name a version. One with a name is kept, however old it gets."""
    if remove == (name is not None):
        raise InvalidRequest("give either a name or --remove")
    reference = Reference.parse(version)
    with connect() as client:
        if reference.version is None:
            newest = client.call("GET", reference.path)["version"]
            reference = reference._replace(version=str(newest))
        _show(reference.volume, client.call("PATCH", reference.path, json={"name": name}), as_json)


def _show(volume: str, version: Json, as_json: bool) -> None:
    if as_json:
        print_json(version)
    else:
        print(printable(f"{volume}@{version['name'] or version['version']}"))
