"""Real guests on a host whose disk is small. What they saw written reads back."""

import hashlib
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import httpx
import psutil
import pytest
from e2b import Template

from aenv.bench.soak.full_disk import fill
from aenv.config import MIB
from aenv.vm import linux
from tests.support.harness import WAIT_TIMEOUT, Node, copy_store, eventually, run, size_of
from tests.support.memory_probe import Probe, memory_of, until_asleep
from tests.support.mounts import remount

pytestmark = pytest.mark.vm

CREATE = {"templateID": "base"}


def noise(name, mebibytes):
    """A command that repeats a file in the guest's RAM, which is a little over 1 MiB."""
    return f"cat $(yes /dev/shm/{name} | head -n {mebibytes})"


def write(name, mebibytes):
    """A command that writes noise past the guest's cache, and syncs it."""
    dd = f"dd of={name} bs=1M iflag=fullblock oflag=direct conv=fsync status=none"
    return f"head -c 1025K /dev/urandom > /dev/shm/{name}; {noise(name, mebibytes)} | {dd}"


def reads_back(sandbox, name, mebibytes):
    dd = f"dd if={name} bs=1M iflag=direct status=none"
    return run(sandbox, f"{dd} | cmp - <({noise(name, mebibytes)}) && echo same") == "same"


def has_no_cache(node):
    return not any(files for _, _, files in os.walk(node.home / "cache"))


def start_writing(sandbox, name, mebibytes):
    """Start a writer, whose stream must outlast the stall. It begins once that is open."""
    command = f"read go; {write(name, mebibytes)}"
    writer = sandbox.commands.run(command, background=True, stdin=True, timeout=0)
    sandbox.commands.send_stdin(writer.pid, "\n")
    return writer


def is_stalled(node, sandbox):
    return psutil.Process(node.vmm_of(sandbox)).status() == psutil.STATUS_STOPPED


def disk_state(node):
    reply = node.api.get("/health")
    assert reply.status_code == 204
    return reply.headers["X-Disk-State"]


def assert_refuses_starts(node, cause):
    reply = node.api.post("/v2/sandboxes", json=CREATE)
    assert (reply.status_code, "Retry-After" in reply.headers) == (429, True), reply.text
    assert cause in reply.json()["message"]


@pytest.fixture
def barely_enough(shared_node):
    """The size of a disk that holds `base` with little to spare, and far from twice."""
    return str(size_of(shared_node.home.with_name("pristine")) + 58 * MIB)


@pytest.fixture
def small_node(shared_node, tmp_path):
    """Starts a node whose home, with its store unless that is given, is on a tmpfs."""
    (home := tmp_path / "home").mkdir()
    nodes = []

    def start(size, *, has_base=True, **settings):
        linux.mount_tmpfs(home, f"size={size},mode=0700")
        node = Node(home, pool_size=0, **settings)
        if has_base:
            copy_store(shared_node.home.with_name("pristine"), node.store)
        nodes.append(node)
        return node.start()

    yield start
    for node in nodes:
        if node.process.poll() is None:
            node.stop(signal.SIGKILL)
        linux.unmount(home)
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        assert "Traceback" not in node.log, node.log


@pytest.mark.slow
def test_an_idle_guest_stays_awake_and_whole_until_there_is_room(small_node):
    node = small_node("512m", sleep_after="2s")
    probe = Probe.install(node.create(), 32)
    fill(filler := node.home / "filler")
    probe.check((0, 16 << 20, 2))
    eventually(lambda: "a guest stays awake: the node is short of disk space" in node.log)
    assert not memory_of(node, probe.sandbox)["asleep"]
    probe.check()
    filler.unlink()
    assert until_asleep(node, probe.sandbox)["memAsleep"] > 30 << 20
    probe.check()


@pytest.mark.slow
def test_a_write_beside_a_guest_that_fills_the_disk_waits_and_reads_back(small_node, barely_enough):
    node = small_node(barely_enough)
    filler, neighbour = node.create(), node.create()
    assert disk_state(node) == "ok"
    start_writing(filler, "fill", 1024)
    eventually(lambda: is_stalled(node, filler), "the filler to stall")
    assert disk_state(node) == "low"
    assert 'aenv_disk_state{state="low"} 1.0' in node.api.get("/metrics").text
    assert_refuses_starts(node, "disk_reserve")
    eventually(lambda: has_no_cache(node), "the cache to go")
    assert run(neighbour, "echo small > note; sync; cat note") == "small"

    writer = start_writing(neighbour, "data", 96)
    eventually(lambda: is_stalled(node, neighbour), "the neighbour to stall")
    assert node.describe()["stalledDisks"] == 2
    assert "aenv_stalled_disks 2.0" in node.api.get("/metrics").text
    assert filler.kill()

    remount(node.home, "size=600m")
    assert writer.wait().exit_code == 0
    assert neighbour.pause()
    assert reads_back(neighbour.connect(), "data", 96)
    assert disk_state(node) == "ok"
    log = node.api.get(f"/v2/sandboxes/{neighbour.sandbox_id}/logs").text
    assert "is stalled until" in log
    assert "runs again" in log


def test_snapshots_and_uploads_leave_the_reserve_alone(small_node):
    node = small_node("400m")
    sandbox, digest = node.create(), hashlib.sha256(b"x").hexdigest()
    link = node.api.get(f"/templates/any/files/{digest}").json()["url"]
    requests = [
        partial(node.api.post, f"/sandboxes/{sandbox.sandbox_id}/snapshots", json={}),
        partial(node.api.put, f"/images/blobs/sha256:{digest}", content=b"x"),
        partial(httpx.put, link, content=b"x"),
    ]
    fill(node.home / "filler")
    eventually(lambda: has_no_cache(node), "the cache to go")
    fill(node.home / "filler")
    eventually(lambda: disk_state(node) == "low", "the node to find its disk full")
    for request in requests:
        reply = request()
        assert (reply.status_code, "disk_reserve" in reply.text) == (429, True), reply.text
    (node.home / "filler").unlink()
    eventually(lambda: disk_state(node) == "ok", "the node to find room")
    assert [request().status_code for request in requests] == [201, 204, 200]


