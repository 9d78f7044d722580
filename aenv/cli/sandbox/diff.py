"""`aenv diff`."""

import base64
import posixpath
import shutil
import sys
import tempfile
from collections import Counter
from typing import IO, Annotated

import typer

from aenv.cli import options, output
from aenv.cli.lookup import find_sandbox_or_snapshot, find_snapshot
from aenv.cli.output import print_folded, print_status, quoted, size
from aenv.client.api import Client, Json, connect
from aenv.errors import HostError, InvalidRequest

_KINDS = {"added": ("A", "green"), "modified": ("M", "yellow"), "deleted": ("D", "red")}
_PATCH_STYLES = {"+": "green", "-": "red", "@": "cyan", " ": ""}


def diff(
    target: Annotated[
        str, options.sandbox_argument(metavar="ID|SNAPSHOT", help="A sandbox or a snapshot.")
    ],
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="PATH", help="Only what is under these.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="SNAPSHOT",
            help="Or a template. By default the one that it began as.",
            autocompletion=options.complete_origins,
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option("--exclude", "-x", metavar="PATH", help="Leave this out; may be repeated."),
    ] = None,
    root: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Only this folder, to which other paths are relative."),
    ] = None,
    patch: Annotated[
        bool, typer.Option("--patch", "-p", help="Print a patch that `git apply` takes.")
    ] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Show which files were added, modified and deleted."""
    if patch and as_json:
        raise InvalidRequest("give --patch or --json, not both")
    query = options.omit_none(
        root=root,
        path=[_absolute(each, root) for each in paths or ()],
        exclude=[_absolute(each, root) for each in exclude or ()],
    )
    with connect() as client:
        route = f"{find_sandbox_or_snapshot(client, target)}/diff"
        if since is not None:
            query["since"] = find_snapshot(client, since)
        if patch:
            return _print_patch(client, route, query)
        with output.spinner("Comparing the disks"):
            reply = client.call("GET", route, params=query)
    if output.wants_json(as_json):
        output.print_json(reply)
    else:
        _show_changes(reply)
    if reply["truncated"]:
        output.warn("the diff was cut: more has changed. Narrow it with paths or --exclude.")
    return None


def _absolute(path: str, root: str | None) -> str:
    if not path or (root is None and not path.startswith("/")):
        raise InvalidRequest(f"the path {path!r} must be absolute, or relative to --root")
    return posixpath.normpath(posixpath.join(root or "/", path))


def _show_changes(reply: Json) -> None:
    for change in reply["changes"]:
        letter, style = _KINDS[change["kind"]]
        print_folded(f"{letter} ", _describe(change), mark_style=style)
    counts = Counter(each["kind"] for each in reply["changes"])
    summary = ", ".join(f"{counts[kind]:,} {kind}" for kind in _KINDS if counts[kind])
    print_folded("", f"{summary or 'No changes'} since {reply['since']}", style="dim")


def _describe(change: Json) -> str:
    path = change["path"]
    if exact := change.get("pathBase64"):
        path = base64.b64decode(exact).decode(errors="surrogateescape")
    kind, notes = change["type"], []
    text = quoted(path.rstrip("/") + "/" if kind == "directory" else path)
    if kind == "symlink":
        text += f" -> {quoted(change['target'])}"
    elif kind != "directory":
        notes.append(size(change["size"]) if kind == "file" else kind)
    now = {"mode": f"mode {change['mode']:o}", "owner": f"owner {change['uid']}:{change['gid']}"}
    notes += [now.get(each, each) for each in change.get("fields") or () if each != "target"]
    return f"{text}  ({', '.join(notes)})" if notes else text


def _print_patch(client: Client, route: str, query: Json) -> None:
    """Fetch all of it first, since `git apply` would take half a patch for a whole one."""
    with tempfile.TemporaryFile() as patch:
        try:
            with output.spinner("Comparing the disks"):
                patch.writelines(client.download(route, **query, format="patch"))
                patch.flush()
        except OSError as error:
            raise HostError(f"cannot keep the patch in TMPDIR: {error.strerror}") from None
        if not patch.tell():
            print_status("No changes that a patch can hold.")
        patch.seek(0)
        if sys.stdout.isatty():
            _show_patch(patch)
        else:
            shutil.copyfileobj(patch, sys.stdout.buffer)
            sys.stdout.buffer.flush()


def _show_patch(patch: IO[bytes]) -> None:
    for raw in patch:
        line = raw.removesuffix(b"\n").decode(errors="surrogateescape").expandtabs()
        print_folded("", line, style=_PATCH_STYLES.get(line[:1], "bold"), again="↪ ")
