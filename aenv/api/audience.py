"""Says which process of a node a request is for. No I/O."""

import re
from contextlib import suppress
from enum import Enum, auto
from typing import Protocol
from urllib.parse import unquote

from aenv.api.asgi import Scope, header
from aenv.api.destination import find_destination
from aenv.api.web.origin import is_console_path
from aenv.errors import InvalidRequest
from aenv.p2p.mesh import AbortableStream

MAX_HEAD_READ = 8192  # A longer head is left to the router.

_CREATES = "/sandboxes", "/v2/sandboxes"
_REQUEST_LINE = re.compile(rb"([A-Z]+) (/[^ ?]*)\S* HTTP/1\.[01]\r\n")
_DECIDING_HEADER = re.compile(
    rb"\n(host|e2b-sandbox-id|x-agentenv-sandbox-id|idempotency-key):[ \t]*([^\r]*)", re.IGNORECASE
)
_SANDBOX_PATH = re.compile(r"(?:/v2)?/sandboxes/(?!metrics$)([^/]+)")


class Audience(Enum):
    """Any other audience is text, such as a sandbox's id, and means the worker of its shard."""

    MAIN = auto()
    ANY_WORKER = auto()
    NEXT_WORKER = auto()  # Any will do, but they should take turns.


class Processes(Protocol):
    async def to_process(
        self, audience: str | Audience, *, is_first_hop: bool
    ) -> AbortableStream | None:
        """Open a stream to the process that a request is for. None if it is this one."""


def idempotency_key(scope: Scope) -> str | None:
    return header(scope, "idempotency-key") if scope["method"] == "POST" else None


def is_create(scope: Scope) -> bool:
    return scope["method"] == "POST" and scope["path"] in (*_CREATES, "/sandboxes-cold")


def audience_of_control(scope: Scope) -> str | Audience:
    if found := _SANDBOX_PATH.match(scope["path"]):
        return found[1]
    if scope["method"] == "POST" and scope["path"] in _CREATES:
        return idempotency_key(scope) or Audience.NEXT_WORKER
    return Audience.MAIN


def audience_of_head(received: bytes) -> str | Audience:
    """Guess from the first bytes of a request. The router has the last word."""
    end, line = received.find(b"\r\n\r\n", 0, MAX_HEAD_READ), _REQUEST_LINE.match(received)
    if end < 0 or line is None:
        return Audience.ANY_WORKER
    headers = [(name.lower(), value) for name, value in _DECIDING_HEADER.findall(received, 0, end)]
    path = unquote(line[2].decode("latin-1"))
    scope = {"method": line[1].decode(), "path": path, "raw_path": line[2], "headers": headers}
    with suppress(InvalidRequest):
        if destination := find_destination(scope)[1]:
            return destination.sandbox_id
    if path in ("/health", "/files") or is_console_path(path):
        return Audience.ANY_WORKER
    audience = audience_of_control(scope)
    # A worker first sends a request with a key to the node that is responsible for it.
    return (idempotency_key(scope) or audience) if audience is Audience.MAIN else audience
