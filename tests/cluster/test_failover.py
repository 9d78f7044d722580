"""What survives which failure, as the table in docs/reference/cluster.md has it."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import trio
from e2b import Sandbox

from aenv.cluster.membership import Membership
from aenv.config import Address
from aenv.p2p.frames import frame_wire
from aenv.p2p.frames.block_server import join_peers
from aenv.p2p.frames.exchange import FrameExchange
from aenv.p2p.gossip.protocol import Gossip
from aenv.p2p.mesh import Advert, Load, Mesh, Unreachable
from aenv.p2p.transport.endpoint import open_transport
from aenv.storage.layers.format import LAYERS
from aenv.storage.stores.locations import open_store
from aenv.template.template_cache import TRUSTED_FOR
from tests.cluster.hosts import OUTSIDE, concurrently, mark, marks
from tests.p2p.peers import block_settings, member
from tests.support.harness import AENV, eventually, run

pytestmark = pytest.mark.vm


def wait_for_loss(node, sandbox):
    def report():
        reply = node.api.get(f"/sandboxes/{sandbox.sandbox_id}")
        assert reply.status_code in (503, 404)
        return reply.status_code == 404 and reply.json()

    return eventually(report, "the loss to be reported")


@pytest.fixture(scope="class")
def after_failures(cluster):
    cluster.reset()
    survivor, cut_off, dead = cluster.nodes

    def prepare(node):
        running, paused, unasked = node.populate(3)
        expected = {"running": mark(running), "paused": mark(paused)}
        snapshot_id = running.create_snapshot().snapshot_id.partition(":")[0]
        run(running, "rm mark")
        unasked.pause()
        paused.pause()  # Its commit also writes what the node holds.
        held = {"running": running, "paused": paused, "unasked": unasked}
        return SimpleNamespace(node=node, marks=expected, snapshot_id=snapshot_id, **held)

    prepared = concurrently(partial(prepare, cut_off), partial(prepare, dead))
    cut_off.cut_off(peers=True, store=True)
    dead.stop(signal.SIGKILL)
    return survivor, *prepared


class TestOneNodeDiesAndOneIsCutOff:
    """Together, so that the survivor waits for both leases at once."""

    def test_a_paused_sandbox_resumes_elsewhere(self, after_failures):
        survivor, _, dead = after_failures
        assert marks(survivor.connect(dead.paused)) == dead.marks["paused"]
        assert survivor.info(dead.paused)["nodeID"] == survivor.id

    def test_the_history_of_a_lost_one_is_that_of_its_last_snapshot(self, after_failures):
        survivor, _, dead = after_failures
        wait_for_loss(survivor, dead.running)
        history = survivor.api.get(f"/sandboxes/{dead.running.sandbox_id}/history").json()
        *_, captured, end = history["entries"]
        assert (captured["snapshotID"], end["endReason"]) == (dead.snapshot_id, "node_lost")
        assert history["truncated"]

    def test_a_running_one_is_reported_lost_and_never_rolled_back(self, after_failures):
        survivor, _, dead = after_failures
        report = wait_for_loss(survivor, dead.running)
        assert (report["endReason"], report["lastSnapshotID"]) == ("node_lost", dead.snapshot_id)
        assert survivor.request(dead.running, "connect").status_code == 404
        again = survivor.create(report["lastSnapshotID"])
        assert marks(again) == dead.marks["running"]
        again.kill()

    def test_paused_ones_that_nobody_asks_for_are_inherited(self, after_failures):
        survivor, cut_off, dead = after_failures
        orphans = {cut_off.unasked.sandbox_id, dead.unasked.sandbox_id}
        eventually(lambda: orphans <= survivor.sandbox_ids(), "the list to have them")

    def test_the_node_that_was_cut_off_cannot_overwrite_a_newer_owner(self, after_failures):
        survivor, cut_off, _ = after_failures
        stale, moved = cut_off.node, survivor.connect(cut_off.paused)
        assert marks(moved) == cut_off.marks["paused"]
        moved.files.write("news", "from the survivor")
        assert wait_for_loss(survivor, cut_off.running)["endReason"] == "node_lost"
        assert len(stale.vmms()) == 1

        stale.cut_off(peers=True)
        orders = [(cut_off.running, "pause"), (moved, "connect"), (moved, "kill")]
        for reply in concurrently(*(partial(stale.request, *order) for order in orders)):
            assert reply.status_code in (404, 503), reply.text
        eventually(lambda: not stale.vmms(), "it to kill what was reported lost")

        stale.heal()
        eventually(lambda: stale.info(moved).get("nodeID") == survivor.id, "it to join again")
        assert stale.connect(moved).files.read("news") == "from the survivor"
        for node in stale, survivor:
            assert node.info(cut_off.running)["endReason"] == "node_lost"


def test_across_a_partition_sandboxes_go_on_and_resume_on_one_side_only(cluster, nodes):
    first, second, apart = nodes
    (ours,), (running, paused) = first.populate(), apart.populate(2)
    expected = mark(paused)
    paused.pause()
    apart.cut_off(peers=True)

    listed, across, *resumes = concurrently(
        partial(first.api.get, "/v2/sandboxes", params={"limit": 1}),
        partial(first.request, running, "connect"),
        *(partial(node.request, paused, "connect") for node in (first, second)),
    )
    assert listed.headers["X-Unreachable-Nodes"] == apart.id
    assert across.status_code == 503
    assert sorted(reply.status_code for reply in resumes) == [200, 201]
    assert apart.request(paused, "connect").status_code == 503
    assert (len(apart.vmms()), len(cluster.vmms())) == (1, 3)
    assert run(running, "echo still here") == "still here"
    assert first.sandbox_ids() == {ours.sandbox_id, paused.sandbox_id}

    apart.heal()
    eventually(lambda: running.sandbox_id in first.sandbox_ids(), "the partition to heal")
    eventually(lambda: apart.request(paused, "connect").is_success, "the other side to see that")
    assert marks(apart.connect(paused)) == expected
    assert run(first.connect(running), "echo again") == "again"


def test_while_the_store_is_down_sandboxes_go_on_and_reads_wait(cluster, nodes):
    owner, second, third = nodes
    forget_frames = cluster.checkpoint_caches()
    running, paused = owner.populate(2)
    run(running, "head -c 1M /dev/urandom | tee unread | md5sum > sum; sync")
    running.create_snapshot()
    paused.pause()
    through_second = second.connect(running)
    cluster.minio.stop()
    time.sleep(TRUSTED_FOR)  # Until then, a create needs no store.

    refusals = concurrently(
        partial(second.request, running, "pause"),
        partial(third.request, paused, "connect"),
        partial(third.api.post, "/v2/sandboxes", json={"templateID": "base"}),
    )
    assert [reply.status_code for reply in refusals] == [503] * 3
    expected = run(through_second, "cat sum")
    assert third.sandbox_ids() == {running.sandbox_id, paused.sandbox_id}

    forget_frames()
    waits = owner.log.count("a read waits for the store")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(run, through_second, "dd if=unread iflag=direct bs=1M | md5sum")
        eventually(lambda: owner.log.count("a read waits for the store") > waits, "a read to wait")
        assert not read.done()
        cluster.minio.start()
    assert read.result() == expected
    running.pause()
    for sandbox in running, paused:
        assert run(third.connect(sandbox), "echo back") == "back"


def test_collection_spares_what_a_paused_child_needs_on_an_empty_node(cluster, nodes):
    first, second, emptied = nodes
    (source,) = emptied.populate()
    expected = mark(source)
    template = source.create_snapshot().snapshot_id
    source.kill()
    parent, child = emptied.populate(2, template=template)
    run(parent, "head -c 2M /dev/urandom > garbage; sync")
    parent.pause()
    parent.kill()
    assert Sandbox.delete_snapshot(template, **first.sdk)

    child.pause()
    assert emptied.stop() == 0
    emptied.lose_cache()
    emptied.start()
    before = sum(cluster.minio.sizes(f"store/{LAYERS}").values())
    subprocess.run([*AENV, "gc"], env=os.environ | second.variables, check=True)
    assert sum(cluster.minio.sizes(f"store/{LAYERS}").values()) < before - (2 << 20)

    for node in first, second:  # Either may have inherited it meanwhile.
        node.api.post(f"/nodes/{node.id}/drain").raise_for_status()
    assert marks(first.connect(child)) == expected
    assert cluster.owners([child]) == [emptied.id]


async def test_only_a_key_that_holds_a_lease_is_answered(cluster, nodes):
    store, address = open_store(cluster.minio.url()), Address(OUTSIDE, 0)
    target, impersonated, _ = nodes
    for name in "nobody", impersonated.id:
        async with member(store, name, address=address, leased=False) as stranger:
            with pytest.raises(Unreachable):
                await stranger.mesh.call(target.id, "info")
    async with false_holder(cluster, "leased") as mesh:
        assert (await mesh.call(target.id, "info"))["nodeID"] == target.id


@asynccontextmanager
async def false_holder(cluster, node_id):
    """A member that claims to hold every layer."""
    advert = Advert(Load(0, 0, 1, accepting=False), list(cluster.minio.sizes(f"store/{LAYERS}")))
    store, address = open_store(cluster.minio.url()), Address(OUTSIDE, 0)
    settings = block_settings(node_id, address, fetches=False)

    async def describe():
        return advert

    async with (
        join_peers(settings, store, cache=None) as (_, contact_fields),
        open_transport(address) as transport,
        trio.open_nursery() as nursery,
    ):
        members = Membership(store, node_id, transport.contact.replace(**contact_fields))
        mesh = Mesh(transport, members, Gossip(node_id))
        await nursery.start(members.hold_lease, trio.lowlevel.checkpoint)
        await nursery.start(mesh.run, describe)
        yield mesh
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("fault", ["lies", "stalls"])
async def test_reads_fall_back_to_the_store_from_a_peer_that(cluster, nodes, monkeypatch, fault):
    maker, reader, _ = nodes
    forget_frames = cluster.checkpoint_caches()
    (source,) = maker.populate()
    expected, template = mark(source), source.create_snapshot().snapshot_id
    source.kill()
    forget_frames()  # No honest peer can help.
    askers = set()

    async def serve_frames(self, stream, asker):
        await stream.receive_message(frame_wire.MAX_REQUEST_SIZE)
        askers.add(asker)
        if fault == "lies":
            await stream.send_message(b"wrong")
        await trio.sleep_forever()

    def start_and_read():
        eventually(lambda: reader.api.get(f"/nodes/{node_id}").status_code != 404, "the peer")
        return marks(reader.populate(template=template)[0])

    monkeypatch.setattr(FrameExchange, "serve", serve_frames)
    async with false_holder(cluster, node_id := fault.ljust(6, "0")):
        assert await trio.to_thread.run_sync(start_and_read) == expected
    assert reader.id in askers
    assert (f"node {node_id} sent wrong bytes" in reader.log) == (fault == "lies")
