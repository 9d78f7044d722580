"""Keeps what a guest serves from acting as the node's own origin, which has the console. No I/O.

Under a sandbox's host name a guest has an origin of its own. Under any other name it answers in
the node's: to a signed URL, or to a request with routing headers.
"""

from aenv.api.asgi import Scope, header
from aenv.api.destination import ROUTING_HEADERS, parse_sandbox_host
from aenv.errors import Forbidden

Headers = list[tuple[bytes, bytes]]

CONSOLE_PATH = "/ui"
VARY = b"vary", ", ".join(ROUTING_HEADERS).encode()

# A page keeps its scripts and forms, but gets an origin that equals no other.
_OPAQUE_ORIGIN = (
    b"content-security-policy",
    b"sandbox allow-downloads allow-forms allow-modals allow-pointer-lock allow-popups "
    b"allow-scripts",
)
_NO_STORE = b"cache-control", b"no-store"


def is_console_path(path: str) -> bool:
    return path == CONSOLE_PATH or path.startswith(f"{CONSOLE_PATH}/")


def is_shared(scope: Scope) -> bool:
    """Say whether a request's host name is one under which the node serves the console."""
    return parse_sandbox_host(header(scope, "host") or "") is None


def refuse_service_worker(scope: Scope) -> None:
    """A service worker would answer for the console from then on."""
    if header(scope, "service-worker") and is_shared(scope):
        raise Forbidden("a service worker needs the sandbox's own host name")


def confine(path: str, headers: Headers) -> Headers:
    """Return the headers for a reply that a guest's server gives in the node's origin."""
    added = [_OPAQUE_ORIGIN, VARY]
    # A browser opens these two without routing headers, and any page may send them to /files.
    if is_console_path(path) or path == "/files":
        headers = [each for each in headers if each[0] != _NO_STORE[0]]
        added.append(_NO_STORE)
    return headers + [each for each in added if each not in headers]
