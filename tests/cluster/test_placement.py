from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from aenv.cluster.placement import Candidate, distribute, rank, responsible_node


def candidate(node_id, running=0, room=100, cpus=4, missing=0):
    return Candidate(node_id, running, room, cpus, missing, is_local=node_id == "local")


def test_a_create_stays_local_until_a_peer_is_clearly_idler():
    assert rank([candidate("peer"), candidate("local", running=2)]) == ["local", "peer"]
    assert rank([candidate("local", running=4), candidate("peer")]) == ["peer", "local"]


def test_load_counts_by_cpus():
    assert rank([candidate("small", 4, cpus=2), candidate("big", 16, cpus=64)]) == ["big", "small"]


def test_held_layers_outweigh_a_little_load_and_not_much():
    cold = candidate("cold", missing=1)
    assert rank([cold, candidate("warm", running=2)]) == ["warm", "cold"]
    assert rank([candidate("warm", running=8), cold]) == ["cold", "warm"]


def test_a_full_node_is_never_chosen():
    assert rank([candidate("local", room=0), candidate("busy", running=99)]) == ["busy"]
    assert rank([candidate("local", room=0)]) == []


def test_a_fork_fills_its_own_node_and_then_the_idlest():
    nodes = [candidate("local", 50, room=5), candidate("busy", 4), candidate("idle")]
    assert distribute(5, nodes, spread=False) == {"local": 5}
    assert distribute(11, nodes, spread=False) == {"local": 5, "idle": 5, "busy": 1}


def test_a_spread_fork_evens_out_the_load():
    nodes = [candidate("local", 1), candidate("same"), candidate("double", cpus=8)]
    assert distribute(15, nodes, spread=True) == {"local": 3, "same": 4, "double": 8}


sizes = st.tuples(st.integers(0, 500), st.integers(0, 500), st.integers(1, 128))


@given(st.integers(0, 1024), st.lists(sizes, max_size=8), st.booleans())
def test_shares_fit_and_leave_nobody_out_while_there_is_room(count, sizes, spread):
    nodes = [candidate(f"peer{n}" if n else "local", *size) for n, size in enumerate(sizes)]
    shares = distribute(count, nodes, spread=spread)
    assert shares.total() == min(count, sum(node.room for node in nodes))
    assert all(shares[node.node_id] <= node.room for node in nodes)
    assert 0 not in shares.values()


def test_duties_are_shared_and_move_only_from_a_node_that_leaves():
    nodes, subjects = ["a", "b", "c", "d"], [str(number) for number in range(1000)]
    before = {subject: responsible_node(subject, nodes) for subject in subjects}
    assert min(Counter(before.values())[node] for node in nodes) > 200
    for subject, node in before.items():
        assert node == "a" or responsible_node(subject, ["d", "c", "b"]) == node
