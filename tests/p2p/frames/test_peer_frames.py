"""Reads that go to the cache, then to peers, then to the store."""

import random
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import pytest
import trio

from aenv.config import GIB
from aenv.p2p.frames import exchange, frame_wire, peer_selection, tls_port
from aenv.p2p.frames.block_server import join_peers
from aenv.p2p.transport import address_book
from aenv.storage.layers import frame_reader
from aenv.storage.layers.format import FRAME_SIZE, LayerEncoder, layer_key
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.frame_reader import FrameReader
from aenv.storage.records import Contact
from aenv.tasks import gather
from tests.p2p.peers import block_settings, write_lease
from tests.support.memory_store import MemoryStore

FRAMES = 40
CONTENT = random.Random(0).randbytes(FRAMES * FRAME_SIZE)
SCATTERED = range(0, FRAMES, 2)  # So that nothing is prefetched.


@dataclass
class Node:
    reader: FrameReader
    cache: FrameCache


class Cluster:
    def __init__(self, folder):
        self.folder, self.store = folder, MemoryStore()
        encoder = LayerEncoder()
        self.packed = [*encoder.add(0, CONTENT), *encoder.flush()]
        self.index, head = encoder.finish()
        stored = head + b"".join(frame.compressed for frame in self.packed)
        self.store.objects[layer_key(self.index.id)] = stored

    @asynccontextmanager
    async def node(self, node_id, *, holds=(), asks=(), fetches=True, leased=True):
        cache = FrameCache(self.folder / node_id, GIB)
        for number in holds:
            cache.put(self.packed[number].digest, self.packed[number].compressed)
        settings = block_settings(node_id, fetches=fetches)
        async with (
            join_peers(settings, self.store, cache) as (peers, fields),
            trio.open_nursery() as nursery,
        ):
            if leased:
                await write_lease(self.store, node_id, Contact(peer_id="", address="", **fields))
            reader = FrameReader(self.store, cache, nursery, peers)
            peers.hint({self.index.id: asks})
            yield Node(reader, cache)

    async def read(self, node, numbers=range(FRAMES)):
        """Read frames, and return the share of the bytes that came from peers."""
        for number in numbers:
            content = await node.reader.read(self.index, number)
            assert content == CONTENT[number * FRAME_SIZE : (number + 1) * FRAME_SIZE]
        return node.reader.peer_bytes / node.reader.fetched_bytes


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def count_requests(cache, answer):
    asked = []
    cache.get = lambda digest: asked.append(digest) or answer
    return asked


async def test_reads_and_prefetches_come_from_a_peer_and_are_served_on(cluster):
    async with cluster.node("b", asks=["a"]) as b, cluster.node("c", asks=["b"]) as c:
        async with cluster.node("a", holds=range(FRAMES)) as a:
            assert await cluster.read(b) == 1
            assert a.reader.peers.served_bytes == b.reader.peer_bytes
        assert await cluster.read(c) == 1


