"""When a node that starts makes `base` again, and when it leaves it alone."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
import trio

from aenv.config import MIB
from aenv.errors import Damaged, NotFound
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.pins import Pinnable
from aenv.template import base_recipe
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

    def __init__(self, folder):
        self.folder = folder
        self.store = MemoryStore()
        self.made = {}
        snapshots = Mock(commit=AsyncMock(), confirm=AsyncMock())
        snapshots.load = AsyncMock(side_effect=self._load)
        self.catalog = Catalog(self.store, snapshots)
        self.cache = SnapshotCache(self.store, snapshots)

    def _load(self, name, pins):
        if name not in self.made:
            raise NotFound(f"snapshot {name} was not found")
        return self.made[name]

    async def start_node(
        self,
        name="first",
        *,
        revision="1",
        made_at=0,
        cpus=2,
        platform="this CPU",
        cluster="an address",
        during_boot=trio.lowlevel.checkpoint,
        outdated_nodes=(),
    ):
        """Start a node, and return the number of boots that this took."""

        async def boot(cold, pins, startup=None):
            await during_boot()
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
        (home := self.folder / name).mkdir(exist_ok=True)
        config = SimpleNamespace(base_cpus=cpus, base_memory=512 * MIB, home=home, cluster=cluster)
        admission = SimpleNamespace(claim_quota=lambda *_: nullcontext())
        booter = TemplateBooter(config, host, admission, self.catalog, self.cache)
        booter.boot, before = boot, len(self.made)
        await booter.ensure_base(outdated_nodes)
        return len(self.made) - before

    async def base(self):
        return (await self.catalog.resolve(BASE)).build.snapshot_id


@pytest.fixture
async def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    assert await cluster.start_node() == 1
    return cluster


async def test_hosts_with_their_own_setups_and_cpus_share_it(cluster):
    first = await cluster.base()
    assert await cluster.start_node("second", made_at=1000) == 0
    assert await cluster.start_node("third", platform="another CPU") == 1
    assert await cluster.start_node("third", platform="another CPU") == 0
    assert await cluster.start_node() == 0
    assert await cluster.base() == first


every_change = pytest.mark.parametrize(
    "change", [{"revision": "2"}, {"made_at": FAR_FUTURE}, {"cpus": 1}], ids=str
)


@every_change
async def test_a_new_host_does_not_replace_it(cluster, change, caplog):
    first = await cluster.base()
    for _ in range(2):
        assert await cluster.start_node("new", **change) == 0
    assert ("keeps its 2 CPUs and 512 MiB" in caplog.text) == ("cpus" in change)
    assert await cluster.base() == first


async def test_a_host_that_is_brought_into_line_does_not_replace_it(cluster):
    own = {"revision": "another compiler's", "made_at": FAR_FUTURE}
    assert await cluster.start_node("new", cpus=1, **own) == 0
    assert await cluster.start_node("new", cpus=2, **own) == 0


@pytest.mark.parametrize("change", [{"revision": "2"}, {"cpus": 1}], ids=str)
async def test_a_change_that_rolls_through_a_cluster_replaces_it_once(cluster, change):
    assert await cluster.start_node("second") == 0
    assert await cluster.start_node(**change) == 1
    assert await cluster.start_node("second") == 0
    assert await cluster.start_node("second", **change) == 0


async def test_a_later_release_replaces_it_from_any_host_and_an_earlier_does_not(
    cluster, monkeypatch
):
    with monkeypatch.context() as later:
        later.setattr(base_recipe, "GENERATION", base_recipe.GENERATION + 1)
        assert await cluster.start_node("new", revision="2") == 1
    assert await cluster.start_node() == 0
    assert await cluster.start_node("new too") == 0


async def test_the_first_releases_is_replaced_once(cluster):
    old = (await cluster.catalog.resolve(BASE)).build
    snapshot = cluster.made[old.snapshot_id]
    await cluster.catalog.publish_over(old, snapshot, Reference(BASE), "e41d308a6a2ab14ecb19")
    assert await cluster.start_node("upgraded first", outdated_nodes=["another"]) == 0
    assert await cluster.start_node("upgraded") == 1
    assert await cluster.start_node("upgraded next") == 0


async def test_a_lone_node_has_the_size_that_it_asks_for_even_in_a_new_home(cluster):
    assert await cluster.start_node("new", cluster=None, made_at=FAR_FUTURE) == 0
    assert await cluster.start_node("newer", cluster=None, cpus=1) == 1


async def test_of_two_new_hosts_at_once_the_first_to_finish_wins(tmp_path):
    cluster, winners = Cluster(tmp_path), []

    async def overtake():
        await cluster.start_node("quick")
        winners.append(await cluster.base())

    assert await cluster.start_node("slow", during_boot=overtake) == 2
    assert [await cluster.base()] == winners


async def test_a_lost_snapshot_is_made_again_unless_it_was_the_users(cluster, caplog):
    cluster.made.clear()
    assert await cluster.start_node("new") == 1

    await cluster.catalog.publish(cluster.made[own := await cluster.base()], Reference(BASE))
    cluster.made.clear()
    assert await cluster.start_node() == 0
    assert f"`base` cannot start: snapshot {own}" in caplog.text


@every_change
async def test_it_follows_the_release_the_assets_and_the_size(cluster, change):
    first = await cluster.base()
    await cluster.start_node(**change)
    assert await cluster.base() != first


async def test_the_users_own_stays(cluster):
    await cluster.catalog.publish(cluster.made[await cluster.base()], Reference(BASE))
    assert await cluster.start_node(revision="2", made_at=FAR_FUTURE) == 0


async def test_a_damaged_record_is_named_and_does_not_stop_the_start(cluster, caplog):
    key = f"templates/{Reference(BASE).id_in('default')}"
    cluster.store.objects[key] = b"rubbish"
    assert await cluster.start_node() == 0
    assert key in caplog.text
    with pytest.raises(Damaged, match=key):
        await cluster.base()

    await cluster.store.delete(key)
    assert await cluster.start_node() == 1
