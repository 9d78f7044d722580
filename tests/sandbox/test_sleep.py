"""An idle guest's memory goes to disk, and nobody can tell."""

import re
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import PtySize

from tests.api.helpers import routing
from tests.support.cgroups import limited_cgroup
from tests.support.harness import WAIT_TIMEOUT, descriptors, eventually, run, size_of
from tests.support.memory_probe import MIB, Probe, memory_of, until_asleep

pytestmark = pytest.mark.vm

HELD_MIB = 64
ECHO_SERVER = """
import socket
connection, _ = socket.create_server(("", 7000)).accept()
connection.recv(9999)
connection.sendall(b"HTTP/1.1 101 OK\\r\\nConnection: upgrade\\r\\nUpgrade: tcp\\r\\n\\r\\n")
while line := connection.recv(9999):
    connection.sendall(line.upper())
"""
# It waits for a line and then for a timer, and prints the guest's two clocks after each.
TIMER = """
import sys, time
for wait in sys.stdin.readline, lambda: time.sleep(8):
    wait()
    print(time.time(), time.monotonic(), flush=True)
"""


@pytest.fixture(scope="module")
def sleepy(start_module_node):
    yield (node := start_module_node(sleep_after="1s", pool_size=0))
    assert node.stop() == 0
    assert not re.search("stays awake|shares less", node.log), node.log


@pytest.fixture(scope="module")
def probe(sleepy):
    """One for all tests, the last of which kills it."""
    return Probe.install(sleepy.create(), HELD_MIB)


