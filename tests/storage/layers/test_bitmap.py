import random

from aenv.storage.layers.bitmap import Bitmap
from aenv.storage.layers.runs import RunSet


def test_a_bitmap_agrees_with_a_set_of_runs():
    rng, bitmap, model = random.Random(0), Bitmap(), RunSet()

    def random_range():
        start = rng.choice([rng.randrange(20_000), 256 * rng.randrange(80)])
        return start, start + rng.choice([1, 1, 2, 30, 256, 600])

    for _ in range(300):
        written, read = random_range(), random_range()
        assert bitmap.add(*written) == model.count_missing(*written)
        model.add(*written)
        assert list(bitmap.split(*read)) == list(model.split(*read))
        assert list(RunSet(bitmap)) == list(model)
