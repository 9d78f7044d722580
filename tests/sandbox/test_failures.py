"""What fails says why, and loses nothing that was acknowledged."""

import os
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trio
from e2b import AuthenticationException, Sandbox, SandboxException, ServiceBusyException

from aenv.storage.blocks.server import SLOW_READ_THRESHOLD
from aenv.storage.records import Manifest
from aenv.storage.stores.directory import DirectoryStore
from aenv.storage.table import Table
from tests.support.counter import COUNT, start_counter
from tests.support.harness import WAIT_TIMEOUT, eventually, run
from tests.support.module_node import reset
from tests.support.mounts import tmpfs_on

pytestmark = pytest.mark.vm


def test_bad_input_gets_its_status_and_changes_nothing(node, sandbox):
    paused = node.create()
    paused.pause()
    ours, theirs = f"/sandboxes/{sandbox.sandbox_id}", f"/sandboxes/{paused.sandbox_id}"
    base = '{"templateID": "base"}'
    before = node.api.get("/v2/sandboxes").json(), node.vmms()
    for path, body, key, status, cause in [
        ("/v2/sandboxes", base, "", 401, "missing"),
        ("/v2/sandboxes", base, "e2b_0123", 401, "wrong"),
        (f"{ours}/pause", "", "e2b_0123", 401, "wrong"),
        ("/v2/sandboxes", '{"templateID": ', node.key, 400, "JSON"),
        ("/v2/sandboxes", "[]", node.key, 400, "object"),
        ("/v2/sandboxes", "{}", node.key, 400, "templateID"),
        ("/v2/sandboxes", '{"templateID": "nope"}', node.key, 404, "nope"),
        ("/v2/sandboxes", '{"templateID": "../secrets/cluster"}', node.key, 404, "not found"),
        ("/sandboxes", '{"templateID": "base", "timeout": -1}', node.key, 400, "timeout"),
        (f"{ours}/timeout", '{"timeout": -1}', node.key, 400, "timeout"),
        (f"{theirs}/connect", '{"timeout": -1}', node.key, 400, "timeout"),
        (f"{ours}/fork", '{"count": 0}', node.key, 400, "count"),
        (f"{ours}/fork", '{"count": 101}', node.key, 400, "count"),
        (f"{theirs}/fork", "{}", node.key, 409, "paused"),
        (f"{theirs}/pause", "{}", node.key, 409, "paused"),
        ("/sandboxes/unknown/fork", "{}", node.key, 404, "unknown"),
    ]:
        reply = node.api.post(path, content=body, headers={"X-API-Key": key})
        assert reply.status_code == reply.json()["code"] == status, (path, body, reply.text)
        assert cause in reply.json()["message"], (path, body)

    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_0123")
    with pytest.raises(SandboxException, match="'nope' was not found"):
        node.create("nope")
    with pytest.raises(SandboxException, match="paused"):
        paused.fork()
    assert paused.pause() is False
    assert (node.api.get("/v2/sandboxes").json(), node.vmms()) == before


@pytest.fixture(scope="module")
def small_disk(tmp_path_factory):
    with tmpfs_on(tmp_path_factory.mktemp("small"), "size=400m") as folder:
        yield folder


@pytest.fixture(scope="module")
def victim(small_disk, start_module_node):
    return start_module_node(store=str(small_disk / "store"), metrics_interval="1s")


