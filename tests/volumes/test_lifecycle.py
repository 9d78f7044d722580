"""What pauses, snapshots, forks, rollbacks and ends do to a sandbox's volumes."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.harness import AENV, eventually, run

pytestmark = pytest.mark.vm

slow = pytest.mark.slow


@pytest.fixture
def writer(node, volume):
    return node.create(volume_mounts={"/data": volume})


@pytest.fixture
def committed(node, volume):
    """Runs a command on a committed version, through a reader."""

    def read(command="cat /data/file", version=None):
        name = f"{volume.name}@{version}" if version else f"{volume.name}:ro"
        with node.create(volume_mounts={"/data": name}) as reader:
            return run(reader, command)

    return read


def describe(node, volume):
    return node.api.get(f"/volumes/{volume.volume_id}").json()


def post(node, sandbox, action, **body):
    reply = node.api.post(f"/sandboxes/{sandbox.sandbox_id}/{action}", json=body)
    assert reply.is_success, reply.text
    return reply.json() if reply.content else None


def test_a_pause_commits_and_a_forks_child_does_not(node, volume, writer, committed):
    run(writer, "echo parent > /data/file")
    (child,) = post(node, writer, "fork")
    child = node.connect(child["sandbox"]["sandboxID"])
    assert run(child, "echo child >> /data/file; cat /data/file") == "parent\nchild"
    assert node.info(child)["volumeMounts"][0]["mode"] == "private"
    child.kill()
    assert describe(node, volume)["version"] == 1

    writer.pause()
    assert committed() == "parent"
    assert describe(node, volume)["holderID"] == writer.sandbox_id
    run(node.connect(writer), "echo resumed >> /data/file")
    assert volume.read_file("/file") == "parent\nresumed\n"


@slow
@pytest.mark.parametrize("memory", [True, False])
def test_a_snapshot_commits_and_keeps_its_own_view(node, volume, writer, committed, memory):
    run(writer, "echo one > /data/file")
    snapshot = post(node, writer, "snapshots", memory=memory)["snapshotID"]
    assert committed() == "one"
    run(writer, "echo two > /data/file")
    writer.kill()
    copy = node.create(snapshot)
    assert run(copy, "cat /data/file; echo three > /data/file") == "one"
    copy.kill()
    assert committed() == "two"
    (mount,) = node.api.get(f"/snapshots/{snapshot}").json()["volumeMounts"]
    assert (mount["path"], mount["mode"]) == ("/data", "private")
    with pytest.raises(Exception, match="overlaps '/data' of the snapshot's volume"):
        node.create(snapshot, volume_mounts={"/data": volume})
    both = node.create(snapshot, volume_mounts={"/now": volume})
    assert run(both, "cat /data/file /now/file") == "one\ntwo"
    node.api.delete(f"/templates/{snapshot}")


@slow
def test_a_paused_reader_resumes_with_what_it_had(node, volume):
    volume.write_file("/file", "old")
    reader = node.create(volume_mounts={"/data": f"{volume.name}:ro"})
    reader.pause()
    volume.write_file("/file", "new", force=True)
    assert run(node.connect(reader), "cat /data/file") == "old"


@slow
@pytest.mark.parametrize("action", ["kill", "pause"])
def test_a_deadline_commits(node, volume, committed, action):
    writer = node.create(volume_mounts={"/data": volume}, lifecycle={"on_timeout": action})
    run(writer, "echo late > /data/file")
    writer.set_timeout(0)
    eventually(lambda: node.info(writer).get("state") != "running")
    assert committed() == "late"
    assert (describe(node, volume)["holderID"] is None) == (action == "kill")


@slow
@pytest.mark.parametrize("body", [{"memory": False}, {"durability": "sealed"}])
def test_every_kind_of_pause_commits(node, writer, committed, body):
    run(writer, "echo one > /data/file")
    post(node, writer, "pause", **body)
    assert committed() == "one"
    run(node.connect(writer), "echo two >> /data/file")
    writer.kill()
    assert committed() == "one\ntwo"


@slow
def test_a_reboot_keeps_the_mounts(node, writer, committed):
    run(writer, "echo one > /data/file")
    writer.pause()
    post(node, writer, "connect", memory=False)
    run(writer, "echo two >> /data/file")
    writer.kill()
    assert committed() == "one\ntwo"


@slow
@pytest.mark.parametrize("memory", [True, False])
def test_a_write_reaches_a_paused_writer_without_waking_it(node, volume, writer, committed, memory):
    run(writer, "echo mine > /data/own")
    post(node, writer, "pause", memory=memory)
    before = node.info(writer)
    volume.write_file("/file", "uploaded")
    after = node.info(writer)
    assert (after["state"], after["endAt"]) == ("paused", before["endAt"])
    assert volume.read_file("/file") == committed() == "uploaded"
    assert run(node.connect(writer), "cat /data/own /data/file") == "mine\nuploaded"


@slow
def test_a_rollback_takes_the_volume_back_and_keeps_what_it_leaves(node, volume, writer, committed):
    run(writer, "echo one > /data/file")
    snapshot = post(node, writer, "snapshots")["snapshotID"]
    run(writer, "echo two > /data/file")
    post(node, writer, "rollback", snapshotID=snapshot)
    assert run(writer, "cat /data/file") == "one"
    assert (committed(), left := describe(node, volume)["version"]) == ("two", 3)
    (child,) = post(node, writer, "fork")
    child = node.connect(child["sandbox"]["sandboxID"])
    post(node, child, "rollback", snapshotID=node.info(writer)["parentSnapshotID"])
    assert run(child, "cat /data/file") == "one"

    post(node, writer, "rollback")
    assert run(writer, "ls /data; echo three > /data/file") == ""
    writer.kill()
    assert (committed(), committed(version=left)) == ("three", "two")
    node.api.delete(f"/templates/{snapshot}")


@slow
def test_what_a_crashed_guest_had_synced_is_committed(node, volume, writer, committed):
    run(writer, "echo synced > /data/file; sync /data/file")
    os.kill(node.vmm_of(writer), signal.SIGKILL)
    eventually(lambda: node.info(writer).get("endReason") == "crashed")
    assert describe(node, volume)["holderID"] is None
    assert committed() == "synced"


@slow
def test_a_guest_cannot_keep_its_volume_from_a_commit(node, volume, writer, committed):
    run(writer, "echo one > /data/file; fsfreeze -f /data; umount -l /data", user="root")
    writer.kill()
    assert committed() == "one"


@slow
def test_a_writer_outlives_its_deleted_volume_and_never_touches_the_next(node, volume, writer):
    run(writer, "echo one > /data/file")
    writer.pause()
    assert node.api.delete(f"/volumes/{volume.name}").status_code == 204
    assert node.api.post("/volumes", json={"name": volume.name}).status_code == 201
    assert run(node.connect(writer), "cat /data/file") == "one"
    writer.kill()
    assert node.api.get(f"/volumes/{volume.name}").json()["version"] == 1
    logs = node.api.get(f"/v2/sandboxes/{writer.sandbox_id}/logs").text
    assert "it was deleted" in logs
    node.api.delete(f"/volumes/{volume.name}")


@slow
def test_a_writer_that_changes_nothing_adds_no_version(node, volume, new_volume, committed):
    other = new_volume()
    writer = node.create(volume_mounts={"/data": volume, "/other": other})
    run(writer, "echo one > /data/file")
    for _ in range(2):
        writer.pause()
        other.write_file("/file", "text")
        assert volume.read_file("/file") == "one\n"
        assert run(node.connect(writer), "cat /data/file") == "one"
    writer.kill()
    assert describe(node, volume)["version"] == 2

    writer = node.create(volume_mounts={"/data": volume})
    run(writer, "printf t | dd of=/data/file conv=notrunc")
    writer.kill()
    assert (describe(node, volume)["version"], committed()) == (3, "tne")


@slow
def test_a_kill_can_discard_what_was_written(node, volume, writer):
    run(writer, "echo one > /data/file; sync")
    subprocess.run([*AENV, "rm", "--discard-writes", writer.sandbox_id], check=True)
    assert [describe(node, volume)[field] for field in ("version", "holderID")] == [1, None]


@slow
@pytest.mark.parametrize("delay", [0.05, 0.2])
def test_a_write_that_races_a_rollback_is_refused_or_in_a_version(
    node, volume, writer, committed, delay
):
    run(writer, "head -c 30M /dev/urandom > /data/large")
    with ThreadPoolExecutor() as pool:

        def content():
            yield b"first"
            time.sleep(1)  # Until the call has reached the guest.
            pool.submit(post, node, writer, "rollback")
            time.sleep(delay)
            yield b"last"

        url = f"/volumecontent/{volume.name}/file?path=/raced"
        status = node.api.put(url, content=content()).status_code
    versions = range(2, describe(node, volume)["version"] + 1)
    assert versions, "the rollback commits first"
    is_kept = any("raced" in committed("ls /data", each) for each in versions)
    assert status == 503 or (status, is_kept) == (201, True)


@slow
def test_a_kill_during_a_long_growth_leaves_a_whole_volume(node, volume, writer, committed):
    run(writer, "echo one > /data/file")
    with ThreadPoolExecutor() as pool:
        growth = pool.submit(node.api.patch, f"/volumes/{volume.name}", json={"sizeMB": 4 << 20})
        eventually(lambda: int(run(writer, "df -m --output=size /data | tail -1")) > 1 << 16)
        writer.kill()
        assert growth.result().status_code == 503
    size = describe(node, volume)["sizeMB"]
    text, _, available = committed("cat /data/file; df -m --output=avail /data").split()
    assert (text, 1 << 16 < size < 4 << 20, int(available) > 0.95 * size) == ("one", True, True)
