import random

from aenv.storage.layers.runs import RunSet


def test_missing_blocks_are_counted_as_a_set_would():
    rng = random.Random(0)
    for _ in range(200):
        runs, blocks = RunSet(), set()
        for _ in range(20):
            start = rng.randrange(60)
            end = start + rng.randint(1, 8)
            assert runs.count_missing(start, end) == len(set(range(start, end)) - blocks)
            runs.add(start, end)
            blocks.update(range(start, end))
