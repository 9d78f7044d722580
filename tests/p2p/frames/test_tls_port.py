"""Authentication and limits of the TLS connections that carry frames."""

import os
import socket
import ssl
from contextlib import asynccontextmanager

import msgpack
import pytest
import trio

from aenv.config import Address
from aenv.errors import Unavailable, Unsupported
from aenv.p2p.frames import certificate, frame_wire, tls_port
from aenv.p2p.frames.certificate import Identity
from aenv.p2p.frames.tls_port import FramePort, listen
from aenv.p2p.transport import address_book
from aenv.p2p.transport.address_book import AddressBook
from aenv.p2p.wire import LENGTH_PREFIX, Unreachable
from aenv.storage.records import Contact
from tests.p2p.peers import ANY_PORT

SECRET = b"the memory of a guest"
REFUSALS = Unreachable, trio.BrokenResourceError


class Network:
    def __init__(self):
        self.leases, self.admitted, self.store_is_down = {}, [], False
        self.host = ANY_PORT.host

    async def look_up(self, node_id):
        if self.store_is_down:
            raise Unavailable("the store is down")
        return self.leases.get(node_id)

    def port(self, node_id, keys=None, address="127.0.0.1:1", *, leased=True):
        keys = keys or Identity(os.urandom(32))
        if leased:
            self.leases[node_id] = Contact(peer_id=keys.peer_id, address=address)
        return FramePort(node_id, keys, AddressBook(self.look_up), self.host)

    async def echo(self, stream, node_id):
        self.admitted.append(node_id)
        while True:
            await stream.send_message(await stream.receive_message(100))

    @asynccontextmanager
    async def server(self, node_id, keys=None, address=ANY_PORT):
        async with await listen(address) as listener, trio.open_nursery() as nursery:
            bound = Address(*listener.socket.getsockname()[:2])
            nursery.start_soon(self.port(node_id, keys, str(bound)).serve, listener, self.echo)
            yield bound
            nursery.cancel_scope.cancel()


@pytest.fixture
def network():
    return Network()


async def echoes(stream):
    await stream.send_message(SECRET)
    return await stream.receive_message(100) == SECRET


async def reaches(port, node_id):
    stream = await port.open(node_id)
    try:
        return await echoes(stream)
    finally:
        stream.close()


async def is_disconnected(tcp):
    with trio.fail_after(3):
        try:
            return await tcp.receive_some() == b""
        except trio.BrokenResourceError:
            return True


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
async def test_two_nodes_with_leases_talk(network, host):
    network.host = host
    async with network.server("a", address=Address(host, 0)):
        assert await reaches(network.port("b"), "a")
    assert network.admitted == ["b"]


async def test_nothing_but_the_greeting_is_readable_on_the_wire(network, nursery):
    seen = bytearray()

    async def copy(source, sink):
        async for chunk in source:
            seen.extend(chunk)
            await sink.send_all(chunk)

    async with network.server("a") as address, await listen(ANY_PORT) as relay:
        relayed = str(Address(*relay.socket.getsockname()))
        network.leases["a"] = network.leases["a"].replace(address=relayed)

        async def relay_one():
            async with (
                await relay.accept() as near,
                await trio.open_tcp_stream(*address) as far,
                trio.open_nursery() as both,
            ):
                both.start_soon(copy, far, near)
                await copy(near, far)
                both.cancel_scope.cancel()

        nursery.start_soon(relay_one)
        assert await reaches(network.port("caller"), "a")
        nursery.cancel_scope.cancel()
    assert b"caller" in seen
    assert SECRET not in seen


@pytest.mark.parametrize("claimed_id", ["outsider", "b", "../secrets/cluster"])
async def test_a_certificate_without_a_lease_is_refused(network, claimed_id):
    network.port("b")
    async with network.server("a"):
        with pytest.raises(REFUSALS):
            await reaches(network.port(claimed_id, leased=False), "a")
    assert network.admitted == []


@pytest.mark.parametrize("shown", ["its own", "none"])
async def test_a_copy_of_a_certificate_is_of_no_use_without_its_key(network, shown):
    owner, thief = Identity(os.urandom(32)), Identity(os.urandom(32))
    network.port("b", owner)
    thief.certificate = owner.certificate  # Which every greeting shows.
    if shown == "none":
        thief.client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        thief.client_context.check_hostname, thief.client_context.verify_mode = False, ssl.CERT_NONE
        thief.client_context.set_alpn_protocols([frame_wire.PROTOCOL])
    async with network.server("a"):
        with pytest.raises(REFUSALS):
            await reaches(network.port("b", thief, leased=False), "a")
    assert network.admitted == []


async def test_another_node_at_a_peers_address_is_not_mistaken_for_it(network):
    async with network.server("a") as address:
        network.port("gone", address=str(address))
        with pytest.raises(Unreachable, match="is not node gone"):
            await network.port("b").open("gone")


