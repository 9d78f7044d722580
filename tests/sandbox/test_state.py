"""Pause, resume, snapshot and fork keep the exact state, through the real SDK."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox, SandboxException

from tests.support.counter import COUNT, start_counter
from tests.support.harness import run, size_of

pytestmark = pytest.mark.vm


@pytest.mark.slow
def test_a_process_and_unsynced_writes_survive_20_pauses(sandbox):
    start_counter(sandbox)
    for number in range(1, 21):
        # Every third round also reaches the disk, so that both of its stacks grow deep.
        flush = "; sync" if number % 3 == 0 else ""
        assert run(sandbox, f"echo {number} >> log; {COUNT}{flush}") == str(number)
        assert sandbox.pause()
        assert not sandbox.is_running()
        sandbox.connect()
    expected = [str(number) for number in range(1, 21)]
    assert sandbox.files.read("log").split() == expected
    uncached = run(sandbox, "sync; echo 3 > /proc/sys/vm/drop_caches; cat ~user/log", user="root")
    assert uncached.split() == expected


def test_children_are_independent_of_the_source_and_of_each_other(sandbox):
    start_counter(sandbox)
    assert run(sandbox, f"echo source > shared; {COUNT}") == "1"
    family = [sandbox, *sandbox.fork(count=3)]
    assert len({each.sandbox_id for each in family}) == 4
    for position, each in enumerate(family):
        run(each, f"echo {position} >> shared; sync" + f"; {COUNT}" * position)
    for position, each in enumerate(family):
        report = (
            f"echo 3 > /proc/sys/vm/drop_caches; cat ~user/shared; sudo -u user bash -c '{COUNT}'"
        )
        assert run(each, report, user="root").split() == [
            "source",
            str(position),
            str(position + 2),
        ]
        assert run(each, "echo $E2B_SANDBOX_ID") == each.sandbox_id

    sandbox.kill()
    (grandchild,) = family[1].fork()
    family[1].kill()
    grandchild.pause()
    assert run(grandchild.connect(), f"cat shared; {COUNT}").split() == ["source", "1", "4"]


def test_children_draw_different_random_bytes(sandbox):
    with ThreadPoolExecutor() as pool:
        draws = pool.map(lambda each: run(each, "od -An -N16 /dev/urandom"), sandbox.fork(count=8))
        assert len(set(draws)) == 8


def test_a_snapshot_starts_any_number_of_times_with_the_right_clock(node, tidy):
    source = node.create(envs={"STAGE": "set up"})
    start_counter(source)
    snapshot = source.create_snapshot()
    assert run(source, f"touch later; {COUNT}") == "1"
    source.kill()
    time.sleep(3)
    for _ in range(2):
        before = time.time()
        copy = node.create(snapshot.snapshot_id)
        clock, *rest = run(copy, f"echo $EPOCHREALTIME; {COUNT}; ls; echo $STAGE").splitlines()
        assert before < float(clock) < time.time() + 1
        assert rest == ["1", "set up"]


def test_a_capture_stores_only_what_changed(node, sandbox):
    run(sandbox, "head -c 24M /dev/urandom > big; sync")
    sizes = [size_of(node.store)]
    for _ in range(2):
        sandbox.create_snapshot()
        sizes.append(size_of(node.store))
    assert sizes[1] - sizes[0] > 24 << 20
    assert sizes[2] - sizes[1] < 8 << 20


@pytest.mark.slow
def test_memory_above_the_3_gib_line_survives_pauses(node, tidy):
    sandbox = node.create(memory_mb=4096)
    # The kernel hands out its highest zone first, and the script proves that it did.
    sandbox.files.write("hold.py", HOLD_HIGH_MEMORY)
    holder = sandbox.commands.run(
        "python3 /home/user/hold.py", user="root", background=True, timeout=0
    )
    assert next(iter(holder))[0].strip() == "high"
    holder.disconnect()
    for _ in range(3):
        sandbox.pause()
        assert run(sandbox.connect(), "cat /tmp/verdict") == "whole"


HOLD_HIGH_MEMORY = """
import ctypes, os, zlib
buffer = bytearray(os.urandom(1 << 20) * 32)
with open("/proc/self/pagemap", "rb") as pagemap:
    pagemap.seek(ctypes.addressof(ctypes.c_char.from_buffer(buffer, 1 << 24)) // 4096 * 8)
    frame = int.from_bytes(pagemap.read(8), "little") % (1 << 55)
os.mkfifo("/tmp/verdict")
expected = zlib.crc32(buffer)
print("high" if frame * 4096 >= 4 << 30 else "low", flush=True)
while True:
    with open("/tmp/verdict", "w") as verdict:
        verdict.write("whole" if zlib.crc32(buffer) == expected else "corrupt")
        buffer[::4096] = os.urandom(len(buffer) // 4096)
        expected = zlib.crc32(buffer)
        os.unlink("/tmp/verdict")
        os.mkfifo("/tmp/verdict")
"""


def test_a_fork_succeeds_or_fails_child_by_child(start_node):
    node = start_node(max_sandboxes=3, room_timeout="0s")
    source = node.create()
    children = source.fork(count=4)
    started = [child for child in children if isinstance(child, Sandbox)]
    refused = [child for child in children if isinstance(child, SandboxException)]
    assert len(started) == len(refused) == 2
    assert "max_sandboxes" in str(refused[0])
    assert [run(each, "echo ok") for each in (source, *started)] == ["ok"] * 3
