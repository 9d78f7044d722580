"""The rules of versions and holds, on a store in memory and without guests."""

from types import SimpleNamespace

import pytest
import trio

from aenv.errors import AlreadyExists, Conflict, InvalidRequest, NotFound, Unavailable
from aenv.sandbox.volumes.shared_commits import SharedCommits
from aenv.sandbox.volumes.store import VolumeStore
from aenv.storage import volumes
from aenv.storage.layers.cow_disk import CowDisk
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.storage.layers.slotted_disk import SlottedDisk
from aenv.storage.layers.stack import Stack
from aenv.storage.pins import Pinnable
from aenv.storage.records import VolumeVersion
from tests.support.memory_store import MemoryStore


class Disk(Pinnable):
    size = 1 << 30

    def __init__(self, **layers):
        self.layers = layers

    async def layer_sizes(self):
        return self.layers


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
def snapshots():
    """Stands in for the snapshots. Its `during_commit` runs while a version's layers upload."""

    async def commit(snapshot):
        while fake.during_commit:
            await fake.during_commit.pop()(snapshot)

    async def confirm(snapshot):
        pass

    fake = SimpleNamespace(commit=commit, confirm=confirm, during_commit=[], evict=id, keep=id)
    return fake


@pytest.fixture
def team(store, snapshots):
    return VolumeStore(store, snapshots).of("team")


async def commit(team, volume, holder=None, after=None, **layers):
    version = team.new_version(volume.id, Disk(**layers))
    return await team.commit(version, holder=holder, after=after)


async def test_a_volume_is_found_by_id_or_name_and_only_by_its_team(team):
    volume = await team.create("data", Disk())
    assert await team.find("data") == await team.find(volume.id) == volume
    for reference in "data", volume.id:
        with pytest.raises(NotFound):
            await team.of("other").find(reference)
    with pytest.raises(AlreadyExists):
        await team.create("data", Disk())


async def test_a_deleted_volume_costs_a_listing_no_read_and_its_id_is_never_reused(store, team):
    old = await team.create("data", Disk())
    await team.delete("data")
    store.reads = 0
    assert (await team.read_all(), store.reads) == ([], 0)
    new = await team.create("data", Disk())
    for call in team.find(old.id), commit(team, old):
        with pytest.raises(NotFound):
            await call
    assert await team.read_all() == [new]


async def test_only_the_holder_commits(team):
    volume = await team.create("data", Disk())
    await team.hold(volume.id, "first")
    with pytest.raises(Conflict, match="sandbox first"):
        await team.hold(volume.id, "second")
    assert (await team.release(volume.id, "second")).holder == "first"
    with pytest.raises(Conflict, match="no longer holds"):
        await commit(team, volume, "second")
    with pytest.raises(Unavailable, match="another writer"):
        await commit(team, volume)
    assert (await commit(team, volume, "first")).newest.sandbox_id == "first"


async def test_a_commit_that_loses_its_hold_meanwhile_adds_nothing(team, snapshots):
    volume = await team.create("data", Disk())
    await team.hold(volume.id, "first")

    async def take_over(snapshot):
        assert snapshot.id in (await team.find("data")).snapshot_ids, "the collector must see it"
        await team.release(volume.id, "first")
        await team.hold(volume.id, "second")

    snapshots.during_commit.append(take_over)
    with pytest.raises(Conflict):
        await commit(team, volume, "first")
    assert (await team.find("data")).snapshot_ids == volume.snapshot_ids


async def test_of_two_commits_without_a_hold_one_fails(team, snapshots):
    volume = await team.create("data", Disk())
    snapshots.during_commit.append(lambda _: commit(team, volume, after=1, winner=1))
    with pytest.raises(Unavailable):
        await commit(team, volume, after=1, loser=1)
    assert [each.layers for each in (await team.find("data")).versions] == [{}, {"winner": 1}]


