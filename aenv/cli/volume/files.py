"""`aenv volume cp`, and the listing of a folder. Neither needs a sandbox."""

import posixpath
import re
import stat
from operator import itemgetter
from typing import Annotated

import typer

from aenv.cli.locations import (
    Location,
    destination,
    link_error,
    local_destination,
    packer_of,
    require_two_sides,
)
from aenv.cli.output import Column, age, plural, quoted, show_list, size
from aenv.cli.sandbox.signals import exit_on_signal
from aenv.cli.volume.content import Content, Owner
from aenv.cli.volume.references import Reference
from aenv.client.api import Client, Json, connect
from aenv.errors import InvalidRequest

_REFERENCE = r"[A-Za-z0-9_-]+(?:@[A-Za-z0-9_.-]+)?"
_TYPES = {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "symlink": stat.S_IFLNK}


def _parse_owner(text: str) -> Owner:
    if not (found := re.fullmatch(r"([0-9]{1,10})(?::([0-9]{1,10}))?", text)):
        raise typer.BadParameter(f"{text!r} should read UID or UID:GID, in numbers")
    return Owner(int(found[1]), int(found[2] or found[1]))


OwnerOption = Annotated[
    Owner | None,
    typer.Option(metavar="UID[:GID]", parser=_parse_owner, help="Whose the copied files are."),
]


def cp(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE", help="PATH or VOLUME:PATH.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="VOLUME:PATH or PATH.")],
    owner: OwnerOption = None,
) -> None:
    """Copy files and trees to or from a volume.

    A source goes into a target that is a folder, and else takes its name.
    FOLDER/. means all that is in the folder.
    """
    *origins, end = map(_parse, (*sources, target))
    require_two_sides(origins, end, "volume", "aenv volume cp", "VOLUME")
    if owner and not end.remote:
        raise InvalidRequest("--owner is for a copy into a volume")
    with exit_on_signal(), connect(timeout=None) as client:
        if end.remote:
            _upload(Content(client, end.remote), origins, end, owner)
        else:
            _download(client, origins, end)


def _upload(
    content: Content, sources: list[Location], target: Location, owner: Owner | None
) -> None:
    # The node makes a folder that is missing.
    is_folder = target.must_be_folder or len(sources) > 1
    if not target.must_be_folder:
        if (kind := content.type_of(target.path)) == "symlink":
            raise link_error(f"{target.remote}:{target.path}")
        is_folder |= kind == "directory"
    places = [
        destination(each, target, is_folder=is_folder, is_one_of_many=False) for each in sources
    ]
    packers = [
        packer_of(each, name, for_root=True)
        for each, (_, name) in zip(sources, places, strict=True)
    ]
    title = sources[0].path if len(sources) == 1 else plural(len(sources), "source")
    content.upload(packers, places[0][0], owner, title=title)


def _download(client: Client, sources: list[Location], target: Location) -> None:
    for source in sources:
        folder, name = local_destination(source, target, is_one_of_many=len(sources) > 1)
        Content(client, str(source.remote)).download(source, folder, name)


def list_files(text: str, *, quiet: bool, as_json: bool) -> None:
    """List a folder, or one file."""
    location = _parse(f"{text}:" if text and ":" not in text else text)
    if not location.remote:
        raise InvalidRequest(f"{text!r} should read VOLUME or VOLUME:PATH")
    with connect() as client:
        content = Content(client, location.remote)
        entry = content.describe(location.path)
        found = content.list_folder(location.path) if entry["type"] == "directory" else [entry]
    found.sort(key=itemgetter("name"))
    if quiet:
        for each in found:
            print(quoted(each["name"]))
    else:
        show_list(found, _COLUMNS, as_json=as_json, if_none="The folder is empty.")


def _parse(text: str) -> Location:
    """Parse a side of a copy. A path in a volume counts from its root."""
    location = Location.parse(text, "volume", _REFERENCE)
    if location.remote is None:
        return location
    if Reference.parse(location.remote).version:
        raise InvalidRequest(
            "only the newest version's files can be reached\n"
            f"Make a volume of this one with `aenv volume clone {location.remote} NAME`."
        )
    return location._replace(
        path="/" if location.path == "." else posixpath.join("/", location.path)
    )


def _name_of(entry: Json) -> str:
    target = f" -> {quoted(entry['target'])}" if entry.get("target") else ""
    return quoted(entry["name"]) + target


_COLUMNS = (
    Column("MODE", lambda each: stat.filemode(_TYPES.get(each["type"], 0) | each["mode"]), rank=2),
    Column("OWNER", lambda each: f"{each['uid']}:{each['gid']}", rank=3),
    Column(
        "SIZE", lambda each: size(each["size"]) if each["type"] == "file" else "-", is_number=True
    ),
    Column("AGE", lambda each: age(each["mtime"]), is_number=True, rank=1),
    Column("NAME", _name_of),
)
