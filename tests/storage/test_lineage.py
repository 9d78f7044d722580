"""What `GET /lineage` reads from a store."""

from aenv.storage.layers.format import LayerEncoder, layer_key
from aenv.storage.lineage import measure, trace
from aenv.storage.manifests import Manifests
from aenv.storage.records import GuestSettings, Manifest, StackRecord
from tests.support.memory_store import MemoryStore


async def chain_of(store, count):
    """Store snapshots "0", "1" and so on, each with one more layer. Returns the layers' sizes."""
    sizes = {}
    for number in range(count):
        encoder = LayerEncoder()
        frames = [*encoder.add(number, b"data" * 1024 * (number + 1)), *encoder.flush()]
        index, head = encoder.finish()
        content = head + b"".join(frame.compressed for frame in frames)
        await store.put(layer_key(index.id), [content])
        sizes[index.id] = len(content)
        manifest = Manifest(
            id=str(number),
            created_at=number,
            parent=str(number - 1),
            sandbox_id=None,
            guest=GuestSettings(cpus=1, memory=1),
            disk=StackRecord(size=1 << 20, layers=tuple(sizes)),
            memory=None,
        )
        await Manifests(store).put(manifest.id, manifest)
    return sizes


async def test_each_layer_counts_once_and_the_limit_holds():
    store = MemoryStore()
    first, second, third = (await chain_of(store, 3)).values()
    found, has_more = await trace(store, ["2", "1", "2"], 10)
    assert ([each.id for each in found], has_more) == (["0", "1", "2"], False)
    assert [each.added for each in await measure(store, found)] == [first, second, third]

    found, has_more = await trace(store, ["2"], 2)
    assert has_more
    assert await measure(store, found) == [(first + second,) * 2, (first + second + third, third)]


async def test_damage_hides_only_itself():
    store = MemoryStore()
    _, second, third = (sizes := await chain_of(store, 3))
    await store.put("snapshots/0", [b"noise"])
    await store.put(layer_key(second), [b"\x01\0\0\0noise"])
    found, _ = await trace(store, ["2"], 10)
    assert await measure(store, found) == [(None, None), (None, sizes[third])]
