"""Resolves what the user typed, such as a prefix of an id, to a sandbox or a snapshot."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property

import typer

from aenv.cli.output import print_error
from aenv.client.api import ApiError, Client, segment
from aenv.errors import AenvError, InvalidRequest, NotFound

ID_LENGTH = 20
# A snapshot may go by a name, and a short one that is mistyped must not pass for an id.
MIN_SNAPSHOT_PREFIX = 4
MAX_MATCHES = 5


def expand_prefix(prefix: str, ids: Collection[str], kind: str, command: str) -> str:
    if not prefix:
        raise InvalidRequest(f"the id of the {kind} is empty")
    matches = sorted({each for each in ids if each.startswith(prefix)})
    if not matches:
        raise NotFound(f"no {kind} has an id that begins with {prefix!r}\n`{command}` lists them.")
    if len(matches) > 1:
        shown = ", ".join(matches[:MAX_MATCHES]) + ", ..." * (len(matches) > MAX_MATCHES)
        raise InvalidRequest(f"{prefix!r} fits more than one {kind}: {shown}\nGive more of the id.")
    return matches[0]


class SandboxFinder:
    """Resolves prefixes of sandbox ids, with at most one listing for all of them."""

    def __init__(self, client: Client, *, or_ended: bool = False) -> None:
        self._client = client
        self._states = "running,paused,ended" if or_ended else None

    def find(self, text: str) -> str:
        if re.fullmatch(f"[a-z0-9]{{{ID_LENGTH}}}", text):
            return text
        return expand_prefix(
            text, self._ids, "sandbox", "aenv ls -a" if self._states else "aenv ls"
        )

    @cached_property
    def _ids(self) -> list[str]:
        listed = self._client.list_all("/v2/sandboxes", state=self._states)
        if unreachable := self._client.unreachable_nodes:
            raise AenvError(
                f"a prefix could mean a sandbox of a node that does not answer ({unreachable})\n"
                "Give the whole id."
            )
        return [each["sandboxID"] for each in listed]


def find_sandbox(client: Client, text: str, *, or_ended: bool = False) -> str:
    return SandboxFinder(client, or_ended=or_ended).find(text)


def find_sandbox_or_snapshot(client: Client, text: str) -> str:
    """Return its path in the API. A snapshot's name or whole id goes before a sandbox's prefix."""
    if not text.strip():
        raise InvalidRequest("the id of the sandbox or snapshot is empty")
    try:
        client.call("GET", path := f"/snapshots/{segment(text)}")
    except ApiError as error:
        if error.status != 404:
            raise
    else:
        return path
    with suppress(NotFound):
        return f"/sandboxes/{find_sandbox(client, text, or_ended=True)}"
    try:
        return f"/snapshots/{segment(find_snapshot(client, text))}"
    except ApiError as error:
        if error.status != 404:
            raise
    raise NotFound(f"{text!r} is no sandbox or snapshot\n`aenv tree` lists them.")


def find_snapshot(client: Client, text: str) -> str:
    """Resolve a template's or a snapshot's name, id or prefix to what the node accepts."""
    if not text.strip():
        raise InvalidRequest("the name of the template or snapshot is empty")
    try:
        client.call("GET", f"/snapshots/{segment(text)}")
    except ApiError as error:
        if error.status != 404 or not is_id_prefix(text):
            raise
        ids = [each["immutableID"] for each in client.list_all("/snapshots")]
        if not any(each.startswith(text) for each in ids):  # Pauses and forks make some too.
            ids = [each["immutableID"] for each in client.call("GET", "/lineage")["snapshots"]]
        if not any(each.startswith(text) for each in ids):
            raise
        return expand_prefix(text, ids, "snapshot", "aenv tree")
    return text


def is_id_prefix(text: str) -> bool:
    """Whether this could be the start of a snapshot's id."""
    return re.fullmatch(f"[a-z0-9]{{{MIN_SNAPSHOT_PREFIX},{ID_LENGTH}}}", text) is not None


def for_each(texts: Iterable[str], act: Callable[[str], object]) -> None:
    """Act on each argument even if some fail, and then exit with 1 if any did."""
    failed = False
    for text in dict.fromkeys(texts):
        try:
            act(text)
        except (ApiError, NotFound, InvalidRequest) as error:
            print_error(error)
            failed = True
    if failed:
        raise typer.Exit(1)