@pytest.mark.slow
def test_the_reserve_lets_stalled_guests_be_captured(small_node):
    node = small_node("400m")
    lifecycle = {"on_timeout": {"action": "pause", "mode": "filesystem"}}
    sandbox, neighbour = node.create(lifecycle=lifecycle), node.create()
    writer = start_writing(sandbox, "data", 200)
    eventually(lambda: is_stalled(node, sandbox), "the stall")
    reply = node.api.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"memory": False})
    assert reply.status_code == 503
    assert "no room" in reply.json()["message"]
    sandbox.set_timeout(0)
    assert eventually(lambda: node.info(sandbox).get("pauseMode")) == "full"
    assert run(neighbour, "echo ok > note; cat note") == "ok"
    assert node.stop() == 0

    remount(node.home, "size=1g")
    node.start()
    run(sandbox.connect(), f"while kill -0 {writer.pid}; do sleep 0.2; done 2> /dev/null")
    assert reads_back(sandbox, "data", 200)
    assert run(neighbour.connect(), "cat note") == "ok"


@pytest.mark.slow
def test_a_disk_that_something_else_fills_loses_nothing(small_node, tmp_path):
    node = small_node("400m", store=str(tmp_path / "store"))
    sandbox, quiet = node.create(), node.create()
    fill(node.home / "filler")
    eventually(lambda: has_no_cache(node), "the cache to go")
    fill(node.home / "filler")
    assert_refuses_starts(node, "short of disk space")
    assert run(quiet, "echo kept > note; sync; cat note") == "kept"
    writer = start_writing(sandbox, "data", 64)
    eventually(lambda: is_stalled(node, sandbox), "the stall")
    sandbox.create_snapshot()  # It commits from memory, and so frees the guest for a while.
    eventually(lambda: is_stalled(node, sandbox), "the next stall")
    assert quiet.pause()

    (node.home / "filler").unlink()
    assert writer.wait().exit_code == 0
    assert reads_back(sandbox, "data", 64)
    assert run(quiet.connect(), "cat note") == "kept"
    eventually(lambda: 'kind="in_memory"} 0.0' in node.api.get("/metrics").text)


@pytest.mark.slow
def test_a_home_without_inodes_gives_up_its_cache_and_then_stalls(small_node, tmp_path):
    node = small_node("400m,nr_inodes=2000", store=str(tmp_path / "store"))
    sandbox = node.create()
    sandbox.create_snapshot()  # Its next write needs a new file.
    (files := node.home / "files").mkdir()

    def take_all_inodes():
        with suppress(OSError):
            while True:
                (files / os.urandom(8).hex()).touch()
        return has_no_cache(node) and not os.statvfs(files).f_favail

    eventually(take_all_inodes, "the cache to go")
    assert disk_state(node) != "ok"
    assert node.api.post("/v2/sandboxes", json=CREATE).status_code == 429
    sandbox.create_snapshot()
    eventually(take_all_inodes)
    writer = start_writing(sandbox, "data", 64)
    eventually(lambda: is_stalled(node, sandbox), "the stall")
    shutil.rmtree(files)
    assert writer.wait().exit_code == 0
    assert reads_back(sandbox, "data", 64)
    eventually(lambda: node.api.post("/v2/sandboxes", json=CREATE).is_success)


@pytest.mark.slow
def test_a_capture_into_a_full_tmpfs_fails_and_the_next_holds_everything(start_node):
    node = start_node(pool_size=0)
    sandbox, in_node = node.create(), ["nsenter", "--mount", f"--target={node.pid}"]
    run(sandbox, "head -c 32M /dev/urandom > /dev/shm/held")
    digest = run(sandbox, "cksum /dev/shm/held")
    remount("/run/aenv", "size=8m", *in_node)
    reply = node.api.post(f"/sandboxes/{sandbox.sandbox_id}/pause")
    assert reply.status_code == 503, reply.text
    assert "tmpfs" in reply.json()["message"]
    assert_refuses_starts(node, "tmpfs")
    assert run(sandbox, "echo ok") == "ok"
    remount("/run/aenv", "size=1g", *in_node)
    assert sandbox.pause()
    assert run(sandbox.connect(), "cksum /dev/shm/held") == digest


@pytest.mark.slow
def test_a_build_that_fills_the_disk_waits_for_room(small_node, tmp_path):
    node = small_node("180m", store=str(tmp_path / "store"))
    steps = (
        Template()
        .from_template("base")
        .run_cmd(
            "yes aenv | head -c 192M | dd of=/home/user/data bs=1M iflag=fullblock oflag=direct"
        )
    )
    options = {"api_url": node.url, "api_key": node.key}
    with ThreadPoolExecutor() as pool:
        build = pool.submit(Template.build, steps, "large", **options)
        try:
            eventually(lambda: build.done() or node.describe()["stalledDisks"], "the stall")
            assert not build.done(), build.result()
        finally:
            remount(node.home, "size=1g")
        build.result(WAIT_TIMEOUT)
    assert run(node.create("large"), "yes aenv | head -c 192M | cmp - data") == ""


@pytest.mark.slow
def test_a_first_start_needs_room_for_only_one_copy_of_base(small_node, barely_enough):
    assert run(small_node(barely_enough, has_base=False).create(), "echo ok") == "ok"
