"""The client's volumes, and its forks, judges and rollbacks of sandboxes that have mounts."""

import asyncio

import pytest

from aenv.client import AsyncVolume, Sandbox, Volume
from aenv.client.login import Login, save
from tests.support.harness import run

pytestmark = [pytest.mark.vm, pytest.mark.slow]


@pytest.fixture
def volume(node):
    volume = Volume.create("of-the-client")
    volume.write_file("/note", "task")
    yield volume
    Volume.destroy(volume.volume_id)


@pytest.fixture
def writer(volume, tidy):
    return Sandbox.create(timeout=3600, volume_mounts={"/data": volume})


def test_a_saved_login_is_enough_for_content(node, volume, monkeypatch, tmp_path):
    async def read():
        return await (await AsyncVolume.connect(volume.volume_id)).read_file("/note")

    with monkeypatch.context() as patch:
        for name in node.variables:
            patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        save(Login(node.url, node.key, "", ""))
        Volume.connect(volume.volume_id).write_file("/note", "new", force=True)
        assert asyncio.run(read()) == "new"


def test_a_group_and_its_judges_never_write_to_the_volume(volume, writer):
    run(writer, "echo set-up >/data/note")
    with writer.group(2) as (cheat, other):
        run(cheat, "echo cheated >/data/note; echo answer >/tmp/answer")
        assert run(other, "cat /data/note") == "set-up"
        with cheat.judge() as copy:
            assert run(copy, "cat /data/note /tmp/answer").split() == ["set-up", "answer"]
        cheat.pause()
        with cheat.judge("fork") as copy:
            assert run(copy, "cat /data/note") == "cheated"
    writer.kill()
    assert volume.read_file("/note") == "set-up\n"


def test_a_clean_judge_gets_the_mounts_that_a_rollout_was_created_with(node, volume, writer):
    run(writer, "echo first >/data/note; echo answer >/tmp/answer")
    snapshot = writer.create_snapshot()
    run(writer, "echo second >/data/note")
    with writer.judge(protect="/data") as copy:  # The node made that folder.
        assert run(copy, "cat /data/note /tmp/answer") == "taskanswer"
        run(copy, "echo judged >/data/note")
    with writer.judge(since=snapshot) as copy:
        assert run(copy, "cat /data/note") == "first"
    assert volume.read_file("/note") == "second\n"

    writer.rollback(snapshot)
    assert volume.read_file("/note") == "first\n"
    writer.rollback()
    assert run(writer, "cat /data/note") == "task"
    Sandbox.delete_snapshot(snapshot.snapshot_id)
