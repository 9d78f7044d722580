"""Deleting a volume and collecting breaks nothing that uses it, and frees the rest."""

import os
import subprocess

import pytest

from aenv.config import MIB
from tests.support.harness import AENV, run, size_of

pytestmark = [pytest.mark.vm, pytest.mark.slow]

USERS = "reader", "paused", "snapshot", "clone", "writer"
FILE_SIZE = 4 * MIB


def collect(node):
    node.api.post("/gc").raise_for_status()
    subprocess.run([*AENV, "verify", "--store", node.store], check=True)


def restart(node):
    """Afterwards it has nothing open, and nothing cached."""
    assert node.stop() == 0
    node.lose_cache()
    node.start()


def test_each_user_alone_keeps_a_deleted_volume_until_it_ends(start_node):
    node = start_node()
    contents = {name: os.urandom(FILE_SIZE) for name in (*USERS, "unused")}
    for name, content in contents.items():
        node.api.post("/volumes", json={"name": name}).raise_for_status()
        node.api.put(f"/volumecontent/{name}/file?path=/file", content=content).raise_for_status()

    def layers_of_files():
        sizes = (path.stat().st_size for path in (node.store / "layers").iterdir())
        return sum(FILE_SIZE <= size < FILE_SIZE + MIB // 8 for size in sizes)

    def read(sandbox):
        return bytes(node.connect(sandbox).files.read("/data/file", format="bytes"))

    reader = node.create(volume_mounts={"/data": "reader:ro"})
    writer = node.create(volume_mounts={"/data": "writer"})
    (paused := node.create(volume_mounts={"/data": "paused"})).pause()
    source = node.create(volume_mounts={"/data": "snapshot:private"})
    snapshot = source.create_snapshot().snapshot_id
    source.kill()
    node.api.post("/volumes", json={"name": "kept", "source": "clone"}).raise_for_status()
    for name in contents:
        node.api.delete(f"/volumes/{name}").raise_for_status()

    collect(node)
    node.lose_cache()
    assert (read(reader), read(writer)) == (contents["reader"], contents["writer"])
    run(writer, "echo private now > /data/note")

    restart(node)
    collect(node)
    assert layers_of_files() == len(USERS)
    assert read(paused) == contents["paused"]
    restored = node.create(snapshot)
    assert read(restored) == contents["snapshot"]
    assert node.api.get("/volumecontent/kept/file?path=/file").content == contents["clone"]
    assert run(node.connect(writer), "cat /data/note") == "private now"

    for sandbox in reader, writer, paused, restored:
        sandbox.kill()
    node.api.delete(f"/templates/{snapshot}").raise_for_status()
    node.api.delete("/volumes/kept").raise_for_status()
    assert node.api.get("/volumes").json() == []
    restart(node)
    collect(node)
    assert layers_of_files() == 0


def test_a_collection_frees_a_deleted_volume_on_the_node_that_wrote_it(start_node):
    node = start_node()
    node.api.post("/volumes", json={"name": "data"}).raise_for_status()
    writer = node.create(volume_mounts={"/data": "data"})
    run(writer, "head -c 32M /dev/urandom > /data/file")
    writer.kill()
    full = size_of(node.store / "layers")
    node.api.delete("/volumes/data").raise_for_status()
    collect(node)
    assert size_of(node.store / "layers") <= full - 32 * MIB
