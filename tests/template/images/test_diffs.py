"""Diffs of the disks that images and builds have, which are laid out otherwise than `base`."""

import pytest
from e2b import Template

from tests.api.control.test_diffs import as_root, kinds
from tests.template.images.registry import busybox_layer, entry, layer

pytestmark = [pytest.mark.vm, pytest.mark.slow]


def test_an_image_on_a_grown_disk_with_a_drive(node, registry, tidy):
    drive = {"driveID": "work", "readOnly": False, "mountPath": "/work"}
    drive["source"] = {"image": registry.push("drive", layer(entry("input", b"given")))}
    body = {"image": registry.push("diffed", busybox_layer()), "attachedDrives": [drive]}
    reply = node.api.post("/sandboxes-cold", json={**body, "diskSizeMB": 20_000})
    sandbox = node.connect(reply.raise_for_status().json()["sandboxID"])
    assert kinds(node, sandbox) == {}
    as_root(sandbox, "cd /; mkdir $(seq 300); echo unseen > /work/input")
    expected = {f"/{number}": "added" for number in range(1, 301)}
    assert kinds(node, sandbox) == expected
    sandbox.pause()
    assert kinds(node, sandbox) == expected


def test_a_built_template(node, build, name, tidy):
    build(Template().from_base_image().run_cmd("echo built > /tmp/built"), name)
    assert kinds(node, f"/snapshots/{name}", since="base", path="/tmp") == {"/tmp/built": "added"}
    as_root(sandbox := node.create(name), "rm /tmp/built")
    assert kinds(node, sandbox) == {"/tmp/built": "deleted"}
