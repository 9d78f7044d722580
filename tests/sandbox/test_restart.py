"""A restart does not show, whatever the store does meanwhile. A lost lease does, at once."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from tests.support.counter import COUNT, start_counter
from tests.support.harness import AENV, WAIT_TIMEOUT, eventually, run
from tests.support.module_node import reset
from tests.support.store_outage import cache_ram, no_store

pytestmark = pytest.mark.vm

SHOWN = "state", "startedAt", "endAt", "lifecycle", "metadata", "expiresAt"
SILENT_SERVER = """
import socket
server = socket.create_server(('', 8080))
print(flush=True)
connection, _ = server.accept()
connection.recv(1)
print(flush=True)
input()
"""
READ_BACK = "dd if=file iflag=direct bs=1M status=none | md5sum"


@pytest.fixture(scope="module")
def hasty(start_module_node, tmp_path_factory):
    """Its stop does not wait long for the store."""
    store = tmp_path_factory.mktemp("hasty") / "store"
    return start_module_node(store=str(store), stop_timeout="1s", durability="sealed")


def shown(node, sandbox):
    info = node.info(sandbox)
    return {field: info[field] for field in SHOWN}


def test_a_sandbox_answers_its_next_call_with_its_deadline_as_it_was(start_node, tmp_path):
    first = start_node(store=str(tmp_path / "store"))
    running = first.create(metadata={"a": "b"}, lifecycle={"on_timeout": "kill"})
    pid = start_counter(running)
    (paused,) = running.fork()
    paused.pause()
    assert run(running, COUNT) == "1"
    before = shown(first, running), shown(first, paused)
    assert [each["state"] for each in before] == ["running", "paused"]
    assert first.stop() == 0

    first.start()
    assert run(running, COUNT) == "2"  # With the key and the token from before, and no connect.
    assert (shown(first, running), shown(first, paused)) == before
    running.commands.connect(pid).disconnect()
    assert first.stop() == 0

    # The store alone brings it back, before anybody asks.
    second = start_node(store=str(tmp_path / "store"))
    eventually(lambda: running.sandbox_id in second.occupants().values(), "it to resume")
    assert (shown(second, running), shown(second, paused)) == before
    for sandbox, count in (running, "3"), (paused, "1"):
        assert run(Sandbox.connect(sandbox.sandbox_id, **second.sdk), COUNT) == count


def test_what_a_stop_cannot_commit_is_committed_at_the_next_start(hasty, tmp_path):
    node = reset(hasty)
    parent = node.create()
    start_counter(parent)
    written = run(parent, "head -c 2M /dev/urandom | tee file | md5sum; sync")
    assert (run(parent, READ_BACK), run(parent, COUNT)) == (written, "1")
    (child,) = parent.fork()
    assert run(child, COUNT) == "2"
    before = shown(node, parent), shown(node, child)
    cache_ram(node, child)
    with no_store(node):
        parent.create_snapshot(name="late")
        assert node.stop() == 0, node.log
    assert sum(map(int, re.findall(r"(\d+) sandboxes and snapshots stay in", node.log))) == 3

    other_store = [*AENV, "serve", "--config", node.home.with_suffix(".toml"), "--store", tmp_path]
    refusal = subprocess.run(other_store, capture_output=True, text=True, timeout=WAIT_TIMEOUT)
    assert "another store" in refusal.stderr

    node.lose_cache()
    node.start()
    assert not list((node.home / "outbox").glob("[a-z]*/*"))
    assert (shown(node, parent), shown(node, child)) == before
    for sandbox, count in (parent, "2"), (child, "3"), (node.create("late"), "2"):
        assert (run(sandbox, READ_BACK), run(sandbox, COUNT)) == (written, count)


def test_a_guest_that_waits_for_the_store_costs_a_stop_nothing_else(hasty):
    node = reset(hasty)
    reader = node.create()
    run(reader, "echo kept >file")
    cache_ram(node, reader)
    late_read = "echo; read; read -t 0.5; mapfile </usr/bin/git"
    handle = reader.commands.run(late_read, background=True, stdin=True, timeout=0)
    next(iter(handle))
    handle.disconnect()
    node.wait_until_stored(reader)
    with no_store(node):
        reader.create_snapshot(name="late")
        reader.commands.send_stdin(handle.pid, "\n")
        eventually(lambda: "a read waits for the store" in node.log)
        assert node.stop() == 1, node.log  # Before the read counts as slow.
    assert f"are lost: {reader.sandbox_id}\n" in node.log

    node.start()
    assert node.info(reader)["endReason"] == "node_lost"
    assert run(node.create("late"), "cat file") == "kept"


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["the store returns", "a second signal", "SIGKILL"])
def test_a_stop_keeps_trying_and_loses_nothing_however_it_ends(start_node, tmp_path, ending):
    node = start_node(store=str(tmp_path / "store"))
    sandbox = node.create()
    start_counter(sandbox)
    assert run(sandbox, COUNT) == "1"
    cache_ram(node, sandbox)
    with no_store(node):
        node.process.terminate()
        eventually((node.home / "outbox/sandboxes" / sandbox.sandbox_id).exists, "the outbox")
        eventually(lambda: node.log.count("cannot commit, and tries") > 2, "more tries")
        if ending != "the store returns":
            node.stop(signal.SIGKILL if ending == "SIGKILL" else signal.SIGTERM)
    assert node.process.wait(WAIT_TIMEOUT) == (-signal.SIGKILL if ending == "SIGKILL" else 0)
    is_in_store = (node.store / "sandboxes" / sandbox.sandbox_id).exists()
    assert is_in_store == (ending == "the store returns")
    node.start()
    assert run(sandbox, COUNT) == "2"


@pytest.mark.slow
def test_a_call_under_way_finishes_or_fails_and_is_never_told_that_the_sandbox_is_gone(start_node):
    node = start_node()
    sandbox = node.create()
    server = iter(
        sandbox.commands.run(
            f'python3 -c "{SILENT_SERVER}"', background=True, stdin=True, timeout=0
        )
    )
    next(server)
    headers = {"e2b-sandbox-id": sandbox.sandbox_id, "e2b-sandbox-port": "8080"}
    with ThreadPoolExecutor() as pool:
        long = pool.submit(node.api.get, "/", headers=headers)
        next(server)
        short = sandbox.commands.run("sleep 1; echo finished", background=True)
        assert node.stop() == 0
    assert short.wait().stdout == "finished\n"
    assert long.result().status_code == 503
    assert "restart" in long.result().json()["message"]


@pytest.mark.slow
def test_a_node_that_stood_still_past_its_lease_answers_nothing(start_node, tmp_path):
    stopped, other = (start_node(store=str(tmp_path / "store")) for _ in range(2))
    sandbox = stopped.create()
    stopped.wait_until_stored(sandbox)
    stopped.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        try:
            eventually(lambda: other.info(sandbox).get("endReason") == "node_lost", "the loss")
            connect = pool.submit(stopped.api.post, f"/sandboxes/{sandbox.sandbox_id}/connect")
            with pytest.raises(TimeoutError):
                connect.result(1)
        finally:
            stopped.process.send_signal(signal.SIGCONT)
    assert (connect.result().status_code, connect.result().json()["endReason"]) == (
        404,
        "node_lost",
    )
    assert not stopped.vmms()
    assert run(stopped.create(), "echo again") == "again"


@pytest.mark.slow
def test_a_start_that_fails_costs_no_sandbox(start_node):
    node = start_node()
    sandbox = node.create()
    start_counter(sandbox)
    assert node.stop() == 0
    config = node.home.with_suffix(".toml")
    # A new size remakes `base`, for which there is no room.
    changed = os.environ | {"AENV_BASE_MEMORY": "256MiB", "AENV_MEMORY_RESERVE": "1000TiB"}
    serve = [*AENV, "serve", "--config", config]
    failed = subprocess.run(
        serve, env=changed, capture_output=True, text=True, timeout=WAIT_TIMEOUT
    )
    assert (failed.returncode, "short of memory" in failed.stderr) == (1, True)
    node.start()
    assert run(sandbox, COUNT) == "1"
