"""Pause, snapshot and connect without memory, and sizes. Each of them boots a kernel."""

import pytest
from e2b import SandboxException

from tests.support.harness import BASE_CPUS, eventually, run

pytestmark = pytest.mark.vm


def size_of(sandbox):
    """Return the reported size, after checking that the guest agrees."""
    info = sandbox.get_info()
    cpus, kib = run(sandbox, "nproc; awk '/MemTotal/ { print $2 }' /proc/meminfo").split()
    assert int(cpus) == info.cpu_count
    assert info.memory_mb - 100 < int(kib) >> 10 <= info.memory_mb
    return info.cpu_count, info.memory_mb


def write_markers(sandbox, text):
    """Write one marker to RAM, and one to the disk without flushing it."""
    run(sandbox, f"echo {text} | tee note > /dev/shm/note")


def read_markers(sandbox):
    return run(sandbox, "cat note; cat /dev/shm/note || echo none").split()


def test_a_pause_may_leave_out_the_memory(node, create):
    sandbox = create()
    assert sandbox.pause(mode="filesystem")
    assert node.info(sandbox)["pauseMode"] == "filesystem"


def test_a_pause_without_memory_keeps_the_disk(node, tidy):
    sandbox = node.create(envs={"KEPT": "yes"})
    write_markers(sandbox, "paused")
    sandbox.pause(mode="filesystem")
    sandbox.connect()
    assert read_markers(sandbox) == ["paused", "none"]
    assert run(sandbox, "echo $KEPT $E2B_SANDBOX_ID") == f"yes {sandbox.sandbox_id}"


def test_expiry_may_pause_without_memory(node, tidy):
    sandbox = node.create(lifecycle={"on_timeout": {"action": "pause", "mode": "filesystem"}})
    sandbox.set_timeout(0)
    eventually(lambda: node.info(sandbox).get("pauseMode") == "filesystem")
    both = {"autoPause": True, "autoPauseMemory": False, "autoResume": {"enabled": True}}
    assert node.api.post("/v2/sandboxes", json={"templateID": "base", **both}).status_code == 400


def test_a_reboot_on_connect_loses_no_write_and_may_resize(sandbox):
    write_markers(sandbox, "rebooted")
    with pytest.raises(SandboxException, match="cannot change"):
        sandbox.connect(on_resume={"action": "reboot", "cpu_count": BASE_CPUS + 1})
    sandbox.pause()
    with pytest.raises(SandboxException, match="only with a reboot"):
        sandbox.connect(on_resume={"action": "restore", "memory_mb": 384})
    sandbox.connect(on_resume={"action": "reboot", "cpu_count": 1, "memory_mb": 384})
    assert read_markers(sandbox) == ["rebooted", "none"]
    assert size_of(sandbox) == (1, 384)


@pytest.mark.slow
def test_a_snapshot_without_memory_boots_at_any_size(node, sandbox):
    write_markers(sandbox, "taken")
    with pytest.raises(SandboxException, match="without memory"):
        node.create(sandbox.create_snapshot().snapshot_id, cpu_count=BASE_CPUS + 1)
    snapshot = sandbox.create_snapshot(mode="filesystem")
    write_markers(sandbox, "thawed")
    assert read_markers(sandbox) == ["thawed", "thawed"]

    child = node.create(snapshot.snapshot_id, cpu_count=1, memory_mb=256)
    write_markers(child, "undone")
    node.api.post(f"/sandboxes/{child.sandbox_id}/rollback").raise_for_status()
    assert read_markers(child) == ["taken", "none"]
    assert size_of(child) == (1, 256)


def test_a_template_boots_once_for_each_size(create):
    first, second = (create(cpu_count=1, memory_mb=256) for _ in range(2))
    assert size_of(first) == size_of(second) == (1, 256)
    assert first.get_info().name == "base"
    boot = "awk '{ print $22 }' /proc/1/stat; dmesg | head -50"
    assert run(first, boot, user="root") == run(second, boot, user="root")
    for impossible in ({"cpu_count": 33}, {"memory_mb": 64}, {"memory_mb": 257}):
        with pytest.raises(SandboxException, match="400"):
            create(**impossible)
