"""Replaces the nodes of a live cluster one at a time, there and back, with nothing lost.

AENV_TEST_STEPS is how many operations each user does at least, between two replacements.
"""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.compatibility.upgrade.load import Balancer, User, release_of
from tests.support.harness import AENV, Node, eventually
from tests.support.minio import Minio

STEPS = int(os.environ.get("AENV_TEST_STEPS", 5))
USERS = "ann", "bob"


@pytest.fixture
def nodes(old_aenv, old_store, tmp_path, monkeypatch):
    minio = Minio(tmp_path / "minio").start()
    settings = {"store": minio.url(), "cluster": "127.0.0.1:0", "spread_forks": True}
    settings["pool_size"] = 1
    nodes = [Node(tmp_path / f"node{n}", (), old_aenv, **settings) for n in range(3)]
    try:
        minio.copy_in(old_store)
        for name, value in minio.variables.items():
            monkeypatch.setenv(name, value)
        with ThreadPoolExecutor() as pool:
            list(pool.map(Node.start, nodes))
        wait_until_whole(nodes)
        yield nodes
    finally:
        for node in nodes:
            if node.process:
                node.stop(signal.SIGKILL)
        minio.stop()


def wait_until_whole(nodes):
    eventually(lambda: all(len(x.api.get("/nodes").json()) == 3 for x in nodes), "gossip")


@contextmanager
def repeating(*calls):
    """Repeat each call in a thread. Gives a function that waits while all of them succeed."""
    done = threading.Event()

    def repeat(call):
        while not done.is_set():
            call()

    def wait_for(condition):
        while not condition():
            for future in futures:
                if future.done():
                    future.result()
            time.sleep(0.2)

    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(repeat, call) for call in calls]
        try:
            yield wait_for
        finally:
            done.set()
    for future in futures:
        future.result()


def replace(node, aenv, balancer, *, drain):
    if drain:
        report = node.api.post(f"/nodes/{node.describe()['nodeID']}/drain").json()
        assert report["stayed"] == {}
        balancer.count("sandboxes that a drain moved", len(report["moved"]))
    else:
        balancer.count("sandboxes on a node that stopped", node.describe()["sandboxCount"])
    assert node.stop() == 0, node.log
    node.aenv = aenv
    node.start()


@pytest.mark.timeout(4 * 3600)
def test_the_nodes_are_replaced_under_load_and_back(nodes, old_aenv, capsys):
    balancer = Balancer(nodes)
    users, counts = [User(name, balancer) for name in USERS], balancer.counts

    def work_and_collect():
        steps = [user.steps + STEPS for user in users]
        keys = {f"collections by {release_of(node)} nodes" for node in nodes}
        before = {key: counts[key] for key in keys}
        wait_for(lambda: all(user.steps >= x for user, x in zip(users, steps, strict=True)))
        wait_for(lambda: all(counts[key] > before[key] for key in keys))

    with repeating(balancer.collect, *(user.step for user in users)) as wait_for:
        work_and_collect()
        for aenv in AENV, old_aenv:
            for node, drain in zip(nodes, (True, False, True), strict=True):
                paused_before = sum(user.paused_by_a_stop for user in users)
                with balancer.without(node):
                    replace(node, aenv, balancer, drain=drain)
                    wait_until_whole(nodes)
                    for user in users:
                        user.check_all()
                paused = sum(user.paused_by_a_stop for user in users) - paused_before
                assert not (drain and paused)
                balancer.count("sandboxes that needed a `connect`", paused)
                balancer.count(f"nodes replaced by {release_of(node)} ones")
                work_and_collect()
    for user in users:
        user.finish()
    for node in nodes:
        assert node.stop() == 0
        assert "Traceback" not in node.log, node.log
    # By the last node to be upgraded, and by the first to go back.
    assert [node.log.count("making the template `base`") for node in nodes] == [1, 0, 1]
    for aenv in AENV, old_aenv:
        subprocess.run([*aenv, "verify", "--store", nodes[0].settings["store"]], check=True)

    with capsys.disabled():
        print("", *(f"{number:6} {what}" for what, number in sorted(counts.items())), sep="\n")
    assert counts["sandboxes that a drain moved"]
    assert counts["objects deleted by old nodes"] and counts["objects deleted by new nodes"]
