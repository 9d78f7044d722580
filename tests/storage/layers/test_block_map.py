import random

from aenv.storage.layers.block_map import CHUNK_BLOCKS, NO_LAYER, BlockMap

BLOCKS = 6 * CHUNK_BLOCKS


def test_every_overlay_reads_like_a_list_and_leaves_its_origin_alone():
    rng, maps = random.Random(0), [(BlockMap(), [NO_LAYER] * BLOCKS)]
    for owner in range(1, 200):
        origin, model = rng.choice(maps)
        step = rng.choice([1, 1, CHUNK_BLOCKS // 2])
        edges = sorted(rng.sample(range(0, BLOCKS + 1, step), rng.choice([2, 4, 10])))
        runs, model = list(zip(edges[::2], edges[1::2], strict=True)), model.copy()
        for start, end in runs:
            model[start:end] = [owner] * (end - start)
        maps.append((origin.overlay(runs, owner), model))
    for block_map, model in maps:
        for start, end in (0, BLOCKS), sorted(rng.sample(range(BLOCKS), 2)):
            runs = block_map.split(start, end)
            assert [owner for a, b, owner in runs for _ in range(a, b)] == model[start:end]


def test_an_overlay_shares_all_that_it_does_not_touch():
    fragmented = BlockMap().overlay([(block, block + 1) for block in range(0, BLOCKS, 2)], 1)
    chunks = fragmented.overlay([(3, 4)], 2).chunks
    assert [n for n, chunk in chunks.items() if chunk is not fragmented.chunks[n]] == [0]
