"""The HTTP/1 server, with small apps and a raw client."""

import httpx
import pytest
import trio
import trio.testing
from h2.connection import H2Connection

from aenv import sockets
from aenv.api import http1, server
from aenv.api.asgi import send_reply
from aenv.api.connection import KEEP_ALIVE_TIMEOUT, mark_authorized, while_connected
from aenv.api.exchange import Exchange
from aenv.config import MIB, Address

GET = b"GET /%b HTTP/1.1\r\nHost: a\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: a\r\n%b\r\n\r\n"
START = {"type": "http.response.start", "status": 200}


@pytest.fixture
def connect(nursery):
    async def connect(app, offer=None):
        (listener,) = await server.listen(Address("127.0.0.1", 0))
        nursery.start_soon(server.HttpServer(app, offer=offer).serve, [listener])
        return await trio.open_tcp_stream(*listener.socket.getsockname())

    return connect


async def echo(scope, receive, send):
    with while_connected(scope):
        body = scope["raw_path"] + await Exchange(scope, receive, send).read_all(8 * MIB)
        await send_reply(send, 200, [(b"content-length", b"%d" % len(body))], body)


async def read_until(stream, end):
    received = b""
    while not received.endswith(end):
        more = await stream.receive_some()
        assert more, received
        received += more
    return received


async def read_all(stream):
    return b"".join([chunk async for chunk in stream])


async def test_pipelined_requests_are_answered_in_order(connect):
    async with await connect(echo) as client:
        chunked = POST % b"Transfer-Encoding: chunked" + b"1\r\nb\r\n2\r\nod\r\n1\r\ny\r\n0\r\n\r\n"
        await client.send_all(GET % b"first" + chunked + GET % b"last")
        replies = (await read_until(client, b"/last")).split(b"HTTP/1.1 200")[1:]
        assert [each.split(b"\r\n")[-1] for each in replies] == [b"/first", b"/body", b"/last"]


async def test_a_request_may_come_a_byte_at_a_time(connect):
    async with await connect(echo) as client:
        for byte in POST % b"Content-Length: 2" + b"hi":
            await client.send_all(bytes([byte]))
            await trio.testing.wait_all_tasks_blocked()
        assert (await read_until(client, b"/hi")).startswith(b"HTTP/1.1 200")


