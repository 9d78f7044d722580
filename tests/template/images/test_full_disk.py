import os

import pytest

from aenv.config import MIB
from aenv.errors import Busy
from tests.support.mounts import remount, tmpfs_on
from tests.template.images.registry import entry, layer


@pytest.fixture
def small_home(tmp_path):
    with tmpfs_on(tmp_path, "size=64m"):
        yield tmp_path


@pytest.mark.slow
async def test_a_conversion_that_fills_the_disk_is_refused_and_works_once_there_is_room(
    small_home, images, registry, mounted, pins
):
    content = os.urandom(48 * MIB)
    await images.open(registry.push("small", layer(entry("file", b"fits"))), pins)
    name = registry.push("large", layer(entry("file", content)))
    with pytest.raises(Busy, match="no room"):
        await images.open(name, pins)
    remount(small_home, "size=400m")
    with mounted(await images.open(name, pins)) as root:
        assert (root / "file").read_bytes() == content
