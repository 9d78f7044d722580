"""The collector's rules one by one, in virtual time."""

from contextlib import suppress

import msgpack
import pytest
import trio

from aenv.errors import Conflict, Damaged, NewerFormat, NotFound, Unavailable
from aenv.sandbox.snapshot_store import EXPIRY_INTERVAL, KEEP_FOR
from aenv.storage.gc.collector import Sweep
from aenv.storage.gc.expiry import DAY
from aenv.storage.pins import Pins
from aenv.storage.records import BuildRecord, Lease, SandboxRecord
from aenv.storage.table import Table
from aenv.storage.volumes import with_version
from aenv.template.names import Reference
from tests.storage.gc.small_node import RETENTION, SmallNode, missing_keys, names_in, version_of
from tests.support.memory_store import MemoryStore


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
async def node(store, nursery):
    node = SmallNode(store, "one-1")
    await nursery.start(node.run)
    return node


@pytest.fixture
async def other(store, nursery):
    node = SmallNode(store, "two-1")
    await nursery.start(node.run)
    return node


def stable_objects(store):
    return {k: v for k, v in store.objects.items() if not k.startswith(("holdings", "collection"))}


async def test_a_dry_run_changes_nothing_and_counts_what_a_real_one_deletes(
    store, node, autojump_clock
):
    with Pins() as pins:
        base = await node.commit(pins)
        await node.catalog.publish(base, Reference("kept"))
        await node.catalog.publish(await node.commit(pins, base.disk), Reference("moved"))
        # The node still keeps the old one warm.
        await node.catalog.publish(base, Reference("moved"))
    before = stable_objects(store)
    counted = await node.collector.collect(dry_run=True)
    assert stable_objects(store) == before
    assert await node.collector.collect() == counted
    gone = before.keys() - stable_objects(store).keys()
    assert sorted(key.partition("/")[0] for key in gone) == ["layers", "snapshots"]
    assert sum(each.size for each in counted.values()) == sum(len(before[key]) for key in gone)


@pytest.mark.parametrize(
    ("state", "reason", "kept"),
    [
        ("running", None, 2),
        ("paused", None, 2),
        ("ended", "node_lost", 1),
        ("ended", "crashed", 1),
        ("ended", "killed", 0),
        ("ended", "timeout", 0),
    ],
)
async def test_what_a_sandbox_keeps(store, node, state, reason, kept, autojump_clock):
    ids = [await node.garbage() for _ in range(2)]
    await Table(store, SandboxRecord).put("s", node.sandbox(ids[0], state, ids[1], reason))
    await node.collector.collect()
    assert names_in(store, "snapshots") == set(ids[:kept])


async def test_a_volume_keeps_its_versions_and_a_commit_that_has_begun(store, node, autojump_clock):
    first, second, pending, _ = [await node.garbage() for _ in range(4)]
    volume = await node.add_volume("v", first)
    grown = with_version(volume, version_of(second)).replace(pending=pending)
    await node.volumes.change(volume.team, volume.id, lambda _: grown)
    await node.add_volume("clone", second)
    await node.collector.collect()
    assert names_in(store, "snapshots") == {first, second, pending}

    await node.volumes.remove(volume.team, volume.id)
    await node.collector.collect()
    assert names_in(store, "snapshots") == {second}
    assert len(names_in(store, "layers")) == 1


@pytest.mark.parametrize("state", ["running", "paused", "ended"])
async def test_a_sandbox_keeps_the_versions_it_began_with_until_it_ends(
    store, node, state, autojump_clock
):
    root, version = await node.garbage(), await node.garbage()
    sandbox = node.sandbox(root, state, mounted=[version, None])
    if state == "running":
        node.running.append(sandbox)
    else:
        await Table(store, SandboxRecord).put("s", sandbox)
    await node.collector.collect()
    assert (version in names_in(store, "snapshots")) == (state != "ended")


async def test_a_collected_snapshot_is_not_found(node, pins, autojump_clock):
    snapshot_id = await node.garbage()
    await node.collector.collect()
    with pytest.raises(NotFound):
        await node.snapshots.load(snapshot_id, pins)


@pytest.mark.parametrize("folder", ["templates", "sandboxes", "volumes", "cached", "holdings"])
@pytest.mark.parametrize("error", [Damaged, NewerFormat])
async def test_an_unreadable_root_stops_all_deletion(store, node, folder, error, autojump_clock):
    await node.garbage()
    store.objects[f"{folder}/x"] = msgpack.packb([folder, 99]) if error is NewerFormat else b"junk"
    store.modified[f"{folder}/x"] = trio.current_time()
    before = stable_objects(store).keys()
    with pytest.raises(error, match=f"{folder}/x"):
        await node.collector.collect()
    assert stable_objects(store).keys() == before


async def test_a_damaged_manifest_keeps_all_layers_until_nothing_refers_to_it(
    store, node, autojump_clock
):
    with Pins() as pins:
        published = await node.catalog.publish(await node.commit(pins), Reference("t"))
    node.snapshots.evict([snapshot_id := published.build.snapshot_id])
    store.objects[f"snapshots/{snapshot_id}"] = b"junk"
    with pytest.raises(Damaged, match=snapshot_id):
        await node.collector.collect()
    assert names_in(store, "layers")
    await node.catalog.delete("t")
    await node.collector.collect()
    assert not names_in(store, "layers") | names_in(store, "snapshots")


async def test_a_silent_node_stops_a_collection_and_is_named(store, node, autojump_clock):
    await node.garbage()
    await SmallNode(store, "silent-1").writer.flush()
    with pytest.raises(Unavailable, match="node silent has not said"):
        await node.collector.collect()
    assert names_in(store, "layers")


