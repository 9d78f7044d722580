"""The relays, with peers that flood them, answer early or break off."""

import socket
import ssl
from functools import partial
from ipaddress import IPv4Address
from types import SimpleNamespace

import h11
import pytest
import trio
import trio.testing
import trustme

from aenv.api import proxy
from aenv.errors import BadGateway
from aenv.storage.records import NetworkSettings
from aenv.tasks import first_error, gather
from aenv.vm.network.gateway.dialer import Dialer
from aenv.vm.network.gateway.http_relay import HttpRelay
from aenv.vm.network.gateway.policy import Policy, Refused
from aenv.vm.network.gateway.streams import CHUNK_SIZE, PacedStream, Pacer
from aenv.vm.network.http_parser import MAX_BLANKS

GET = b"GET / HTTP/1.1\r\nHost: a.test\r\n%b\r\n"
POST = b"POST / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n%b\r\n"
TOO_LARGE = b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n"
CHUNK = b"1\r\na\r\n"
SLOW_HEADER = b"a:%bb\r\n" % (b" " * (MAX_BLANKS + 1))
SCOPE = {"type": "http", "http_version": "1.1", "method": "POST", "raw_path": b"/"}
SCOPE |= {"query_string": b"", "headers": [(b"transfer-encoding", b"chunked")]}


async def relay(guest, server):
    async def keep(request, headers):
        return headers

    async def connect():
        return PacedStream(server, pacer)

    pacer = Pacer()
    await HttpRelay(PacedStream(guest, pacer), "a.test", keep).run(connect)


async def relay_to_port(tunnel, send, receive=trio.sleep_forever, https_ports=()):
    async def dial_listener(port, loopback):
        return tunnel

    guest, network = SimpleNamespace(dial_listener=dial_listener), NetworkSettings()
    network = network.replace(https_ports=https_ports)
    await proxy.to_guest(SCOPE, receive, send, guest, 443, [(b"host", b"a")], network)


@pytest.fixture
def guest():
    """The guest's end, and the relay's."""
    return trio.testing.memory_stream_pair()


@pytest.fixture
def server():
    return trio.testing.memory_stream_pair()


@pytest.fixture(scope="module")
def contexts():
    """A client's, and a server's."""
    authority, client = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(client)
    authority.issue_cert("a.test").configure_cert(server := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    return client, server


def stop_reading(server):
    async def refuse():
        await trio.lowlevel.checkpoint()
        raise trio.BrokenResourceError

    server[1].send_stream.send_all_hook = refuse


async def answer_early(server, context):
    """Answer over TLS, so that the reply is read only after a send has failed."""
    secure = trio.SSLStream(server[0], context, server_side=True)
    await secure.receive_some()
    stop_reading(server)
    await trio.sleep(10)
    await secure.send_all(TOO_LARGE)


async def most_in_one_turn(work, count):
    """The most that `count` grows by while `work` keeps the loop to itself."""
    most, last = 0, count()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(work)
        for _ in range(1000):
            await trio.lowlevel.checkpoint()
            most, last = max(most, count() - last), count()
        nursery.cancel_scope.cancel()
    return most


@pytest.mark.parametrize(("asked", "answered"), [(SLOW_HEADER, b""), (b"", SLOW_HEADER)])
async def test_the_gateway_guards_both_parsers(guest, server, asked, answered):
    await guest[0].send_all(GET % asked)
    await server[0].send_all(OK % answered)
    with pytest.raises(h11.RemoteProtocolError, match="blanks"), first_error():
        await relay(guest[1], server[1])


async def test_the_port_proxy_guards_its_parser(server):
    await server[0].send_all(OK % SLOW_HEADER)
    with pytest.raises(BadGateway, match="blanks"):
        await relay_to_port(server[1], None)


async def test_requests_that_are_sent_ahead_stay_unread(guest, server, nursery):
    await guest[0].send_all(sent := GET % b"" * 50_000)
    nursery.start_soon(relay, guest[1], server[1])
    for _ in range(10):
        assert await server[0].receive_some() == GET % b""
        await trio.testing.wait_all_tasks_blocked()
        await server[0].send_all(OK % b"")
        assert await guest[0].receive_some() == OK % b""
    assert len(await guest[1].receive_some(len(sent))) == len(sent) - CHUNK_SIZE


@pytest.fixture
def events(monkeypatch):
    """One entry for each time that h11 is asked for an event."""
    asked, next_event = [], h11.Connection.next_event
    monkeypatch.setattr(h11.Connection, "next_event", lambda x: asked.append(x) or next_event(x))
    return asked


async def test_a_body_that_is_thrown_away_lets_other_tasks_run(guest, server, events):
    stop_reading(server)
    await guest[0].send_all(POST + CHUNK * 5000)
    assert 0 < await most_in_one_turn(partial(relay, guest[1], server[1]), events.__len__) < 10


async def test_a_flood_of_replies_from_a_port_lets_other_tasks_run(server, events):
    await server[0].send_all(b"HTTP/1.1 103\r\n\r\n" * 1000)
    most = await most_in_one_turn(partial(relay_to_port, server[1], None), events.__len__)
    assert 0 < most <= 2 * proxy.MAX_EVENTS_PER_TURN


@pytest.mark.parametrize("offers", [(b"h2c", b"websocket"), (b"websocket", b"H2C")])
async def test_no_upgrade_to_http2_is_passed_on(guest, server, nursery, offers):
    await guest[0].send_all(GET % (b"Upgrade: %b\r\nUpgrade: %b\r\n" % offers))
    nursery.start_soon(relay, guest[1], server[1])
    assert await server[0].receive_some() == GET % b""


async def test_an_early_reply_over_tls_reaches_the_guest(guest, server, contexts, autojump_clock):
    async def client_context(authorities):
        return contexts[0]

    async def connect_and_relay():
        dialer = Dialer(SimpleNamespace(client_context=client_context), Policy, None, None)
        await relay(guest[1], await dialer.start_tls(server[1], "a.test"))

    async def upload():
        for part in POST, CHUNK, CHUNK, b"0\r\n\r\n":
            await guest[0].send_all(part)
            await trio.sleep(1)

    await gather([connect_and_relay, upload, partial(answer_early, server, contexts[1])])
    assert await guest[0].receive_some() == TOO_LARGE


async def test_an_early_reply_from_a_tls_port_reaches_the_client(server, contexts, autojump_clock):
    async def receive():
        await trio.sleep(1)
        return {"type": "http.request", "body": b"a", "more_body": True}

    async def send(message):
        sent.append(message)

    sent, asking = [], partial(relay_to_port, server[1], send, receive, https_ports=(443,))
    await gather([asking, partial(answer_early, server, contexts[1])])
    assert sent[0]["status"] == 413


async def test_a_tls_port_that_stays_silent_is_given_up(server, autojump_clock):
    with pytest.raises(BadGateway, match="did not speak TLS"), trio.fail_after(3600):
        await relay_to_port(server[1], None, https_ports=(443,))


async def test_a_failed_attempt_to_connect_is_closed_at_once():
    def new_socket(kind):
        made.append(trio.socket.socket(type=kind))
        return made[-1]

    made, node = [], SimpleNamespace(permits=bool)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address, port = not_listening.getsockname()
        with pytest.raises(Refused, match="cannot be reached"):
            await Dialer(node, Policy, None, new_socket).dial(IPv4Address(address), port, None)
    assert [each.fileno() for each in made] == [-1]
