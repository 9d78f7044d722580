"""A team's quota on what its volumes take in the store."""

import json
import os
import subprocess

import pytest

from aenv.config import MIB
from tests.support.harness import AENV, run
from tests.teams.conftest import Member
from tests.template.images.registry import entry, layer, registry  # noqa: F401

pytestmark = pytest.mark.vm

QUOTA_MB = 3


@pytest.fixture
def team(node):
    """A team that has the empty volume `data`."""
    node.api.post("/teams", json={"name": "storing", "maxStorageMB": QUOTA_MB}).raise_for_status()
    key = node.api.post("/api-keys", json={"team": "storing"}).json()["apiKey"]
    member = Member(node, key, "storing")
    member.call("POST", "/volumes", name="data")
    yield member
    node.api.delete("/teams/storing?force=true")


def upload(team, path, content):
    return team.api.put("/volumecontent/data/file", params={"path": path}, content=content)


def used_mb(team):
    (own,) = team.call("GET", "/teams")
    return own["usage"]["storageMB"]


def set_quota(node, limit):
    node.api.patch("/teams/storing", json={"maxStorageMB": limit}).raise_for_status()


def assert_refused(reply):
    assert reply.status_code == 507, reply.text
    assert "storage quota" in reply.json()["message"]


def test_at_the_quota_only_what_adds_nothing_works(node, team):
    assert used_mb(team) == 0
    upload(team, "/file", old := os.urandom(2 * MIB)).raise_for_status()
    assert_refused(upload(team, "/file", os.urandom(2 * MIB)))
    assert_refused(upload(team, "/file", iter([os.urandom(MIB), os.urandom(MIB)])))

    set_quota(node, 2)
    assert_refused(upload(team, "/small", b"x"))
    team.call("POST", "/volumecontent/data/dir?path=/empty")
    team.call("DELETE", "/volumecontent/data/path?path=/empty")
    assert_refused(team.api.post("/volumes", json={"name": "another"}))
    assert_refused(team.start(volumeMounts=[{"name": "data", "path": "/data"}]))
    team.call("POST", "/volumes", name="clone", source="data")
    assert team.api.get("/volumecontent/data/file?path=/file").content == old
    mounts = [{"name": "data:ro", "path": "/data"}, {"name": "clone:private", "path": "/clone"}]
    team.start(volumeMounts=mounts).raise_for_status()
    assert used_mb(team) == 2

    team.call("DELETE", "/volumes/data")
    assert used_mb(team) == 2
    team.call("DELETE", "/volumes/clone")
    assert used_mb(team) == 0
    team.call("POST", "/volumes", name="another")


@pytest.mark.slow
def test_a_running_writer_loses_nothing_past_the_quota(team):
    writer = team.create(volume_mounts={"/data": "data"})
    digest = run(writer, f"head -c {2 * QUOTA_MB}M /dev/urandom | tee /data/file | md5sum")
    writer.pause()
    assert used_mb(team) == 2 * QUOTA_MB
    run(writer.connect(), "echo last > /data/note")
    writer.kill()
    reader = team.create(volume_mounts={"/data": "data:ro"})
    assert run(reader, "md5sum < /data/file; cat /data/note") == f"{digest}\nlast"


@pytest.mark.slow
def test_an_image_that_would_pass_the_quota_is_refused(team, registry):  # noqa: F811
    image = registry.push("over-quota", layer(entry("noise", os.urandom(2 * QUOTA_MB * MIB))))
    assert_refused(team.api.post("/volumes", json={"name": "large", "image": image}))
    assert used_mb(team) == 0


def test_the_command_and_the_metrics_show_it(node, team):
    def aenv(*words):
        return json.loads(subprocess.check_output([*AENV, "team", *words, "--json"]))

    assert aenv("update", "storing", "--max-storage", "2GiB")["maxStorageMB"] == 2048
    (volume,) = team.call("GET", "/volumes")
    for api in node.api, team.api:
        lines = (x.rsplit(" ", 1) for x in api.get("/metrics").text.splitlines() if "storing" in x)
        samples = {name: float(value) for name, value in lines}
        assert samples['aenv_team_storage_bytes{team="storing"}'] == volume["storedBytes"] > 0
        assert samples['aenv_team_quota{resource="storage_bytes",team="storing"}'] == 2048 * MIB
    assert 'team="default"' not in team.api.get("/metrics").text
    assert aenv("update", "storing", "--max-storage", "none")["maxStorageMB"] is None


def test_a_teams_volumes_go_with_it(node, team):
    (own,) = team.call("GET", "/teams")
    refused = node.api.delete("/teams/storing")
    assert refused.status_code == 409 and "still has volumes" in refused.json()["message"]
    node.api.delete("/teams/storing?force=true").raise_for_status()
    records = list((node.store / "volumes" / own["teamID"]).iterdir())
    assert records and not any(b"data" in path.read_bytes() for path in records)
