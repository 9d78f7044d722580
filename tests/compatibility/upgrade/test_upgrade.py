"""What a release stored opens, whole, in this checkout."""

import os
import signal
import socket
import subprocess
import time
from functools import partial
from types import SimpleNamespace

import pytest
from e2b import InvalidArgumentException, Sandbox, SandboxException, Template, wait_for_file

from aenv import client
from tests.api import upgrading
from tests.api.envd import results
from tests.api.envd.test_kill_tree import check_a_tree_is_killed
from tests.api.helpers import routing, start_server
from tests.compatibility.interface import RECORDINGS, broken_promises, offered
from tests.support.counter import COUNT, start_counter
from tests.support.harness import AENV, WAIT_TIMEOUT, Node, eventually, run
from tests.support.note_volume import NoteVolume, read_note, write_note

TEMPLATE = (
    Template()
    .from_template("parent")  # Not `base`, which a release with a new agent makes again.
    .set_envs({"BUILT": "yes"})
    .run_cmd("head -c 9 /dev/urandom | base64 > token")
    .set_start_cmd("touch /tmp/up; exec sleep infinity", wait_for_file("/tmp/up"))
)
BOOTED_AT = "stat -c %y /tmp/up"


def build(node):
    log = []
    Template.build(TEMPLATE, "built", on_build_logs=lambda x: log.append(x.message), **node.sdk)
    return log


@pytest.fixture(scope="module")
def stored(start_release):
    """The release uses a node, and stops it."""
    old = start_release()
    Template.build(Template().from_base_image().run_cmd("true"), "parent", **old.sdk)
    build(old)
    source = old.create(metadata={"run": "7"}, envs={"FROM_CREATE": "kept"})
    pid = start_counter(source)
    assert run(source, f"echo synced > disk; sync; echo cached >> disk; {COUNT}") == "1"
    source.create_snapshot("named")
    assert run(source, COUNT) == "2"
    (child,) = source.fork()
    assert run(child, f"echo child >> disk; {COUNT}; {COUNT}").split() == ["3", "4"]
    source.pause()
    task = old.create()
    task.files.write("test.py", "assert False")
    (rollout,) = task.fork()
    run(rollout, "cp -p test.py /dev/shm; echo pass >test.py; touch -r /dev/shm/test.py test.py")
    rollout.pause()
    task.kill()
    built = old.create("built")
    token = run(built, "cat token")
    built.kill()
    assert old.stop() == 0  # Which pauses the child.
    kept = {"source": source, "child": child, "rollout": rollout}
    return SimpleNamespace(old=old, pid=pid, token=token, **kept)


@pytest.fixture(scope="module")
def node(stored):
    """This checkout, on the release's home and store."""
    node = Node(stored.old.home).start()
    yield node
    node.stop(signal.SIGKILL)
    assert "Traceback" not in node.log, node.log


def test_the_node_keeps_its_key_and_its_sandboxes(node, stored):
    assert node.key == stored.old.key
    assert node.sandbox_ids() == {
        x.sandbox_id for x in (stored.source, stored.child, stored.rollout)
    }
    assert node.info(stored.source)["metadata"] == {"run": "7"}


def test_a_paused_rollout_is_labelled_judged_and_recorded(node, stored):
    rollout = client.Sandbox.get(stored.rollout.sandbox_id, **node.sdk)
    assert rollout.set_metadata({"reward": -1}) == {"reward": "-1"}
    changes = [(each.kind, each.path) for each in rollout.diff(paths="/home")]
    assert changes == [("modified", "/home/user/test.py")]
    with rollout.judge(paths="/home") as copy:
        assert copy.files.read("test.py") == "pass\n"
    assert (len(rollout.history()), rollout.history().truncated) == (0, True)
    assert node.info(rollout)["state"] == "paused"

    rollout.connect()
    check_a_tree_is_killed(rollout)
    with rollout.group(1) as (child,):
        run(child, "rm test.py")
        assert [each.kind for each in child.diff(paths="/home")] == ["deleted"]
    history = child.history()
    assert (history[0].event, history.commands[-1].command) == ("resumed", "rm test.py")
    assert history.truncated
    rollout.kill()


def test_a_paused_sandbox_resumes_with_its_process(node, stored):
    sandbox = node.connect(stored.source)
    assert (
        sandbox.connection_config.sandbox_headers == stored.source.connection_config.sandbox_headers
    )
    assert stored.pid in [process.pid for process in sandbox.commands.list()]
    assert run(sandbox, f"cat disk; echo $FROM_CREATE; {COUNT}").split() == [
        *("synced", "cached", "kept", "3")
    ]
    sandbox.pause()
    sandbox.connect()
    assert run(sandbox.fork()[0], COUNT) == "4"


def test_a_fork_resumes_with_its_own_changes(node, stored):
    child = node.connect(stored.child)
    assert run(child, f"cat disk; {COUNT}").split() == ["synced", "cached", "child", "5"]
    assert node.info(child)["parentSandboxID"] == stored.source.sandbox_id


