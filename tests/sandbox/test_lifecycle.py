"""Deadlines, restarts, and what is left on the host."""

import json
import math
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest
from e2b import SandboxNotFoundException

from aenv.config import Config
from aenv.vm.network.nics import LINKS
from tests.support.counter import COUNT, start_counter
from tests.support.harness import cgroups_of, descriptors, eventually, is_alive, run

pytestmark = pytest.mark.vm


def host_state():
    commands = ["ip", "-brief", "link"], ["nft", "list", "tables"], ["findmnt", "--raw"]
    return [subprocess.check_output(command, text=True) for command in commands]


def wait_for_links(count):
    """The kernel takes a while over the link of a node that an earlier test killed."""
    eventually(lambda: host_state()[0].count("aenv") == count, "earlier nodes' links to go")


def holds_nothing(node):
    """No VMM but its spares, and no folder, top, sealed layer, tap or namespace of another."""
    workers, spares = node.workers(), node.describe()["spareVMMs"]
    held = [each for pid in {node.pid, *workers} for each in descriptors(pid)]
    shared = 1 if len(workers) == 1 else 2 * (1 + len(workers))  # The hub, and the workers' own.
    pooled = math.ceil(Config().pool_size / len(workers)) * len(workers)
    return (
        not node.vmms()
        and len(node.spare_vmms()) == spares
        and len(list(Path(f"/proc/{node.pid}/root/run/aenv").glob("vm-*"))) == spares
        and not [each for each in descriptors(node.block_server()) if "(deleted)" in each]
        and sum(each.endswith("tun") for each in held) <= len(LINKS) * spares
        and sum(each.startswith("net:") for each in held) == shared + pooled + spares
    )


def test_expiry_pauses_unless_told_to_kill(node, tidy):
    kept, doomed = node.create(), node.create(lifecycle={"on_timeout": "kill"})
    start_counter(kept)
    kept.set_timeout(1)
    doomed.set_timeout(0)
    eventually(lambda: node.info(kept)["state"] == "paused")
    assert node.info(doomed)["endReason"] == "timeout"
    assert run(kept.connect(), COUNT) == "1"


def test_the_deadline_counts_from_readiness_and_connect_only_extends_it(node, tidy):
    def times():
        return [datetime.fromisoformat(node.info(sandbox)[key]) for key in ("startedAt", "endAt")]

    sandbox = node.create(timeout=1000)
    ready, deadline = times()
    assert (deadline - ready).total_seconds() == 1000
    sandbox.connect(timeout=10)
    assert times() == [ready, deadline]
    sandbox.connect(timeout=2000)
    assert times()[1] > deadline


def test_two_resumes_at_once_give_one_vm(node, sandbox):
    sandbox.pause()
    before, path = node.vmms(), f"/v2/sandboxes/{sandbox.sandbox_id}/connect"
    with ThreadPoolExecutor() as pool:
        statuses = sorted(pool.map(lambda _: node.api.post(path).status_code, range(3)))
    assert statuses == [200, 200, 201]
    assert len(node.vmms() - before) == 1


@pytest.mark.slow
def test_nothing_is_left_after_kill_pause_or_a_client_that_hangs_up(start_node):
    node = start_node()
    wait_for_links(2)
    eventually(lambda: holds_nothing(node))
    before, source = host_state(), node.create()
    cgroups = {each.parent for each in cgroups_of(node.vmm_of(source)).values()}
    run(source, "echo data > file; sync")
    paused, killed = source.fork(count=2)
    paused.pause()
    assert killed.kill()
    assert not killed.kill()

    for path, body in [
        ("/v2/sandboxes", {"templateID": "base"}),
        (f"/sandboxes/{source.sandbox_id}/fork", {"count": 6}),
    ]:
        content, vmms = json.dumps(body), node.vmms()
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nX-API-Key: {node.key}"
        head += f"\r\nContent-Length: {len(content)}"
        with socket.create_connection(("127.0.0.1", node.port)) as client:
            client.sendall(f"{head}\r\n\r\n{content}".encode())
            while len(node.vmms()) == len(vmms):  # No pause here, or the start would win.
                assert node.process.poll() is None
        eventually(lambda: len(node.vmms()) == 1, "the abandoned sandboxes to end")
    assert run(source, "cat file") == "data"

    source.kill()
    eventually(lambda: holds_nothing(node))
    for cgroup in cgroups:
        eventually(lambda x=cgroup: len(list(x.glob("vm-*"))) == len(node.spare_vmms()))
    assert node.sandbox_ids() == {paused.sandbox_id}
    assert host_state() == before


def test_kill_9_leaves_nothing_and_what_ran_is_lost_not_rolled_back(start_node):
    wait_for_links(1)
    before, node = host_state(), start_node(pool_size=2)
    resumed = node.create()
    paused, *forks = resumed.fork(count=10)
    paused.pause()
    resumed.pause()
    resumed.connect()
    last_snapshot = node.info(resumed)["lastSnapshotID"]
    children = set(node.children())
    assert len(node.vmms()) == 10
    cgroups = {each.parent for each in cgroups_of(min(node.vmms())).values()}
    node.wait_until_stored(*forks)

    node.stop(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, children)), "the children to end")
    eventually(lambda: host_state() == before, "the link and the table to go")
    eventually(lambda: not any(map(Path.exists, cgroups)), "the cgroups to go")
    assert not list((node.home / "scratch").iterdir())

    node.start()
    assert node.sandbox_ids() == {paused.sandbox_id}
    assert {node.info(each)["endReason"] for each in (resumed, *forks)} == {"node_lost"}
    with pytest.raises(SandboxNotFoundException):
        resumed.connect()
    assert node.info(resumed)["lastSnapshotID"] == last_snapshot
    assert run(node.create(last_snapshot), "echo ok") == run(paused.connect(), "echo ok") == "ok"
