"""A node with several workers is still one node, to users and in its home."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from aenv.vm.isolation.child_processes import RUN_FOLDER
from tests.faults.leaks import parent_cgroup
from tests.support.harness import WAIT_TIMEOUT, eventually, is_alive, run
from tests.support.memory_probe import MIB, Probe, until_asleep
from tests.support.module_node import reset

pytestmark = pytest.mark.vm

WORKERS, MAX_SANDBOXES = 3, 6


@pytest.fixture(scope="module")
def shared(start_module_node):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AENV_WORKERS", raising=False)
        node = start_module_node(workers=WORKERS, max_sandboxes=MAX_SANDBOXES, room_timeout="0s")
        yield node
    assert node.stop() == 0, node.log


@pytest.fixture
def node(shared):
    return reset(shared)


def worker_of(node, sandbox):
    return psutil.Process(node.vmm_of(sandbox)).ppid()


def ram_inode(node, sandbox):
    return Path(f"/proc/{node.vmm_of(sandbox)}/cwd/ram").stat().st_ino


def metric(node, name, **labels):
    families = text_string_to_metric_families(node.api.get("/metrics").text)
    (value,) = (
        x.value for f in families for x in f.samples if (x.name, x.labels) == (name, labels)
    )
    return value


def test_it_has_one_list_one_entry_one_set_of_metrics_and_one_copy_of_ram(node):
    killed = metric(node, "aenv_sandboxes_ended_total", reason="killed")
    sandboxes = [node.create(metadata={"batch": "a"}) for _ in range(WORKERS)]
    assert {worker_of(node, each) for each in sandboxes} == set(node.workers())
    assert len({ram_inode(node, each) for each in sandboxes}) == 1
    assert [run(each, "echo $E2B_SANDBOX_ID") for each in sandboxes] == [
        each.sandbox_id for each in sandboxes
    ]
    sandboxes[0].pause()

    pages, params = [], {"limit": 1}
    while params.get("nextToken", True):
        reply = node.api.get("/v2/sandboxes", params=params)
        pages += [each["sandboxID"] for each in reply.json()]
        params["nextToken"] = reply.headers.get("x-next-token")
    assert pages == [each.sandbox_id for each in reversed(sandboxes)]
    (info,) = node.api.get("/nodes").json()
    assert (info["sandboxCount"], info["workers"]) == (WORKERS - 1, WORKERS)
    assert metric(node, "aenv_sandboxes", state="paused") == 1

    ended = node.api.delete("/sandboxes", params={"metadata": "batch=a"}).json()["sandboxIDs"]
    assert sorted(ended) == sorted(pages)
    assert metric(node, "aenv_sandboxes_ended_total", reason="killed") == killed + WORKERS


def test_a_burst_gets_exactly_the_nodes_limit(node):
    def create(_):
        headers = {"X-API-Key": node.key}
        body = {"templateID": "base", "timeout": 600}
        return httpx.post(f"{node.url}/sandboxes", json=body, headers=headers, timeout=WAIT_TIMEOUT)

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(create, range(16)))
    while (last := create(None)).status_code == 201:  # Two that race may both be refused.
        replies.append(last)
    assert Counter(each.status_code for each in replies)[201] == MAX_SANDBOXES == len(node.vmms())
    assert (last.status_code, last.headers["retry-after"]) == (429, "1")


def test_a_fork_starts_on_all_workers_from_one_copy_of_ram(node):
    source = node.create()
    run(source, "echo forked > /dev/shm/note")
    children = source.fork(count=WORKERS)
    assert {worker_of(node, each) for each in children} == set(node.workers())
    assert len({ram_inode(node, each) for each in children}) == 1
    for child in children:
        run(child, "echo changed > /dev/shm/note")
        node.api.post(f"/sandboxes/{child.sandbox_id}/rollback", json={}).raise_for_status()
        assert run(child, "cat /dev/shm/note") == "forked"


def test_a_sealed_name_a_moved_name_and_an_idempotency_key_hold_on_every_worker(node):
    source = node.create()
    for note, durability in ("first", "sealed"), ("second", "committed"), ("third", "sealed"):
        run(source, f"echo {note} > /dev/shm/note")
        body = {"name": "moving", "durability": durability}
        node.api.post(f"/sandboxes/{source.sandbox_id}/snapshots", json=body).raise_for_status()
        with ThreadPoolExecutor(WORKERS) as pool:
            copies = list(pool.map(node.create, ["moving"] * WORKERS))
        assert {run(each, "cat /dev/shm/note") for each in copies} == {note}
        for each in copies:
            each.kill()
    request = {"json": {"templateID": "base"}, "headers": {"Idempotency-Key": "once"}}
    ids = {node.api.post("/sandboxes", **request).json()["sandboxID"] for _ in range(WORKERS)}
    assert len(ids) == 1


def test_a_request_that_cannot_be_handed_over_is_relayed(node):
    sandboxes = [node.create() for _ in range(WORKERS)]
    padding = {"X-Padding": "x" * 10_000}  # Too long a head to be looked at before it is parsed.
    for each in sandboxes:
        each.files.write("/tmp/note", each.sandbox_id)
        reply = node.api.get(f"/sandboxes/{each.sandbox_id}", headers=padding)
        assert reply.json()["sandboxID"] == each.sandbox_id
        url = each.download_url("/tmp/note", use_signature_expiration=600)
        assert httpx.get(url, timeout=WAIT_TIMEOUT).text == each.sandbox_id
    assert node.api.get("/templates", headers=padding).status_code == 200


def test_a_worker_that_dies_costs_only_its_running_sandboxes(node):
    sandboxes = [node.create() for _ in range(2 * WORKERS)]
    victim = worker_of(node, sandboxes[0])
    lost, paused = (each for each in sandboxes if worker_of(node, each) == victim)
    run(paused, "echo kept > /dev/shm/note")
    vmms = node.vmm_of(lost), node.vmm_of(paused)
    cgroup, folder = parent_cgroup(vmms[0]), Path(f"/proc/{node.pid}/root{RUN_FOLDER}")
    paused.pause()
    snapshot = lost.create_snapshot()  # By then the node state lists it.
    ended = metric(node, "aenv_operation_seconds_count", operation="start", phase="total")
    names = {path.name for path in folder.glob("vm-*") if (path / "occupant").exists()}

    os.kill(victim, signal.SIGKILL)
    eventually(lambda: "ended, and its running sandboxes" in node.log)  # So did its connections.
    for each in set(sandboxes) - {lost, paused}:
        assert run(each, "echo alive") == "alive"
    assert node.info(lost)["endReason"] == "node_lost"
    assert not any(map(is_alive, vmms))
    (gone,) = names - {path.name for path in folder.glob("vm-*")}
    assert not (cgroup and (cgroup / gone).exists())
    assert len(node.workers()) == WORKERS and victim not in node.workers()
    assert metric(node, "aenv_operation_seconds_count", operation="start", phase="total") == ended
    assert run(node.connect(paused), "cat /dev/shm/note") == "kept"
    assert run(node.create(snapshot.snapshot_id), "echo room") == "room"  # Its place is free.


@pytest.mark.slow
def test_a_worker_that_cannot_be_replaced_stops_the_node_and_the_rest_is_saved(
    start_node, monkeypatch, tmp_path
):
    monkeypatch.delenv("AENV_WORKERS", raising=False)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    node = start_node(workers=2)
    lost, saved = node.create(), node.create()
    run(saved, "echo kept > /dev/shm/note")
    (breakage := tmp_path / "sitecustomize.py").write_text("import os; os._exit(1)")
    os.kill(worker_of(node, lost), signal.SIGKILL)
    assert node.process.wait(WAIT_TIMEOUT) == 1
    assert "does not start again" in node.log

    breakage.unlink()
    node.start()
    assert run(node.connect(saved), "cat /dev/shm/note") == "kept"


def test_a_replaced_key_is_refused_by_every_worker_at_once(node):
    ids = [node.create().sandbox_id for _ in range(WORKERS)]
    key = node.api.post("/api-key", json={}).json()["apiKey"]
    try:
        assert {node.api.get(f"/sandboxes/{each}").status_code for each in ids} == {401}
    finally:
        node.api.headers["X-API-Key"] = node.sdk["api_key"] = node.key = key


@pytest.mark.slow
def test_guests_sleep_on_every_worker_and_are_counted_together(start_node, monkeypatch):
    monkeypatch.delenv("AENV_WORKERS", raising=False)
    node = start_node(workers=2, sleep_after="1s", pool_size=0)
    probes = [Probe.install(node.create(), 48) for _ in range(2)]
    assert {worker_of(node, each.sandbox) for each in probes} == set(node.workers())
    asleep = sum(until_asleep(node, each.sandbox)["memAsleep"] for each in probes)
    assert metric(node, "aenv_sleeping_guests") == node.describe()["sleepingCount"] == 2
    assert metric(node, "aenv_memory_bytes", kind="asleep") == pytest.approx(asleep, rel=0.2)
    assert asleep > 2 * 48 * MIB
    for child in probes[0].sandbox.fork(count=2):
        Probe(child, probes[0].model).check()
    assert node.stop() == 0
    node.start()
    for probe in probes:
        probe.check()


@pytest.mark.slow
def test_a_home_opens_with_any_number_of_workers(start_node, monkeypatch):
    monkeypatch.delenv("AENV_WORKERS", raising=False)
    node = start_node(workers=2)
    *running, paused = sandboxes = [node.create() for _ in range(3)]
    for each in sandboxes:
        run(each, "echo $E2B_SANDBOX_ID > /dev/shm/note")
    paused.pause()
    for workers in 1, 3:
        assert node.stop() == 0
        node.settings["workers"] = workers
        assert node.start().sandbox_ids() == {each.sandbox_id for each in sandboxes}
        assert node.info(paused)["state"] == "paused"
        for each in running:
            assert run(each, "cat /dev/shm/note") == each.sandbox_id
    assert run(paused.connect(), "cat /dev/shm/note") == paused.sandbox_id

    processes = list(node.children())
    node.stop(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, processes)), "the node's processes to end")