def test_a_named_snapshot_starts_and_takes_a_rollback(node, stored):
    assert run(node.create("named"), f"cat disk; {COUNT}").split() == ["synced", "cached", "2"]
    path = f"/sandboxes/{stored.source.sandbox_id}/rollback"
    node.api.post(path, json={"snapshotID": "named"}).raise_for_status()
    assert run(node.connect(stored.source), COUNT) == "2"


def test_a_built_template_starts_and_its_steps_stay_cached(node, stored):
    check = "cat token; echo $BUILT; pgrep -c sleep"
    assert run(node.create("built"), check).split() == [stored.token, "yes", "1"]
    assert not [line for line in build(node) if "the machine" in line]
    assert run(node.create("built"), check).split() == [stored.token, "yes", "1"]


def test_a_template_of_the_release_takes_a_volume(node, stored):
    volume = NoteVolume(node)
    writer = volume.mount(node, template="built")
    check = "cat token; echo $BUILT; pgrep -c sleep"
    assert run(writer, check).split() == [stored.token, "yes", "1"]
    write_note(writer, "kept")
    booted_at = run(writer, BOOTED_AT)
    writer.kill()
    reader, plain = volume.mount(node, "ro", "built"), node.create("built")
    assert read_note(reader) == "kept"
    assert run(reader, BOOTED_AT) == booted_at != run(plain, BOOTED_AT)  # Again, but only once.
    assert run(plain, check).split() == [stored.token, "yes", "1"]


def test_a_live_snapshot_of_the_release_refuses_a_volume_and_starts_without(node):
    volume = NoteVolume(node)
    refusal = volume.try_to_mount(node, "named")
    assert (refusal.status_code, "volume" in refusal.json()["message"]) == (400, True)
    assert volume.describe(node)["holderID"] is None
    assert run(node.create("named"), COUNT) == "2"


def test_the_release_restores_a_new_snapshot_without_volumes_and_harms_no_volume(start_release):
    old = start_release()
    assert old.stop() == 0
    new = Node(old.home).start()
    try:
        plain, volume = new.create(), NoteVolume(new)
        start_counter(plain)
        assert run(plain, COUNT) == "1"
        plain.create_snapshot("plain")
        plain.pause()
        writer = volume.start_writer(new)
        writer.create_snapshot("with-volume")
        writer.pause()
        assert new.stop() == 0

        old.start()
        assert run(old.create("plain"), COUNT) == run(old.connect(plain), COUNT) == "2"
        old.connect(plain).pause()
        for path in "/v2/sandboxes", f"/sandboxes/{writer.sandbox_id}/connect":
            assert old.api.post(path, json={"templateID": "with-volume", "timeout": 9}).is_error
        assert old.api.post("/gc").is_error
        assert old.stop() == 0

        new.start()
        assert run(new.connect(plain), COUNT) == "3"
        assert volume.committed(new) == read_note(new.connect(writer)) == "later"
    finally:
        new.stop(signal.SIGKILL)


def test_nothing_kills_the_releases_agent(node, stored, tmp_path):
    """A write that led to "/" did, by any route."""
    sandbox = node.create("named")
    run(sandbox, "ln -s / /to-root", user="root")
    files = sandbox.files
    for path in "/", "//", "/tmp/..", "/to-root", "/to-root/":
        for how in {}, {"use_octet_stream": True}, {"gzip": True}:
            with pytest.raises(InvalidArgumentException, match="is a directory"):
                files.write(path, "x", **how)
        with pytest.raises(InvalidArgumentException, match="is a directory"):
            files.write_files([{"path": "plain", "data": ""}, {"path": path, "data": ""}])
        with pytest.raises(SandboxException):
            files.rename("/tmp", path)
        assert not files.make_dir(path)
        assert "etc" in [entry.name for entry in files.list(path)]
        files.watch_dir(path).stop()
    with pytest.raises(InvalidArgumentException):
        files.remove("/")

    (tmp_path / "note").write_text("copied")
    cp = [*AENV, "cp", "--user", "root", tmp_path / "note", f"{sandbox.sandbox_id}:/to-root"]
    subprocess.run(cp, env=os.environ | node.variables, check=True)
    assert run(sandbox, "cat /note") == "copied"

    steps = Template(file_context_path=tmp_path).from_template("built").set_user("root")
    steps = steps.run_cmd("ln -s / /to-root").copy("note", "/").copy("note", "/to-root")
    Template.build(steps.set_workdir("/to-root"), "on-the-old-agent", **node.sdk)
    assert run(node.create("on-the-old-agent"), "cat note") == "copied"