async def test_a_swap_that_lands_and_reports_a_conflict_counts_once(store, team):
    swap = store.compare_and_swap

    async def swap_twice(*arguments):  # As a client that retries after a lost reply does.
        await swap(*arguments)
        raise Conflict("the key has changed")

    store.compare_and_swap = swap_twice
    volume = await team.create("data", Disk())
    await team.hold(volume.id, "writer")
    assert [each.number for each in (await commit(team, volume, "writer")).versions] == [1, 2]
    await team.delete("data")
    assert await team.read_all() == []


async def test_calls_that_have_queued_share_a_commit_or_its_failure(autojump_clock):
    shared = SharedCommits()
    await trio.sleep(1)
    with shared.attempt():
        await trio.sleep(1)
    assert [shared.is_needed(until) for until in (0.5, 1.5)] == [False, True]
    with pytest.raises(Unavailable), shared.attempt():
        await trio.sleep(1)
        raise Unavailable("the store is away")
    with pytest.raises(Unavailable, match="away"):
        shared.is_needed(2.5)
    assert [shared.is_needed(until) for until in (0.5, 3.5)] == [False, True]


def volume_with(count):
    def version(number):
        layers = {"shared": 1000, f"own{number}": 1}
        return VolumeVersion(number=0, snapshot_id=str(number), created_at=0, size=1, layers=layers)

    volume = volumes.new_volume("team", "data", "id", version(1))
    volume = volumes.with_version_name(volume, "1", "first")
    for number in range(2, count + 1):
        volume = volumes.with_version(volume, version(number))
    return volume


def test_the_newest_versions_and_the_named_ones_are_kept_and_counted_once():
    volume = volume_with(150)
    assert [each.number for each in volume.versions] == [1, *range(51, 151)]
    assert volumes.stored_bytes(volume) == 1000 + 101


@pytest.mark.parametrize("name", ["", "12", "..", "a b", "a:ro", "a@b", "x" * 129, "ok\n"])
def test_a_name_that_a_mount_or_a_route_could_misread_is_refused(name):
    with pytest.raises(InvalidRequest):
        volumes.with_version_name(volume_with(2), "2", name)


def test_named_versions_have_a_limit(monkeypatch):
    monkeypatch.setattr(volumes, "MAX_NAMED_VERSIONS", 1)
    with pytest.raises(Conflict, match="at most 1 named"):
        volumes.with_version_name(volume_with(2), "2", "second")
    assert volumes.with_version_name(volume_with(2), "1", "renamed").versions[0].name == "renamed"


def test_a_slotted_disk_shows_each_disk_up_to_its_end(tmp_path, pins):
    slotted = pins.add(SlottedDisk(12 * BLOCK_SIZE, 4 * BLOCK_SIZE))
    for slot, letter, blocks in (1, b"a", 4), (2, b"b", 2):
        slotted.bind(slot, letter.decode(), disk := CowDisk(Stack(blocks * BLOCK_SIZE), tmp_path))
        disk.write(0, letter * disk.size)
    assert b"".join(slotted.parts(3, 12))[::BLOCK_SIZE] == b"\0aaaabb\0\0"
    located = [slotted.locate(*run) for run in [(0, 1), (5, 8), (7, 9), (9, 10), (9, 11)]]
    assert located == [None, ("a", 1), None, ("b", 1), None]
    disk.grow(3 * BLOCK_SIZE)
    assert slotted.locate(9, 11) == ("b", 1)
    assert b"".join(disk.seal().parts(0, 3))[::BLOCK_SIZE] == b"bb\0"


def test_a_second_name_for_the_same_commit_leaves_the_first():
    volume = volume_with(1)
    for _ in range(2):  # As after a lost reply.
        volume = volumes.with_commit_name(volume, volume.versions[0], "second")
    found = [(each.number, each.name, each.snapshot_id) for each in volume.versions]
    assert found == [(1, "first", "1"), (2, "second", "1")]
