"""`sealed` answers before the commit, and never passes off as stored what is not."""

import os
import signal
from contextlib import contextmanager

import pytest

from tests.support.counter import COUNT, start_counter
from tests.support.harness import eventually, run
from tests.support.module_node import reset

pytestmark = pytest.mark.vm


@pytest.fixture(scope="module")
def sealing(start_module_node):
    return start_module_node(durability="sealed")


@pytest.fixture
def node(sealing):
    return reset(sealing)


@contextmanager
def no_commits(node):
    """A file where the folder of manifests should be fails every commit, and nothing else."""
    folder, aside = node.store / "snapshots", node.store / ".aside"
    folder.rename(aside)
    folder.touch()
    try:
        yield
    finally:
        folder.unlink()
        aside.rename(folder)


def test_it_is_usable_at_once_and_committed_when_the_store_is_back(node):
    sandbox = node.create()
    start_counter(sandbox)
    began_as = node.info(sandbox)["lastSnapshotID"]
    with no_commits(node):
        for count in "1", "2":
            assert run(sandbox, COUNT) == count
            assert sandbox.pause()
            assert node.info(sandbox)["state"] == "paused"
            sandbox.connect()
        sandbox.create_snapshot(name="twice")
        assert run(sandbox, COUNT) == "3"
        sandbox.create_snapshot(name="twice")
        assert run(node.create("twice"), COUNT) == "4"

        path = f"/sandboxes/{sandbox.sandbox_id}/pause"
        assert node.api.post(path, json={"durability": "committed"}).status_code == 503
        assert run(sandbox, COUNT) == "4"
        assert sandbox.pause()
        assert node.info(sandbox)["lastSnapshotID"] == began_as
        assert node.describe()["commitsBehind"] > 0

    eventually(lambda: node.describe()["commitsBehind"] == 0)
    eventually((node.store / "sandboxes" / sandbox.sandbox_id).exists)
    node.stop(signal.SIGKILL)
    node.start()
    assert run(sandbox.connect(), COUNT) == "5"
    assert run(node.create("twice"), COUNT) == "4"

    # A stop waits for what is behind.
    sandbox.create_snapshot(name="last")
    sandbox.pause()
    assert node.stop() == 0
    node.start()
    assert run(sandbox.connect(), COUNT) == run(node.create("last"), COUNT) == "6"


def test_what_was_never_committed_is_reported_lost_and_not_rolled_back(node):
    first = node.create()
    with no_commits(node):
        first.pause()
        os.kill(node.block_server(), signal.SIGKILL)
        assert eventually(lambda: node.info(first).get("endReason")) == "crashed"

    second = node.create()
    began_as = node.info(second)["lastSnapshotID"]
    with no_commits(node):
        second.pause()
        node.wait_until_stored(second)
        node.stop(signal.SIGKILL)
    lost = node.start().info(second)
    assert (lost["endReason"], lost["lastSnapshotID"]) == ("node_lost", began_as)