async def test_a_client_that_expects_it_is_told_to_continue(connect):
    async with await connect(echo) as client:
        await client.send_all(POST % b"Content-Length: 2\r\nExpect: 100-continue")
        assert (await read_until(client, b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
        await client.send_all(b"hi")
        assert (await read_until(client, b"/hi")).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("asked", "end"),
    [
        (b"GET /old HTTP/1.0\r\n\r\n", b"\r\n\r\n/old"),
        (b"GET /bare HTTP/1.1\nHost: a\nConnection: close\n\n", b"\r\n\r\n/bare"),
        (b"HEAD /x HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n", b"\r\n\r\n"),
    ],
)
async def test_a_last_request_is_answered_and_its_connection_closed(connect, asked, end):
    async with await connect(echo) as client:
        await client.send_all(asked + GET % b"ignored")
        reply = await read_all(client)
        assert reply.count(b"HTTP/1.1 200") == 1
        assert reply.endswith(end)


@pytest.mark.parametrize(
    "asked",
    [b"\x16\x03\x01", b"GET / HTTP/1.1\r\n\r\n", POST % b"Transfer-Encoding: chunked" + b"z\r\n"],
)
async def test_a_malformed_request_gets_400(connect, asked):
    async with await connect(echo) as client:
        await client.send_all(asked)
        assert (await read_all(client)).startswith(b"HTTP/1.1 400")


async def test_a_body_that_is_cut_short_never_looks_whole(connect):
    async with await connect(echo) as client:
        await client.send_all(POST % b"Content-Length: 9" + b"half")
        await client.send_eof()
        assert (await read_all(client)).startswith(b"HTTP/1.1 400")


async def test_a_failure_is_a_500_before_the_reply_and_a_reset_after(connect, caplog):
    async def fail(scope, receive, send):
        if scope["path"] == "/late":
            await send(START)
        raise ValueError("a bug")

    async with await connect(fail) as client:
        await client.send_all(GET % b"early")
        assert (await read_all(client)).startswith(b"HTTP/1.1 500")
    async with await connect(fail) as client:
        await client.send_all(b"GET /late HTTP/1.0\r\n\r\n")
        with pytest.raises(trio.BrokenResourceError):
            await read_all(client)
    assert [record.levelname for record in caplog.records] == ["ERROR"] * 2


@pytest.mark.parametrize("has_replied", [False, True])
async def test_a_disconnect_cancels_a_handler_only_before_its_reply(connect, has_replied):
    scopes = []

    async def app(scope, receive, send):
        with while_connected(scope) as connected:
            scopes.append(connected)
            await receive()
            if has_replied:
                await send_reply(send, 204, [], b"")
            await trio.sleep_forever()

    async with await connect(app) as client:
        await client.send_all(GET % b"")
        await trio.testing.wait_all_tasks_blocked(0.01)
    await trio.testing.wait_all_tasks_blocked(0.01)
    assert scopes[0].cancelled_caught != has_replied


async def test_a_body_is_read_no_faster_than_its_handler_takes_it(connect, nursery, monkeypatch):
    sizes, receive_some, may_read = [], sockets.receive, trio.Event()

    async def counted(*arguments):
        sizes.append(len(content := await receive_some(*arguments)))
        return content

    async def slow(scope, receive, send):
        await may_read.wait()
        await echo(scope, receive, send)

    monkeypatch.setattr(sockets, "receive", counted)
    async with await connect(slow) as client:
        body = bytes(4 * MIB) + b"end"
        nursery.start_soon(client.send_all, POST % b"Content-Length: %d" % len(body) + body)
        await trio.testing.wait_all_tasks_blocked(0.01)
        assert 0 < sum(sizes) <= (http1.MAX_UNREAD_PIECES + 1) * sockets.RECEIVE_SIZE
        may_read.set()
        assert (await read_until(client, b"end")).endswith(b"\r\n\r\n/" + body)


async def test_a_write_outlasts_its_cancellation_but_not_an_interruption(connect):
    exchanges, scope_of_write = [], trio.CancelScope()

    async def flood(scope, receive, send):
        mark_authorized(scope)
        exchanges.append(exchange := Exchange(scope, receive, send))
        await exchange.start(200)
        with scope_of_write:
            await exchange.write(bytes(64 * MIB))
            await trio.sleep_forever()

    async with await connect(flood) as client:
        await client.send_all(GET % b"")
        await trio.testing.wait_all_tasks_blocked(0.01)
        scope_of_write.cancel()
        await trio.testing.wait_all_tasks_blocked(0.01)
        assert not scope_of_write.cancelled_caught
        exchanges[0].interrupt_write()
        await trio.testing.wait_all_tasks_blocked(0.01)
        assert scope_of_write.cancelled_caught
        with pytest.raises(trio.BrokenResourceError):
            await read_all(client)


async def test_only_an_idle_connection_times_out(connect, mock_clock):
    async def slow(scope, receive, send):
        await trio.sleep(3 * KEEP_ALIVE_TIMEOUT)
        await echo(scope, receive, send)

    mock_clock.autojump_threshold = 0.02
    async with await connect(slow) as client:
        await client.send_all(GET % b"slow")
        assert (await read_all(client)).endswith(b"/slow")
        assert trio.current_time() == 4 * KEEP_ALIVE_TIMEOUT


async def test_a_connection_is_offered_between_requests_with_all_that_was_read(connect):
    offered = []
    async with await connect(echo, lambda _, received: offered.append(received)) as client:
        await client.send_all(GET % b"a" + GET % b"b")
        await read_until(client, b"/b")
        await client.send_all(GET % b"c")
        await read_until(client, b"/c")
    assert offered == [GET % b"a" + GET % b"b", GET % b"b", GET % b"c"]


async def test_http2_serves_the_same_app_and_cancels_it_on_a_disconnect(connect):
    was_cancelled = trio.Event()

    async def app(scope, receive, send):
        if scope["path"] != "/hang":
            return await echo(scope, receive, send)
        with while_connected(scope):
            await trio.sleep_forever()
        return was_cancelled.set()

    async with await connect(app) as stream:
        url = "http://{}:{}".format(*stream.socket.getpeername())
    async with httpx.AsyncClient(base_url=url, http1=False, http2=True, trust_env=False) as client:
        reply = await client.post("/", content=(body := bytes(MIB)))
        assert (reply.http_version, reply.content) == ("HTTP/2", b"/" + body)
        with pytest.raises(httpx.ReadTimeout):
            await client.get("/hang", timeout=0.1)
    await was_cancelled.wait()


async def test_only_the_exact_preface_begins_http2(connect):
    async with await connect(echo) as client:
        await client.send_all(
            b"pri * HTTP/2.0\r\n\r\n" + b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 2000
        )
        assert b"HTTP/1.1 431" in await read_all(client)


async def test_a_half_close_may_come_before_an_upgrade(connect):
    async def switch(scope, receive, send):
        with while_connected(scope):
            await trio.sleep(0.05)
            stream, early = await scope["state"]["hijack"]()
            await stream.send_all(b"switched " + early + await read_all(stream))

    for early in b"", b"early":
        async with await connect(switch) as client:
            await client.send_all(POST % b"Connection: upgrade\r\nUpgrade: tcp" + early)
            await client.send_eof()
            assert await read_all(client) == b"switched " + early


async def test_http2_gives_up_a_reply_that_its_client_left_unread(connect):
    has_begun, has_ended = trio.Event(), trio.Event()

    async def flood(scope, receive, send):
        await receive()
        has_begun.set()
        await send_reply(send, 200, [], bytes(MIB))
        has_ended.set()

    asking = H2Connection()
    asking.initiate_connection()
    head = {":method": "GET", ":path": "/", ":scheme": "http", ":authority": "a"}
    asking.send_headers(1, head.items(), end_stream=True)
    async with await connect(flood) as client:
        await client.send_all(asking.data_to_send())
        await has_begun.wait()
        await trio.testing.wait_all_tasks_blocked(0.01)
        assert not has_ended.is_set()
    await has_ended.wait()
