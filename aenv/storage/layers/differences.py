"""Which blocks of two stacks may differ, told from their layers alone."""

from collections.abc import Sequence
from itertools import chain

from aenv.storage.layers.runs import RunSet
from aenv.storage.layers.stack import Layer

MAX_RUNS = 1_000_000  # Past this, one run stands for them all.


def unshared_layers(first: Sequence[Layer], second: Sequence[Layer]) -> list[Layer]:
    """List the layers of both that are above those which they have in common."""
    shared = 0
    for ours, theirs in zip(first, second, strict=False):
        if ours.identity is not theirs.identity:
            break
        shared += 1
    return [*first[shared:], *second[shared:]]


def differing_blocks(first: Sequence[Layer], second: Sequence[Layer]) -> RunSet:
    """No block outside the result differs. After a merge, many inside it do not either."""
    all_runs = [layer.runs for layer in unshared_layers(first, second)]
    if sum(runs.count_runs() for runs in all_runs) > MAX_RUNS:
        return RunSet([(0, max(runs.end for runs in all_runs))])
    return RunSet(sorted(chain(*all_runs)))


def find_nearest(layers: Sequence[Layer], others: Sequence[Sequence[Layer]]) -> int | None:
    """Return the position of the stack that differs least, of those that share a layer with it."""
    distances = [
        (sum(layer.runs.count_blocks() for layer in unshared), position)
        for position, other in enumerate(others)
        if len(unshared := unshared_layers(layers, other)) < len(layers) + len(other)
    ]
    return min(distances)[1] if distances else None