async def test_a_peer_with_another_version_is_unsupported(network, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(certificate, "PROTOCOL", "frames/2")
        caller = network.port("b")
    async with network.server("a"):
        with pytest.raises(Unsupported, match="does not speak frames/1"):
            await caller.open("a")
    assert network.admitted == []


async def test_a_revoked_lease_ends_its_connections(network, monkeypatch):
    monkeypatch.setattr(tls_port, "LEASE_CHECK_INTERVAL", 0.05)
    monkeypatch.setattr(address_book, "CACHE_TTL", 0)
    async with network.server("a"):
        stream = await network.port("b").open("a")
        await trio.sleep(0.15)
        assert await echoes(stream)
        del network.leases["b"]
        with trio.fail_after(3), pytest.raises(trio.BrokenResourceError):
            await stream.receive_message(100)
        stream.close()


async def test_known_peers_connect_while_the_store_is_down(network, monkeypatch):
    monkeypatch.setattr(address_book, "CACHE_TTL", 0)
    known, new = network.port("b"), network.port("c")
    async with network.server("a"):
        assert await reaches(known, "a")
        network.store_is_down = True
        assert await reaches(known, "a")
        with pytest.raises(Unavailable, match="the store is down"):
            await new.open("a")


async def test_nodes_that_restart_find_each_other(network, monkeypatch):
    monkeypatch.setattr(tls_port, "REREAD_AFTER", 0)
    caller = network.port("b")
    async with network.server("a") as address:
        assert await reaches(caller, "a")
    for where in address, ANY_PORT:
        async with network.server("a", address=where):
            assert await reaches(caller, "a")
    async with network.server("a"):
        assert await reaches(caller, "a")
        assert await reaches(network.port("b"), "a")


async def test_a_peer_is_found_again_although_its_old_address_is_silent(network, monkeypatch):
    monkeypatch.setattr(tls_port, "REREAD_AFTER", 0)
    monkeypatch.setattr(tls_port, "CONNECT_TIMEOUT", 0.2)
    caller = network.port("b")
    async with network.server("a") as old:
        assert await reaches(caller, "a")
    # A listener whose queue is full ignores callers, as an address that nobody has does.
    with socket.create_server(old, backlog=0), socket.create_connection(old):
        async with network.server("a"):
            with trio.fail_after(5):
                assert await reaches(caller, "a")


async def test_a_caller_sends_from_its_cluster_address(network):
    network.host = "127.0.0.7"
    async with await listen(ANY_PORT) as listener, trio.open_nursery() as nursery:
        network.port("a", address=str(Address(*listener.socket.getsockname())))
        nursery.start_soon(network.port("b").open, "a")
        async with await listener.accept() as tcp:
            assert tcp.socket.getpeername()[0] == network.host
            nursery.cancel_scope.cancel()


async def test_a_lease_with_a_malformed_address_is_unreachable(network):
    network.port("a", address="nonsense")
    with pytest.raises(Unreachable, match="needs HOST:PORT"):
        await network.port("b").open("a")


async def test_a_fault_in_serving_ends_only_its_connection(network, caplog):
    echo = network.echo

    async def fail_for_b(stream, node_id):
        if node_id == "b":
            raise ZeroDivisionError
        await echo(stream, node_id)

    network.echo = fail_for_b
    async with network.server("a"):
        with pytest.raises(REFUSALS):
            await reaches(network.port("b"), "a")
        assert await reaches(network.port("c"), "a")
    assert "ZeroDivisionError" in caplog.text


def framed(message):
    return LENGTH_PREFIX.pack(len(message)) + message


@pytest.mark.parametrize(
    "greeting",
    [b"GET / HTTP/1.1\r\n\r\n", framed(b"\xc1"), framed(msgpack.packb("b")), b"\x01"],
    ids=["HTTP", "no msgpack", "another shape", "unfinished"],
)
async def test_a_bad_greeting_ends_only_its_connection(network, monkeypatch, caplog, greeting):
    async with network.server("a") as address:
        with monkeypatch.context() as patch:
            patch.setattr(tls_port, "GREETING_TIMEOUT", 0.1)
            async with await trio.open_tcp_stream(*address) as tcp:
                await tcp.send_all(greeting)
                assert await is_disconnected(tcp)
        assert await reaches(network.port("b"), "a")
    assert "Traceback" not in caplog.text


async def test_callers_that_never_greet_are_limited_and_cut_off_nobody(network, monkeypatch):
    monkeypatch.setattr(tls_port, "MAX_CONCURRENT_HANDSHAKES", 1)
    async with network.server("a") as address:
        admitted = await network.port("b").open("a")
        assert await echoes(admitted)
        async with await trio.open_tcp_stream(*address):
            assert await echoes(admitted)
            async with await trio.open_tcp_stream(*address) as one_too_many:
                assert await is_disconnected(one_too_many)
            assert await echoes(admitted)
        admitted.close()


async def test_a_caller_over_the_limit_is_refused_immediately(network, monkeypatch):
    monkeypatch.setattr(tls_port, "MAX_CONNECTIONS", 1)
    async with network.server("a"):
        first = await network.port("b").open("a")
        with trio.fail_after(3), pytest.raises(Unreachable):
            await network.port("c").open("a")
        assert await echoes(first)
        first.close()


def test_a_key_always_gives_the_same_id():
    first, again, other = (Identity(bytes([fill]) * 32).peer_id for fill in (1, 1, 2))
    assert first == again != other
