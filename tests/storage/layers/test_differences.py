"""Which blocks of two stacks may differ."""

from types import SimpleNamespace

from aenv.storage.layers import differences
from aenv.storage.layers.differences import differing_blocks, find_nearest
from aenv.storage.layers.runs import RunSet
from aenv.storage.layers.stack import Layer


def layer(*runs):
    return Layer(SimpleNamespace(runs=RunSet(runs)))


BASE, LEFT, RIGHT = layer((0, 100)), layer((1, 3), (9, 10)), layer((2, 5))


def test_only_layers_above_the_common_ones_count():
    assert list(differing_blocks([BASE, LEFT], [BASE, LEFT])) == []
    assert list(differing_blocks([BASE], [BASE, LEFT])) == [(1, 3), (9, 10)]
    assert list(differing_blocks([BASE, LEFT], [BASE, RIGHT])) == [(1, 5), (9, 10)]
    assert list(differing_blocks([BASE, LEFT], [RIGHT, LEFT])) == [(0, 100)]


def test_too_many_runs_become_one(monkeypatch):
    monkeypatch.setattr(differences, "MAX_RUNS", 2)
    assert list(differing_blocks([BASE, LEFT], [BASE, RIGHT])) == [(0, 10)]


def test_the_nearest_stack_shares_a_layer():
    assert find_nearest([BASE, LEFT], [[LEFT], [BASE, RIGHT], [BASE]]) == 2
    assert find_nearest([BASE, LEFT], [[RIGHT]]) is None
