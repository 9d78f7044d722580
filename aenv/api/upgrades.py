"""Which requests to switch protocols reach a guest, and which the node answers itself."""

from collections.abc import Iterable

from aenv.api.destination import parse_sandbox_host


def is_passed_on(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    """Whether these headers ask for an upgrade that the guest should answer."""
    listed = list(headers)
    named = dict(listed)
    if b"upgrade" not in named or b"upgrade" not in connection_options(listed):
        return False
    # An HTTP/2 client goes on to use the connection for all else at that address. If that is the
    # node's own, a guest would get the API key and other sandboxes' requests.
    host = named.get(b"host", b"").decode("latin-1")
    return b"http2-settings" not in named or parse_sandbox_host(host) is not None


def connection_options(headers: Iterable[tuple[bytes, bytes]]) -> set[bytes]:
    values = b",".join(value for name, value in headers if name == b"connection")
    return {option.strip() for option in values.lower().split(b",")}


def is_websocket(headers: list[tuple[bytes, bytes]]) -> bool:
    is_named = dict(headers).get(b"upgrade", b"").lower() == b"websocket"
    return is_named and b"upgrade" in connection_options(headers)


def asks_for_h2c(headers: list[tuple[bytes, bytes]]) -> bool:
    """Whether these headers ask for an upgrade to HTTP/2 that the node should answer."""
    named = dict(headers)
    if named.get(b"upgrade", b"").lower() != b"h2c":
        return False
    has_body = b"content-length" in named or b"transfer-encoding" in named
    return not (has_body or is_passed_on(headers))
