"""The first bytes of a guest's connection. A server must not find another name in them."""

import ssl
from contextlib import suppress

from aenv.domains import parse_name
from aenv.vm.network.gateway.opening import parse_opening


def name_by_openssl(data: bytes) -> str | None:
    names: list[str | None] = []
    context, received = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO()
    context.sni_callback = lambda _socket, name, _context: names.append(name)
    received.write(data)
    with suppress(ssl.SSLError):
        context.wrap_bio(received, ssl.MemoryBIO(), server_side=True).do_handshake()
    return names[0] if names else None


def check(data: bytes) -> None:
    if not data or (opening := parse_opening(data)) is None or opening.name is None:
        return
    assert parse_name(opening.name) == opening.name
    assert parse_opening(data[: len(data) // 2] or data) in (None, opening)
    if opening.protocol == "tls" and (theirs := name_by_openssl(data)):
        assert parse_name(theirs) == opening.name
