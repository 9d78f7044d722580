"""What a volume begins as, read by the host, since no guest has had it yet."""

import stat
import subprocess
from types import SimpleNamespace

import pytest

from aenv.config import GIB, MAX_VOLUME_SIZE, MIB, MIN_VOLUME_SIZE
from aenv.errors import InvalidRequest
from aenv.template.images.converter import ImageConverter
from aenv.template.volume_disks import VolumeDisks
from tests.support.harness import size_of
from tests.template.images.registry import entry, folder, layer


@pytest.fixture
async def disks(open_parts):
    async with open_parts(max_image_size="1GiB", volume_size="8GiB") as parts:
        config, launcher, blocks, _, cache = parts
        host = SimpleNamespace(blocks=blocks, launcher=launcher)
        yield VolumeDisks(config, host, ImageConverter(*parts), None, cache)


def features_of(snapshot):
    text = subprocess.check_output(["/sbin/dumpe2fs", "-h", snapshot.disk.path], text=True)
    return set(text.partition("Filesystem features:")[2].partition("\n")[0].split())


async def test_a_blank_volume_is_empty_open_to_all_and_nearly_free(disks, mounted, tmp_path, pins):
    for size in MIN_VOLUME_SIZE, 129 * MIB, 64 * GIB:
        blank = await disks.blank(size, pins)
        assert blank.disk.size == size and await disks.blank(size, pins) is blank
        assert features_of(blank) >= {"has_journal", "meta_bg", "64bit"}
        with mounted(blank) as root:
            assert (stat.S_IMODE(root.stat().st_mode), list(root.iterdir())) == (0o777, [])
    assert size_of(tmp_path / "store") < MIB // 16
    assert (await disks.blank(MAX_VOLUME_SIZE, pins)).disk.size == MAX_VOLUME_SIZE
    assert size_of(tmp_path / "store") < MIB


async def test_an_images_volume_stands_on_its_layers(disks, registry, mounted, pins):
    files = folder(".", 0o555), folder("set", 0o750, uid=7), entry("set/a", b"text", uid=8, gid=9)
    name = registry.push("volume-disk", layer(*files), config={"WorkingDir": "/unwanted"})
    volume = await disks.from_image(name, None, pins)
    assert volume.disk.size == 8 * GIB
    assert features_of(volume) >= {"has_journal", "meta_bg", "64bit"}
    with mounted(volume) as root:
        assert stat.S_IMODE(root.stat().st_mode) == 0o777
        owners = {x.name: (x.stat().st_uid, x.stat().st_gid) for x in root.rglob("*")}
        assert owners == {"set": (7, 0), "a": (8, 9)}
        assert (root / "set/a").read_text() == "text"

    with pytest.raises(InvalidRequest, match="needs a volume of at least 320 MiB"):
        await disks.from_image(name, 319 * MIB, pins)
    smallest = await disks.from_image(name, 320 * MIB, pins)
    assert smallest.disk.record.layers[:-1] == volume.disk.record.layers[:-1] != ()
    with mounted(smallest) as root:
        assert (root / "set/a").exists()