def anonymous_mib(node, sandbox):
    status = Path(f"/proc/{node.vmm_of(sandbox)}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) >> 10


def start_python(sandbox, program):
    sandbox.files.write(name := f"{len(program)}.py", program)
    return sandbox.commands.run(f"python3 {name}", background=True, stdin=True, timeout=0)


def open_upgraded(node, sandbox):
    headers = {"Host": "x", "Connection": "upgrade", "Upgrade": "tcp", **routing(sandbox, 7000)}
    connection = socket.create_connection(("127.0.0.1", node.port), timeout=WAIT_TIMEOUT)
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection.sendall(f"GET / HTTP/1.1\r\n{head}\r\n".encode())
    return connection if b" 101 " in connection.recv(9999) else connection.close()


def test_nobody_can_tell(sleepy, probe):
    node, sandbox = sleepy, probe.sandbox
    run(sandbox, "mkdir watched")
    watch = sandbox.files.watch_dir("watched")
    terminal = sandbox.pty.create(PtySize(24, 80), timeout=0)
    start_python(sandbox, ECHO_SERVER)
    connection = eventually(lambda: open_upgraded(node, sandbox))
    timer = start_python(sandbox, TIMER)
    info, stored = node.info(sandbox), size_of(node.store / "layers")

    sandbox.commands.send_stdin(timer.pid, "\n")
    began, times, line = None, [], ""
    for output, _, _ in timer:
        if (line := line + (output or "")).endswith("\n"):
            times.append((*map(float, line.split()), time.time()))
            line, began = "", began or until_asleep(node, sandbox)
    (_, set_at, _), (wall, fired_at, received_at) = times
    assert began["memAsleep"] > HELD_MIB * MIB
    assert 8 <= fired_at - set_at < 8 + WAIT_TIMEOUT / 20
    assert abs(received_at - wall) < WAIT_TIMEOUT / 20

    until_asleep(node, sandbox)
    assert anonymous_mib(node, sandbox) < HELD_MIB * 3 / 4  # An emulator has 25 of its own.
    assert (node.info(sandbox), size_of(node.store / "layers")) == (info, stored)
    with connection:  # No request of the API's announces this packet.
        connection.sendall(b"still there")
        assert connection.recv(99) == b"STILL THERE"
    sandbox.pty.send_stdin(terminal.pid, b"touch watched/$((6 * 7)); exit\n")
    assert terminal.wait().exit_code == 0
    assert "42" in {event.name for event in watch.get_new_events()}
    probe.check()
    after = memory_of(node, sandbox)
    assert after["wakes"] >= 1
    assert after["memPrivate"] > HELD_MIB * MIB


def test_operators_see_it_and_a_busy_guest_stays_awake(sleepy, probe):
    busy = sleepy.create()
    busy.commands.run("while :; do :; done", background=True, timeout=0)
    slept, before = until_asleep(sleepy, probe.sandbox), memory_of(sleepy, busy)["sleeps"]
    time.sleep(3)
    now = memory_of(sleepy, busy)
    assert (now["asleep"], now["sleeps"]) == (False, before)
    assert slept["sleepSeconds"] > 0
    assert slept["memShared"] > 0
    node = sleepy.describe()
    assert (node["sleepingCount"], node["asleepMemoryMB"] > HELD_MIB) == (1, True)
    metrics = sleepy.api.get("/metrics").text
    assert float(re.search(r"\naenv_sleep_written_bytes_total (\S+)", metrics)[1]) > HELD_MIB * MIB
    assert "aenv_sleeping_guests 1.0" in metrics
    query = {"sandbox_ids": (sandbox_id := probe.sandbox.sandbox_id)}
    latest = eventually(
        lambda: sleepy.api.get("/sandboxes/metrics", params=query).json()["sandboxes"]
    )
    assert latest[sandbox_id]["memAsleep"] > HELD_MIB * MIB
    busy.pause()
    assert sleepy.api.get(f"/sandboxes/{busy.sandbox_id}/memory").status_code == 409
    busy.kill()


def test_the_pages_that_it_overwrote_leave_the_cache_of_its_template(sleepy, probe):
    def cached_mib():
        command = ["fincore", "-bno", "RES", f"/proc/{sleepy.vmm_of(probe.sandbox)}/cwd/ram"]
        return int(subprocess.check_output(command)) / MIB

    until_asleep(sleepy, probe.sandbox)
    before = cached_mib()
    run(probe.sandbox, "head -c 150M /dev/zero > /dev/shm/more")
    until_asleep(sleepy, probe.sandbox)
    eventually(lambda: cached_mib() < before + 40)
    run(probe.sandbox, "rm /dev/shm/more")


def test_every_operation_works_on_a_sleeping_guest(sleepy, probe):
    def asleep_with_changes(seed):
        probe.check((seed * MIB, 8 * MIB, seed))
        until_asleep(sleepy, probe.sandbox)
        return probe.sandbox

    snapshot_id, model = asleep_with_changes(2).create_snapshot().snapshot_id, bytes(probe.model)
    (child,) = asleep_with_changes(3).fork()
    Probe(child, probe.model).check()
    asleep_with_changes(4).pause()
    probe.sandbox = sleepy.connect(probe.sandbox)
    path = f"/sandboxes/{asleep_with_changes(5).sandbox_id}/rollback"
    sleepy.api.post(path, json={"snapshotID": snapshot_id}).raise_for_status()
    probe.model[:] = model
    child.kill()
    asleep_with_changes(6).kill()
    eventually(lambda: 'aenv_disk_bytes{kind="sleep"} 0.0' in sleepy.api.get("/metrics").text)
    scratch, server = f"{sleepy.home}/scratch/", sleepy.block_server()
    eventually(lambda: not any(scratch in each for each in descriptors(server)))


@pytest.mark.slow
@pytest.mark.parametrize("memory_mb", [512, 4096])
def test_a_guest_that_has_booted_sleeps_too_at_any_size(sleepy, memory_mb):
    sandbox = sleepy.create()
    sandbox.pause()
    body = {"timeout": 3600, "memory": False, "memoryMB": memory_mb}
    sleepy.api.post(f"/sandboxes/{sandbox.sandbox_id}/connect", json=body).raise_for_status()
    probe = Probe.install(sandbox, HELD_MIB)
    for seed in 2, 3:
        probe.check((0, HELD_MIB * MIB, seed))
        assert until_asleep(sleepy, probe.sandbox)["memAsleep"] > HELD_MIB * MIB
        probe.sandbox.pause()
        sleepy.stop()
        probe.sandbox = sleepy.start().connect(sandbox)
        probe.check((MIB, MIB, seed + 10))
    assert sleepy.info(sandbox)["memoryMB"] == memory_mb
    probe.sandbox.kill()


@pytest.fixture
def small_cgroup():
    with limited_cgroup(700 * MIB) as wrapper:
        yield wrapper


@pytest.fixture
def on_disk():
    """`tmp_path` may be on a tmpfs, where a sleep frees nothing."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.mark.slow
def test_guests_that_all_grow_at_once_outlast_a_cgroup_too_small_for_them(
    small_cgroup, on_disk, start_node
):
    settings = {"pool_size": 0, "room_timeout": "60s", "sleep_after": "1h"}
    node = start_node(on_disk, wrapper=small_cgroup, **settings)
    sandboxes = [node.create() for _ in range(3)]
    with ThreadPoolExecutor(len(sandboxes)) as threads:
        probes = list(threads.map(lambda sandbox: Probe.install(sandbox, 180), sandboxes))
        list(threads.map(lambda probe: probe.check((0, 180 * MIB, 2)), probes))
    assert "is slowed down" in node.log
    assert node.stop() == 0  # Their captures do not fit at once either.
    assert "cannot save" not in node.log
    node.start()
    probes[0].check()
