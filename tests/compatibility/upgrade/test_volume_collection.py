"""The release knows no volumes, so to its collector nothing refers to their data."""

import re
import signal

import pytest

from tests.support.harness import Node


@pytest.mark.parametrize("last_step", ["create", "clone", "write"])
def test_the_release_collects_nothing_while_a_volume_exists(start_release, last_step):
    old = start_release()
    assert old.stop() == 0
    new = Node(old.home).start()
    try:
        first = new.api.post("/volumes", json={"name": (name := "first")}).json()["volumeID"]
        if last_step == "clone":
            new.api.post("/volumes", json={"name": "clone", "source": name}).raise_for_status()
            new.api.delete(f"/volumes/{name}").raise_for_status()
            name = "clone"
        if last_step == "write":
            new.api.put(f"/volumecontent/{name}/file?path=/note", content="").raise_for_status()
        new.api.post("/gc").raise_for_status()  # No garbage may be what stops the release.
        assert new.stop() == 0
        for entry in (new.store / "cached").iterdir():  # As they expire, and keep nothing then.
            entry.unlink()
        layers = list((new.store / "layers").iterdir())

        old.start()
        refused = old.api.post("/gc")
        (key,) = re.findall(r"snapshots/\w+(?= has format version 2)", refused.text)
        assert refused.is_error and first.encode() in (old.store / key).read_bytes()
        assert old.stop() == 0
        assert all(path.exists() for path in layers)

        new.start()
        listed = new.api.get(f"/volumecontent/{name}/dir?path=/").raise_for_status().json()
        assert [each["name"] for each in listed] == ["note"] * (last_step == "write")

        new.api.delete(f"/volumes/{name}").raise_for_status()
        new.api.post("/gc").raise_for_status()
        assert new.stop() == 0
        old.start().api.post("/gc").raise_for_status()
    finally:
        new.stop(signal.SIGKILL)
