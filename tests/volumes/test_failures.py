"""What a writer's volume holds after a failure of its guest, its node or its store."""

import os
import signal
import time

import psutil
import pytest

from aenv.bench.soak.full_disk import fill
from tests.support.harness import eventually
from tests.support.note_volume import NoteVolume, read_note, write_note

pytestmark = [pytest.mark.vm, pytest.mark.slow]


def start_writer(node, **options):
    volume = NoteVolume(node)
    return volume, volume.start_writer(node, **options)


def end_reason(node, sandbox):
    return eventually(lambda: node.info(sandbox).get("endReason"), "the sandbox to end")


def test_a_guest_that_crashes_commits_what_it_had_synced(node, tidy):
    volume, writer = start_writer(node)
    os.kill(node.vmm_of(writer), signal.SIGKILL)
    assert end_reason(node, writer) == "crashed"
    assert volume.committed(node) == volume.download(node) == "later"
    assert read_note(volume.mount(node)) == "later"


def test_a_dead_block_server_leaves_the_volume_free_and_as_last_committed(start_node):
    volume, writer = start_writer(node := start_node())
    os.kill(node.block_server(), signal.SIGKILL)
    assert end_reason(node, writer) == "crashed"
    assert read_note(volume.mount(node)) == "committed"


def test_kill_9_frees_a_running_writers_volume_and_not_a_paused_ones(start_node):
    node = start_node()
    (lost, _), (kept, paused) = start_writer(node), start_writer(node)
    paused.pause()
    node.stop(signal.SIGKILL)
    node.start()
    assert read_note(lost.mount(node)) == "committed"
    assert paused.sandbox_id in kept.try_to_mount(node).json()["message"]
    assert kept.committed(node) == read_note(node.connect(paused)) == "later"


def test_a_writer_keeps_its_volume_and_its_writes_through_a_restart(start_node):
    volume, writer = start_writer(node := start_node())
    write_note(writer, "unsynced")
    assert node.stop() == 0
    node.start()
    assert writer.sandbox_id in volume.try_to_mount(node).json()["message"]
    assert volume.download(node) == read_note(writer) == "unsynced"
    assert writer.kill()
    assert read_note(volume.mount(node)) == "unsynced"


@pytest.mark.parametrize("action", ["kill", "pause"])
def test_a_writer_whose_deadline_passes_while_the_node_is_down_commits(start_node, action):
    volume, writer = start_writer(node := start_node(), lifecycle={"on_timeout": action})
    write_note(writer, "unsynced")
    writer.set_timeout(seconds := 10)
    assert node.stop() == 0
    time.sleep(seconds)
    node.start()
    eventually(lambda: node.info(writer).get("state") != "running", "the deadline to be kept")
    assert volume.committed(node) == "unsynced"


def test_a_writer_stays_past_its_deadline_until_a_full_store_takes_its_commit(
    start_node, mount_tmpfs
):
    node = start_node(store=str(mount_tmpfs("1g")))
    volume, writer = start_writer(node, lifecycle={"on_timeout": "kill"})
    fill(filler := node.store / ".filler")
    assert node.api.delete(f"/sandboxes/{writer.sandbox_id}").status_code == 503
    writer.set_timeout(1)
    logs = f"/v2/sandboxes/{writer.sandbox_id}/logs"
    eventually(lambda: "past its deadline" in node.api.get(logs).text, "the expiry to fail")
    filler.unlink()
    assert end_reason(node, writer) == "timeout"
    assert read_note(volume.mount(node)) == "later"
    assert node.stop() == 0


def test_a_dead_worker_frees_only_its_own_writers_volumes(start_node, monkeypatch):
    monkeypatch.delenv("AENV_WORKERS", raising=False)
    node = start_node(workers=2)
    (freed, lost), (held, writer) = start_writer(node), start_writer(node)
    victim, other = (psutil.Process(node.vmm_of(each)).ppid() for each in (lost, writer))
    assert victim != other
    os.kill(victim, signal.SIGKILL)
    eventually(lambda: "ended, and its running sandboxes" in node.log)
    assert end_reason(node, lost) == "node_lost"
    assert freed.download(node) == read_note(freed.mount(node)) == "committed"
    assert writer.sandbox_id in held.try_to_mount(node).json()["message"]
    assert writer.kill()
    assert held.committed(node) == "later"
