"""A node detects bits that were flipped at rest, in the cache and in the store."""

import random

import pytest
from blake3 import blake3
from e2b import SandboxException

from aenv.bench.soak import guest_probe
from aenv.config import MIB
from aenv.errors import Damaged
from aenv.storage.envelope import unwrap
from tests.faults.coverage import SEED
from tests.support.harness import eventually, run

pytestmark = pytest.mark.vm


@pytest.fixture
def rng(harness, request):
    harness.case = request.node.name
    return random.Random(f"{SEED} {harness.case}")


def flip(path, rng):
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


def test_a_damaged_cache_is_fetched_again(harness, rng):
    sandbox_id, contents = harness.new_sandbox()
    harness.node.connect(sandbox_id).pause()
    harness.kill_node()
    frames = sorted((harness.node.home / "cache").glob("*/*"))
    for frame in frames:
        if rng.random() < 0.2:  # As after a power cut.
            frame.write_bytes(frame.read_bytes()[:10])
        else:
            flip(frame, rng)
    harness.ensure_running()
    assert guest_probe.read(harness.node.connect(sandbox_id)) == contents
    harness.kill(sandbox_id)
    assert any(x.exists() and blake3(x.read_bytes()).hexdigest() == x.name for x in frames)
    harness.require_clean_log()


def test_a_damaged_object_is_named_and_never_reaches_a_guest(harness, rng):
    """Uses one sandbox for each kind of object that a pause writes, and one that is left intact."""
    store, cases, originals = harness.node.store, {}, {}
    for folder in "layers", "snapshots", "sandboxes", None:
        sandbox_id, contents = harness.new_sandbox()
        before = set(store.glob(f"{folder}/*"))
        harness.node.connect(sandbox_id).pause()
        cases[sandbox_id] = contents, sorted(set(store.glob(f"{folder}/*")) - before)
    harness.kill_node()
    for _, paths in cases.values():
        for path in paths:
            originals[path] = path.read_bytes()
            flip(path, rng)
    harness.ensure_running(cache=False)

    refused = []
    for sandbox_id, (contents, paths) in cases.items():
        try:
            found = guest_probe.read(harness.node.connect(sandbox_id))
        except SandboxException as error:
            report = str(error) + harness.unchecked_log
            assert any(path.name in report for path in paths), report
            refused.append(sandbox_id)
        else:  # A layer's bit may lie where the guest does not read. A disk says EIO.
            is_named = any(path.name in harness.unchecked_log for path in paths)
            assert found == contents or (found == guest_probe.UNREADABLE and is_named)
            harness.kill(sandbox_id)
    assert len(refused) >= 2

    for path, content in originals.items():
        path.write_bytes(content)
    for sandbox_id in refused:
        info = harness.node.api.get(f"/sandboxes/{sandbox_id}").json()
        if info.get("state") == "paused":
            harness.expect_restorable("sandbox", sandbox_id, cases[sandbox_id][0])
        else:  # It had begun to run.
            harness.kill(sandbox_id)
            harness.expect_restorable("snapshot", info["lastSnapshotID"], cases[sandbox_id][0])
    harness.require_clean_log()


def test_a_guest_that_needs_a_damaged_page_of_ram_ends(harness, rng):
    """KVM would let the one process wait for ever, while the rest of the guest goes on."""
    node, content = harness.node, rng.randbytes(4 * MIB)
    sandbox = node.create(harness.template)
    sandbox.files.write("/dev/shm/random", content)
    before = set(node.store.glob("layers/*"))
    sandbox.pause()
    harness.kill_node()
    # Random bytes are stored as they are.
    middle = content[2 * MIB :][:64]
    (layer,) = (x for x in set(node.store.glob("layers/*")) - before if middle in x.read_bytes())
    original = layer.read_bytes()
    layer.write_bytes(original.replace(middle, bytes(len(middle))))
    harness.ensure_running(cache=False)

    with pytest.raises(SandboxException) as refusal:  # The resume, if it needs that frame too.
        run(node.connect(sandbox), "cat /dev/shm/random >/dev/null")
    if layer.name not in str(refusal.value):
        assert layer.name in eventually(lambda: node.info(sandbox).get("message"))
        assert node.info(sandbox)["endReason"] == "crashed"
    layer.write_bytes(original)
    harness.kill(sandbox.sandbox_id)
    harness.require_clean_log()


def test_a_damaged_lease_and_node_state_are_written_again(harness, rng):
    node = harness.node
    sandbox_id, contents = harness.new_sandbox()

    def damage():
        paths = [*node.store.glob("leases/*"), *node.store.glob("holdings/*")]
        for path in paths:
            content = path.read_bytes()
            path.write_bytes(content[:-1] + bytes([content[-1] ^ 1 << rng.randrange(8)]))
        return paths

    def is_valid(path):
        try:
            return unwrap(path.parent.name, path.read_bytes(), name=path.name)
        except Damaged:
            return False

    paths = damage()
    eventually(lambda: all(map(is_valid, paths)), "the node to write them again")
    assert guest_probe.read(sandbox := node.connect(sandbox_id)) == contents
    assert sandbox.pause()
    harness.expect_restorable("sandbox", sandbox_id, contents)

    harness.kill_node()
    damage()
    harness.ensure_running()
    assert node.info(sandbox)["state"] == "paused"
    harness.require_clean_log()
