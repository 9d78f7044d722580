"""What the shell offers at a Tab. Without a node that answers at once, that is nothing."""

import re
from collections.abc import Callable, Iterable

from aenv.client.api import PAGE_SIZE, Json, connect
from aenv.errors import AenvError

PATIENCE = 3.0

# Some shells evaluate what they are offered.
_HARMLESS = re.compile(r"[\w./:-]+", re.ASCII)


def sandboxes(incomplete: str) -> list[str]:
    return _offer("/v2/sandboxes", incomplete, lambda each: [each["sandboxID"]])


def snapshots(incomplete: str) -> list[str]:
    return _offer("/snapshots", incomplete, lambda each: [short_name(each["snapshotID"])])


def templates(incomplete: str) -> list[str]:
    return _offer("/v2/templates", incomplete, lambda each: each["names"])


def origins(incomplete: str) -> list[str]:
    return templates(incomplete) + snapshots(incomplete)


def nodes(incomplete: str) -> list[str]:
    return _offer("/nodes", incomplete, lambda each: [each["nodeID"]])


def short_name(reference: str) -> str:
    return reference.removesuffix(":default")


def _offer(path: str, incomplete: str, names_of: Callable[[Json], Iterable[str]]) -> list[str]:
    try:
        with connect(patience=PATIENCE) as client:
            page = client.call("GET", path, params={} if path == "/nodes" else {"limit": PAGE_SIZE})
    except AenvError:
        return []
    names = (name for each in page for name in names_of(each))
    return [name for name in names if name.startswith(incomplete) and _HARMLESS.fullmatch(name)]
