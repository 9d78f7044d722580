"""A caller without a credential changes nothing, and costs a fixed amount, which is counted.

The router, leases, gossip and managers are real. They run in the simulation's virtual time.
"""

import json
import logging
import re
from collections import Counter
from dataclasses import fields
from functools import partial
from types import SimpleNamespace
from urllib.parse import unquote, urlencode

import pytest
import trio
import trio.testing
from e2b.sandbox.signature import get_signature

from aenv import logs, sockets
from aenv.api import server, signed_urls
from aenv.api.anonymous import AnonymousLookup
from aenv.api.asgi import send_json
from aenv.api.connection import MAX_HEADERS
from aenv.api.control.app import OPERATIONS, control_plane
from aenv.api.control.services import Services
from aenv.api.credentials import Credentials
from aenv.api.router import Router
from aenv.cluster.membership import Membership
from aenv.config import KIB, MIB, Address
from aenv.errors import Busy
from aenv.ids import new_sandbox_id
from aenv.storage.audit_log import AuditLog
from aenv.storage.pins import Pins
from aenv.storage.records import NetworkSettings
from tests.cluster.conftest import simulate  # noqa: F401
from tests.cluster.fakes import FakeConnectionManager
from tests.cluster.simulation import SETTINGS
from tests.compatibility.interface import ENVD_ROUTES, NODE_ROUTES
from tests.support.harness import eventually
from tests.support.memory_store import MemoryStore

PRIVATE = SETTINGS.replace(network=NetworkSettings(public=False), auto_resume=True)
DOCUMENTED = [f"{each.method} {each.path}" for each in OPERATIONS]
# Every other route must answer 401.
OPEN = {"GET /health": 204, "GET /openapi.json": 200}
WRONG_TOKENS = {"x-access-token": "0" * 64, "e2b-traffic-access-token": "0" * 64}
STORE_CALLS = "get", "list", "walk", "put", "compare_and_swap", "delete"


class Client:
    """Calls a simulated node's router, and counts what all nodes do because of the call."""

    def __init__(self, node, credentials, work):
        node.disk_pressure = SimpleNamespace(**vars(node.disk_pressure) | {"state": "ok"})
        parts = {each.name: getattr(node, each.name, None) for each in fields(Services)}
        store = node.simulation.store
        parts |= {"credentials": credentials, "store": store, "audit_log": AuditLog(store)}
        services = Services(**parts)
        self.router = Router(control_plane(services), services, node.forwarder, is_first_hop=True)
        self.node, self.credentials, self.work = node, credentials, work

    async def ask(self, route, headers=(), to=None, port=49983):
        """Return the status. `work` then holds the counts, and `body` the reply."""
        method, target = route.split()
        path, _, query = target.partition("?")
        routing = {"e2b-sandbox-id": to, "e2b-sandbox-port": str(port)} if to else {}
        scope = {
            "type": "http",
            "http_version": "1.1",
            "scheme": "http",
            "method": method,
            "path": unquote(path),
            "raw_path": path.encode(),
            "query_string": query.encode(),
            "headers": [(k.encode(), v.encode()) for k, v in (routing | dict(headers)).items()],
            "state": {
                "connection": SimpleNamespace(is_hijacked=False),
                "while_connected": trio.CancelScope(),
            },
        }
        sent = []

        async def receive():
            self.work["pieces of body"] += 1
            await trio.sleep_forever()

        async def send(message):
            sent.append(message)

        self.work.clear()
        await self.router(scope, receive, send)
        self.body = b"".join(each.get("body", b"") for each in sent)
        return sent[0]["status"]

    async def create(self, settings, *, paused):
        with Pins() as pins:
            base = await self.node.catalog.resolve("base")
            snapshot = await self.node.catalog.open(base.build.snapshot_id, pins)
            (record,) = await self.node.manager.start(snapshot, settings, None, [{}])
        sandbox = await self.node.manager.find(record.id)
        if paused:
            await sandbox.pause()
        return sandbox

    def signed(self, sandbox_id, path="a b"):
        signature = get_signature(path, "read", None, self.credentials.access_token(sandbox_id))
        return "GET /files?" + urlencode({"path": path, "signature": signature["signature"]})


