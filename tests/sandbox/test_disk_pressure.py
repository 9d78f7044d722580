"""What a node refuses on a disk of 250 GiB."""

from types import SimpleNamespace

import pytest
import trio

from aenv.config import GIB, Config
from aenv.errors import Busy
from aenv.sandbox.disk_pressure import SAMPLE_INTERVAL, DiskPressure
from aenv.storage.layers.disk_budget import Capacity, Usage


@pytest.fixture
def block_client():
    return SimpleNamespace(disk_usage=Usage(), stalled=set())


@pytest.fixture
def pressure(tmp_path, monkeypatch, block_client):
    monkeypatch.setattr(Capacity, "of", lambda folder: Capacity(250 * GIB, 20 * GIB))
    blocks = SimpleNamespace(latest_client=block_client)
    return lambda **settings: DiskPressure(Config(home=tmp_path, **settings), blocks)


async def test_guests_memory_refuses_only_starts(pressure, nursery, autojump_clock):
    disk = pressure()
    disk.machines[lambda: 20 * GIB] = 0
    assert disk.state == "ok"
    nursery.start_soon(disk.run)
    await trio.sleep(2 * SAMPLE_INTERVAL)
    assert (disk.state, disk.budget.spare) == ("low", 19 * GIB)
    disk.require_room_for_upload(GIB)


def test_what_the_block_server_meets_outranks_the_free_space(pressure, block_client):
    disk = pressure()
    assert disk.state == "ok"
    block_client.stalled = {"a disk"}
    assert (disk.state, "guests are waiting for room" in disk.shortage()) == ("low", True)
    block_client.disk_usage = Usage(error="Input/output error")
    assert (disk.state, "Input/output error" in disk.shortage()) == ("failing", True)


def test_a_snapshot_leaves_the_reserve_of_a_disk_that_holds_the_store(pressure):
    pressure().require_room_for_snapshot(19 * GIB)
    with pytest.raises(Busy, match="disk_reserve"):
        pressure().require_room_for_snapshot(19 * GIB + 1)
    pressure(store="s3://bucket").require_room_for_snapshot(100 * GIB)


def test_an_upload_needs_room_for_each_copy_that_it_has_yet_to_make(pressure):
    with pytest.raises(Busy, match="disk_reserve"):
        pressure().require_room_for_upload(10 * GIB)
    pressure().require_room_for_upload(10 * GIB, received=2 * GIB)
    pressure(store="s3://bucket").require_room_for_upload(18 * GIB)
