"""Stacks against the plainest model there is: an array of bytes."""

import random

import pytest
import trio
import trio.testing

from aenv.config import GIB, MIB
from aenv.errors import Damaged, Unavailable
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.format import FRAME_BLOCKS, FRAME_SIZE
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.layers.layer_store import MERGE_ABOVE_DEPTH, MERGE_TTL, LayerStore
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.stack import Stack
from aenv.storage.pins import Pins
from tests.support.harness import size_of
from tests.support.memory_store import MemoryStore

BLOCKS = 300
SIZE = BLOCKS * BLOCK_SIZE


in_memory = pytest.mark.parametrize("store", ["memory"], indirect=True)


@pytest.fixture
def store(request, store):
    """Each request to a directory takes a thread, which adds up in a long history."""
    return MemoryStore() if hasattr(request, "param") else store


@pytest.fixture
def open_layers(store, tmp_path, nursery):
    """Each call is another node, with nothing in memory and an empty cache."""
    numbers = iter(range(10_000))

    def make(cache_size=64 * MIB):
        cache = FrameCache(tmp_path / f"cache{next(numbers)}", cache_size)
        return LayerStore(store, cache, tmp_path, nursery)

    return make


async def read(source, layers, start=0, end=BLOCKS):
    return b"".join(await layers.frames.resolve(source.parts(start, end)))


async def commit_content(layers, scratch, content):
    with Pins(disk := CowDisk(Stack(SIZE), scratch)):
        disk.write(0, content)
        return await layers.commit(disk.seal())


def random_range(rng):
    start = rng.randrange(BLOCKS)
    return start, min(BLOCKS, start + rng.choice([1, 1, 2, 7, 33, 100]))


def random_blocks(rng, count):
    kinds = [lambda: bytes(BLOCK_SIZE), lambda: b"same" * 1024, lambda: rng.randbytes(BLOCK_SIZE)]
    chosen = rng.sample(kinds, rng.randint(1, 3))
    return b"".join(rng.choice(chosen)() for _ in range(count))


async def test_a_previewed_stack_opens_before_its_upload_and_reads_wait_for_that(
    open_layers, store, tmp_path, nursery, pins
):
    source, other, content = open_layers(), open_layers(), random.randbytes(SIZE)
    disk = pins.add(CowDisk(Stack(SIZE), tmp_path))
    disk.write(0, content)
    stack = disk.seal()
    layer_ids, indexes = await source.preview(stack)
    assert await source.preview(stack) == (layer_ids, indexes)
    assert not await store.list("layers")
    assert set(layer_ids) <= set(source.held())

    async def commit_later():
        await trio.sleep(0.1)
        assert await source.commit(stack) == layer_ids

    early = await other.load(SIZE, layer_ids, pins, indexes)
    nursery.start_soon(commit_later)
    assert await read(early, other) == content


async def test_a_stack_that_would_crowd_the_cache_is_not_previewed(open_layers, tmp_path, pins):
    source, content = open_layers(cache_size=2 * SIZE), random.randbytes(SIZE)
    disk = pins.add(CowDisk(Stack(SIZE), tmp_path))
    disk.write(0, content)
    stack = disk.seal()
    assert await source.preview(stack) is None
    other = open_layers()
    assert await read(await other.load(SIZE, await source.commit(stack), pins), other) == content


