"""HTTP, event streams and WebSockets to the ports of a guest."""

import hashlib
import select
import socket
from contextlib import ExitStack
from functools import partial

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from aenv.vm.guest.link import MAX_CONNECTIONS
from tests.api import upgrading
from tests.api.guest_server import BLOCK, LISTENERS
from tests.api.helpers import routing, start_server
from tests.support.harness import WAIT_TIMEOUT, descriptors, eventually, run

pytestmark = pytest.mark.vm

BLOCKS = 256
OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture(scope="module")
def served(node):
    sandbox = node.create()
    start_server(sandbox)
    yield sandbox
    sandbox.kill()


@pytest.fixture(scope="module")
def template(served):
    """A template whose sandboxes have the server running."""
    snapshot_id = served.create_snapshot().snapshot_id
    yield snapshot_id
    served.delete_snapshot(snapshot_id)


@pytest.fixture
def web(node):
    with httpx.Client(base_url=node.url, timeout=WAIT_TIMEOUT, trust_env=False) as client:
        yield client


@pytest.fixture
def port(web, served):
    """A client whose requests go to the shared server."""
    web.headers.update(routing(served))
    return web


def websocket(node, path, headers, **options):
    url = node.url.replace("http", "ws") + path
    patience = {"open_timeout": WAIT_TIMEOUT, "close_timeout": WAIT_TIMEOUT, "ping_interval": None}
    return connect(url, additional_headers=headers, proxy=None, **patience, **options)


def bare_request(node, path, headers):
    client = socket.create_connection(("127.0.0.1", node.port), WAIT_TIMEOUT)
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    client.sendall(f"GET {path} HTTP/1.1\r\nHost: test\r\n{lines}\r\n".encode())
    return client


def wait_for_record(sandbox, name, text):
    eventually(lambda: run(sandbox, f"cat /tmp/{name} || true") == text, f"{name} to say {text}")


def test_the_three_kinds_of_routing(web, served):
    path = "/a%20b/%2F/%C3%A9//x?q=%25+1&q=2"
    ours = {"x-agentenv-sandbox-id": served.sandbox_id, "x-agentenv-target-port": "8000"}
    by_host = {"Host": served.get_host(8000)}
    for prefix, headers in (("", routing(served)), ("", by_host), ("/proxy", ours)):
        seen = web.get(prefix + path, headers=headers).json()
        assert seen["path"] == path
        assert not [name for name in seen["headers"] if "sandbox" in name or "agentenv" in name]
    assert web.get("/proxy", headers=ours).json()["path"] == "/"
    for path in ("/proxy/x", "/health", "/files", "/sandboxes"):  # All are the guest's own.
        assert web.get(path, headers=by_host).json()["path"] == path


@pytest.mark.parametrize("number", LISTENERS, ids=LISTENERS.values())
def test_any_listener_is_reachable(web, served, number):
    assert web.get("/", headers=routing(served, number)).status_code == 200


def test_a_listener_on_an_address_that_the_guest_added(web, served):
    for number, address in (8100, "10.9.8.7"), (8101, "fd00::7"):
        host = f"[{address}]" if ":" in address else address
        script = f"ip address add {address} dev lo; httpd -p {host}:{number} -h /etc"
        run(served, f"PATH=/.aenv/bin; {script}", user="root")
        assert web.get("/hostname", headers=routing(served, number)).text == "sandbox\n"


def test_methods_and_headers_pass_but_secrets_do_not(node, port, served):
    token = served.connection_config.sandbox_headers["X-Access-Token"]
    secrets = {
        "X-API-Key": node.key,
        "Authorization": f"Bearer {node.key}",
        "X-Access-Token": token,
    }
    for method in ("GET", "POST", "PUT", "DELETE", "OPTIONS"):
        reply = port.request(method, "/", headers={"X-Mine": "kept", **secrets})
        assert (reply.json()["method"], reply.json()["headers"]["x-mine"]) == (method, "kept")
        assert node.key not in reply.text
        assert token not in reply.text
    assert {"Host", "X-Mine"} <= set(reply.json()["names"])
    assert reply.headers.get_list("set-cookie") == ["a=1", "b=2"]
    assert "Basic eDp5" in port.get("/", auth=("x", "y")).text
    assert int(port.head("/").headers["content-length"]) > 0


def test_large_bodies_both_ways(port):
    body = BLOCK * BLOCKS
    assert port.get(f"/blocks/{BLOCKS}").content == body
    for content in (body, iter([BLOCK] * BLOCKS)):
        assert port.put("/", content=content).json()["md5"] == hashlib.md5(body).hexdigest()


def test_a_body_in_cleartext_http2(node, served):
    with httpx.Client(http1=False, http2=True, timeout=WAIT_TIMEOUT, trust_env=False) as client:
        reply = client.post(node.url, headers=routing(served), content=iter([b"a", b"b"]))
    assert reply.json()["md5"] == hashlib.md5(b"ab").hexdigest()


