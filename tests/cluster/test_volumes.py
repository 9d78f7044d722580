"""A volume has one writer and loses no commit, whichever nodes are asked and whichever fail."""

import signal
from functools import partial

import pytest

from tests.cluster.hosts import concurrently
from tests.cluster.test_failover import wait_for_loss
from tests.support.harness import eventually
from tests.support.note_volume import PATH, NoteVolume, read_note, write_note

pytestmark = [pytest.mark.vm, pytest.mark.slow]


@pytest.fixture
def volume(nodes):
    return NoteVolume(nodes[0])


def start_writer(node, volume):
    writer = volume.start_writer(node)
    assert node.info(writer)["nodeID"] == node.id  # An idle node keeps a create.
    return writer


def assert_held_by(writer, volume, *nodes):
    for node in nodes:
        refusal = volume.try_to_mount(node)
        assert (refusal.status_code, writer.sandbox_id in refusal.text) == (409, True), refusal.text
        assert volume.describe(node)["holderID"] == writer.sandbox_id


def test_every_node_refuses_a_second_writer_and_runs_readers(cluster, nodes, volume):
    first, *others = nodes
    writer = start_writer(first, volume)
    assert_held_by(writer, volume, *nodes)
    readers = [volume.mount(node, "ro") for node in others]
    assert cluster.owners(readers) == [node.id for node in others]

    writer.pause()
    assert_held_by(writer, volume, *nodes)
    assert [read_note(each) for each in readers] == ["committed"] * 2
    assert [volume.committed(node) for node in nodes] == ["later"] * 3


def test_content_calls_work_through_any_node_whoever_holds_the_volume(nodes, volume):
    first, second, third = nodes

    def check_uploads(stage):
        for through, other in (second, third), (third, first), (first, second):
            volume.upload(through, note := f"{stage}-{through.id}").raise_for_status()
            assert volume.download(other) == note
        assert volume.committed(second) == note
        return note

    note = check_uploads("free")
    writer = volume.mount(first)
    assert read_note(writer) == note
    write_note(writer, "uncommitted")
    assert [volume.download(node) for node in nodes] == ["uncommitted"] * 3
    assert check_uploads("running") == read_note(writer)
    writer.pause()
    note = check_uploads("paused")
    assert first.info(writer)["state"] == "paused"
    assert read_note(third.connect(writer)) == note


def test_uploads_that_race_through_all_nodes_are_all_kept(nodes, volume):
    names = [f"{node.id}-{number}" for node in nodes for number in range(3)]
    url = f"/volumecontent/{volume.id}"
    uploads = [
        partial(nodes[index % 3].api.put, f"{url}/file", params={"path": name}, content=name)
        for index, name in enumerate(names)
    ]
    assert [reply.status_code for reply in concurrently(*uploads)] == [201] * len(names)
    reader = volume.mount(nodes[0], "ro")
    assert [reader.files.read(f"{PATH}/{name}") for name in names] == names


def test_of_writers_that_race_on_all_nodes_exactly_one_wins(cluster, nodes, volume):
    for _ in range(3):
        replies = concurrently(*(partial(volume.try_to_mount, node) for node in nodes * 2))
        assert sorted(reply.status_code for reply in replies) == [201] + [409] * 5
        (winner,) = (reply.json()["sandboxID"] for reply in replies if reply.is_success)
        assert all(winner in reply.text for reply in replies)
        assert nodes[0].sandbox_ids() == {winner}
        nodes[0].api.delete(f"/sandboxes/{winner}").raise_for_status()


def test_a_writer_goes_on_committing_wherever_it_is_moved(cluster, nodes, volume):
    first, second, third = nodes
    writer = start_writer(first, volume)
    assert list(second.api.post(f"/nodes/{first.id}/drain").json()["moved"]) == [writer.sandbox_id]
    (host,) = (node for node in nodes if [node.id] == cluster.owners([writer]))
    assert_held_by(writer, volume, second, third)
    assert read_note(writer) == "later"
    volume.commit(first).raise_for_status()
    assert volume.committed(second) == "later"

    write_note(writer, "drained")
    writer.pause()
    host.stop(signal.SIGKILL)
    (survivor,) = {second, third} - {host}
    writer = survivor.connect(writer)
    assert_held_by(writer, volume, survivor)
    assert read_note(writer) == volume.committed(survivor) == "drained"
    write_note(writer, "resumed")
    assert writer.kill()
    assert read_note(volume.mount(survivor)) == "resumed"


def test_a_dead_nodes_volume_is_as_last_committed_and_free_once_its_lease_ends(nodes, volume):
    survivor, _, dead = nodes
    writer = start_writer(dead, volume)
    dead.stop(signal.SIGKILL)
    assert volume.committed(survivor) == "committed"
    assert wait_for_loss(survivor, writer)["endReason"] == "node_lost"
    assert volume.describe(survivor)["holderID"] is None
    assert volume.download(survivor) == read_note(volume.mount(survivor)) == "committed"


def test_a_writer_that_was_cut_off_cannot_commit_over_its_successor(nodes, volume):
    survivor, _, stale = nodes
    former = start_writer(stale, volume)
    stale.cut_off(peers=True, store=True)
    wait_for_loss(survivor, former)
    successor = volume.mount(survivor)
    assert read_note(successor) == "committed"
    write_note(successor, "successor")
    version = volume.commit(survivor).raise_for_status().json()["version"]
    assert len(stale.vmms()) == 1

    stale.cut_off(peers=True)
    orders = [partial(stale.request, former, verb) for verb in ("pause", "snapshots", "kill")]
    orders += [partial(volume.commit, stale), partial(volume.upload, stale, "stale")]
    for reply in concurrently(*orders):
        assert reply.status_code in (404, 503), reply.text
    eventually(lambda: not stale.vmms(), "it to kill what was reported lost")
    stale.heal()
    assert volume.describe(survivor)["version"] == version
    assert_held_by(successor, volume, survivor)
    assert volume.committed(survivor) == "successor"


def test_a_writer_that_only_its_peers_cannot_reach_keeps_the_volume(nodes, volume):
    first, _, apart = nodes
    writer = start_writer(apart, volume)
    apart.cut_off(peers=True)
    mount, upload = concurrently(
        partial(volume.try_to_mount, first), partial(volume.upload, first, "across")
    )
    assert (mount.status_code, writer.sandbox_id in mount.text) == (409, True), mount.text
    assert upload.status_code == 503
    assert volume.download(first) == "committed"
    assert writer.kill()
    assert read_note(volume.mount(first)) == "later"


def test_a_writers_kill_is_refused_while_the_store_is_away_and_loses_nothing(
    cluster, nodes, volume
):
    owner, other, _ = nodes
    writer = start_writer(owner, volume)
    cluster.minio.stop()
    refusals = concurrently(
        *[partial(other.request, writer, "kill")] * 4,  # The last waits long for its turn.
        partial(volume.commit, owner),
        partial(volume.try_to_mount, other),
    )
    assert [reply.status_code for reply in refusals] == [503] * 6
    assert owner.info(writer)["state"] == "running"
    cluster.minio.start()
    assert read_note(writer) == "later"
    eventually(lambda: other.request(writer, "kill").status_code == 204, "the kill")
    assert read_note(volume.mount(other)) == "later"
