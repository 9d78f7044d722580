"""Versions, clones and growth, with real guests."""

import pytest
from e2b import CommandExitException

from tests.support.harness import run, size_of

pytestmark = pytest.mark.vm


def test_a_named_version_is_mounted_and_cloned(node, volume, new_volume):
    versions = f"/volumes/{volume.name}/versions"
    writer = node.create(volume_mounts={"/data": volume})
    run(writer, "echo one > /data/file")
    named = node.api.post(versions, json={"name": "v1.0"}).json()
    assert (named["version"], named["name"], named["sandboxID"]) == (2, "v1.0", writer.sandbox_id)
    run(writer, "echo two > /data/file")
    writer.kill()

    layers = size_of(node.store / "layers")
    clone = new_volume(source=f"{volume.name}@v1.0")
    assert size_of(node.store / "layers") == layers
    mounts = {"/old": f"{volume.name}@v1.0", "/new": f"{volume.name}@3", "/clone": clone}
    other = node.create(volume_mounts=mounts)
    command = "echo more >> /clone/file; cat /old/file /new/file /clone/file"
    assert run(other, command).split() == ["one", "two", "one", "more"]

    assert node.api.patch(f"{versions}/3", json={"name": "v1.0"}).status_code == 409
    assert node.api.delete(f"{versions}/3").status_code == 409
    assert node.api.delete(f"{versions}/v1.0").status_code == 204
    assert [each["version"] for each in node.api.get(versions).json()] == [3, 1]


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"name": "a/b"}, 400, "invalid name"),
        ({"name": ""}, 400, "invalid name"),
        ({"name": "ok\n"}, 400, "invalid name"),
        ({"name": "V"}, 409, "already"),
        ({"sizeMB": 15}, 400, "invalid sizeMB"),
        ({"sizeMB": (4 << 20) + 1}, 400, "invalid sizeMB"),
        ({"source": "nowhere"}, 404, "'nowhere' was not found"),
        ({"source": "V@2"}, 404, "no version '2'"),
        ({"source": "V", "sizeMB": 64}, 400, "size of its source"),
    ],
)
def test_a_bad_volume_is_refused_with_its_cause(node, volume, fields, status, words):
    fields = {
        k: v.replace("V", volume.name) if isinstance(v, str) else v for k, v in fields.items()
    }
    before = node.api.get("/volumes").json()
    reply = node.api.post("/volumes", json={"name": "fine", **fields})
    assert (reply.status_code, words in reply.json()["message"]) == (status, True), reply.text
    assert node.api.get("/volumes").json() == before


@pytest.mark.slow
@pytest.mark.parametrize("holder", ["none", "running", "paused"])
def test_a_full_volume_grows_and_loses_nothing(node, new_volume, holder):
    volume = new_volume(sizeMB=16)
    fill = "head -c 24M /dev/urandom > /data/large"
    writer = node.create(volume_mounts={"/data": volume})
    run(writer, "echo kept > /data/file")
    with pytest.raises(CommandExitException, match="No space left"):
        run(writer, fill)
    {"none": writer.kill, "paused": writer.pause, "running": lambda: None}[holder]()

    grown = node.api.patch(f"/volumes/{volume.name}", json={"sizeMB": 300})
    assert grown.json().get("sizeMB") == 300, grown.text
    shrunk = node.api.patch(f"/volumes/{volume.name}", json={"sizeMB": 299})
    assert (shrunk.status_code, "cannot shrink" in shrunk.text) == (400, True)

    mounts = {"/data": volume}
    writer = node.create(volume_mounts=mounts) if holder == "none" else node.connect(writer)
    digest = run(writer, f"{fill}; md5sum /data/large")
    writer.kill()
    reader = node.create(volume_mounts={"/data": f"{volume.name}:ro"})
    assert run(reader, "cat /data/file; md5sum /data/large") == f"kept\n{digest}"