def test_an_early_error_arrives_during_the_upload(port):
    reply = port.put("/refusal", content=BLOCK * 64)
    assert (reply.status_code, reply.text) == (413, "no")


def test_events_arrive_at_once_and_a_disconnect_gets_through(port, served):
    with port.stream("GET", "/events/reader") as reply:
        assert next(reply.iter_lines()) == "data: first"
    wait_for_record(served, "reader", "hung up")


def test_a_disconnect_before_the_reply_gets_through(node, served):
    with bare_request(node, "/silence/early", routing(served)):
        wait_for_record(served, "early", "waiting")
    wait_for_record(served, "early", "hung up")


def test_closed_connections_leave_no_descriptors(node, served):
    before = len(descriptors(node.pid))
    for path, headers in [("/", routing(served)), ("/health", {})] * 20:
        with bare_request(node, path, headers) as client:
            assert client.recv(1)
    eventually(lambda: len(descriptors(node.pid)) < before + 15, "the node to close them")


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"SSH-2.0-garbage\r\n\r\n",
        OK + b"Content-",
        OK + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        OK + b"X: " + b"y" * 200_000,
        b"HTTP/1.1 101 Unasked\r\nUpgrade: websocket\r\n\r\n",
    ],
    ids=["nothing", "garbage", "half a head", "two lengths", "an endless head", "a switch"],
)
def test_an_invalid_reply_is_a_bad_gateway(port, reply):
    answer = port.post("/verbatim", content=reply)
    assert answer.status_code == 502
    assert "gave no valid reply" in answer.json()["message"]


