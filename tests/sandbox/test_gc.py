"""Garbage collection beside real sandboxes."""

import json
import os
import secrets
import signal
import subprocess

import pytest
from e2b import Sandbox

from tests.support.harness import AENV, WAIT_TIMEOUT, Node, eventually, run, size_of

pytestmark = pytest.mark.vm

MEGABYTES = 4


def fill(sandbox, path):
    """With bytes that no compression shrinks. Gives their hash."""
    return run(sandbox, f"head -c {MEGABYTES}M /dev/urandom | tee {path} | md5sum")


def aenv_gc(node, *flags):
    """The bytes that it reports."""
    output = subprocess.check_output(
        [*AENV, "gc", *flags], env=os.environ | node.variables, text=True, timeout=WAIT_TIMEOUT
    )
    return json.loads(output)["bytes"]


@pytest.fixture
def start_on_minio(shared_node, minio, tmp_path):
    """Each call starts an empty node on the same store, which holds `base`."""
    prefix, nodes = secrets.token_hex(8), []
    minio.copy_in(shared_node.home.with_name("pristine"), prefix)

    def start():
        nodes.append(Node(tmp_path / f"node{len(nodes)}", store=minio.url(prefix)))
        return nodes[-1].start()

    start.stored = lambda: sum(minio.sizes(prefix).values())
    yield start
    for node in nodes:
        node.stop(signal.SIGKILL)
        assert "Traceback" not in node.log, node.log
        assert minio.variables["AWS_SECRET_ACCESS_KEY"] not in node.log


@pytest.mark.slow
def test_a_paused_child_outlives_its_parent_its_template_and_a_collection(start_on_minio):
    node = start_on_minio()
    maker = node.create()
    of_template = fill(maker, "template")
    node.api.post(f"/sandboxes/{maker.sandbox_id}/snapshots", json={"name": "t"}).raise_for_status()
    parent = node.create("t")
    of_parent = fill(parent, "/dev/shm/parent")
    (child,) = parent.fork()
    child.pause()
    fill(parent, "garbage")
    parent.pause()
    parent.kill()
    maker.kill()
    node.api.delete("/templates/t").raise_for_status()

    before = start_on_minio.stored()
    counted = aenv_gc(node, "--dry-run")
    assert counted > MEGABYTES << 20
    assert start_on_minio.stored() == pytest.approx(before, abs=10_000)
    assert aenv_gc(node) == counted
    assert start_on_minio.stored() == pytest.approx(before - counted, abs=10_000)
    assert node.stop() == 0

    empty = start_on_minio()
    resumed = Sandbox.connect(child.sandbox_id, **empty.sdk)
    assert run(resumed, "md5sum <template") == of_template
    assert run(resumed, "md5sum </dev/shm/parent") == of_parent


@pytest.mark.slow
def test_a_sandbox_reads_lazily_after_a_collection_and_frees_all_at_its_end(start_node, tmp_path):
    store = tmp_path / "store"
    first = start_node(store=str(store), gc_interval="1s")
    maker = first.create()
    content = fill(maker, "file")
    run(maker, "sync; echo 3 >/proc/sys/vm/drop_caches", user="root")
    before = size_of(store / "layers")
    first.api.post(f"/sandboxes/{maker.sandbox_id}/snapshots", json={"name": "t"})
    maker.kill()

    second = start_node(store=str(store))
    sandbox = second.create("t")

    def collections():
        return first.log.count("bytes of garbage")

    def fetched():
        node_id = second.info(sandbox)["nodeID"]
        return second.api.get(f"/nodes/{node_id}").json()["fetchedBytes"]

    second.api.delete("/templates/t").raise_for_status()
    so_far = collections()
    eventually(lambda: collections() >= so_far + 2, "a whole collection")
    second.lose_cache()  # Read-ahead may have brought much of the file.
    fetched_before = fetched()
    assert run(sandbox, "md5sum <file") == content
    assert fetched() - fetched_before > MEGABYTES << 19

    sandbox.kill()
    eventually(lambda: size_of(store / "layers") == before, "the garbage to go")
