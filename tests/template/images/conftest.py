"""An image converter in this process, on a real block server, so that tests can mount disks."""

import subprocess
from contextlib import asynccontextmanager, contextmanager

import pytest
import trio

from aenv.config import Config
from aenv.sandbox.block_server import BlockServer
from aenv.sandbox.snapshot_store import SnapshotStore
from aenv.storage.stores.locations import open_store
from aenv.tasks import first_error
from aenv.template.images.converter import ImageConverter
from aenv.template.snapshot_cache import SnapshotCache
from aenv.vm.isolation.child_processes import open_launcher
from tests.template.images.registry import private_registry, registry  # noqa: F401
from tests.template.images.registry_proxy import open_proxy


@pytest.fixture
def proxy(registry):  # noqa: F811
    with open_proxy(registry) as proxy:
        yield proxy


@pytest.fixture
def open_parts(tmp_path):
    """Opens the arguments of an `ImageConverter`."""

    @asynccontextmanager
    async def open_parts(**settings):
        config = Config(home=tmp_path, **settings)
        store = open_store(config.store_location)
        with first_error():
            async with open_launcher() as launcher, trio.open_nursery() as nursery:
                blocks = BlockServer(launcher, config, 0o400)
                await nursery.start(blocks.run)
                snapshots = SnapshotStore(store, blocks, trio.lowlevel.checkpoint)
                await nursery.start(snapshots.run)
                yield config, launcher, blocks, store, SnapshotCache(store, snapshots)
                nursery.cancel_scope.cancel()

    return open_parts


@pytest.fixture
def open_images(open_parts):
    @asynccontextmanager
    async def open_images(**settings):
        async with open_parts(**settings) as parts:
            yield ImageConverter(*parts)

    return open_images


@pytest.fixture
async def images(open_images):
    async with open_images() as images:
        yield images


@pytest.fixture
def mounted(tmp_path):
    """Check a snapshot's file system, and mount it."""

    @contextmanager
    def mounted(snapshot):
        check = subprocess.run(["/sbin/e2fsck", "-fn", snapshot.disk.path], capture_output=True)
        assert check.returncode == 0, check.stdout.decode()
        (root := tmp_path / "mounted").mkdir(exist_ok=True)
        subprocess.run(["mount", "-o", "ro,loop,nodev", snapshot.disk.path, root], check=True)
        try:
            yield root
        finally:
            subprocess.run(["umount", root], check=True)

    return mounted
