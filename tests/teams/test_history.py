"""Who may read a history, and labels among several workers."""

import pytest

from tests.support.harness import run

pytestmark = pytest.mark.vm


def test_a_history_is_its_teams_and_its_output_needs_a_full_key(new_team, new_key):
    red, blue = new_team(), new_team()
    source = red.create(metadata={"private": "label"})
    run(source, "echo from the guest")
    path = f"/sandboxes/{source.sandbox_id}"

    changes = [{"rollout": str(number)} for number in range(3)]
    forked = red.call("POST", f"{path}/fork", metadata=changes)
    for child, own in zip(forked, changes, strict=True):
        child_path = f"/sandboxes/{child['sandbox']['sandboxID']}"
        assert red.call("GET", child_path)["metadata"] == {"private": "label", **own}
        red.call("DELETE", child_path)
        inherited = red.call("GET", f"{child_path}/history")["entries"][1]
        assert inherited["stdout"]["head"] == "from the guest\n"
    assert len(red.call("GET", "/v2/sandboxes?state=ended")) == 3
    assert blue.call("GET", "/v2/sandboxes?state=ended") == []

    seen = new_key(red.team, readOnly=True).call("GET", f"{path}/history")["entries"][1]
    assert (seen["command"], seen["exitCode"]) == ("echo from the guest", 0)
    assert not {"stdout", "stderr"} & seen.keys()

    source.create_snapshot("shared")
    source.kill()
    red.call("PATCH", "/v2/templates/shared", public=True)
    assert blue.call("GET", f"/snapshots/{red.team}%2Fshared")["metadata"] == {}
    assert blue.call("DELETE", "/snapshots?metadata=private%3Dlabel") == {"snapshotIDs": []}
    theirs = blue.create(f"{red.team}/shared")
    history = blue.call("GET", f"/sandboxes/{theirs.sandbox_id}/history")
    theirs.kill()
    assert ([x["event"] for x in history["entries"]], history["truncated"]) == (["started"], False)
    red.call("DELETE", "/templates/shared")  # Other tests list the public templates.
