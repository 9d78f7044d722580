import pytest
import trio

from aenv.storage.records import VolumeVersion
from aenv.storage.volume_usage import SETTLE_TIME, VolumeUsage
from aenv.storage.volumes import VolumeTable, new_volume, new_volume_id
from tests.support.memory_store import MemoryStore


class CoarseStore(MemoryStore):
    """Lists whole seconds, as a bucket does."""

    async def walk(self, folder):
        return [x._replace(modified=x.modified // 1) for x in await super().walk(folder)]


@pytest.fixture
def store():
    return CoarseStore()


async def add(store, team, name, **layers):
    first = VolumeVersion(number=1, snapshot_id="s", created_at=0, size=0, layers=layers)
    await VolumeTable(store).add(volume := new_volume(team, name, new_volume_id(team, name), first))
    return volume


async def test_a_layer_counts_once_for_each_team_that_has_it(store):
    usage = VolumeUsage(store)
    source = await add(store, "red", "source", a=100, b=10)
    await add(store, "red", "clone", a=100, c=1)
    await add(store, "blue", "other", a=100)
    assert await usage.by_team() == {"red": 111, "blue": 100}
    await VolumeTable(store).remove("red", source.id)
    assert await usage.by_team("red") == {"red": 101}


async def test_only_records_that_may_have_changed_are_read_again(store, autojump_clock):
    usage = VolumeUsage(store)
    volume = await add(store, "red", "one", a=1)
    assert await usage.by_team() == {"red": 1}
    same_length = volume.replace(versions=(volume.newest.replace(layers={"a": 2}),))
    await VolumeTable(store).change("red", volume.id, lambda _: same_length)
    await trio.sleep(SETTLE_TIME)
    assert await usage.by_team() == {"red": 2}

    await add(store, "red", "two", b=5)
    store.reads = 0
    assert (await usage.by_team("red"), store.reads) == ({"red": 7}, 1)