@pytest.fixture
def run_scenario(simulate, monkeypatch, caplog):  # noqa: F811
    """Runs `scenario(*clients)`, with one client for each of the three nodes."""
    work, store = Counter(), MemoryStore()
    caplog.set_level(logging.INFO)

    def count(owner, method, name):
        original = getattr(owner, method)

        def counted(*arguments, **options):
            if logs.current_request():
                work[name] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, method, counted)

    for method in STORE_CALLS:
        count(store, method, method)
    count(FakeConnectionManager, "open", "peer calls")
    count(Membership, "suspect", "lease watches")
    count(Credentials, "access_token", "tokens")
    count(logging.Logger, "handle", "log lines")

    def run(scenario):
        async def with_clients(simulation):
            credentials = await Credentials.load(store)
            await scenario(*(Client(x, credentials, work) for x in simulation.nodes.values()))

        assert simulate(0, store, with_clients).faults == []

    return run


def at_most(**limits):
    return Counter({name.replace("_", " "): limit for name, limit in limits.items()})


def test_every_route_refuses_a_caller_without_a_credential_before_any_work(run_scenario):
    async def scenario(owner, other, _):
        sandbox = await owner.create(PRIVATE, paused=True)
        before = sandbox.record
        for client in owner, other:
            for route in *DOCUMENTED, *NODE_ROUTES, "GET /files", "GET /none", "POST /health":
                request = re.sub(r"{\w+}", sandbox.id, route) + "?a=%ff"
                headers = {"idempotency-key": "a", "content-length": "9" * 10}
                assert await client.ask(request, headers) == OPEN.get(route, 401), route
                assert not client.work, route
                # An unknown key may be a new one.
                assert await client.ask(request, {"x-api-key": "wrong"}) == OPEN.get(route, 401)
                assert client.work <= at_most(get=1), route
            forged = client.signed("another")
            for route in {*ENVD_ROUTES, "GET /none", forged} - {"GET /health"}:
                for headers in {}, WRONG_TOKENS, {"x-api-key": client.credentials.api_key}:
                    assert await client.ask(route, headers, sandbox.id) == 401, route
                    assert client.work <= at_most(tokens=1), route
            assert await client.ask("OPTIONS /files", to=sandbox.id) == 204
            assert not client.work
        assert sandbox.record == before

    run_scenario(scenario)


def test_a_private_sandbox_is_neither_woken_nor_adopted(run_scenario):
    async def scenario(owner, other, _):
        running, paused = [await owner.create(PRIVATE, paused=each) for each in (False, True)]
        assert await owner.ask("GET /health", to=running.id) == 204
        await running.suspend(commit=True)  # As by a restart, which does not show.
        assert await owner.ask("GET /health", to=running.id) == 204
        before = paused.record

        async def knock(client, limit):
            for headers in {}, WRONG_TOKENS:
                for port, status in (49983, 502), (8000, 403):
                    assert await client.ask("GET /health", headers, paused.id, port) == status
                    assert client.work <= limit

        await knock(owner, at_most(tokens=1))
        owner.node.reaches_peers = False
        await knock(other, at_most(tokens=1, peer_calls=1, get=1))
        assert paused.record == before
        assert (await owner.node.ownership.records.get(paused.id)).record == before
        assert paused.id not in other.node.manager.registry

    run_scenario(scenario)


