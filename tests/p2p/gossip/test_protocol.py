"""The gossip protocol, without a network."""

from contextlib import suppress

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv.bench.scenarios.gossip import LOAD, SimulatedNode, Simulation, simulate
from aenv.p2p.gossip import protocol as gossip
from aenv.p2p.gossip.bloom_filter import FILTER_SIZE, MAX_LAYERS, make_filter, may_hold
from aenv.p2p.gossip.protocol import ANSWER, DIGEST, NEWS, Advert, Gossip
from aenv.p2p.wire import BadMessage


def exchange(caller, callee):
    """Run one exchange through the codecs, and return its size in bytes."""
    digest = DIGEST.encode(caller.digest())
    answer = ANSWER.encode(callee.answer(caller.node_id, DIGEST.decode(digest)))
    news = NEWS.encode(caller.conclude(ANSWER.decode(answer)))
    callee.learn(NEWS.decode(news))
    return len(digest + answer + news)


def play(cluster, rounds):
    for _ in range(rounds):
        cluster.run_round()


def test_a_filter_holds_its_layers_and_few_others():
    layers = [f"layer {number}" for number in range(50 * MAX_LAYERS)]
    held = make_filter(layers)
    assert len(held) == FILTER_SIZE
    assert all(may_hold(held, layer) for layer in layers[:MAX_LAYERS])
    assert sum(may_hold(held, f"other {number}") for number in range(10_000)) < 300


def test_a_filter_crosses_the_wire_only_when_it_changes():
    a, b = Gossip("a"), Gossip("b")
    a.advertise(Advert(LOAD, [str(number) for number in range(100_000)]))
    assert exchange(a, b) < 2 * FILTER_SIZE + 200
    a.advertise(Advert(LOAD._replace(running=1), [str(number) for number in range(100_000)]))
    assert exchange(b, a) < 200
    assert b.heard()["a"].load.running == 1 and b.heard()["a"].holds("7")


@pytest.mark.parametrize("rounds_up", [0, 1, 500])
@pytest.mark.parametrize("rounds_down", [0, 30, 100])
def test_one_exchange_makes_a_restart_known(rounds_up, rounds_down):
    a, b = Gossip("a"), Gossip("b")
    for _ in range(rounds_up):
        b.next_round()
    b.advertise(Advert(LOAD, ["old"]))
    exchange(b, a)
    for _ in range(rounds_down):
        a.next_round()
    b = Gossip("b")
    b.advertise(Advert(LOAD, ["new"]))
    exchange(b, a)
    assert a.heard()["b"].holds("new") and not a.heard()["b"].holds("old")


def test_a_newcomer_does_not_hear_a_node_that_fell_silent():
    a, b, c = Gossip("a"), Gossip("b"), Gossip("c")
    exchange(a, b)
    for _ in range(20):
        a.next_round()
    exchange(c, a)
    assert list(c.heard()) == ["a"]


def test_the_number_of_nodes_remembered_is_bounded(monkeypatch):
    monkeypatch.setattr(gossip, "MAX_NODES", 5)
    a = Gossip("a")
    for number in range(10):
        exchange(Gossip(f"n{number}"), a)
    assert len(a.digest()) == 5


@pytest.mark.parametrize("seed", range(3))
def test_gossip_recovers_from_loss_partitions_restarts_and_deaths(seed):
    cluster = Simulation(40, seed)
    cut_off = set()
    cluster.delivers = lambda sender, receiver: (
        cluster.random.random() > 0.1 and (sender in cut_off) == (receiver in cut_off)
    )
    assert cluster.rounds_until(cluster.has_converged) < 20

    cut_off.update(cluster.ids[:15])
    play(cluster, gossip.FORGET_AFTER + 10)
    for node_id, node in cluster.nodes.items():
        side = {other for other in cluster.ids if (other in cut_off) == (node_id in cut_off)}
        assert node.gossip.digest().keys() == side
    cut_off.clear()
    assert cluster.rounds_until(cluster.has_converged) < 15

    restarted, *dead = cluster.random.sample(cluster.ids, 6)
    cluster.nodes[restarted] = SimulatedNode(restarted, cluster.ids)
    cluster.nodes[restarted].gossip.advertise(Advert(LOAD, ["new"]))
    for node_id in dead:
        del cluster.nodes[node_id]
    assert cluster.rounds_until(lambda: cluster.fraction_that_knows(restarted, "new") == 1) < 20
    assert cluster.rounds_until(cluster.has_converged) < 25
    play(cluster, gossip.FORGET_AFTER)
    assert all(
        node.gossip.digest().keys() == cluster.nodes.keys() for node in cluster.nodes.values()
    )


def test_store_requests_do_not_grow_with_the_cluster():
    (_, _, few), (spread, _, many) = simulate(10), simulate(100)
    assert spread.met
    assert many.figure < 1.25 * few.figure


@pytest.mark.parametrize(
    "digest",
    [
        {"../x": [1, 1]},
        {"a": [-1, 1]},
        {"a": [1]},
        {f"n{n}": [1, 1] for n in range(5000)},
        [],
        None,
    ],
    ids=["name", "negative", "short", "too many", "list", "nil"],
)
def test_a_malformed_digest_is_refused(digest):
    with pytest.raises(BadMessage):
        DIGEST.decode(msgpack.packb(digest))


@given(position=st.integers(0, 60), byte=st.integers(0, 255))
def test_garbled_news_is_refused_or_harmless(position, byte):
    a, b = Gossip("a"), Gossip("b")
    encoded = bytearray(NEWS.encode(b.answer("a", {}).news))
    encoded[position] = byte
    with suppress(BadMessage):
        a.learn(NEWS.decode(bytes(encoded)))
    assert all(len(peer.layer_filter) == FILTER_SIZE for peer in a.heard().values())
    exchange(a, Gossip("c"))
