"""Flipped bits at rest, in the cache and in the store."""

import random

import pytest
from blake3 import blake3
from e2b import SandboxException

from aenv.bench.soak import guest_probe
from aenv.errors import Damaged
from aenv.storage.envelope import unwrap
from tests.faults.seed import SEED
from tests.support.harness import eventually

pytestmark = pytest.mark.vm


@pytest.fixture
def chance(rig, request):
    rig.case = request.node.name
    return random.Random(f"{SEED} {rig.case}")


def flip(path, chance):
    content = bytearray(path.read_bytes())
    content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
    path.write_bytes(content)


def test_a_damaged_cache_heals_itself(rig, chance):
    sandbox_id, contents = rig.new_sandbox()
    rig.node.connect(sandbox_id).pause()
    rig.kill_node()
    frames = sorted((rig.node.home / "cache").glob("*/*"))
    for frame in frames:
        if chance.random() < 0.2:  # As after a power cut.
            frame.write_bytes(frame.read_bytes()[:10])
        else:
            flip(frame, chance)
    rig.revive()
    assert guest_probe.read(rig.node.connect(sandbox_id)) == contents
    rig.kill(sandbox_id)
    assert any(x.exists() and blake3(x.read_bytes()).hexdigest() == x.name for x in frames)
    rig.require_clean_log()


def test_a_damaged_object_is_named_and_never_reaches_a_guest(rig, chance):
    """One sandbox for each kind of object that a pause writes, and one that is left whole."""
    store, victims, originals = rig.node.store, {}, {}
    for folder in "layers", "snapshots", "sandboxes", None:
        sandbox_id, contents = rig.new_sandbox()
        before = set(store.glob(f"{folder}/*"))
        rig.node.connect(sandbox_id).pause()
        victims[sandbox_id] = contents, sorted(set(store.glob(f"{folder}/*")) - before)
    rig.kill_node()
    for _, paths in victims.values():
        for path in paths:
            originals[path] = path.read_bytes()
            flip(path, chance)
    rig.revive(cache=False)

    refused = []
    for sandbox_id, (contents, paths) in victims.items():
        try:
            found = guest_probe.read(rig.node.connect(sandbox_id))
        except SandboxException as error:
            report = str(error) + rig.unjudged_log
            assert any(path.name in report for path in paths), report
            refused.append(sandbox_id)
        else:  # A layer's bit may lie where the guest does not read. A disk says EIO.
            is_named = any(path.name in rig.unjudged_log for path in paths)
            assert found == contents or (found == guest_probe.UNREADABLE and is_named)
            rig.kill(sandbox_id)
    assert len(refused) >= 2

    for path, content in originals.items():
        path.write_bytes(content)
    for sandbox_id in refused:
        info = rig.node.api.get(f"/sandboxes/{sandbox_id}").json()
        if info.get("state") == "paused":
            rig.promise("sandbox", sandbox_id, victims[sandbox_id][0])
        else:  # It had begun to run.
            rig.kill(sandbox_id)
            rig.promise("snapshot", info["lastSnapshotID"], victims[sandbox_id][0])
    rig.require_clean_log()


def test_a_damaged_lease_and_holdings_are_written_again(rig, chance):
    node = rig.node
    sandbox_id, contents = rig.new_sandbox()

    def damage():
        paths = [*node.store.glob("leases/*"), *node.store.glob("holdings/*")]
        for path in paths:
            content = path.read_bytes()
            path.write_bytes(content[:-1] + bytes([content[-1] ^ 1 << chance.randrange(8)]))
        return paths

    def is_whole(path):
        try:
            return unwrap(path.parent.name, path.read_bytes(), name=path.name)
        except Damaged:
            return False

    paths = damage()
    eventually(lambda: all(map(is_whole, paths)), "the node to write them again")
    assert guest_probe.read(sandbox := node.connect(sandbox_id)) == contents
    assert sandbox.pause()
    rig.promise("sandbox", sandbox_id, contents)

    rig.kill_node()
    damage()
    rig.revive()
    assert node.info(sandbox)["state"] == "paused"
    rig.require_clean_log()
