"""From what the user typed, such as the first letters of an id, to what it names."""

import re
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

import typer

from aenv.cli.output import complain
from aenv.client.api import Client, Refusal, segment
from aenv.errors import AenvError, InvalidRequest, NotFound

ID_LENGTH = 20
# A snapshot may go by a name, and a short one that is mistyped must not pass for an id.
SHORTEST_SNAPSHOT_PREFIX = 4
MATCHES_SHOWN = 5


def complete(prefix: str, ids: Collection[str], kind: str, lister: str) -> str:
    if not prefix:
        raise InvalidRequest(f"the id of the {kind} is empty")
    matches = sorted({each for each in ids if each.startswith(prefix)})
    if not matches:
        raise NotFound(f"no {kind} has an id that begins with {prefix!r}\n`{lister}` lists them.")
    if len(matches) > 1:
        shown = ", ".join(matches[:MATCHES_SHOWN]) + ", ..." * (len(matches) > MATCHES_SHOWN)
        raise InvalidRequest(f"{prefix!r} fits more than one {kind}: {shown}\nGive more of the id.")
    return matches[0]


class Sandboxes:
    """Lists them once at most, however many prefixes there are."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def find(self, text: str) -> str:
        if re.fullmatch(f"[a-z0-9]{{{ID_LENGTH}}}", text):
            return text
        return complete(text, self._ids, "sandbox", "aenv ls")

    @cached_property
    def _ids(self) -> list[str]:
        listed = self._client.collect("/v2/sandboxes")
        if silent := self._client.unreachable_nodes:
            raise AenvError(
                f"a prefix could mean a sandbox of a node that does not answer ({silent})\n"
                "Give the whole id."
            )
        return [each["sandboxID"] for each in listed]


def find_sandbox(client: Client, text: str) -> str:
    return Sandboxes(client).find(text)


def find_snapshot(client: Client, text: str) -> str:
    """A template's or a snapshot's name or id, as the node will understand it."""
    if not text.strip():
        raise InvalidRequest("the name of the template or snapshot is empty")
    try:
        client.call("GET", f"/snapshots/{segment(text)}")
    except Refusal as refusal:
        if refusal.status != 404 or not is_id_prefix(text):
            raise
        ids = [each["immutableID"] for each in client.collect("/snapshots")]
        if not any(each.startswith(text) for each in ids):  # Pauses and forks make some too.
            ids = [each["immutableID"] for each in client.call("GET", "/lineage")["snapshots"]]
        if not any(each.startswith(text) for each in ids):
            raise
        return complete(text, ids, "snapshot", "aenv tree")
    return text


def is_id_prefix(text: str) -> bool:
    return re.fullmatch(f"[a-z0-9]{{{SHORTEST_SNAPSHOT_PREFIX},{ID_LENGTH}}}", text) is not None


def for_each(texts: Iterable[str], act: Callable[[str], object]) -> None:
    """One that fails does not keep the others from their turn."""
    failed = False
    for text in dict.fromkeys(texts):
        try:
            act(text)
        except (Refusal, NotFound, InvalidRequest) as error:
            complain(error)
            failed = True
    if failed:
        raise typer.Exit(1)