@in_memory
@pytest.mark.parametrize("seed", range(12))
async def test_any_history_reads_like_an_array(seed, open_layers, tmp_path, pins):
    rng = random.Random(seed)
    layers = open_layers(cache_size=rng.choice([MIB // 4, 64 * MIB]))
    disks = [(pins.add(CowDisk(Stack(SIZE), tmp_path)), bytearray(SIZE))]
    sealed = [(pins.add(Stack(SIZE)), bytes(SIZE))]
    weights = {"write": 12, "read": 6, "seal": 8, "branch": 0.3, "commit": 2, "merge": 1, "load": 1}

    for action in rng.choices(list(weights), weights.values(), k=400):
        disk, model = rng.choice(disks[-2:])
        stack, content = rng.choice(sealed[-8:])
        start, end = random_range(rng)
        span = slice(start * BLOCK_SIZE, end * BLOCK_SIZE)
        if action == "write":
            model[span] = blocks = random_blocks(rng, end - start)
            disk.write(start, blocks)
        elif action == "read":
            assert await read(disk, layers, start, end) == model[span]
            assert await read(stack, layers, start, end) == content[span]
        elif action == "seal":
            sealed.append((pins.add(disk.seal()), bytes(model)))
        elif action == "branch":
            disks.append((pins.add(CowDisk(stack, tmp_path)), bytearray(content)))
        elif action == "commit":
            await layers.commit(stack)
        elif action == "merge" and len(stack.layers) > 1:
            first, last = sorted(rng.sample(range(len(stack.layers) + 1), 2))
            stack.replace(first, last, await layers.merge(stack.layers[first:last], pins))
        elif action == "load":
            elsewhere = open_layers()
            loaded = await elsewhere.load(SIZE, await layers.commit(stack), pins)
            assert await read(loaded, elsewhere) == content

    for source, content in disks + sealed:
        assert await read(source, layers) == content


@in_memory
async def test_a_long_history_stays_shallow_and_keeps_sharing_its_base(open_layers, tmp_path, pins):
    rng, layers = random.Random(0), open_layers()
    model = bytearray(rng.randbytes(SIZE))
    ids = (base,) = await commit_content(layers, tmp_path, bytes(model))
    depths = []
    for _ in range(120):  # Each round starts from the store, as a resume does.
        block = rng.randrange(BLOCKS)
        model[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE] = content = rng.randbytes(BLOCK_SIZE)
        with Pins() as pins_of_round:
            stack = await layers.load(SIZE, ids, pins_of_round)
            disk = pins_of_round.add(CowDisk(stack, tmp_path))
            disk.write(block, content)
            ids = await layers.commit(disk.seal())
        depths.append(len(ids))
    assert max(depths) < 3 * MERGE_ABOVE_DEPTH
    assert ids[0] == base
    elsewhere = open_layers()
    assert await read(await elsewhere.load(SIZE, ids, pins), elsewhere) == model


async def test_only_changed_blocks_are_stored_and_zeros_take_no_room(open_layers, tmp_path, pins):
    layers, stored = open_layers(), tmp_path / "store"
    ids = await commit_content(layers, tmp_path, random.randbytes(SIZE))
    before = size_of(stored)
    disk = pins.add(CowDisk(await layers.load(SIZE, ids, pins), tmp_path))
    disk.write(0, bytes(200 * BLOCK_SIZE))
    disk.write(250, random.randbytes(BLOCK_SIZE))
    await layers.commit(disk.seal())
    assert BLOCK_SIZE < size_of(stored) - before < BLOCK_SIZE + 256


async def test_no_flipped_bit_or_lost_layer_is_ever_read(open_layers, tmp_path, pins):
    (layer_id,) = await commit_content(open_layers(), tmp_path, random.randbytes(SIZE))
    path = tmp_path / "store/layers" / layer_id
    whole = path.read_bytes()
    flips = [
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        for at in (0, 3, 40, 5000, len(whole) - 1)
    ]
    for damaged in [*flips, whole[:-1], whole[:2], None]:
        path.write_bytes(damaged) if damaged else path.unlink()
        layers = open_layers()
        with pytest.raises(Damaged, match=layer_id):
            await read(await layers.load(SIZE, [layer_id], pins), layers)


async def test_a_damaged_cache_is_refetched_and_a_small_one_keeps_its_limit(
    store, tmp_path, nursery, pins
):
    def node():
        return LayerStore(store, FrameCache(tmp_path / "cache", MIB // 2), tmp_path, nursery)

    content = random.randbytes(SIZE)
    ids = await commit_content(node(), tmp_path, content)
    cached = list((tmp_path / "cache").glob("*/*"))
    assert cached
    for path in cached:
        path.write_bytes(bytes(path.stat().st_size))
    layers = node()
    stack = await layers.load(SIZE, ids, pins)
    assert await read(stack, layers, BLOCKS - 1, BLOCKS) == content[-BLOCK_SIZE:]
    assert await read(stack, layers) == content
    assert size_of(tmp_path / "cache") <= MIB // 2


async def test_a_read_waits_while_the_store_is_unavailable(
    open_layers, tmp_path, autojump_clock, pins
):
    content, layers = random.randbytes(SIZE), open_layers()
    stack = await layers.load(SIZE, await commit_content(open_layers(), tmp_path, content), pins)
    (tmp_path / "store").rename(tmp_path / "away")
    with trio.move_on_after(60) as waiting:
        await read(stack, layers)
    assert waiting.cancelled_caught
    (tmp_path / "away").rename(tmp_path / "store")
    assert await read(stack, layers) == content


@in_memory
async def test_reads_that_wait_together_give_one_warning(
    store, open_layers, tmp_path, mock_clock, nursery, pins, caplog
):
    content, layers = random.randbytes(SIZE), open_layers()
    stack = await layers.load(SIZE, await commit_content(open_layers(), tmp_path, content), pins)
    store.is_down = True
    for block in range(0, BLOCKS, 2 * FRAME_BLOCKS):
        nursery.start_soon(read, stack, layers, block, block + 1)
    await trio.testing.wait_all_tasks_blocked()
    assert caplog.text.count("a read waits for the store") == 1


async def test_a_failed_commit_leaves_the_next_one_complete(open_layers, tmp_path, pins):
    layers, disk = open_layers(), pins.add(CowDisk(Stack(SIZE), tmp_path))
    disk.write(0, b"a" * BLOCK_SIZE)
    (tmp_path / "store").rename(tmp_path / "away")
    with pytest.raises(Unavailable):
        await layers.commit(disk.seal())
    (tmp_path / "away").rename(tmp_path / "store")
    disk.write(1, b"b" * BLOCK_SIZE)
    elsewhere = open_layers()
    stack = await elsewhere.load(SIZE, await layers.commit(disk.seal()), pins)
    assert await read(stack, elsewhere, 0, 2) == b"a" * BLOCK_SIZE + b"b" * BLOCK_SIZE


@pytest.fixture
def tiny_disk(mount_tmpfs):
    return mount_tmpfs("64k")


async def test_writes_outlast_a_full_host_disk(open_layers, tiny_disk, pins):
    content, disk = random.randbytes(SIZE), pins.add(CowDisk(Stack(SIZE), tiny_disk))
    for block in range(0, BLOCKS, 10):
        disk.write(block, content[block * BLOCK_SIZE : (block + 10) * BLOCK_SIZE])
    assert await read(disk.seal(), open_layers()) == content


async def test_readers_share_fetches_and_only_a_sequential_one_prefetches(tmp_path, nursery, pins):
    store, frames = MemoryStore(), 200
    size, content = frames * FRAME_SIZE, random.randbytes(frames * FRAME_SIZE)
    writer, layers = (
        LayerStore(store, FrameCache(tmp_path / x, GIB), tmp_path, nursery) for x in "ab"
    )
    disk = pins.add(CowDisk(Stack(size), tmp_path))
    disk.write(0, content)
    stack = await layers.load(size, await writer.commit(disk.seal()), pins)

    store.reads = 0
    async with trio.open_nursery() as readers:
        for frame in [7, 90, 150] * 5:
            readers.start_soon(read, stack, layers, frame * FRAME_BLOCKS, frame * FRAME_BLOCKS + 1)
    assert store.reads == 3
    assert layers.frames.fetched_bytes < 3.1 * FRAME_SIZE

    assert await read(stack, layers, 0, frames * FRAME_BLOCKS) == content
    assert store.reads < frames / 5
    assert layers.frames.fetched_bytes < 1.01 * size


async def test_fetching_ahead_can_wait_for_a_long_run(tmp_path, nursery, pins):
    store, frames = MemoryStore(), 200
    writer, layers = (
        LayerStore(store, FrameCache(tmp_path / x, GIB), tmp_path, nursery) for x in "ab"
    )
    disk = pins.add(CowDisk(Stack(frames * FRAME_SIZE), tmp_path))
    disk.write(0, random.randbytes(disk.size))
    stack = await layers.load(disk.size, await writer.commit(disk.seal()), pins)

    async def read_frames(start, end):
        for frame in range(start, end, 2):
            parts = stack.parts(frame * FRAME_BLOCKS, (frame + 2) * FRAME_BLOCKS)
            if layers.frames.resolve_decoded(parts, read_ahead=True, fetch_after=32) is None:
                await layers.frames.resolve(parts, read_ahead=False)

    await read_frames(0, 30)
    assert layers.frames.fetched_bytes < 30.1 * FRAME_SIZE
    store.reads = 0
    await read_frames(30, frames)
    assert store.reads < frames / 5


async def test_a_layer_is_held_from_before_its_upload_until_its_last_stack_goes(
    store, open_layers, tmp_path, monkeypatch, pins
):
    layers, put, held_at_upload = open_layers(), store.put, []

    async def watched_put(key, chunks):
        held_at_upload.extend(layers.held())
        await put(key, chunks)

    monkeypatch.setattr(store, "put", watched_put)
    ids = await commit_content(layers, tmp_path, b"a" * BLOCK_SIZE)
    assert held_at_upload == ids
    assert layers.held() == []
    stack = await layers.load(SIZE, ids, pins)
    assert layers.held() == [layer.id for layer in stack.layers]


async def test_equal_content_never_lands_on_an_old_layer(open_layers, tmp_path):
    layers, content = open_layers(), b"a" * BLOCK_SIZE
    first = await commit_content(layers, tmp_path, content)
    assert await commit_content(layers, tmp_path, content) != first


async def test_a_merge_that_nothing_uses_yet_is_held_for_a_day(
    store, tmp_path, nursery, mock_clock, pins
):
    layers = LayerStore(store, FrameCache(tmp_path / "cache", MIB), tmp_path, nursery)
    disk = pins.add(CowDisk(Stack(SIZE), tmp_path))
    for block in range(MERGE_ABOVE_DEPTH + 1):
        disk.write(block, b"a" * BLOCK_SIZE)
        disk.seal()
    ids = set(await layers.commit(disk.seal()))
    while nursery.child_tasks:
        await trio.lowlevel.checkpoint()
    assert len(set(layers.held()) - ids) == 1
    mock_clock.jump(MERGE_TTL + 1)
    assert set(layers.held()) == ids


async def test_one_bad_read_of_an_index_is_not_damage(
    store, open_layers, tmp_path, monkeypatch, pins
):
    disk = pins.add(CowDisk(Stack(SIZE), tmp_path))
    disk.write(0, b"x" * BLOCK_SIZE)
    layer_ids = await open_layers().commit(disk.seal())
    get_range, cuts = store.get_range, [10]

    async def cut_short_once(*arguments):
        return (await get_range(*arguments))[: cuts.pop() if cuts else None]

    monkeypatch.setattr(store, "get_range", cut_short_once)
    layers = open_layers()
    stack = await layers.load(SIZE, layer_ids, pins)
    assert await read(stack, layers, 0, 1) == b"x" * BLOCK_SIZE
    assert not cuts
