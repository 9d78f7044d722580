"""Firecracker's API socket, with a VMM that the test plays. `--firecracker` runs the real one."""

import socket

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from aenv.vm.drivers.firecracker import MAX_REPLY_SIZE, connect_now, read_reply

HEADERS = b"Server: Firecracker API\r\nConnection: keep-alive\r\n"
DONE = b"HTTP/1.1 204 \r\n" + HEADERS + b"\r\n"
FAULT = b'{"fault_message":"a\r\n\r\nb"}'
REFUSED = b"HTTP/1.1 400 \r\n%sContent-Length: %d\r\n\r\n%s" % (HEADERS, len(FAULT), FAULT)


async def reply_of(pieces, *, then_close=False):
    ours, theirs = trio.socket.socketpair()

    async def send():
        for piece in pieces:
            await trio.SocketStream(theirs).send_all(piece)
            await wait_all_tasks_blocked()
        if then_close:
            theirs.close()

    with ours, theirs:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send)
            try:
                return await read_reply(ours)
            except OSError as error:
                return error
            finally:
                nursery.cancel_scope.cancel()


@pytest.mark.parametrize(("reply", "expected"), [(DONE, (204, b"")), (REFUSED, (400, FAULT))])
async def test_a_reply_may_be_cut_anywhere(reply, expected):
    for cut in range(len(reply)):
        assert await reply_of([reply[:cut], reply[cut:]]) == expected


@pytest.mark.parametrize("reply", [b"", DONE[:-1], REFUSED[:-1], b"hello\r\n\r\n"])
async def test_a_broken_reply_is_an_error(reply):
    assert isinstance(await reply_of([reply], then_close=True), ConnectionError)


async def test_an_endless_reply_is_given_up():
    head = b"HTTP/1.1 400 \r\nContent-Length: 999999999\r\n\r\n"
    assert isinstance(await reply_of([head, bytes(MAX_REPLY_SIZE)]), ConnectionError)


async def test_a_link_to_a_socket_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with socket.create_server("api", family=socket.AF_UNIX) as server:
        (tmp_path / "link").symlink_to("api")
        with pytest.raises(ConnectionRefusedError):
            connect_now("link")
        with connect_now("api") as api, server.accept()[0] as accepted:
            await api.send(b"x")
            assert accepted.recv(1) == b"x"
