"""Reads the name that a connection is for from its first bytes, which are hostile. No I/O."""

import re
from typing import Literal, NamedTuple

import h11

from aenv.config import KIB
from aenv.domains import parse_name
from aenv.vm.network.http_parser import new_parser

MAX_SIZE, MAX_HEADERS = 64 * KIB, 256
MAX_RECORDS = 64  # That one ClientHello may be cut into.

_HANDSHAKE, _MAJOR_VERSION, _CLIENT_HELLO, _SERVER_NAME = 22, 3, 1, 0
_RECORD_HEADER_SIZE, _VERSION_AND_RANDOM_SIZE = 5, 34
_MAX_EXTENSIONS = 128
_HOST = re.compile(rb"([^:]+)(:[0-9]{0,5})?")


class Opening(NamedTuple):
    protocol: Literal["tls", "http"] | None = None
    name: str | None = None


UNKNOWN = Opening()


def parse_opening(data: bytes) -> Opening | None:
    """Say what a connection is that began with these bytes. None if it takes more to tell."""
    try:
        found = _parse_tls(data) if looks_like_tls(data) else _parse_http(data)
    except (ValueError, h11.RemoteProtocolError):
        return UNKNOWN
    return found or (UNKNOWN if len(data) >= MAX_SIZE else None)


def looks_like_tls(data: bytes) -> bool:
    return bytes([_HANDSHAKE, _MAJOR_VERSION]).startswith(data[:2])


def host_of(request: h11.Request) -> str | None:
    """The name that a request is for. None if it has none, or may have a second in its target."""
    host = _HOST.fullmatch(dict(request.headers).get(b"host", b""))
    is_for_origin = request.target.startswith(b"/") or request.target == b"*"
    return parse_name(host[1].decode("latin-1")) if host and is_for_origin else None


def _parse_http(data: bytes) -> Opening | None:
    line, is_whole, _ = data.partition(b"\n")
    # h11 would wait for the end of a head, and another protocol's client for an answer.
    if not re.fullmatch(rb"[A-Z-]+ \S+ HTTP/1\.[01]\r?" if is_whole else rb"[A-Z-]+( .*)?", line):
        return UNKNOWN
    parser = new_parser(h11.SERVER, MAX_SIZE, MAX_HEADERS)
    parser.receive_data(data)
    request = parser.next_event()
    return Opening("http", host_of(request)) if isinstance(request, h11.Request) else None


def _parse_tls(data: bytes) -> Opening | None:
    """Join the records of the first handshake message (RFC 8446, 5.1), and read that."""
    message, start = b"", 0
    for _ in range(MAX_RECORDS):
        body = start + _RECORD_HEADER_SIZE
        end = body + int.from_bytes(data[body - 2 : body])
        if end > len(data):
            return None
        if data[start] != _HANDSHAKE:
            break
        message, start = message + data[body:end], end
        if len(message) >= 4 + int.from_bytes(message[1:4]):
            return Opening("tls", _server_name(message))
    return UNKNOWN


def _server_name(message: bytes) -> str | None:
    if message[0] != _CLIENT_HELLO:
        raise ValueError
    rest = _split_vector(message[1:], 3)[0][_VERSION_AND_RANDOM_SIZE:]
    for length_size in 1, 2, 1:  # The session's id, the ciphers, and the compression methods.
        rest = _split_vector(rest, length_size)[1]
    rest, extensions = _split_vector(rest, 2)[0], dict[int, bytes]()
    while rest:
        # A server might go by another of two names than we do.
        if (kind := int.from_bytes(rest[:2])) in extensions or len(extensions) == _MAX_EXTENSIONS:
            raise ValueError
        extensions[kind], rest = _split_vector(rest[2:], 2)
    if _SERVER_NAME not in extensions:
        return None
    names, after_list = _split_vector(extensions[_SERVER_NAME], 2)
    name, others = _split_vector(names[1:], 2)
    if names[0] or others or after_list:
        raise ValueError
    return parse_name(name.decode("latin-1"))


def _split_vector(data: bytes, length_size: int) -> tuple[bytes, bytes]:
    """Split off a value that its length precedes."""
    if (end := length_size + int.from_bytes(data[:length_size])) > len(data):
        raise ValueError
    return data[length_size:end], data[end:]
