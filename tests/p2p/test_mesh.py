"""Streams, calls and admission, between real iroh endpoints."""

import subprocess
import sys
from functools import partial

import pytest
import trio
import trio.testing

from aenv.config import MIB
from aenv.errors import SandboxEnded, TooLarge, Unavailable, Unsupported
from aenv.p2p.mesh import Advert, Load, Unreachable
from aenv.p2p.transport import address_book, connection_manager
from aenv.tasks import gather
from tests.p2p.peers import echoes, member, write_lease
from tests.support.memory_store import MemoryStore


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
async def pair(store):
    async with member(store, "a") as a, member(store, "b", layers=["x"]) as b:
        yield a.mesh, b.mesh


async def connected_streams(a, b):
    sender, receiver = trio.open_memory_channel(1)

    async def pass_to_test(stream, node_id):
        await sender.send(stream)
        await trio.sleep_forever()

    b.serve("held", pass_to_test)
    return await a.open("b", "held"), await receiver.receive()


def test_a_node_outside_a_cluster_does_not_load_iroh():
    code = "import sys, aenv.p2p.mesh, aenv.sandbox.host; sys.exit('iroh' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_nodes_know_each_other_once_started(pair):
    a, b = pair
    (peer,) = a.peers()
    assert (peer.node_id, peer.load.capacity) == ("b", 10)
    assert peer.holds("x") and not peer.holds("y")
    assert b.is_heard("a") and not b.is_heard("c")


async def test_a_new_advert_spreads(store):
    async with member(store, "a") as a, member(store, "b") as b:
        b.advert = Advert(Load(7, 10, 2, accepting=False), ["y"])
        with trio.fail_after(5):
            while not a.mesh.peers()[0].holds("y"):  # noqa: ASYNC110
                await trio.sleep(0.05)
        assert a.mesh.peers()[0].load == b.advert.load


async def test_streams_conform_to_trio(pair):
    await trio.testing.check_half_closeable_stream(partial(connected_streams, *pair), None)


async def test_closing_delivers_and_aborting_breaks(pair):
    ours, theirs = await connected_streams(*pair)
    await ours.send_all(bytes(MIB))
    await ours.aclose()
    assert sum([len(chunk) async for chunk in theirs]) == MIB

    ours, theirs = await connected_streams(*pair)
    ours.abort()
    with pytest.raises(trio.BrokenResourceError):
        await theirs.receive_some()


async def test_a_stream_that_nobody_reads_holds_up_only_itself(pair):
    ours, _ = await connected_streams(*pair)
    with trio.move_on_after(0.5) as blocked:
        await ours.send_all(bytes(32 * MIB))
    assert blocked.cancelled_caught
    assert await echoes(pair[0], "b")


async def test_a_thousand_streams_can_be_open_together(pair):
    streams = await gather([partial(pair[0].open, "b", "echo")] * 1000)
    await streams[-1].send_all(b"last")
    assert await streams[-1].receive_some() == b"last"


async def test_a_call_carries_values_and_errors(pair):
    a, b = pair

    async def double(content, node_id):
        return {node_id: content * 2}

    async def fail(kind):
        raise {
            "ended": SandboxEnded("gone", reason="killed", last_snapshot_id="s"),
            "third": Unreachable("a third node is dead"),
            "bug": ZeroDivisionError(),
        }[kind]

    b.provide("double", double)
    b.provide("fail", fail)
    assert await a.call("b", "double", content=bytes(MIB), node_id=1) == {1: bytes(2 * MIB)}
    with pytest.raises(SandboxEnded, match=r"^gone$") as ended:
        await a.call("b", "fail", kind="ended")
    assert (ended.value.reason, ended.value.last_snapshot_id) == ("killed", "s")
    for kind in "third", "bug":
        with pytest.raises(Unavailable) as failed:
            await a.call("b", "fail", kind=kind)
        assert not isinstance(failed.value, Unreachable)
    with pytest.raises(TooLarge):
        await a.call("b", "double", content=bytes(65 * MIB))
    with pytest.raises(Unsupported, match="missing"):
        await a.call("b", "missing")
    with pytest.raises(Unsupported, match="missing"):
        await a.open("b", "missing")


async def test_cancelling_a_call_cancels_its_handler(pair):
    a, b = pair
    caller, cancelled = trio.CancelScope(), trio.Event()

    async def hang():
        caller.cancel()
        try:
            await trio.sleep_forever()
        finally:
            cancelled.set()

    b.provide("hang", hang)
    with caller:
        await a.call("b", "hang")
    with trio.fail_after(2):
        await cancelled.wait()


@pytest.mark.parametrize("claimed_id", ["outsider", "b", "../secrets/cluster"])
async def test_a_key_without_a_lease_is_refused(store, pair, claimed_id):
    async with member(store, claimed_id, leased=False) as outsider:
        with pytest.raises(Unreachable, match=r"not in a live lease|malformed"):
            await outsider.mesh.open("a", "echo")
        assert outsider.mesh.peers() == []
    assert [peer.node_id for peer in pair[0].peers()] == ["b"]
    assert await echoes(pair[1], "a")


async def test_a_revoked_lease_ends_its_connections(store, monkeypatch):
    monkeypatch.setattr(connection_manager, "LEASE_CHECK_INTERVAL", 0.1)
    monkeypatch.setattr(address_book, "CACHE_TTL", 0.1)
    async with member(store, "a"), member(store, "b") as b:
        stream = await b.mesh.open("a", "echo")
        await write_lease(store, "b", b.transport.contact, released=True)
        with trio.fail_after(3), pytest.raises(trio.BrokenResourceError):
            await stream.receive_some()


async def test_known_peers_work_while_the_store_is_down(store, monkeypatch):
    monkeypatch.setattr(address_book, "CACHE_TTL", 0)
    async with member(store, "a") as a, member(store, "b") as b:
        store.is_down = True
        assert await echoes(a.mesh, "b")  # The first connection in this direction.
        assert await echoes(b.mesh, "a")


async def test_a_node_without_a_lease_is_unreachable(pair):
    with pytest.raises(Unreachable, match="not in the cluster"):
        await pair[0].open("nobody", "echo")


async def test_a_node_is_found_again_after_a_restart(store):
    async with member(store, "a") as a:
        async with member(store, "b"):
            assert await echoes(a.mesh, "b")
        async with member(store, "b", layers=["new"]):
            assert await echoes(a.mesh, "b")
            assert a.mesh.peers()[0].holds("new")
