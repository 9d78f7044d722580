"""When a node that starts makes `base` again, and when it leaves it alone."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from aenv.config import MIB
from aenv.errors import Damaged
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.pins import Pinnable
from aenv.template.boot import BASE, TemplateBooter
from aenv.template.catalog import Catalog
from aenv.template.names import Reference
from aenv.template.snapshot_cache import SnapshotCache
from tests.support.memory_store import MemoryStore

FAR_FUTURE = 1e11


class Stack(Pinnable):
    size = MIB


class Cluster:
    """Real records in a store, and boots that are only counted."""

    def __init__(self):
        self.store = MemoryStore()
        self.made = {}
        snapshots = Mock(commit=AsyncMock(), confirm=AsyncMock())
        snapshots.load = AsyncMock(side_effect=lambda name, pins: self.made[name])
        self.catalog = Catalog(self.store, snapshots)
        self.cache = SnapshotCache(self.store, snapshots)

    async def start_node(self, *, revision="1", made_at=0, cpus=2, platform="this CPU"):
        """Start a node, and return the number of boots that this took."""

        async def boot(cold, pins, startup=None):
            memory = SimpleNamespace(platform=platform, ram=Stack(), tools=Stack())
            snapshot = Snapshot(guest=cold.guest, disk=Stack(), memory=memory)
            self.made[snapshot.id] = snapshot
            return snapshot

        host = SimpleNamespace(
            assets=SimpleNamespace(revision=revision, made_at=made_at, base=None),
            blocks=AsyncMock(),
            platform=platform,
            cannot_restore=lambda made_on: made_on != platform,
        )
        config = SimpleNamespace(base_cpus=cpus, base_memory=512 * MIB)
        booter = TemplateBooter(config, host, None, self.catalog, self.cache)
        booter.boot, before = boot, len(self.made)
        await booter.ensure_base()
        return len(self.made) - before

    async def base(self):
        return (await self.catalog.resolve(BASE)).build.snapshot_id


@pytest.fixture
async def cluster():
    cluster = Cluster()
    assert await cluster.start_node() == 1
    return cluster


async def test_hosts_with_their_own_setups_and_cpus_share_it(cluster):
    first = await cluster.base()
    assert await cluster.start_node(made_at=1000) == 0
    assert await cluster.start_node(platform="another CPU") == 1
    assert await cluster.start_node(platform="another CPU") == 0
    assert await cluster.start_node() == 0
    assert await cluster.base() == first


@pytest.mark.parametrize(
    "change", [{"revision": "2"}, {"made_at": FAR_FUTURE}, {"cpus": 1}], ids=str
)
async def test_it_follows_the_release_the_assets_and_the_size(cluster, change):
    first = await cluster.base()
    await cluster.start_node(**change)
    assert await cluster.base() != first


async def test_the_users_own_stays(cluster):
    await cluster.catalog.publish(cluster.made[await cluster.base()], Reference(BASE))
    assert await cluster.start_node(revision="2", made_at=FAR_FUTURE) == 0


async def test_a_damaged_record_is_named_and_does_not_stop_the_start(cluster, caplog):
    key = f"templates/{Reference(BASE).template_id}"
    cluster.store.objects[key] = b"rubbish"
    assert await cluster.start_node() == 0
    assert key in caplog.text
    with pytest.raises(Damaged, match=key):
        await cluster.base()

    await cluster.store.delete(key)
    assert await cluster.start_node() == 1