async def test_what_one_peer_lacks_comes_from_the_next_and_then_the_store(cluster):
    async with (
        cluster.node("a", holds=range(0, FRAMES, 4)) as a,
        cluster.node("b", holds=range(2, FRAMES // 2, 4)),
        cluster.node("c", asks=["a", "b"]) as c,
    ):
        assert await cluster.read(c, SCATTERED) == 0.75
        await cluster.read(c)
        assert a.reader.fetched_bytes == 0


async def test_a_peer_that_keeps_lacking_is_left_alone(cluster):
    async with cluster.node("a") as a, cluster.node("b", asks=["a"]) as b:
        asked = count_requests(a.cache, None)
        assert await cluster.read(b, SCATTERED) == 0
        assert len(asked) == peer_selection.MAX_CONSECUTIVE_MISSES


@pytest.mark.parametrize("wrong", [b"wrong", bytes(2 * FRAME_SIZE)], ids=["short", "too long"])
async def test_a_peer_that_sends_wrong_bytes_is_asked_once(cluster, wrong):
    async with cluster.node("a") as a, cluster.node("b", asks=["a"]) as b:
        asked = count_requests(a.cache, wrong)
        assert await cluster.read(b) == 0
        assert len(asked) == 1


async def test_peers_that_stall_cost_one_short_wait_each(cluster, monkeypatch):
    stalls = []

    async def stall(self, stream, node_id):
        await stream.receive_message(frame_wire.MAX_REQUEST_SIZE)
        stalls.append(node_id)
        await trio.sleep_forever()

    monkeypatch.setattr(exchange, "STALL_TIMEOUT", 0.4)
    monkeypatch.setattr(exchange.FrameExchange, "serve", stall)
    monkeypatch.setattr(peer_selection, "MIN_BACKOFF", 60)
    async with cluster.node("a"), cluster.node("b"), cluster.node("c", asks=["a", "b"]) as c:
        assert await cluster.read(c, [0]) == 0
        assert len(stalls) == 1
        assert await cluster.read(c) == 0
        assert len(stalls) == 2


async def test_a_page_fault_does_not_wait_behind_prefetches(cluster, monkeypatch, nursery):
    stalled = trio.Semaphore(0)

    async def serve_only_single_frames(self, stream, node_id):
        request = await stream.receive_message(frame_wire.MAX_REQUEST_SIZE)
        if request == cluster.packed[0].digest:
            await stream.send_message(cluster.packed[0].compressed)
        else:
            stalled.release()
        await trio.sleep_forever()

    monkeypatch.setattr(exchange, "STALL_TIMEOUT", 60)
    monkeypatch.setattr(exchange.FrameExchange, "serve", serve_only_single_frames)
    several = [cluster.index.frame(1), cluster.index.frame(2)]
    async with cluster.node("a"), cluster.node("b", asks=["a"]) as b:
        with trio.fail_after(5):
            for _ in range(exchange.MAX_REQUESTS_PER_PEER):
                nursery.start_soon(b.reader.peers.fetch, several)
                await stalled.acquire()
            assert await cluster.read(b, [0]) == 1
        nursery.cancel_scope.cancel()


async def test_a_read_keeps_trying_peers_while_the_store_is_down(cluster, monkeypatch, nursery):
    monkeypatch.setattr(frame_reader, "PEER_SEARCH_INTERVAL", 0.1)
    async with cluster.node("a") as a, cluster.node("b", asks=["a"]) as b:
        await cluster.read(b, SCATTERED)  # After which it has given up on its peer.
        cluster.store.is_down = True

        async def obtain_later():
            await trio.sleep(0.3)
            a.cache.put(cluster.packed[1].digest, cluster.packed[1].compressed)

        nursery.start_soon(obtain_later)
        with trio.fail_after(3):
            assert await cluster.read(b, [1]) > 0


async def test_many_reads_that_wait_for_the_store_share_a_few_connections(cluster, monkeypatch):
    callers, serve = [], exchange.FrameExchange.serve

    async def count_and_serve(self, stream, node_id):
        callers.append(node_id)
        await serve(self, stream, node_id)

    monkeypatch.setattr(exchange, "STALL_TIMEOUT", 60)
    monkeypatch.setattr(exchange.FrameExchange, "serve", count_and_serve)
    async with cluster.node("a", holds=[0]), cluster.node("b", asks=["a"]) as b:
        found = await gather([partial(b.reader.peers.search, cluster.index.frame(0))] * 100)
    assert found == [cluster.packed[0].compressed] * 100
    assert len(callers) <= exchange.MAX_REQUESTS_PER_PEER + 1  # The hint has prepared one.


async def test_known_peers_connect_anew_while_the_store_hangs(cluster, monkeypatch):
    monkeypatch.setattr(address_book, "CACHE_TTL", 0)
    monkeypatch.setattr(address_book, "STORE_TIMEOUT", 60)
    monkeypatch.setattr(exchange, "STALL_TIMEOUT", 5)
    monkeypatch.setattr(exchange, "CLOSE_IDLE_INTERVAL", 0.05)
    async with cluster.node("a", holds=[0, 2]), cluster.node("b", asks=["a"]) as b:
        assert await cluster.read(b, [0]) == 1
        cluster.store.get = lambda key: trio.Event().wait()
        await trio.sleep(0.2)
        assert await cluster.read(b, [2]) == 1


async def test_a_peer_whose_lease_is_revoked_is_asked_no_more(cluster, monkeypatch):
    monkeypatch.setattr(address_book, "CACHE_TTL", 0)
    monkeypatch.setattr(exchange, "CLOSE_IDLE_INTERVAL", 0.05)
    async with cluster.node("a", holds=[0, 2]), cluster.node("b", asks=["a"]) as b:
        assert await cluster.read(b, [0]) == 1
        await write_lease(cluster.store, "a", None, released=True)
        await trio.sleep(0.2)
        assert await cluster.read(b, [2]) == 0.5


async def test_a_hint_opens_a_connection_which_the_callee_ends_if_unused(cluster, monkeypatch):
    ended, serve = trio.Event(), exchange.FrameExchange.serve

    async def serve_and_signal(self, stream, node_id):
        with pytest.raises(trio.TooSlowError):
            await serve(self, stream, node_id)
        ended.set()

    monkeypatch.setattr(exchange, "SERVE_TIMEOUT", 0.05)
    monkeypatch.setattr(exchange.FrameExchange, "serve", serve_and_signal)
    async with cluster.node("a"), cluster.node("b", asks=["a"]):
        with trio.fail_after(5):
            await ended.wait()


async def test_a_peer_that_has_started_again_is_used_again(cluster, monkeypatch):
    monkeypatch.setattr(tls_port, "REREAD_AFTER", 0)
    monkeypatch.setattr(peer_selection, "MIN_BACKOFF", 0)
    async with cluster.node("b", asks=["a"]) as b:
        async with cluster.node("a", holds=[0]):
            assert await cluster.read(b, [0]) == 1
        async with cluster.node("a", holds=[2, 4]) as a:  # With another key and port.
            await cluster.read(b, [2, 4])
            assert a.reader.peers.served_bytes == len(cluster.packed[4].compressed)


@pytest.mark.parametrize("how", [{"fetches": False}, {"leased": False}], ids=str)
async def test_no_frames_reach_an_unknown_node_or_a_node_that_wants_none(cluster, how):
    async with (
        cluster.node("a", holds=range(FRAMES)) as a,
        cluster.node("b", asks=["a"], **how) as b,
    ):
        assert await cluster.read(b) == 0
        assert a.reader.peers.served_bytes == 0


def test_a_silent_peer_is_backed_off_longer_each_time_until_it_answers():
    known = peer_selection.PeerSelector()
    known.hint({"layer": ["a", "b"]})
    now = 0
    for rest in 2, 4, 8, 16, 32, 60, 60:
        known.record_failure("a", now)
        known.record_failure("a", now)
        assert known.likely("layer", now + rest - 0.1) == ["b"]
        now += rest
        assert known.likely("layer", now) == ["a", "b"]
    known.record_answer("a", "layer", now, had_any=True)
    known.record_failure("a", now)
    assert known.likely("layer", now + 2) == ["a", "b"]


def test_hints_are_bounded_and_the_newest_come_first():
    known = peer_selection.PeerSelector()
    for number in range(peer_selection.MAX_HINTED_LAYERS + 1):
        known.hint({str(number): ["a"]})
    known.hint({"1": [f"n{number}" for number in range(100)], "2": ["b"]})
    assert known.likely("0", 0) == []
    assert len(known.likely("1", 0)) == peer_selection.MAX_PEERS_PER_LAYER
    assert known.likely("2", 0) == ["b", "a"]
