"""Labels: of a fork's children, changed later, in lists of ended sandboxes, and of snapshots."""

import uuid

import pytest

from aenv.sandbox import labels
from aenv.sandbox.registry import MAX_ENDED_LABELS_SIZE

pytestmark = pytest.mark.vm


@pytest.fixture
def run_id():
    return uuid.uuid4().hex


@pytest.fixture
def source(node, tidy, run_id):
    return node.create(metadata={"run": run_id, "role": "source"})


def listed(node, run_id, **query):
    found = node.api.get("/v2/sandboxes", params={"metadata": f"run={run_id}", **query}).json()
    return {each["sandboxID"]: each for each in found}


def test_each_child_gets_its_labels_and_keeps_them_once_it_has_ended(node, source, run_id):
    path = f"/sandboxes/{source.sandbox_id}"
    changes = [{"rollout": "0", "role": None}, {"rollout": "1", "long": "x" * 9000}]
    reply = node.api.post(f"{path}/fork", json={"metadata": changes}).json()
    first, second = (each["sandbox"]["sandboxID"] for each in reply)
    assert {name: each["metadata"] for name, each in listed(node, run_id).items()} == {
        source.sandbox_id: {"run": run_id, "role": "source"},
        first: {"run": run_id, "rollout": "0"},
        second: {"run": run_id, "role": "source", "rollout": "1", "long": "x" * 9000},
    }

    for child in first, second:
        node.api.patch(f"/sandboxes/{child}", json={"metadata": {"reward": "1"}})
        node.api.delete(f"/sandboxes/{child}")
    assert listed(node, run_id).keys() == {source.sandbox_id}
    ended = listed(node, run_id, state="ended")
    assert {(x["state"], x["endReason"]) for x in ended.values()} == {("ended", "killed")}
    assert ended[first]["metadata"] == {"run": run_id, "rollout": "0", "reward": "1"}
    assert MAX_ENDED_LABELS_SIZE < 9000
    assert ended[second]["metadata"].keys() == {"run", "role", "rollout", "reward"}
    assert node.api.patch(f"/sandboxes/{first}", json={"metadata": {}}).status_code == 404

    query, pages = {"metadata": f"run={run_id}", "state": "running,ended", "limit": 1}, []
    while query.get("nextToken", True):
        page = node.api.get("/v2/sandboxes", params=query)
        pages += [each["sandboxID"] for each in page.json()]
        query["nextToken"] = page.headers.get("x-next-token")
    assert sorted(pages) == sorted([source.sandbox_id, first, second])


def test_a_patch_merges_and_leaves_a_paused_sandbox_paused(node, source, run_id):
    path = f"/sandboxes/{source.sandbox_id}"
    source.pause()
    reply = node.api.patch(path, json={"metadata": {"reward": "0.5", "role": None, "no": None}})
    expected = {"run": run_id, "reward": "0.5"}
    assert (reply.json()["state"], reply.json()["metadata"]) == ("paused", expected)
    assert listed(node, f"{run_id}&reward=0.5").keys() == {source.sandbox_id}
    assert node.connect(source).get_info().metadata == expected


def test_bad_labels_are_refused_and_change_nothing(node, source, run_id):
    path, large = f"/sandboxes/{source.sandbox_id}", {"k": "v" * (labels.MAX_SIZE - 2)}
    for method, route, body, words in [
        ("PATCH", "", {"metadata": large}, "over their limit"),
        (
            "PATCH",
            "",
            {"metadata": {"reward": 1}},
            "metadata.reward: Input should be a valid string",
        ),
        ("PATCH", "", {"metadata": dict.fromkeys(map(str, range(1025)))}, "at most 1024"),
        ("PATCH", "", {}, "metadata: Field required"),
        ("POST", "/fork", {"metadata": [{}, large]}, "over their limit"),
        ("POST", "/fork", {"metadata": large}, "over their limit"),
        ("POST", "/fork", {"metadata": [{}], "count": 2}, "1 objects for 2 children"),
        ("POST", "/fork", {"metadata": []}, "at least 1"),
        ("POST", "/fork", {"metadata": [{"a": 1}]}, "0.a: Input should be a valid string"),
        ("POST", "/fork", {"metadata": [{}] * 101}, "at most 100"),
    ]:
        reply = node.api.request(method, path + route, json=body)
        assert (reply.status_code, words in reply.json()["message"]) == (400, True), reply.text
    (only,) = listed(node, run_id).values()
    assert only["metadata"] == {"run": run_id, "role": "source"}


def test_the_snapshots_of_a_run_are_deleted_together(node, source, run_id):
    def snapshots(**query):
        return {x["snapshotID"] for x in node.api.get("/snapshots", params=query).json()}

    named, unnamed = source.create_snapshot(f"{run_id}:a"), source.create_snapshot()
    node.api.patch(f"/sandboxes/{source.sandbox_id}", json={"metadata": {"run": "another"}})
    kept = source.create_snapshot(f"{run_id}:b")
    of_run = {named.snapshot_id, unnamed.snapshot_id}
    assert snapshots(metadata=f"run={run_id}") == of_run

    assert "needs a metadata filter" in node.api.delete("/snapshots").json()["message"]
    deleted = node.api.delete("/snapshots", params={"metadata": f"run={run_id}"}).json()
    assert set(deleted["snapshotIDs"]) == of_run
    assert snapshots(sandboxID=source.sandbox_id) == {kept.snapshot_id}
    node.api.delete(f"/templates/{run_id}").raise_for_status()
