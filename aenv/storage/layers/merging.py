"""Chooses which layers of a deep stack to merge."""

from collections.abc import Sequence
from itertools import pairwise

from aenv.config import MIB
from aenv.storage.layers.runs import BLOCK_SIZE

MERGE_ABOVE_DEPTH = 16
MIN_MERGED_LAYERS = 8
# The oldest large layers hold what set-up made. Merged, they would be shared no longer.
MAX_KEPT_LAYERS, MIN_KEPT_BLOCKS = 4, 16 * MIB // BLOCK_SIZE


def choose_merge(sizes: Sequence[int]) -> tuple[int, int]:
    """Given each layer's number of blocks, return the start and the end of those to merge.

    Of the longest run between kept layers, those are the newest, and older ones only while they
    are no bigger than those together. So a large layer is seldom rewritten.
    """
    large = [at for at, size in enumerate(sizes) if at and size >= MIN_KEPT_BLOCKS]
    runs = pairwise([0, *large[:MAX_KEPT_LAYERS], len(sizes)])
    below, end = max(runs, key=lambda run: run[1] - run[0])
    start = max(below + 1, end - MIN_MERGED_LAYERS)
    while start > below + 1 and sizes[start - 1] <= sum(sizes[start:end]):
        start -= 1
    return start, end
