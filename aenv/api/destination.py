"""Reads which sandbox and which of its ports a request is for."""

import re
from typing import NamedTuple

from aenv.api.asgi import Scope, header
from aenv.errors import InvalidRequest
from aenv.ids import is_id

ENVD_PORT = 49983
PROXY_PREFIX = "/proxy"
ROUTING_HEADERS = (
    "e2b-sandbox-id",
    "e2b-sandbox-port",
    "x-agentenv-sandbox-id",
    "x-agentenv-target-port",
)

_SANDBOX_HOST = re.compile(r"(\d{1,5})-([a-z0-9]+)\.")
_SANDBOX_PATH = re.compile(r"(?:/v2)?/sandboxes/([^/]+)")
_CONTENT_PATH = re.compile(r"/volumecontent/([^/]+)/")
_VOLUME_PATHS = {
    "PATCH": re.compile(r"/volumes/([^/]+)$"),
    "POST": re.compile(r"/volumes/([^/]+)/versions$"),
}


class Destination(NamedTuple):
    sandbox_id: str
    port: int


def parse_sandbox_host(host: str) -> tuple[str, str] | None:
    """Return the id and the port in a name like `<port>-<id>.<domain>`, or None for any other."""
    found = _SANDBOX_HOST.match(host.lower())
    return (found[2], found[1]) if found and is_id(found[2]) else None


def find_destination(scope: Scope) -> tuple[Scope, Destination | None]:
    """Return the request as a guest should see it, and the guest port that it names, if any."""
    if named := parse_sandbox_host(header(scope, "host") or ""):
        return scope, _destination(*named)
    if sandbox_id := header(scope, "x-agentenv-sandbox-id"):
        port = header(scope, "x-agentenv-target-port") or header(scope, "e2b-sandbox-port")
    else:
        sandbox_id, port = header(scope, "e2b-sandbox-id"), header(scope, "e2b-sandbox-port")
    if scope["raw_path"].split(b"/", 2)[1:2] == [PROXY_PREFIX[1:].encode()]:
        if sandbox_id is None:
            raise InvalidRequest(f"{PROXY_PREFIX} needs the header x-agentenv-sandbox-id")
        path, raw_path = (scope[key][len(PROXY_PREFIX) :] for key in ("path", "raw_path"))
        scope = {**scope, "path": path or "/", "raw_path": raw_path or b"/"}
    return scope, None if sandbox_id is None else _destination(sandbox_id, port or str(ENVD_PORT))


def sandbox_in_path(scope: Scope) -> str | None:
    """The id of the sandbox that a control request is about, if any."""
    match = _SANDBOX_PATH.match(scope["path"])
    return match[1] if match and is_id(match[1]) else None


def volume_in_path(scope: Scope) -> str | None:
    """The volume that a control request is about, if it needs the guest that has its files."""
    patterns = _CONTENT_PATH, _VOLUME_PATHS.get(scope["method"])
    return next((found[1] for x in patterns if x and (found := x.match(scope["path"]))), None)


def _destination(sandbox_id: str, port: str) -> Destination:
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise InvalidRequest(f"{port[:20]!r} is not a port number")
    # No id is this long, and error replies repeat it.
    return Destination(sandbox_id[:100], int(port))
