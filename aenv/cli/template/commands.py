"""`aenv template`."""

from operator import itemgetter
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.lookup import for_each
from aenv.cli.output import Column, age, mebibytes, printable, show_list
from aenv.client.api import connect, segment

app = typer.Typer(
    help="List, tag, publish and delete templates, and see their builds.", no_args_is_help=True
)

_SIZES = (
    Column("CPUS", itemgetter("cpuCount"), is_number=True, rank=1),
    Column("MEMORY", lambda each: mebibytes(each["memoryMB"]), is_number=True, rank=1),
    Column("DISK", lambda each: mebibytes(each["diskSizeMB"]), is_number=True, rank=2),
)
_TEMPLATE_COLUMNS = (
    Column("NAME", lambda each: " ".join(each["names"])),
    *_SIZES,
    Column("BUILDS", itemgetter("buildCount"), is_number=True, rank=3),
    Column("PUBLIC", lambda each: "yes" if each["public"] else "no", rank=4),
    Column("AGE", lambda each: age(each["updatedAt"]), is_number=True),
    Column("ID", itemgetter("templateID")),
)
_BUILD_COLUMNS = (
    Column("BUILD", itemgetter("buildID")),
    Column("STATUS", itemgetter("status"), {"ready": "green", "error": "red"}),
    *_SIZES,
    Column("AGE", lambda each: age(each["createdAt"]), is_number=True),
    Column("TAGS", lambda each: " ".join(each["tags"])),
)


@app.command()
def ls(
    quiet: options.OnlyNamesOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """List templates, newest first."""
    with connect() as client:
        found = client.list_all("/v2/templates")
    if quiet:
        for each in found:
            print((each["names"] or [each["templateID"]])[0])
    else:
        if_none = "No templates. `aenv pull` and `aenv build` make them."
        show_list(found, _TEMPLATE_COLUMNS, as_json=as_json, if_none=if_none)


@app.command()
def builds(
    name: Annotated[str, options.template_argument(metavar="NAME", help="A template.")],
    as_json: options.JsonOption = False,
) -> None:
    """List a template's builds and their tags, newest first."""
    with connect() as client:
        found = client.list_all(f"/templates/{segment(name)}/builds")
    show_list(found, _BUILD_COLUMNS, as_json=as_json, if_none="No builds.")


@app.command()
def tag(
    name: Annotated[str, options.template_argument(help="A build.")],
    tags: Annotated[list[str], typer.Argument(metavar="TAG", help="One that exists moves.")],
) -> None:
    """Give a build further tags."""
    with connect() as client:
        client.call("POST", "/templates/tags", json={"target": name, "tags": tags})
    for each in tags:
        print(printable(f"{name.partition(':')[0]}:{each}"))


@app.command()
def publish(
    name: Annotated[str, options.template_argument(metavar="NAME", help="A template.")],
    undo: Annotated[bool, typer.Option("--undo", help="Make it the team's own again.")] = False,
) -> None:
    """Let every team start from a template, and print the name that they use."""
    with connect() as client:
        reply = client.call("PATCH", f"/v2/templates/{segment(name)}", json={"public": not undo})
    print(printable((reply["names"] or [name])[0]))


@app.command()
def rm(
    names: Annotated[list[str], options.template_argument(help="With a tag, only that.")],
) -> None:
    """Delete templates or tags. Their sandboxes go on."""
    with connect() as client:

        def delete(name: str) -> None:
            client.call("DELETE", f"/templates/{segment(name)}")
            print(printable(name))

        for_each(names, delete)
