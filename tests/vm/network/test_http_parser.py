"""The limits that keep h11 from taking long over a head, a chunk's line or a trailer."""

import h11
import pytest

from aenv.config import KIB
from aenv.vm.network.gateway.opening import UNKNOWN, parse_opening
from aenv.vm.network.http_parser import MAX_BLANKS, MAX_CHUNK_LINE_SIZE, new_parser

MAX_HEADERS = 200
STARTS = {h11.SERVER: b"POST / HTTP/1.1\r\nHost: a\r\n", h11.CLIENT: b"HTTP/1.1 200 OK\r\nA: b\r\n"}
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
EMPTY = b"Content-Length: 0\r\n\r\n"
TOO_MANY = b" \t" * (MAX_BLANKS // 2) + b" "

each_role = pytest.mark.parametrize("role", STARTS, ids=["request", "reply"])
in_pieces = pytest.mark.parametrize("size", [7, 64 * KIB])


def body_of(role, rest, size=64 * KIB):
    parser, data, body = new_parser(role, 64 * KIB, MAX_HEADERS), STARTS[role] + rest, b""
    if role is h11.CLIENT:
        parser.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            parser.receive_data(data[:size])
            data = data[size:]
        body += getattr(event, "data", b"")
    return body


@each_role
@in_pieces
@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        pytest.param(b"a:%b\0\r\n\r\n" % TOO_MANY, "blanks", id="header"),
        pytest.param(b"a:%b\0\r\n\r\n" % (b"\r\n " * 100), "blanks", id="folded"),
        pytest.param(CHUNKED + b"1;%b\nx\r\n" % TOO_MANY, "blanks", id="chunk"),
        pytest.param(CHUNKED + b"1\r\na\r\n0\r\na:%b\0\r\n\r\n" % TOO_MANY, "blanks", id="trailer"),
        pytest.param(CHUNKED + b"1;%b\r\n" % (b"a" * MAX_CHUNK_LINE_SIZE), "line is", id="long"),
        pytest.param(b"a:\r\n" * (MAX_HEADERS - 1) + EMPTY, "too many", id="headers"),
        pytest.param(CHUNKED + b"0\r\n" + b"a:\n" * 999 + b"\n", "too many", id="trailers"),
    ],
)
def test_what_is_slow_to_parse_is_refused_unparsed(role, rest, reason, size):
    with pytest.raises(h11.RemoteProtocolError, match=reason):
        body_of(role, rest, size)


@each_role
@in_pieces
def test_a_head_may_reach_the_limits(role, size):
    headers = b"a:%bb\r\n" % (b" " * MAX_BLANKS) + b"a:\r\n" * (MAX_HEADERS - 3)
    assert body_of(role, headers + EMPTY, size) == b""


@each_role
@in_pieces
def test_a_body_and_what_follows_it_are_not_limited(role, size):
    body = TOO_MANY + b"a\n" * 999 + b"\r\n" * 999
    sized = b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    chunked = CHUNKED + b"%x;a=b\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    assert body_of(role, sized + body, size) == body_of(role, chunked + body, size) == body


def test_an_opening_over_the_limits_names_no_host():
    for headers in b"a:%bb\r\n" % TOO_MANY, b"a:\r\n" * 999:
        assert parse_opening(STARTS[h11.SERVER] + headers + EMPTY) == UNKNOWN
