"""`aenv snapshot` and `aenv rollback`."""

from operator import itemgetter
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.lookup import expand_prefix, find_sandbox, find_snapshot, for_each, is_id_prefix
from aenv.cli.options import omit_none
from aenv.cli.output import Column, age, print_json, short_name, show_list, spinner
from aenv.cli.sandbox.listing import metadata_of
from aenv.client.api import Json, connect, segment
from aenv.errors import InvalidRequest, NotFound

app = typer.Typer(help="Take, list and delete snapshots.", no_args_is_help=True)

_COLUMNS = (
    Column("ID", itemgetter("immutableID")),
    Column("OF SANDBOX", itemgetter("sandboxID"), rank=1),
    Column("AGE", lambda each: age(each["createdAt"]), is_number=True),
    Column("NAME", lambda each: " ".join(map(short_name, each["names"]))),
    Column("METADATA", lambda each: metadata_of(each) if "metadata" in each else ""),
)


@app.command()
def create(
    sandbox: options.SandboxArgument,
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Or NAME:TAG. One that exists moves.")
    ] = None,
    disk_only: options.DiskOnlyOption = False,
    as_json: options.FullReplyOption = False,
) -> None:
    """Save a running sandbox's state. It goes on."""
    with connect() as client:
        sandbox_id = find_sandbox(client, sandbox)
        with spinner(f"Taking a snapshot of {sandbox_id}"):
            body = omit_none(name=name, memory=not disk_only)
            snapshot = client.call("POST", f"/sandboxes/{sandbox_id}/snapshots", json=body)
    if as_json:
        print_json(snapshot)
    else:
        print(snapshot["immutableID"])


@app.command()
def ls(
    sandbox: Annotated[str | None, options.sandbox_argument(help="Only this one's.")] = None,
    metadata: options.FilterOption = None,
    quiet: options.QuietOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """List snapshots, newest first."""
    with connect() as client:
        sandbox_id = None if sandbox is None else find_sandbox(client, sandbox)
        wanted = options.metadata_filter(metadata)
        found = client.list_all("/snapshots", sandboxID=sandbox_id, metadata=wanted)
    if quiet:
        for snapshot_id in dict.fromkeys(each["immutableID"] for each in found):
            print(snapshot_id)
    else:
        advice = "No snapshots. `aenv snapshot create ID` takes one."
        if_none = "No snapshot matches." if wanted else advice
        show_list(found, _COLUMNS, as_json=as_json, if_none=if_none)


@app.command()
def rm(
    snapshots: Annotated[list[str] | None, options.snapshot_argument(help="Names or ids.")] = None,
    metadata: options.FilterOption = None,
) -> None:
    """Delete snapshots. Sandboxes that began as them go on."""
    if bool(snapshots) == bool(metadata):
        raise InvalidRequest("give either the snapshots' names or ids, or --metadata KEY=VALUE")
    if snapshots:
        return _delete_each(snapshots)
    query = {"metadata": options.metadata_filter(metadata)}
    with connect() as client, spinner("Deleting all that match"):
        deleted = client.call("DELETE", "/snapshots", params=query)["snapshotIDs"]
    for reference in deleted:
        print(short_name(reference))
    return None


def _delete_each(snapshots: list[str]) -> None:
    with connect() as client:
        # The route deletes templates too, so only what is listed as a snapshot is sent to it.
        listed = client.list_all("/snapshots")

        def delete(text: str) -> None:
            for each in _select(text, listed):
                client.call("DELETE", f"/templates/{segment(each['snapshotID'])}")
                print(short_name(each["snapshotID"]))

        for_each(snapshots, delete)


def _select(text: str, listed: list[Json]) -> list[Json]:
    if named := [each for each in listed if each["snapshotID"] in (text, f"{text}:default")]:
        return named
    if not is_id_prefix(text):
        raise NotFound(f"no snapshot is named {text!r}\n`aenv snapshot ls` lists them.")
    found = expand_prefix(
        text, [each["immutableID"] for each in listed], "snapshot", "aenv snapshot ls"
    )
    return [each for each in listed if each["immutableID"] == found]


def rollback(
    sandbox: options.SandboxArgument,
    snapshot: Annotated[
        str | None, options.snapshot_argument(help="By default the one that it began as.")
    ] = None,
    timeout: options.TimeoutOption = None,
) -> None:
    """Return a sandbox to one of its snapshots, under the same id."""
    with connect() as client:
        sandbox_id = find_sandbox(client, sandbox)
        target = None if snapshot is None else find_snapshot(client, snapshot)
        with spinner(f"Rolling {sandbox_id} back"):
            body = omit_none(snapshotID=target, timeout=timeout)
            client.call("POST", f"/sandboxes/{sandbox_id}/rollback", json=body)
    print(sandbox_id)