def test_a_public_sandbox_that_has_moved_is_found_with_or_without_the_store(run_scenario):
    async def scenario(origin, owner, other):
        name = (await origin.create(SETTINGS, paused=True)).id
        await (await owner.node.manager.find(name)).connect(3600)
        node, store = other.node, MemoryStore()
        find = AnonymousLookup(node.manager, node.simulation.store, node.peers, node.forwarder).find
        assert (await find(name)).owner == owner.node.id
        store.is_down = True
        stream = await AnonymousLookup(node.manager, store, node.peers, node.forwarder).find(name)
        assert stream.far is owner.node

    run_scenario(scenario)


def test_the_console_is_served_from_memory(run_scenario):
    async def scenario(client, *_):
        for path, status in {
            "": 200,
            "/a?b": 200,
            "/static/main.js": 200,
            "/static/a": 404,
        }.items():
            for headers in {}, {"x-api-key": "wrong"}:
                assert await client.ask(f"GET /ui{path}", headers) == status
                assert not client.work and len(client.body) < 16 * KIB

    run_scenario(scenario)


def test_an_unknown_id_costs_one_call_and_one_read(run_scenario):
    async def scenario(first, second, _):
        for origin in first.node.id, second.node.id, "nobody":
            for port in 49983, 8000:
                assert await first.ask("GET /health", to=new_sandbox_id(origin), port=port) == 502
                assert first.work <= at_most(tokens=1, peer_calls=1, get=1)
        assert await first.ask("GET /", to=new_sandbox_id(second.node.id), port=8000) == 502
        assert first.work == at_most(peer_calls=1, get=1)
        assert await first.ask("GET /", to="x" * 60_000, port=8000) == 502
        assert not first.work and len(first.body) < KIB

    run_scenario(scenario)


def test_the_health_of_a_stopping_node_is_not_logged(run_scenario):
    async def scenario(client, *_):
        client.node.manager.admission.is_stopping = True
        assert await client.ask("GET /health") == 503
        assert not client.work
        client.node.manager.admission.is_stopping = False

    run_scenario(scenario)


def test_a_url_that_no_token_could_sign_starts_no_search(run_scenario):
    async def scenario(client, *_):
        await client.create(PRIVATE, paused=True)
        for route in (
            "GET /files?signature=x&path=" + "a" * 60_000,
            client.signed("another", "a" * 60_000),
            client.signed("another") + "&" * 1000,
            client.signed("another") + "&signature_expiration=1",
            client.signed("another") + "&signature_expiration=" + "9" * 1000,
            "GET /files?signature=x&path=a",
        ):
            assert await client.ask(route) == 401
            assert not client.work

    run_scenario(scenario)


def test_a_signed_url_is_found_on_any_node_and_then_remembered(run_scenario):
    async def scenario(owner, other, third):
        # It is found, and only then said not to be running.
        sandbox = await owner.create(PRIVATE.replace(auto_resume=False), paused=True)
        url = owner.signed(sandbox.id, "/é" * 1365)
        assert await owner.ask(url) == 502
        assert await owner.ask(url) == 502
        assert owner.work["tokens"] == 0
        assert await other.ask(other.signed("another")) == 401
        assert other.work <= at_most(tokens=1, peer_calls=2)
        third.node.reaches_peers = False
        assert await other.ask(other.signed("another")) == 503
        assert third.node.id in json.loads(other.body)["message"]
        third.node.reaches_peers = True

    run_scenario(scenario)


