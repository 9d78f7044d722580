"""Large and long-lived streams: nothing is lost, nothing piles up, and nothing hangs."""

import hashlib
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from e2b import CommandHandle, RateLimitException, Sandbox, TimeoutException

from tests.support.harness import Node, eventually

pytestmark = pytest.mark.vm

MIB = 1 << 20
COUNTER = "n=0; while read; do echo $((++n)); done"


def resident(status: str) -> int:
    return int(re.findall(r"RssAnon:\s+(\d+) kB", status)[0]) << 10


def lines(handle: CommandHandle) -> Iterator[str]:
    return (line for stdout, _, _ in handle for line in (stdout or "").split())


@pytest.fixture
def stays_flat(node: Node, shared: Sandbox) -> Callable[[], None]:
    def measure() -> tuple[int, int]:
        host = Path(f"/proc/{node.pid}/status").read_text()
        return resident(host), resident(shared.files.read("/proc/1/status"))

    node_before, agent_before = measure()

    def check() -> None:
        node_now, agent_now = measure()
        assert node_now - node_before < 16 * MIB
        assert agent_now - agent_before < 4 * MIB

    return check


def wait_until_blocked(shared: Sandbox, pid: int) -> None:
    """Wait until the process has written something, and then nothing for several polls."""
    looks: list[int] = []

    def blocked() -> bool:
        looks.append(int(re.findall(r"wchar: (\d+)", shared.files.read(f"/proc/{pid}/io"))[0]))
        return looks[-1] > 100_000 and looks[-8:] == looks[-1:] * 8

    eventually(blocked)


def test_a_large_file_both_ways(
    shared: Sandbox, folder: str, stays_flat: Callable[[], None]
) -> None:
    sent, received = hashlib.sha256(), hashlib.sha256()

    def pieces() -> Iterator[bytes]:
        for seed in range(48):
            sent.update(piece := random.Random(seed).randbytes(MIB))
            yield piece
        stays_flat()

    shared.files.write(f"{folder}/f", pieces())
    with shared.files.read(f"{folder}/f", format="stream") as stream:
        received.update(next(stream))
        stays_flat()
        for piece in stream:
            received.update(piece)
    assert received.digest() == sent.digest()


def test_a_slow_reader_paces_the_process_and_loses_nothing(
    shared: Sandbox, stays_flat: Callable[[], None]
) -> None:
    line = "0123456789" * 100
    handle = shared.commands.run(
        f"exec head -c {48_000 * 1001} < <(yes {line})", background=True, timeout=0
    )
    wait_until_blocked(shared, handle.pid)
    stays_flat()
    assert handle.wait().stdout == f"{line}\n" * 48_000


def test_output_without_a_reader_is_dropped(
    shared: Sandbox, stays_flat: Callable[[], None]
) -> None:
    handle = shared.commands.run("exec head -c 48M /dev/zero", background=True, timeout=0)
    wait_until_blocked(shared, handle.pid)
    handle.disconnect()
    eventually(lambda: handle.pid not in [each.pid for each in shared.commands.list()])
    stays_flat()


def test_a_stalled_reader_is_cut_off_rather_than_hold_up_another(shared: Sandbox) -> None:
    command = "read; head -c 48M /dev/zero"
    stalled = shared.commands.run(command, background=True, stdin=True, timeout=0)
    keen = shared.commands.connect(stalled.pid, timeout=0)
    keen.send_stdin("\n")
    assert len(keen.wait().stdout) == 48 * MIB
    with pytest.raises(RateLimitException, match="too far behind"):
        stalled.wait()


def test_streams_on_the_source_survive_snapshot_and_fork(sandbox: Sandbox) -> None:
    counter = sandbox.commands.run(COUNTER, background=True, stdin=True, timeout=0)
    counts = lines(counter)
    line = "0123456789" * 100
    flood = sandbox.commands.run(f"yes {line} | head -n 20000", background=True, timeout=0)
    counter.send_stdin("\n")
    assert next(counts) == "1"

    sandbox.create_snapshot()
    counter.send_stdin("\n")
    assert next(counts) == "2"
    (child,) = sandbox.fork()
    assert isinstance(child, Sandbox)
    try:
        counter.send_stdin("\n\n")
        assert (next(counts), next(counts)) == ("3", "4")
        assert flood.wait().stdout == f"{line}\n" * 20000
        in_child = child.commands.connect(counter.pid)
        in_child.send_stdin("\n")
        assert next(lines(in_child)) == "3"
        assert child.files.read("/run/e2b/.E2B_SANDBOX_ID") == child.sandbox_id
    finally:
        child.kill()


def test_reattaching_after_a_pause(sandbox: Sandbox) -> None:
    chatty = sandbox.commands.run("exec yes", background=True, timeout=0)
    watch = sandbox.files.watch_dir("/home/user")
    sandbox.files.make_dir("before")
    wait_until_blocked(sandbox, chatty.pid)

    sandbox.pause()
    with pytest.raises(TimeoutException):
        chatty.wait()
    sandbox.connect()
    again = sandbox.commands.connect(chatty.pid)
    assert next(lines(again)) == "y"
    assert again.kill()
    sandbox.files.make_dir("after")
    assert {event.name for event in watch.get_new_events()} == {"before", "after"}


def test_a_kill_ends_open_streams(sandbox: Sandbox) -> None:
    handle = sandbox.commands.run("sleep 900", background=True, timeout=0)
    unread = sandbox.commands.run("exec yes", background=True, timeout=0)
    wait_until_blocked(sandbox, unread.pid)
    sandbox.kill()
    for each in (handle, unread):
        with pytest.raises(TimeoutException):
            each.wait()
    assert not sandbox.is_running()
