"""`aenv volume`: the commands for whole volumes, and the table of all."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.locations import CONTENTS, Location, packer_of
from aenv.cli.lookup import for_each
from aenv.cli.options import VolumeArgument, omit_none, parse_mebibytes
from aenv.cli.output import (
    Column,
    age,
    mebibytes,
    print_json,
    printable,
    show_list,
    size,
    spinner,
    warn,
)
from aenv.cli.sandbox.signals import exit_on_signal
from aenv.cli.template.pull import LOCAL_TRANSPORTS, upload_image
from aenv.cli.volume import files, versions
from aenv.cli.volume.content import Content
from aenv.cli.volume.references import Reference, volume_path
from aenv.client.api import Client, Json, connect
from aenv.errors import AenvError, InvalidRequest

MAX_SIZE_MB = 4 << 20
CLEAN_UP_TIMEOUT = 30.0

app = typer.Typer(help="Keep data that outlives a sandbox.", no_args_is_help=True)

NewName = Annotated[str, typer.Argument(metavar="NAME", help="Letters, digits, - and _.")]

_COLUMNS = (
    Column("NAME", itemgetter("name")),
    Column("SIZE", lambda each: mebibytes(each["sizeMB"]), is_number=True),
    Column("STORED", lambda each: size(each["storedBytes"]), is_number=True),
    Column("VERSION", itemgetter("version"), is_number=True, rank=1),
    Column("AGE", lambda each: age(each["createdAt"]), is_number=True, rank=2),
    Column("ID", itemgetter("volumeID"), rank=3),
    Column("WRITER", lambda each: each["holderID"] or "-"),
)


@app.command()
def create(
    name: NewName,
    size_mb: Annotated[
        int | None,
        typer.Option(
            "--size", metavar="SIZE", parser=parse_mebibytes, help="What it can hold, like 2GiB."
        ),
    ] = None,
    image: Annotated[
        str | None, typer.Option(metavar="REF", help="Begin with an image's files, as in `pull`.")
    ] = None,
    folder: Annotated[
        str | None, typer.Option("--from", metavar="FOLDER", help="Begin with a folder's files.")
    ] = None,
    owner: files.OwnerOption = None,
    as_json: options.FullReplyOption = False,
) -> None:
    """Create a volume. Only what is written to it takes room in the store."""
    if image is not None and folder is not None:
        raise InvalidRequest("give --image or --from, not both")
    if owner and folder is None:
        raise InvalidRequest("--owner needs --from")
    if "" in (image, folder):  # As from a variable that is not set.
        raise InvalidRequest(f"{'--image' if folder is None else '--from'} is empty")
    packer = folder and packer_of(Location(None, f"{folder}/."), CONTENTS, for_root=True)
    with exit_on_signal(), connect(timeout=None) as client:
        if image and image.startswith(LOCAL_TRANSPORTS):
            image = upload_image(client, image)
        with spinner(f"Creating {name}"):
            body = omit_none(name=name, sizeMB=size_mb, image=image)
            volume = client.call("POST", "/volumes", json=body)
        if packer:
            with _deleted_on_error(client, volume) as path:
                # Twice the room leaves enough for the file system's own tables.
                wanted_mb = min(2 * packer.measure() >> 20, MAX_SIZE_MB)
                if size_mb is None and wanted_mb > volume["sizeMB"]:
                    client.call("PATCH", path, json={"sizeMB": wanted_mb})
                Content(client, volume["volumeID"]).upload([packer], "/", owner, title=str(folder))
                volume = client.call("GET", path)
    _show(volume, as_json)


@contextmanager
def _deleted_on_error(client: Client, volume: Json) -> Iterator[str]:
    """Yield a new volume's path in the API. By its id, that is never another of the same name."""
    path = volume_path(volume["volumeID"])
    try:
        yield path
    except BaseException:
        try:
            client.call("DELETE", path, timeout=CLEAN_UP_TIMEOUT)
        except AenvError:
            warn(f"the unfinished volume may be left; run `aenv volume delete {volume['name']}`")
        raise


@app.command("list")
def list_volumes(
    quiet: options.OnlyNamesOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """List volumes by name."""
    with connect() as client:
        found = sorted(client.list_all("/volumes", paged=False), key=itemgetter("name"))
    if quiet:
        for each in found:
            print(printable(each["name"]))
    else:
        if_none = "No volumes. `aenv volume create NAME` makes one."
        show_list(found, _COLUMNS, as_json=as_json, if_none=if_none)


@app.command()
def ls(
    location: Annotated[
        str | None, options.volume_argument(metavar="VOLUME[:PATH]", help="By default its root.")
    ] = None,
    quiet: options.OnlyNamesOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """List the files in a volume's folder or, with no argument, the volumes."""
    if location is None:
        list_volumes(quiet, as_json)
    else:
        files.list_files(location, quiet=quiet, as_json=as_json)


app.command()(files.cp)


@app.command()
def clone(
    source: Annotated[
        str, options.volume_argument(metavar="SOURCE[@VERSION]", help="By default its newest.")
    ],
    name: NewName,
    as_json: options.FullReplyOption = False,
) -> None:
    """Make a new volume of a version. No data is copied."""
    Reference.parse(source)
    with connect() as client:
        _show(client.call("POST", "/volumes", json={"name": name, "source": source}), as_json)


@app.command()
def grow(
    volume: VolumeArgument,
    size_mb: Annotated[
        int, typer.Argument(metavar="SIZE", parser=parse_mebibytes, help="In all, like 200GiB.")
    ],
    as_json: options.FullReplyOption = False,
) -> None:
    """Make a volume larger, even while a sandbox writes to it."""
    path = volume_path(volume)
    with connect(timeout=None) as client, spinner(f"Growing {volume}"):
        grown = client.call("PATCH", path, json={"sizeMB": size_mb})
    _show(grown, as_json)


@app.command("rm", hidden=True)
@app.command()
def delete(
    names: Annotated[
        list[str],
        options.volume_argument(metavar="VOLUME[@VERSION]", help="With a version, only that."),
    ],
) -> None:
    """Delete volumes or versions. Sandboxes and snapshots keep what they have mounted."""
    with connect() as client:

        def delete_one(text: str) -> None:
            client.call("DELETE", Reference.parse(text).path)
            print(printable(text))

        for_each(names, delete_one)


app.command("versions")(versions.list_versions)
app.command()(versions.commit)
app.command()(versions.tag)


def _show(volume: Json, as_json: bool) -> None:
    if as_json:  # Output ends up in logs, and the commands need no token.
        print_json({key: value for key, value in volume.items() if key != "token"})
    else:
        print(printable(volume["name"]))