def test_a_pause_into_a_full_store_fails_and_the_next_holds_everything(victim):
    node = reset(victim)
    sandbox = node.create()
    start_counter(sandbox)
    run(sandbox, f"echo synced > log; sync; echo cached >> log; {COUNT}")
    with (node.store / "filler").open("wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(node.store).free - 65536)
    for action in "pause", "snapshots":
        reply = node.api.post(f"/sandboxes/{sandbox.sandbox_id}/{action}")
        assert reply.status_code == 503
        assert "No space left" in reply.json()["message"]
    assert node.info(sandbox)["state"] == "running"
    assert run(sandbox, f"echo after >> log; {COUNT}") == "2"

    (node.store / "filler").unlink()
    sandbox.pause()
    node.stop(signal.SIGKILL)
    node.lose_cache()
    node.start()
    assert run(sandbox.connect(), f"cat log; {COUNT}").split() == ["synced", "cached", "after", "3"]


def test_a_pause_without_memory_does_not_wait_for_a_dead_vmm(node, sandbox):
    os.kill(vmm := node.vmm_of(sandbox), signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        path = f"/sandboxes/{sandbox.sandbox_id}/pause"
        pause = pool.submit(node.api.post, path, json={"memory": False})
        time.sleep(0.5)
        os.kill(vmm, signal.SIGKILL)
        assert "SIGKILL" in pause.result(timeout=20).json()["message"]
    assert eventually(lambda: node.info(sandbox).get("endReason")) == "crashed"


def test_a_dead_vmm_or_block_server_is_reported_and_the_node_goes_on(victim):
    node = reset(victim)
    crashed = node.create()
    os.kill(*node.vmms(), signal.SIGKILL)
    assert "SIGKILL" in eventually(lambda: node.info(crashed).get("message"))

    running, paused = node.create(), node.create()
    start_counter(paused)
    paused.pause()
    os.kill(node.block_server(), signal.SIGKILL)
    assert "block server" in eventually(lambda: node.info(running).get("message"))
    assert node.info(running)["endReason"] == "crashed"
    assert run(paused.connect(), COUNT) == "1"
    assert run(node.create(), "echo ok") == "ok"


def test_a_foreign_or_damaged_snapshot_is_refused_and_can_still_be_deleted(victim):
    node = reset(victim)
    foreign, damaged = node.create(), node.create()
    foreign.pause()
    damaged.pause()
    node.stop()
    node.start()
    manifests = Table(DirectoryStore(node.store), Manifest)

    def manifest_of(sandbox):
        return trio.run(manifests.get, node.info(sandbox)["lastSnapshotID"]).record

    manifest = manifest_of(foreign)
    here = manifest.memory.platform.vmm
    (other,) = {"qemu", "firecracker"} - {here}
    memory = manifest.memory.replace(platform=manifest.memory.platform.replace(vmm=other))
    trio.run(manifests.put, manifest.id, manifest.replace(memory=memory))
    with pytest.raises(SandboxException, match=f"made by {other} .* runs {here} "):
        foreign.connect()

    layer_id = manifest_of(damaged).memory.ram.layers[-1]
    layer = node.store / "layers" / layer_id
    whole = layer.read_bytes()
    layer.write_bytes(whole[: len(whole) // 10].ljust(len(whole), b"x"))
    node.lose_cache()
    with pytest.raises(SandboxException, match=f"layer {layer_id} is damaged"):
        damaged.connect()

    assert not node.vmms()
    eventually(lambda: len(node.spare_vmms()) == node.describe()["spareVMMs"])
    for sandbox in foreign, damaged:
        assert node.info(sandbox)["state"] == "paused"
        assert sandbox.kill()
    assert not node.sandbox_ids()


def test_a_host_that_runs_out_of_descriptors_loses_nothing(victim):
    node = reset(victim)
    running, paused = node.create(), node.create()
    paused.pause()
    assert node.info(paused)["state"] == "paused"  # This opens the connection used below.
    limits = resource.prlimit(node.pid, resource.RLIMIT_NOFILE)
    for spare in 0, 2, 4:
        used = {int(path.name) for path in Path(f"/proc/{node.pid}/fd").iterdir()}
        free = [number for number in range(len(used) + 10) if number not in used]
        resource.prlimit(node.pid, resource.RLIMIT_NOFILE, (free[spare], limits[1]))
        for path in f"{running.sandbox_id}/fork", f"{paused.sandbox_id}/connect":
            assert node.api.post(f"/sandboxes/{path}").status_code in (200, 201, 503)
        resource.prlimit(node.pid, resource.RLIMIT_NOFILE, limits)
    assert run(running, "echo ok") == "ok"
    assert node.stop() == 0
    node.start()
    assert run(paused.connect(), "echo ok") == "ok"


def test_a_guest_that_waits_for_the_store_neither_dies_nor_stalls_others(victim):
    node = reset(victim)
    sandbox = node.create()
    (vmm,) = node.vmms()
    disk = Path(f"/proc/{vmm}/cwd/disk")

    away = node.store.rename(node.store.with_name("away"))
    with ThreadPoolExecutor() as pool, disk.open("rb") as file:
        try:
            reader = pool.submit(run, sandbox, "sha1sum /usr/bin/git")
            # More read-ahead than the kernel has places for by default.
            for offset in range(0, 400 << 20, 4 << 20):
                os.posix_fadvise(file.fileno(), offset, 1 << 17, os.POSIX_FADV_WILLNEED)
            eventually(lambda: "a read waits for the store" in node.log)
            time.sleep(SLOW_READ_THRESHOLD)
            reply = node.api.post(f"/sandboxes/{sandbox.sandbox_id}/pause")
            assert reply.status_code == 503
            assert "waiting for the store" in reply.json()["message"]
            unused_space = pool.submit(os.pread, file.fileno(), 4096, 9_000_000_000)
            assert unused_space.result(WAIT_TIMEOUT) == bytes(4096)
        finally:
            away.rename(node.store)
    assert reader.result().endswith("/usr/bin/git")


def test_a_guest_cannot_outstay_its_deadline_by_freezing_its_disk(node, tidy):
    sandbox = node.create(lifecycle={"on_timeout": {"action": "pause", "mode": "filesystem"}})
    run(sandbox, "fsfreeze --freeze /", user="root")
    sandbox.set_timeout(0)
    assert eventually(lambda: node.info(sandbox).get("pauseMode")) == "full"


@pytest.mark.slow
def test_a_strict_pause_refuses_a_guest_that_does_not_answer(node, sandbox):
    assert sandbox.pause(strict=True)
    others = node.vmms()
    sandbox.connect()
    os.kill(*node.vmms() - others, signal.SIGSTOP)
    with pytest.raises(ServiceBusyException, match="does not answer"):
        sandbox.pause(strict=True)
    assert node.info(sandbox)["state"] == "running"
    assert sandbox.kill()
