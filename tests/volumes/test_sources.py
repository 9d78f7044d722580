"""Volumes that begin as an image of a real registry."""

import os

import pytest

from aenv.config import MIB
from tests.support.harness import run, size_of
from tests.template.images.registry import entry, folder, layer, registry, symlink  # noqa: F401

pytestmark = pytest.mark.vm


@pytest.fixture
def create(node):
    made = []

    def create(name, **body):
        reply = node.api.post("/volumes", json={"name": name, **body})
        made.append(name)
        return reply

    yield create
    for name in made:
        node.api.delete(f"/volumes/{name}")


@pytest.fixture(scope="module")
def image(registry):  # noqa: F811
    lower = layer(
        folder(".", 0o555),
        folder("set"),
        entry("set/noise", os.urandom(MIB)),
        entry("set/dropped"),
    )
    upper = layer(
        entry("set/.wh.dropped"),
        entry("set/labels", b"cat", uid=7, gid=8, mode=0o664),
        symlink("latest", "set/labels"),
    )
    return registry.push("dataset", lower, upper)


def test_an_image_keeps_its_owners_and_the_sandboxs_user_can_add_to_it(node, create, image, tidy):
    assert create("from-image", image=image).raise_for_status().json()["sizeMB"] == 64 * 1024
    before = size_of(node.store / "layers")
    assert create("from-image-too", image=image, sizeMB=512).json()["sizeMB"] == 512
    assert size_of(node.store / "layers") - before < MIB // 2

    sandbox = node.create(volume_mounts={"/one": "from-image", "/two": "from-image-too"})
    listed = run(sandbox, "cd /one; ls -A . set; stat -c '%u:%g %a' set/labels; cat latest")
    assert listed.split() == [".:", "latest", "set", "set:", "labels", "noise", "7:8", "664", "cat"]
    assert run(sandbox, "echo mine > /two/note; ls /one").split() == ["latest", "set"]
    node.api.patch("/volumes/from-image-too", json={"sizeMB": 2048}).raise_for_status()
    assert int(run(sandbox, "df -m --output=avail /two | tail -1")) > 1900
    sandbox.kill()
    assert node.api.get("/volumecontent/from-image-too/file?path=/note").text == "mine\n"


def test_an_image_that_cannot_be_used_leaves_no_volume(node, create, image):
    missing = create("unusable", image=f"{image}:missing")
    assert missing.is_client_error and f"{image}:missing" in missing.json()["message"]
    small = create("unusable", image=image, sizeMB=64)
    assert small.status_code == 400 and "at least 320 MiB" in small.json()["message"]
    assert node.api.get("/volumes/unusable").status_code == 404
