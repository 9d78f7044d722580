"""Merges keep a stack shallow, without rewriting what many stacks share."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv.storage.layers.merging import MERGE_ABOVE_DEPTH, MIN_KEPT_BLOCKS, choose_merge

SIZES = st.sampled_from([0, 1, 100, MIN_KEPT_BLOCKS, 50 * MIN_KEPT_BLOCKS])


def grow(sizes, size, captures):
    """Returns the layers, each a list of its sources, and the blocks that merges wrote."""
    layers, written = [[each] for each in sizes], 0
    for _ in range(captures):
        layers.append([size])
        while len(layers) > MERGE_ABOVE_DEPTH:
            start, end = choose_merge([sum(each) for each in layers])
            layers[start:end] = [[x for each in layers[start:end] for x in each]]
            written += sum(layers[start])
    return layers, written


@given(st.lists(SIZES, min_size=MERGE_ABOVE_DEPTH + 1, max_size=MERGE_ABOVE_DEPTH + 1))
def test_a_merge_always_makes_a_stack_shallower_and_leaves_the_lowest(sizes):
    start, end = choose_merge(sizes)
    assert 0 < start <= end - 3 < end <= len(sizes)


@pytest.mark.parametrize("pauses_before", [0, 7, 14])
@pytest.mark.parametrize("size", [100, 3 * MIN_KEPT_BLOCKS])
def test_what_set_up_made_outlasts_any_number_of_generations(pauses_before, size):
    set_up = 12 * MIN_KEPT_BLOCKS + 1
    layers, _ = grow([9000, *[100] * pauses_before, set_up], size, 500)
    assert [set_up] in layers


@pytest.mark.parametrize("size", [100, MIN_KEPT_BLOCKS])
def test_a_thousand_captures_rewrite_a_block_only_a_few_times(size):
    _, written = grow([9000], size, 1000)
    assert written / (1000 * size) < 8
