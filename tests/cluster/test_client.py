"""The Python client, through a node that does not own its sandboxes."""

import pytest
from e2b import InvalidArgumentException

from aenv.client import Sandbox
from aenv.client.sdk import fork
from tests.support.harness import eventually, run

pytestmark = [pytest.mark.vm, pytest.mark.slow]


def test_a_group_over_several_nodes_is_judged_through_any(cluster, nodes, monkeypatch):
    monkeypatch.setattr(fork, "MAX_IN_CLUSTER", 2)
    (task,) = nodes[0].populate()
    task = Sandbox.get(task.sandbox_id, **nodes[1].sdk)
    with task.group(4, timeout=3600) as rollouts:
        assert len(set(cluster.owners(rollouts))) > 1
        assert len({nodes[2].info(each)["parentSnapshotID"] for each in rollouts}) == 1
        for index, rollout in enumerate(rollouts):
            run(rollout, f"echo {index} >note")
            if index % 2:
                rollout.pause()
            with rollout.judge("clean" if index < 2 else "fork", **nodes[2].sdk) as copy:
                assert copy.files.read("note") == f"{index}\n"
    assert nodes[2].sandbox_ids() == {task.sandbox_id}
    with pytest.raises(InvalidArgumentException, match="max_sandboxes allows 9"):
        task.group(9).__enter__()
    eventually(lambda: len(cluster.vmms()) == 1)