@pytest.mark.parametrize(
    "rest", [b"Content-Length: 9\r\n\r\nhalf", b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"]
)
def test_a_reply_that_stops_halfway_does_not_look_whole(port, rest):
    with pytest.raises(httpx.TransportError):
        port.post("/verbatim", content=OK + rest)


def test_replies_of_every_framing(port):
    assert port.post("/verbatim", content=b"HTTP/1.0 200 OK\r\n\r\nto EOF").text == "to EOF"
    hinted = b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 204 None\r\n\r\n"
    assert port.post("/verbatim", content=hinted).status_code == 204


def test_wrong_destinations(web, served):
    closed = web.get("/", headers=routing(served, 9))
    assert closed.status_code == 502
    assert "port is not open" in closed.json()["message"]
    for unknown in ("a" * 20, "../x"):
        reply = web.get("/", headers={"E2b-Sandbox-Id": unknown, "E2b-Sandbox-Port": "80"})
        assert reply.json() == {
            "code": 502,
            "message": "The sandbox was not found",
            "sandboxId": unknown,
            "port": 80,
        }
    for number in (0, 65536, "http", "-1"):
        assert web.get("/", headers=routing(served, number)).status_code == 400
    assert web.get("/proxy/x").status_code == 400


def test_a_websocket_carries_everything_unchanged(node, served):
    options = {"subprotocols": ["one", "two"], "max_size": None}
    with websocket(node, "/websocket/polite", routing(served), **options) as peer:
        assert (peer.subprotocol, peer.recv()) == ("two", f"127.0.0.1:{node.port}")
        for message in ("text 🙂", "", b"\0\xff", BLOCK * 32):
            peer.send(message)
            assert peer.recv() == message
        assert peer.ping().wait(WAIT_TIMEOUT)
        peer.close(4001, "done")
    wait_for_record(served, "polite", "4001 done")


def test_either_end_of_a_websocket_may_close(node, served):
    with websocket(node, "/websocket/asked", routing(served)) as peer:
        peer.recv()
        peer.send("leave")
        with pytest.raises(ConnectionClosed, match=r"4002.*as asked"):
            peer.recv()
    with websocket(node, "/websocket/rude", routing(served)) as peer:
        peer.recv()  # Unread, the greeting would turn the close into a reset.
        peer.socket.shutdown(socket.SHUT_RDWR)
    wait_for_record(served, "rude", "hung up")


def test_refused_websockets_keep_their_status(node, served):
    cases = [(routing(served), 413), (routing(served, 9), 502), (routing(served, 49983), 404)]
    for headers, status in [*cases, ({}, 404)]:
        with pytest.raises(InvalidStatus) as refused:
            websocket(node, "/refusal", headers).__enter__()
        assert refused.value.response.status_code == status
        assert refused.value.response.body


@pytest.mark.parametrize("check", upgrading.CHECKS, ids=lambda check: check.__name__)
def test_any_upgrade(node, served, check):
    check(partial(socket.create_connection, ("127.0.0.1", node.port), WAIT_TIMEOUT), served)


def test_a_declined_upgrade_is_an_ordinary_reply(port):
    for _ in range(2):
        seen = port.get("/", headers={"Connection": "Upgrade", "Upgrade": "tcp"}).json()
        assert seen["headers"]["upgrade"] == "tcp"


def test_no_guest_gets_an_http2_connection_to_the_nodes_own_address(node, port, served):
    with bare_request(node, "/mirror", routing(served) | upgrading.H2C) as client:
        head = client.recv(4096)
    assert head.startswith(b"HTTP/1.1 101")
    assert b"x-mine" not in head.lower()
    seen = port.post("/", headers=upgrading.H2C, content=b"body").json()["headers"]
    assert not {"upgrade", "http2-settings"} & seen.keys()


def test_a_reply_without_a_length_that_is_reset_does_not_look_whole(port, served):
    with port.stream("GET", "/crash/plain") as reply:
        chunks = reply.iter_bytes()
        assert next(chunks) == b"half"
        served.files.write("/tmp/plain", "")
        with pytest.raises(httpx.TransportError):
            next(chunks)


def test_traffic_tokens_and_host_masking(node, web, create, template):
    network = {"allow_public_traffic": False, "mask_request_host": "app.test:${PORT}"}
    private = create(template, network=network)
    assert private.get_info().network == network
    (child,) = private.fork()
    by_host = {"Host": private.get_host(8000)}
    for wrong in ("", "wrong", child.traffic_access_token):
        reply = web.get("/", headers={**by_host, "e2b-traffic-access-token": wrong})
        assert reply.status_code == 403
    assert web.get("/", headers=routing(child)).status_code == 403
    with pytest.raises(InvalidStatus, match="403"):
        websocket(node, "/websocket/x", routing(private)).__enter__()

    token = {"e2b-traffic-access-token": private.traffic_access_token}
    seen = web.get("/", headers=by_host | token).json()["headers"]
    assert (seen["host"], seen["x-forwarded-host"]) == ("app.test:8000", by_host["Host"])
    assert "e2b-traffic-access-token" not in seen
    with websocket(node, "/websocket/x", routing(private) | token) as peer:
        assert peer.recv() == "app.test:8000"
    assert run(private, "echo envd needs none") == "envd needs none"


@pytest.mark.parametrize("order", ["kill", "pause"])
def test_open_streams_are_reset_when_the_sandbox_stops(node, web, template, tidy, order):
    sandbox = node.create(template)
    with (
        web.stream("GET", "/events/x", headers=routing(sandbox)) as events,
        websocket(node, "/websocket/x", routing(sandbox)) as peer,
        bare_request(node, "/silence/unanswered", routing(sandbox)) as unanswered,
        bare_request(node, "/blocks/1000000", routing(sandbox)) as unread,
    ):
        peer.recv()
        unread.recv(1)
        wait_for_record(sandbox, "unanswered", "waiting")
        getattr(sandbox, order)()
        with pytest.raises(httpx.ReadError):
            events.read()
        with pytest.raises(ConnectionClosed):
            peer.recv()
        assert unanswered.recv(12) == b"HTTP/1.1 502"
        poller = select.poll()
        poller.register(unread, select.POLLHUP)
        assert poller.poll(WAIT_TIMEOUT * 1000)
    assert "was not found" in web.get("/", headers=routing(sandbox)).json()["message"]


def test_traffic_wakes_a_sandbox_that_asked_for_it(node, web, template, tidy):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sandbox = node.create(template, lifecycle=lifecycle, network={"allow_public_traffic": False})
    sandbox.pause()
    assert web.get("/", headers=routing(sandbox)).status_code == 403
    assert node.info(sandbox)["state"] == "paused"
    token = {"e2b-traffic-access-token": sandbox.traffic_access_token}
    assert web.get("/", headers=routing(sandbox) | token).status_code == 200
    assert node.info(sandbox)["state"] == "running"


@pytest.mark.slow
def test_the_limit_on_open_streams(node, web, sandbox, served):
    # The kernel completes these connections, and nobody has to accept them.
    listen = "import socket as s, time; a = s.create_server(('', 8000), backlog=4096); print()"
    listener = sandbox.commands.run(
        f'python3 -uc "{listen}; time.sleep(9999)"', background=True, timeout=0
    )
    next(iter(listener))
    listener.disconnect()
    with ExitStack() as stack:
        poller, clients = select.poll(), {}
        for _ in range(MAX_CONNECTIONS + 1):
            client = stack.enter_context(bare_request(node, "/", routing(sandbox)))
            clients[client.fileno()] = client
            poller.register(client, select.POLLIN)
        (answered, _), *_ = poller.poll(WAIT_TIMEOUT * 1000)
        assert clients[answered].recv(12) == b"HTTP/1.1 429"
        assert web.get("/", headers=routing(served)).status_code == 200
    eventually(lambda: web.get("/", headers=routing(sandbox, 9)).status_code == 502)
    assert run(sandbox, "echo alive") == "alive"