async def test_searches_share_a_fixed_rate_and_recent_sandboxes_pass_them(autojump_clock, nursery):
    credentials, tried = await Credentials.load(MemoryStore()), []
    names = [new_sandbox_id("aaaaaa") for _ in range(10_000)]
    search = signed_urls.SignerSearch(
        credentials,
        SimpleNamespace(admitted=set(), sandboxes=dict.fromkeys(names)),
        None,  # No search gets as far as parked sandboxes.
        SimpleNamespace(provide=lambda *_: None, has_workers=False),
    )

    def signed_for(name):
        token = credentials.access_token(name)
        return SimpleNamespace(is_made_with=lambda other: tried.append(other) or other == token)

    find = partial(search.find, ask_peers=False)
    assert await find(signed_for(names[-1])) == names[-1]
    tried.clear()
    for _ in range(signed_urls.MAX_SEARCHES):
        nursery.start_soon(find, signed_for("another"))
    await trio.sleep(9.5 * signed_urls.BATCH_INTERVAL)
    assert 0 < len(tried) <= 10 * signed_urls.BATCH_SIZE + signed_urls.MAX_SEARCHES
    with pytest.raises(Busy):
        await find(signed_for("another"))
    assert await find(signed_for(names[-1])) == names[-1]
    nursery.cancel_scope.cancel()


@pytest.fixture
async def connection(nursery, monkeypatch):
    """A stream to a real HTTP server that refuses everything."""
    monkeypatch.setattr(server, "LINGER_TIMEOUT", 0.3)

    async def refuse(scope, receive, send):
        await send_json(send, 401, {})

    (listener,) = await server.listen(Address("127.0.0.1", 0))
    nursery.start_soon(server.HttpServer(refuse).serve, [listener])
    async with await trio.open_tcp_stream(*listener.socket.getsockname()) as stream:
        yield stream


@pytest.mark.parametrize("piece", [b"x" * MIB, b"x"], ids=["large pieces", "tiny pieces"])
async def test_the_body_of_a_refused_request_is_left_unread(connection, monkeypatch, piece):
    sizes, receive = [], sockets.receive

    async def counted(*arguments):
        sizes.append(len(content := await receive(*arguments)))
        return content

    monkeypatch.setattr(sockets, "receive", counted)
    await connection.send_all(b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n")
    assert (await connection.receive_some()).startswith(b"HTTP/1.1 401")
    with pytest.raises(trio.BrokenResourceError):
        while True:
            await connection.send_all(
                b"%x\r\n%b\r\n" % (len(piece), piece) * (KIB // len(piece) or 1)
            )
    assert KIB < sum(sizes) < (server.MAX_ANONYMOUS_DRAIN_SIZE if len(piece) > 1 else 0) + MIB


@pytest.mark.parametrize(("more", "status"), [(0, b"401"), (2, b"431")])
async def test_the_number_of_headers_is_limited(connection, more, status):
    headers = b"Host: a\r\n" + b"a: b\r\n" * (MAX_HEADERS - 1 + more)
    await connection.send_all(b"GET / HTTP/1.1\r\n%b\r\n" % headers)
    assert (await connection.receive_some()).split()[1] == status


async def test_a_malformed_request_is_logged_only_for_debugging(connection, caplog):
    caplog.set_level(logging.DEBUG, server.log.name)
    upgrade = b"Connection: Upgrade\r\nUpgrade: h2c\r\nHTTP2-Settings: a"
    await connection.send_all(b"GET / HTTP/1.1\r\nHost: a\r\n%b\r\n\r\n" % upgrade)
    await trio.to_thread.run_sync(eventually, lambda: caplog.records)
    assert [(x.levelname, x.message) for x in caplog.records] == [("DEBUG", "a connection failed")]


@pytest.mark.parametrize("turns", range(8))
async def test_a_client_that_hangs_up_as_it_is_refused_logs_nothing(nursery, caplog, turns):
    has_ended = trio.Event()

    async def refuse(scope, receive, send):
        client.socket.close()
        for _ in range(turns):
            await trio.lowlevel.checkpoint()
        try:
            await send_json(send, 401, {})
        finally:
            has_ended.set()

    (listener,) = await server.listen(Address("127.0.0.1", 0))
    nursery.start_soon(server.HttpServer(refuse).serve, [listener])
    client = await trio.open_tcp_stream(*listener.socket.getsockname())
    sockets.send_now(client.socket, b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n")
    await has_ended.wait()
    await trio.testing.wait_all_tasks_blocked()
    assert not caplog.text
