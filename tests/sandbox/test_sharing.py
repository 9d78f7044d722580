"""Guests share what they have not changed, through any chain of captures and restores."""

import os
import random
import re
from pathlib import Path

import pytest

from aenv.vm.drivers.guest_ram import PAGE
from tests.support.harness import eventually, run
from tests.support.memory_probe import MIB, Probe, memory_of, until_asleep

pytestmark = pytest.mark.vm

HELD_MIB = 48
BALLOON_BLOCK = 4 * MIB  # The guest reports only free blocks of 2 MiB or more.


def host_pages(node, sandbox):
    """The host's page frames that the guest has in use."""
    pid, frames = node.vmm_of(sandbox), set()
    maps = Path(f"/proc/{pid}/maps").read_text()
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        for low, high in re.findall(r"^(\w+)-(\w+) rw-p .*/(?:ram|\w{32})$", maps, re.MULTILINE):
            start, end = int(low, 16) // PAGE, int(high, 16) // PAGE
            entries = memoryview(os.pread(pagemap.fileno(), 8 * (end - start), 8 * start)).cast("Q")
            frames |= {entry % (1 << 55) for entry in entries if entry >> 63}
    return frames


def assert_share_what_they_hold(node, *probes):
    for probe in probes:
        probe.check()
    common = set.intersection(*(host_pages(node, probe.sandbox) for probe in probes))
    assert len(common) * PAGE > HELD_MIB * MIB


def roll_back(node, sandbox, snapshot_id):
    path = f"/sandboxes/{sandbox.sandbox_id}/rollback"
    node.api.post(path, json={"snapshotID": snapshot_id}).raise_for_status()


def test_every_kind_of_restore_shares_the_same_pages_of_the_host(start_node):
    node = start_node(keep_stopped="0s", sleep_after="0s", pool_size=0)
    source = Probe.install(node.create(), HELD_MIB)
    (child,) = (Probe(each, source.model) for each in source.sandbox.fork(timeout=3600))
    assert_share_what_they_hold(node, source, child)

    snapshot_id = child.sandbox.create_snapshot().snapshot_id
    fresh = Probe(node.create(snapshot_id), source.model)
    roll_back(node, child.sandbox, snapshot_id)
    source.sandbox.pause()
    source.sandbox = node.connect(source.sandbox)
    assert_share_what_they_hold(node, source, child, fresh)

    assert node.stop() == 0
    node.start()
    assert_share_what_they_hold(node, source, child, fresh)
    assert "shares less" not in node.log


@pytest.mark.slow
def test_sharing_outlasts_the_merges_of_many_generations(start_node):
    node = start_node(keep_stopped="0s", sleep_after="0s", pool_size=0)
    source = Probe.install(node.create(), HELD_MIB)
    snapshot_id = source.sandbox.create_snapshot().snapshot_id
    fresh, old = (Probe(node.create(snapshot_id), source.model) for _ in range(2))
    for _ in range(36):
        run(old.sandbox, "head -c 4M /dev/urandom > /dev/shm/changing")
        old.sandbox.pause()
        old.sandbox = node.connect(old.sandbox)
    assert_share_what_they_hold(node, fresh, old)


@pytest.mark.slow
def test_a_guest_that_is_moved_shares_on_its_new_node(start_node, tmp_path):
    settings = {"cluster": "127.0.0.1:0", "store": str(tmp_path / "store"), "sleep_after": "0s"}
    first = start_node(**settings)
    source = Probe.install(first.create(), HELD_MIB)
    (child,) = (Probe(each, source.model) for each in source.sandbox.fork(timeout=3600))
    second = start_node(**settings)
    eventually(lambda: len(first.api.get("/nodes").json()) == 2)
    eventually(
        lambda: not first.api.post(f"/nodes/{first.describe()['nodeID']}/drain").json()["stayed"]
    )
    assert_share_what_they_hold(second, source, child)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "steps"), [(0, 12), (1, 120)])
def test_no_byte_changes_in_a_random_chain(start_node, seed, steps):
    node, rng = start_node(keep_stopped="0s", sleep_after="1s", pool_size=0), random.Random(seed)
    probe, snapshots, ancestors = Probe.install(node.create(), HELD_MIB), [], []

    def change():
        size = rng.choice([1, 3, 40, 2000]) * PAGE
        return rng.randrange(0, HELD_MIB * MIB - size, PAGE), size, rng.randrange(1, 1 << 30)

    def resume():
        probe.sandbox.pause()
        probe.sandbox = node.connect(probe.sandbox)

    def fork():
        both = [source := probe.sandbox, *source.fork(timeout=3600)]
        rng.shuffle(both)
        probe.sandbox, other = both
        Probe(other, probe.model).check(change())
        other.kill()
        if other is source:  # A child cannot roll back to a branch that its parent had left.
            snapshots[:] = [each for each in snapshots if each[0][-1] in ancestors]

    def snapshot():
        ancestors.append(probe.sandbox.create_snapshot().snapshot_id)
        snapshots.append((tuple(ancestors), bytes(probe.model)))
        del snapshots[:-4]

    def rollback():
        ancestors[:], probe.model[:] = rng.choice(snapshots)
        roll_back(node, probe.sandbox, ancestors[-1])

    def free():
        probe.check((rng.randrange(8) * BALLOON_BLOCK, 4 * BALLOON_BLOCK, 0))
        run(probe.sandbox, "python3 -c 'b\"x\" * (64 << 20)'; sleep 2.5")  # It reports after 2 s.

    def sleep():
        until_asleep(node, probe.sandbox)

    snapshot()
    operations = [resume, fork, snapshot, rollback, free, sleep]
    for _ in range(steps // len(operations)):
        for operation in rng.sample(operations, len(operations)):
            operation()
            if rng.random() < 0.7:  # Else the next begins on a guest that has done nothing since.
                probe.check(*(change() for _ in range(rng.choice([1, 20]))))
    probe.check()
    assert memory_of(node, probe.sandbox)["memShared"] > 0
    assert "shares less" not in node.log
    assert "stays awake" not in node.log
