"""`aenv label`, and the labels that `aenv fork` gives its children."""

from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.options import parse_pairs
from aenv.cli.sandbox.selection import act_on_selected
from aenv.errors import InvalidRequest

MAX_CHILDREN = 1024  # The most that any node forks at once.


def label(
    words: Annotated[
        list[str] | None,
        options.sandbox_argument(metavar="ID... KEY=VALUE...", help="Sandboxes, and what to set."),
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="A label to remove; may be repeated.")
    ] = None,
    metadata: options.FilterOption = None,
) -> None:
    """Set or remove labels of sandboxes, such as a reward."""
    ids = [each for each in words or () if "=" not in each]
    values = parse_pairs([each for each in words or () if "=" in each], "KEY=VALUE")
    if both := values.keys() & set(remove or ()):
        raise InvalidRequest(f"the label {min(both)!r} is both set and removed")
    if not (changes := {**dict.fromkeys(remove or ()), **values}):
        raise InvalidRequest("give KEY=VALUE to set a label, or --remove KEY")
    body = {"metadata": changes}
    act_on_selected(
        ids, metadata, "Labelling", lambda client, path: client.call("PATCH", path, json=body)
    )


def labels_of_children(
    count: int | None, common: list[str] | None, each: list[str] | None, index: str | None
) -> list[dict[str, str]]:
    """Combine the options of `aenv fork` into one set of labels for each child."""
    columns = {key: values.split(",") for key, values in parse_pairs(each, "--each").items()}
    count = count or max(map(len, columns.values()), default=1)
    if count > MAX_CHILDREN:
        raise InvalidRequest(f"a fork has at most {MAX_CHILDREN:,} children")
    for key, values in columns.items():
        if len(values) != count:
            raise InvalidRequest(f"--each {key!r} needs {count} values, and has {len(values)}")
    if index == "":
        raise InvalidRequest("the key of --index is empty")
    if index is not None:
        columns[index] = [str(number) for number in range(count)]
    shared = parse_pairs(common, "--metadata")
    return [shared | {key: values[n] for key, values in columns.items()} for n in range(count)]
