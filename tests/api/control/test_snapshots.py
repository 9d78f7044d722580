"""Names and lists of snapshots, parents, and rollback."""

from urllib.parse import quote

import pytest
from connectrpc.errors import ConnectError
from e2b import SandboxException

from tests.api.helpers import pages
from tests.support.harness import run

pytestmark = pytest.mark.vm


def roll_back(node, sandbox, **body):
    return node.api.post(f"/sandboxes/{sandbox.sandbox_id}/rollback", json=body)


def describe(node, reference):
    return node.api.get(f"/snapshots/{quote(reference, safe='')}").json()


def test_names_lists_and_deletion(sdk, create):
    def listed(paginator):
        return [[each.snapshot_id for each in page] for page in pages(paginator)]

    sandbox = create()
    nameless = sandbox.create_snapshot()
    named = sandbox.create_snapshot("Team/Step")
    assert (nameless.names, named.names) == ([], ["team/step:default"])
    sandbox.files.write("note", "later")
    resolved, moved = (
        sandbox.create_snapshot("team/step:v1.0"),
        sandbox.create_snapshot("team/step"),
    )
    ids = [each.snapshot_id for each in (moved, resolved, nameless)]
    assert listed(sandbox.list_snapshots(limit=2)) == [ids[:2], ids[2:]]
    assert listed(sdk.list_snapshots(name="team/step")) == [ids[:2]]
    assert listed(sdk.list_snapshots(name="team/step:v1.0")) == [[resolved.snapshot_id]]
    assert listed(sdk.list_snapshots("unknown")) == [[]]

    sandbox.kill()
    child = create("team/step")
    for snapshot_id in ids:
        assert sdk.delete_snapshot(snapshot_id)
        assert not sdk.delete_snapshot(snapshot_id)
    assert listed(sandbox.list_snapshots()) == [[]]
    assert child.files.read("note") == "later"
    for snapshot_id in ids:
        with pytest.raises(SandboxException, match="not found"):
            create(snapshot_id)


def test_names_that_are_refused(sandbox):
    for name in ("a b", 'a"b', "100%", "é", "../x", "a/b/c", "a:b:c", "x" * 129):
        with pytest.raises(SandboxException, match=r"400.*invalid (name|tag)"):
            sandbox.create_snapshot(name)
    assert sandbox.list_snapshots().next_items() == []


def test_every_sandbox_and_snapshot_reports_its_parent(node, sandbox):
    base = describe(node, "base")
    assert base["parentSnapshotID"] is None
    info = node.info(sandbox)
    assert (info["parentSandboxID"], info["parentSnapshotID"]) == (None, base["immutableID"])

    taken = describe(node, sandbox.create_snapshot().snapshot_id)
    assert (taken["sandboxID"], taken["parentSnapshotID"]) == (
        info["sandboxID"],
        base["immutableID"],
    )
    restored = node.info(node.create(taken["snapshotID"]))
    assert restored["parentSandboxID"] == sandbox.sandbox_id
    assert restored["parentSnapshotID"] == taken["immutableID"]

    forked = node.info(*sandbox.fork())
    assert forked["parentSandboxID"] == sandbox.sandbox_id
    assert describe(node, forked["parentSnapshotID"])["parentSnapshotID"] == taken["immutableID"]


def test_rollback_resets_an_episode_under_the_same_id_and_token(node, create):
    sandbox = create(envs={"TASK": "7"})
    sleeper = sandbox.commands.run("exec sleep 9999", background=True, timeout=0)
    sandbox.files.write("step", "0")
    start = sandbox.create_snapshot().snapshot_id
    before = node.info(sandbox)
    for step in "12":
        sandbox.files.write("step", step)
        assert sandbox.commands.kill(sleeper.pid)
        stream = sandbox.commands.run("sleep 9999", background=True, timeout=0)
        reply = roll_back(node, sandbox, snapshotID=start).json()
        assert reply["envdAccessToken"] == before["envdAccessToken"]
        with pytest.raises(ConnectError, match="reset"):
            stream.wait()
        assert run(sandbox, "echo $(cat step) $TASK $E2B_SANDBOX_ID") == f"0 7 {sandbox.sandbox_id}"
        assert [each.pid for each in sandbox.commands.list()] == [sleeper.pid]
    assert node.info(sandbox)["startedAt"] == before["startedAt"]

    sandbox.pause()
    assert roll_back(node, sandbox, timeout=7200).status_code == 200
    assert not sandbox.files.exists("step")
    assert roll_back(node, sandbox, snapshotID=start).status_code == 200  # And forward again.
    assert sandbox.files.read("step") == "0"


def test_rollback_keeps_to_a_sandboxs_own_history(node, sandbox):
    sandbox.files.write("note", "inherited")
    ancestor = sandbox.create_snapshot().snapshot_id
    (child,) = sandbox.fork()
    foreign = sandbox.create_snapshot().snapshot_id
    child.files.write("note", "own")
    assert roll_back(node, child, snapshotID=foreign).status_code == 400
    assert roll_back(node, child, snapshotID="unknown").status_code == 404
    assert child.files.read("note") == "own"
    assert roll_back(node, child, snapshotID=ancestor).status_code == 200
    assert child.files.read("note") == "inherited"
    child.kill()
    assert roll_back(node, child).status_code == 404