async def test_a_node_given_up_for_dead_acknowledges_no_snapshot(
    store, node, other, pins, autojump_clock
):
    snapshot = await other.commit(pins)
    await store.delete(f"holdings/{other.name}")
    await node.collector.collect()
    with pytest.raises(Unavailable, match="given up for dead"):
        await other.catalog.publish(snapshot, None)
    with pytest.raises(Unavailable, match="given up for dead"):
        await other.commit(pins, snapshot.disk)


async def test_a_stalled_collector_yields_to_a_later_one(
    store, node, other, monkeypatch, autojump_clock
):
    """It saw no pin on a layer, and will see no manifest, since the later one has removed it."""
    find_unused_layers = Sweep.find_unused_layers
    snapshot_ids = []
    with Pins() as pins:
        other.hold((await other.commit(pins)).disk)
    find_references = Sweep.find_references

    async def hand_the_layer_to_a_manifest(self):
        monkeypatch.setattr(Sweep, "find_references", find_references)
        with Pins() as pins:
            snapshot_ids.append(await other.garbage(other.unhold(0, pins)))
        return await find_references(self)

    async def stall(self, pinned):
        monkeypatch.setattr(Sweep, "find_unused_layers", find_unused_layers)
        with Pins() as pins:
            other.hold((await other.snapshots.load(*snapshot_ids, pins)).disk)
        await other.collector.collect()
        return await find_unused_layers(self, pinned)

    monkeypatch.setattr(Sweep, "find_references", hand_the_layer_to_a_manifest)
    monkeypatch.setattr(Sweep, "find_unused_layers", stall)
    with pytest.raises(Conflict, match="takes over"):
        await node.collector.collect()
    assert missing_keys(store, [other]) == []


async def test_what_goes_by_age(store, node, autojump_clock):
    await Table(store, Lease).put("one", Lease(node_id="one", incarnation="1", beat=0))
    for name, status, incarnation in (
        ("done", "ready", "1"),
        ("slow", "building", "1"),
        ("orphan", "building", "0"),
    ):
        fields = {"template_id": "t", "name": "t", "tags": (), "created_at": 0, "updated_at": 0}
        build = BuildRecord(
            id=name, status=status, node_id="one", incarnation=incarnation, **fields
        )
        await Table(store, BuildRecord).put(build.key, build)
        await store.put(f"build-logs/{name}.0", [b"log"])
    await store.put("uploads/old", [b"x"])
    with Pins() as pins:
        await node.cache.put("step", await node.commit(pins), pins)

    def age_by(seconds):
        store.modified = {key: at - seconds for key, at in store.modified.items()}

    before = stable_objects(store).keys()
    age_by(DAY - 60)
    await node.collector.collect()
    assert stable_objects(store).keys() == before

    age_by(120)
    await store.put("uploads/new", [b"x"])
    await node.writer.flush()
    await node.collector.collect()
    assert names_in(store, "uploads") == {"new"}
    assert names_in(store, "builds") | names_in(store, "build-logs") == {"t/slow", "slow.0"}
    assert names_in(store, "layers")

    age_by(RETENTION)
    await node.writer.flush()
    counted = await node.collector.collect(dry_run=True)
    assert await node.collector.collect() == counted
    assert not names_in(store, "cached") | names_in(store, "layers")


async def test_about_one_node_collects_in_each_interval(store, nursery, autojump_clock):
    tokens = set()
    for number in range(10):
        node = SmallNode(store, f"{number}-1")
        nursery.start_soon(node.collector.run, 3600)
    for _ in range(20 * 60):
        await trio.sleep(60)
        tokens.add(store.objects.get("collection/turn"))
    assert 10 <= len(tokens) <= 20


@pytest.mark.parametrize("how", ["asked", "in time"])
async def test_a_reference_does_not_keep_a_pin(node, how, autojump_clock):
    with Pins() as pins:
        node.snapshots.keep(snapshot := await node.commit(pins))
    assert (await node.snapshots.node_state(())).pins == (snapshot.id,)
    if how == "asked":
        node.snapshots.evict([snapshot.id])
    else:
        await trio.sleep(KEEP_FOR + EXPIRY_INTERVAL + 1)
    state = await node.snapshots.node_state(())
    assert state.pins == state.layers == ()


@pytest.mark.parametrize("folder", ["cached", "build-logs", "builds"])
async def test_what_is_newer_does_not_go_by_age(store, node, folder, autojump_clock):
    store.objects[f"{folder}/x"] = msgpack.packb([folder, 99])
    store.modified[f"{folder}/x"] = trio.current_time() - 2 * RETENTION
    with suppress(NewerFormat):
        await node.collector.collect()
    assert names_in(store, folder) == {"x"}


@pytest.mark.parametrize("dry_run", [False, True])
async def test_a_store_that_a_later_release_has_collected_is_left_to_it(
    store, node, dry_run, autojump_clock
):
    """It may keep references in folders that this release has never heard of."""
    await node.garbage()
    store.objects["collection/turn"] = newer = msgpack.packb(["collection", 99])
    before = stable_objects(store)
    with pytest.raises(NewerFormat, match="collection/turn"):
        await node.collector.collect(dry_run=dry_run)
    assert (stable_objects(store), store.objects["collection/turn"]) == (before, newer)

    store.objects["collection/turn"] = b"junk"
    assert (await node.collector.collect(dry_run=dry_run))["layers"].objects == 1
