"""The streams that relays read and write at once, with peers that break off."""

import select

import pytest
import trio

from aenv import sockets
from aenv.node.workers.local_network import LocalStream
from aenv.tasks import gather
from aenv.vm.guest.link import Connection, Link
from aenv.vm.guest.tunnel import Tunnel

STREAMS = {
    "to a server": lambda ours: sockets.TcpStream(trio.SocketStream(ours)),
    "to a worker": lambda ours: LocalStream(trio.SocketStream(ours)),
    "to a guest": lambda ours: Tunnel(link := Link(None), Connection(link, ours)),
}


@pytest.fixture(params=STREAMS)
async def tcp(request):
    """Our stream, its socket, and the peer's socket."""
    with trio.socket.socket() as listener, trio.socket.socket() as ours:
        await listener.bind(("127.0.0.1", 0))
        listener.listen()
        await ours.connect(listener.getsockname())
        with (await listener.accept())[0] as theirs:
            yield STREAMS[request.param](ours), ours, theirs


def wait_for_reset(ours):
    poll = select.poll()
    poll.register(ours, select.POLLERR)
    assert poll.poll(30_000)


@pytest.mark.parametrize("turns", range(4))
async def test_a_reset_is_not_an_end_whoever_meets_it_first(tcp, turns):
    async def send():
        with pytest.raises(trio.BrokenResourceError):
            await stream.send_all(b"a")

    async def receive():
        for _ in range(turns):
            await trio.lowlevel.checkpoint()
        with pytest.raises(trio.BrokenResourceError):
            await stream.receive_some()

    stream, ours, theirs = tcp
    sockets.reset(theirs)
    wait_for_reset(ours)
    await gather([send, receive])


async def test_an_end_stays_one_though_a_later_send_fails(tcp):
    stream, ours, theirs = tcp
    await theirs.send(b"all")
    theirs.close()
    await stream.send_all(b"a")
    wait_for_reset(ours)
    with pytest.raises(trio.BrokenResourceError):
        await stream.send_all(b"a")
    assert [chunk async for chunk in stream] == [b"all"]


async def test_a_send_waits_for_room(tcp, nursery):
    (stream, _, theirs), sent, received = tcp, bytes(range(256)) * (32 << 10), bytearray()
    nursery.start_soon(stream.send_all, sent)
    while len(received) < len(sent):
        received += await theirs.recv(1 << 20)
    assert received == sent


async def test_a_send_after_our_own_close_is_not_blamed_on_the_peer(tcp):
    stream, _, _ = tcp
    await stream.aclose()
    with pytest.raises(trio.ClosedResourceError):
        await stream.send_all(b"a")