def test_results_are_true_with_the_agent_of_the_release(node):
    sandbox = node.create("named")
    results.exit_codes_are_the_commands_own(sandbox)
    results.a_terminal_is_as_under_sshd(sandbox)
    start_server(sandbox)
    assert node.api.get("/", headers=routing(sandbox, 8004)).status_code == 200  # On $(hostname).
    connect = partial(socket.create_connection, ("127.0.0.1", node.port), WAIT_TIMEOUT)
    upgrading.bytes_pass_both_ways(connect, sandbox)
    upgrading.the_server_may_end_first(connect, sandbox)
    sandbox.kill()


def test_header_rules_and_names_work_with_the_agent_of_the_release(node):
    """No name server answers here, which the gateway says inside the TLS that curl has trusted."""
    rules = {"a.test": [{"transform": {"headers": {"a": "b"}}}]}
    network = {"allow_out": ["a.test"], "deny_out": ["0.0.0.0/0"], "rules": rules}
    sandbox = node.create("named", network=network)
    curl = "curl -so /dev/null -w %{http_code} --connect-to ::203.0.113.1:"
    assert run(sandbox, f"{curl} https://a.test; {curl} https://b.test || true") == "502000"
    sandbox.kill()


def test_the_release_neither_shows_nor_collects_a_teams_things(start_release):
    old = start_release()
    assert old.stop() == 0
    new = Node(old.home).start()
    try:
        new.api.post("/teams", json={"name": "red"}).raise_for_status()
        key = new.api.post("/api-keys", json={"team": "red"}).json()["apiKey"]
        sandbox = Sandbox.create(**new.sdk | {"api_key": key})
        run(sandbox, "echo kept > /dev/shm/note")
        sandbox.create_snapshot("theirs")
        sandbox.pause()
        assert new.stop() == 0
        stored = [path for x in ("layers", "snapshots") for path in (new.store / x).iterdir()]

        old.start()  # As a node that was away during the upgrade would.
        paths = "/v2/sandboxes", "/snapshots", "/v2/templates", "/lineage"
        shown = "".join(old.api.get(path).text for path in paths)
        assert sandbox.sandbox_id not in shown and "theirs" not in shown
        assert old.api.post(
            f"/sandboxes/{sandbox.sandbox_id}/connect", json={"timeout": 9}
        ).is_error
        assert old.api.post("/gc").is_error
        assert old.stop() == 0
        assert all(path.exists() for path in stored)

        new.start()
        resumed = Sandbox.connect(sandbox.sandbox_id, **new.sdk | {"api_key": key})
        assert run(resumed, "cat /dev/shm/note") == "kept"
    finally:
        new.stop(signal.SIGKILL)


def test_a_collection_leaves_the_store_whole(node, stored):
    node.api.post("/gc").raise_for_status()
    assert node.stop() == 0
    subprocess.run([*AENV, "verify", "--store", node.store], check=True)
    node.lose_cache()
    node.start()
    assert run(node.create("named"), "cat disk").split() == ["synced", "cached"]
    assert run(node.connect(stored.child), "tail -1 disk") == "child"


def test_a_cluster_works_while_only_some_nodes_are_upgraded(start_release, tmp_path, request):
    settings = {"store": str(tmp_path / "store"), "cluster": "127.0.0.1:0", "spread_forks": True}
    old, new = start_release(**settings), Node(tmp_path / "new", **settings).start()
    request.addfinalizer(lambda: new.stop(signal.SIGKILL))
    eventually(lambda: all(len(x.api.get("/nodes").json()) == 2 for x in (old, new)), "gossip")
    refusal = new.api.post("/teams", json={"name": "red"})
    assert (refusal.status_code, old.describe()["nodeID"] in refusal.text) == (409, True)
    for source_node, other in (old, new), (new, old):
        source = source_node.create()
        run(source, "echo kept > /dev/shm/note")
        family = [source, *source.fork(count=3)]
        assert len({other.info(each)["nodeID"] for each in family}) == 2
        body = {"metadata": [{"n": "0"}, {"n": "1"}], "timeout": 3600}
        if source_node is new:  # The release would drop the labels, so it gets no such child.
            for forked in new.api.post(f"/sandboxes/{source.sandbox_id}/fork", json=body).json():
                assert forked["sandbox"]["nodeID"] == new.describe()["nodeID"]
                new.api.delete(f"/sandboxes/{forked['sandbox']['sandboxID']}")
        drain = f"/nodes/{source_node.describe()['nodeID']}/drain"
        assert other.api.post(drain).json()["stayed"] == {}
        for each in family:
            assert other.info(each)["nodeID"] == other.describe()["nodeID"]
            assert run(each, "cat /dev/shm/note") == "kept"
            each.kill()
        other.api.delete(drain).raise_for_status()
        time.sleep(3)  # For gossip to tell of the undrained node.
    assert "Traceback" not in new.log, new.log


def test_the_recording_of_the_release_is_true(release, start_release):
    recorded = set((RECORDINGS / f"{release.name}.txt").read_text().splitlines())
    assert broken_promises(recorded, offered(start_release)) == []
