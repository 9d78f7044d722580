"""The three ways to mount a volume, and the mounts that are refused."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import CommandExitException, SandboxException

from tests.support.harness import run

pytestmark = pytest.mark.vm


def create(node, *mounts, **fields):
    listed = [{"name": name, "path": path} for name, path in mounts]
    body = {"templateID": "base", "volumeMounts": listed, **fields}
    return node.api.post("/v2/sandboxes", json=body)


def holder_of(node, volume):
    return node.api.get(f"/volumes/{volume.volume_id}").json()["holderID"]


def test_a_writer_commits_for_readers_and_a_private_view_for_nobody(node, volume):
    boot_id = "sudo md5sum /proc/1/auxv"  # It has addresses that each boot draws at random.
    writer = node.create(volume_mounts={"/data": volume})
    run(writer, "echo first > /data/file")
    with pytest.raises(SandboxException, match=f"409.*sandbox {writer.sandbox_id}"):
        node.create(volume_mounts={"/data": volume})
    assert holder_of(node, volume) == writer.sandbox_id
    writers_boot = run(writer, boot_id)
    writer.kill()
    assert holder_of(node, volume) is None

    mounts = {"/in/put": f"{volume.name}:ro", "/scratch": f"{volume.name}:private"}
    other = node.create(volume_mounts=mounts)
    assert run(other, boot_id) == writers_boot, "both were restored, and neither booted"
    assert run(other, "echo second >> /scratch/file; cat /scratch/file") == "first\nsecond"
    with pytest.raises(CommandExitException, match="Read-only"):
        run(other, "touch /in/put/new")
    assert run(other, "cat /in/put/file") == "first"
    assert [(x["path"], x["mode"], x["version"]) for x in node.info(other)["volumeMounts"]] == [
        ("/in/put", "ro", 2),
        ("/scratch", "private", 2),
    ]
    other.kill()
    assert node.api.get(f"/volumes/{volume.name}").json()["version"] == 2


@pytest.mark.parametrize(
    ("mounts", "status", "words"),
    [
        ([("V", "/")], 400, "other than /"),
        ([("V", "data")], 400, "absolute"),
        ([("V", "/data/../proc/1")], 400, "outside /dev, /proc"),
        ([("V", "/usr/")], 400, "/usr is reserved"),
        ([("V", "/run")], 400, "/run is reserved"),
        ([("V", "/a\0b")], 400, "volumeMounts.0.path"),
        ([("V:ro", "/a"), ("V:ro", "//a/")], 400, "overlaps '/a'"),
        ([("V:ro", "/a/b"), ("V:ro", "/a")], 400, "overlaps '/a/b'"),
        ([("V", "/a"), ("V", "/b")], 400, "writable twice"),
        ([("V:ro", f"/{n}") for n in range(17)], 400, "at most 16"),
        ([("V:readonly", "/a")], 400, "VOLUME[@VERSION][:rw|:ro|:private]"),
        ([("V@1:rw", "/a")], 400, "clone it first"),
        ([("V@7", "/a")], 404, "no version '7'"),
        ([("nowhere", "/a")], 404, "volume 'nowhere' was not found"),
    ],
)
def test_a_bad_mount_is_refused_with_its_cause(node, volume, mounts, status, words):
    before = node.sandbox_ids()
    reply = create(node, *((name.replace("V", volume.name), path) for name, path in mounts))
    assert (reply.status_code, words in reply.json()["message"]) == (status, True), reply.text
    assert (node.sandbox_ids(), holder_of(node, volume)) == (before, None)


@pytest.mark.slow
def test_a_start_that_fails_in_the_guest_frees_the_volume(node, volume):
    reply = create(node, (volume.name, "/etc/passwd"))
    assert (reply.status_code, "not a directory" in reply.text) == (400, True), reply.text
    assert holder_of(node, volume) is None


@pytest.mark.slow
def test_one_of_many_writers_wins(node, volume):
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: create(node, (volume.name, "/data")), range(6)))
    assert sorted(reply.status_code for reply in replies) == [201, *[409] * 5]
    assert all(holder_of(node, volume) in reply.text for reply in replies)


@pytest.mark.slow
def test_sixteen_volumes_stay_apart_whatever_their_paths_say(node, new_volume):
    paths = {f"/mnt/{n} $(x) 'é'": new_volume(sizeMB=16) for n in range(16)}
    writer = node.create(volume_mounts=paths)
    for path in paths:
        writer.files.write(f"{path}/name", path)
    writer.kill()
    reader = node.create(volume_mounts={path: f"{x.name}:ro" for path, x in paths.items()})
    assert [reader.files.read(f"{path}/name") for path in paths] == list(paths)


@pytest.mark.slow
def test_root_cannot_reach_a_volume_through_a_read_only_mount(node, volume):
    volume.write_file("/file", "kept")
    reader = node.create(volume_mounts={"/data": f"{volume.name}:ro"})
    run(reader, "mount -o remount,rw /data && echo changed > /data/file && sync", user="root")
    outside = "dd if=/dev/urandom of=/dev/vdc bs=1M count=8 seek=5 conv=fsync"
    run(reader, outside, user="root")
    reader.pause()
    assert run(node.connect(reader), "cat /data/file") == "changed"
    reader.kill()
    assert volume.read_file("/file") == "kept"
