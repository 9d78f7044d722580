"""One node of the release beside two of this checkout. Each class leaves what the next needs."""

import os
import re
import signal
import subprocess
import time
from functools import partial
from itertools import count, product
from types import SimpleNamespace

import httpx
import pytest
import trio
from e2b import Sandbox, Template

from aenv.cluster.placement import responsible_node
from aenv.storage.manifests import Manifests
from aenv.storage.stores.directory import DirectoryStore
from aenv.template.template_cache import TRUSTED_FOR
from tests.api.helpers import routing, start_server
from tests.support.harness import AENV, WAIT_TIMEOUT, Node, copy_store, eventually, run
from tests.support.note_volume import NoteVolume

OLD, NEW = "oldold", "newnew"
# By the hash, the old node is the successor of the third.
THIRD = next(x for n in count() if responsible_node(x := f"new{n:03}", [OLD, NEW]) == OLD)
IDS = OLD, NEW, THIRD
ONLY_ONE_DOMAIN = {"allow_out": ["a.test"], "deny_out": ["0.0.0.0/0"]}


@pytest.fixture(scope="module")
def cluster(old_aenv, old_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    copy_store(old_store, folder / "store")
    settings = {"store": str(folder / "store"), "cluster": "127.0.0.1:0", "spread_forks": True}
    nodes = [Node(folder / name, pool_size=0, **settings) for name in IDS]
    nodes[0].aenv = old_aenv
    try:
        for node in nodes:
            node.home.mkdir()
            (node.home / "node-id").write_text(node.home.name)
            node.start()
        yield nodes
    finally:
        for node in filter(lambda node: node.process, nodes):
            node.stop(signal.SIGKILL)
    for node in nodes[1:]:
        assert "Traceback" not in node.log, node.log


@pytest.fixture
def nodes(cluster):
    """All three, running and not drained. The default team's sandboxes are killed afterwards."""
    yield whole(cluster)
    new = cluster[1]
    for sandbox_id in new.sandbox_ids():
        new.api.delete(f"/sandboxes/{sandbox_id}")


def whole(nodes):
    for node in nodes:
        if node.process.poll() is not None:
            node.start()
    eventually(lambda: all(len(x.api.get("/nodes").json()) == 3 for x in nodes), "gossip")
    for node_id in IDS:
        nodes[1].api.delete(f"/nodes/{node_id}/drain").raise_for_status()
    return nodes


def drain(node):
    return node.api.post(f"/nodes/{node.home.name}/drain").raise_for_status().json()


def create_on(node, template=None, key=None, **options):
    """Other nodes may be less loaded, so try until one stays."""
    sdk = node.sdk | {"api_key": key or node.key}
    for _ in range(20):
        sandbox = Sandbox.create(template, timeout=3600, **sdk, **options)
        if sandbox.sandbox_id.endswith(node.home.name):
            return sandbox
    pytest.fail(f"no sandbox stayed on {node.home.name}")


def key_of_the_old_node():
    return next(x for n in count() if responsible_node(x := f"key-{n}", IDS) == OLD)


def stored_files(node):
    return {path for name in ("layers", "snapshots") for path in (node.store / name).iterdir()}


class TestWhatBothReleasesOffer:
    def test_base_stays_so_the_old_node_can_still_boot_it(self, nodes):
        old, new, _ = nodes
        sandbox = create_on(old)
        run(sandbox, "echo kept > note")
        path = f"/sandboxes/{sandbox.sandbox_id}"
        new.api.post(f"{path}/pause", json={"memory": False}).raise_for_status()
        assert run(new.connect(sandbox), "cat note") == "kept"
        assert new.info(sandbox)["nodeID"] == OLD

    def test_all_nodes_agree_on_an_idempotency_key(self, nodes):
        request = {"json": {"templateID": "base"}}
        for key in key_of_the_old_node(), "second", "third":
            request["headers"] = {"Idempotency-Key": key}
            replies = [node.api.post("/v2/sandboxes", **request) for node in nodes]
            (sandbox_id,) = {reply.raise_for_status().json()["sandboxID"] for reply in replies}
            nodes[1].api.delete(f"/sandboxes/{sandbox_id}")

    def test_a_moved_tag_is_seen_on_every_node(self, nodes):
        old, new, third = nodes

        def note_on(node):
            return run(create_on(node, "moving"), "cat note")

        def move_tag(node, note):
            run(sandbox := create_on(node), f"echo {note} > note")
            sandbox.create_snapshot("moving")
            sandbox.kill()

        move_tag(new, "first")
        assert note_on(third) == "first"
        move_tag(new, "second")
        assert (note_on(third), note_on(old)) == ("second", "second")
        move_tag(old, "third")
        time.sleep(TRUSTED_FOR)
        assert note_on(third) == "third"

    def test_the_old_node_keeps_labels_but_no_history_and_gives_no_diff(self, nodes):
        old, new, third = nodes
        sandbox = create_on(new)
        path = f"/sandboxes/{sandbox.sandbox_id}"
        run(sandbox, ": recorded")
        new.api.patch(path, json={"metadata": {"reward": "1"}}).raise_for_status()
        assert ": recorded" in new.api.get(f"{path}/history").text
        drain(third)
        assert drain(new)["moved"] == {sandbox.sandbox_id: OLD}
        assert [new.api.get(f"{path}/{x}").status_code for x in ("history", "diff")] == [404] * 2
        assert new.api.patch(path, json={"metadata": {}}).status_code == 405
        assert new.api.get("/v2/sandboxes?state=ended").headers["X-Unreachable-Nodes"] == OLD

        new.api.delete(f"/nodes/{NEW}/drain").raise_for_status()
        eventually(lambda: not drain(old)["stayed"], "gossip to tell of the room")
        history = new.api.get(f"{path}/history")
        assert (": recorded" in history.text, history.json()["truncated"]) == (False, True)
        assert new.info(sandbox)["metadata"] == {"reward": "1"}

    def test_the_old_node_cannot_reboot_what_a_new_one_booted_and_loses_nothing(self, nodes):
        _, new, third = nodes
        sandbox = create_on(new)
        path = f"/sandboxes/{sandbox.sandbox_id}"
        without_memory = partial(new.api.post, json={"memory": False})
        without_memory(f"{path}/pause").raise_for_status()
        run(new.connect(sandbox), "echo kept > /dev/shm/note")
        drain(third)
        assert drain(new)["moved"] == {sandbox.sandbox_id: OLD}
        assert without_memory(f"{path}/pause").is_error
        sandbox.pause()
        assert without_memory(f"{path}/connect").is_error
        assert run(new.connect(sandbox), "cat /dev/shm/note") == "kept"


class TestWhatOnlyNewNodesOffer:
    def test_no_team_is_made_and_the_old_node_refuses_the_rest(self, nodes):
        old, new, _ = nodes
        refusal = new.api.post("/teams", json={"name": "red"})
        assert (refusal.status_code, OLD in refusal.text) == (409, True)
        network = {"allowOut": ["a.test"], "denyOut": ["0.0.0.0/0"]}
        bodies = {"/v2/sandboxes": {"templateID": "base", "network": network}}
        bodies |= {"/volumes": {"name": "v"}, "/secrets": {"name": "s", "value": "v"}}
        assert {old.api.post(path, json=x).status_code for path, x in bodies.items()} == {501}

    def test_aenv_build_fails_on_the_old_node_and_leaves_no_template(self, nodes, tmp_path):
        (tmp_path / "Dockerfile").write_text("FROM e2bdev/base\nRUN true\n")
        command = [*AENV, "build", tmp_path, "--name", "planned"]
        variables = os.environ | nodes[0].variables
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert (result.returncode, "older" in result.stderr) == (1, True), result.stderr
        assert "planned" not in nodes[1].api.get("/templates").text

    def test_a_secret_is_made_whichever_node_its_idempotency_key_names(self, nodes):
        headers = {"Idempotency-Key": key_of_the_old_node()}
        reply = nodes[1].api.post("/secrets", json={"name": "a", "value": "b"}, headers=headers)
        assert "the secrets key is missing" in reply.text  # And not that there are no secrets.

    def test_a_volume_is_served_whichever_node_its_id_names(self, nodes):
        new = nodes[1]
        volumes = (NoteVolume(new) for _ in range(50))
        volume = next(x for x in volumes if responsible_node(x.id, IDS) == OLD)
        volume.upload(new, "kept").raise_for_status()
        assert volume.download(nodes[2]) == "kept"

    def test_a_sandbox_with_domains_never_comes_to_the_old_node(self, nodes):
        old, new, third = nodes
        drain(third)
        source = new.create(network=ONLY_ONE_DOMAIN)
        family = [source, *source.fork(count=2)]
        assert {new.info(each)["nodeID"] for each in family} == {NEW}
        assert run(old.connect(source), "echo through") == "through"
        for child in family[1:]:
            child.kill()
        assert drain(new)["stayed"] == {source.sandbox_id: "no other upgraded node has room"}

        source.pause()
        assert third.stop() == new.stop() == 0
        refusal = old.api.post(f"/sandboxes/{source.sandbox_id}/connect", json={"timeout": 9})
        assert "upgrade aenv" in refusal.text
        assert not old.vmms()
        new.start()
        assert new.info(new.connect(source))["network"]["allowOut"] == ["a.test"]

    def test_the_old_node_boots_no_disk_without_its_systemd(self, nodes):
        old, new, _ = nodes
        path = f"/sandboxes/{create_on(new).sandbox_id}/snapshots"
        snapshot_id = new.api.post(path, json={"memory": False}).json()["immutableID"]

        def with_systemd(manifest):
            return manifest.replace(guest=manifest.guest.replace(systemd=True))

        trio.run(Manifests(DirectoryStore(new.store)).update, snapshot_id, with_systemd)
        refusal = old.api.post("/v2/sandboxes", json={"templateID": snapshot_id})
        assert "has format version 2" in refusal.text


@pytest.fixture(scope="module")
def red(cluster):
    """A team that was made while the old node was away, with one of everything."""
    old, new, _ = whole(cluster)
    assert old.stop() == 0
    new.api.post("/teams", json={"name": "red"}).raise_for_status()
    key = new.api.post("/api-keys", json={"team": "red"}).json()["apiKey"]
    api = httpx.Client(base_url=new.url, headers={"X-API-Key": key}, timeout=WAIT_TIMEOUT)
    sdk = new.sdk | {"api_key": key}
    private = {"metadata": {"run": "7"}, "network": {"allow_public_traffic": False}}
    running = Sandbox.create(timeout=3600, **private, **sdk)
    run(running, "echo secret > /dev/shm/note")
    running.create_snapshot("theirs")
    (paused,) = running.fork(timeout=3600)
    paused.pause()
    build = Template.build(Template().from_base_image().run_cmd("echo secret"), "built", **sdk)
    snapshot_id = api.get("/snapshots/theirs").json()["immutableID"]
    old.start()
    ids = SimpleNamespace(snapshot=snapshot_id, template=build.template_id, build=build.build_id)
    return SimpleNamespace(key=key, api=api, sdk=sdk, running=running, paused=paused, ids=ids)


class TestAnOldNodeThatReturnsAfterATeamWasMade:
    def test_it_lists_nothing_of_the_team(self, red, nodes):
        sandbox_ids = [red.running.sandbox_id, red.paused.sandbox_id]
        paths = "/sandboxes", "/v2/sandboxes", "/snapshots", "/templates", "/v2/templates"
        paths += "/lineage", "/metrics", f"/sandboxes/metrics?sandbox_ids={','.join(sandbox_ids)}"
        for path in paths:
            shown = nodes[0].api.get(path).raise_for_status().text
            assert not [x for x in (*sandbox_ids, *vars(red.ids).values(), "theirs") if x in shown]

    def test_it_opens_nothing_of_the_team_by_name_or_id(self, red, nodes):
        old, ids = nodes[0], red.ids
        paths = [f"/templates/{ids.template}/builds/{ids.build}/status", "/templates/aliases/built"]
        for name in "theirs", "built", ids.snapshot, ids.template:
            assert old.api.post("/v2/sandboxes", json={"templateID": name}).is_error
            assert old.api.delete(f"/templates/{name}").is_error
            paths += [f"/snapshots/{name}", f"/v2/templates/{name}", f"/templates/{name}/builds"]
        for sandbox in red.running, red.paused:
            path = f"/sandboxes/{sandbox.sandbox_id}"
            assert old.api.post(f"{path}/connect", json={"timeout": 9}).is_error
            assert old.api.delete(path).is_error
            paths += [path, f"{path}/logs", f"{path}/metrics"]
        assert not [path for path in paths if not old.api.get(path).is_error]
        assert old.api.delete("/sandboxes?metadata=run%3D7").json() == {"sandboxIDs": []}
        assert len(red.api.get("/v2/sandboxes").json()) == 2

    def test_its_proxy_needs_the_sandboxes_own_tokens(self, red, nodes):
        get = partial(nodes[0].api.get, "/files?path=/dev/shm/note")
        statuses = [get(headers=routing(red.running, x)).status_code for x in (8000, 49983)]
        assert statuses == [403, 401]
        headers = routing(red.running, 49983) | red.running.connection_config.sandbox_headers
        assert get(headers=headers).text == "secret\n"

    def test_its_proxy_hides_only_the_administrators_key_from_a_guest(self, red, nodes):
        start_server(sandbox := create_on(old := nodes[0]))
        headers = routing(sandbox) | {"Authorization": f"Bearer {red.key}"}
        seen = old.api.get("/echo", headers=headers).raise_for_status().text
        assert (old.key in seen, red.key in seen) == (False, True)

    def test_it_refuses_the_teams_key_and_gets_none_of_its_requests(self, red, nodes):
        refusal = nodes[0].api.get("/v2/sandboxes", headers={"X-API-Key": red.key})
        assert refusal.status_code == 401
        headers = {"Idempotency-Key": key_of_the_old_node()}
        reply = red.api.post("/v2/sandboxes", json={"templateID": "base"}, headers=headers)
        created = reply.raise_for_status().json()["sandboxID"]
        assert not created.endswith(OLD)
        red.api.delete(f"/sandboxes/{created}").raise_for_status()

    def test_a_name_that_it_gives_is_only_the_default_teams(self, red, nodes):
        create_on(nodes[0]).create_snapshot("theirs")
        assert red.api.get("/snapshots/theirs").json()["immutableID"] == red.ids.snapshot
        assert Sandbox.delete_snapshot("theirs", **nodes[0].sdk)
        assert red.api.get("/snapshots/theirs").is_success

    def test_its_collection_deletes_nothing(self, red, nodes):
        before = stored_files(nodes[0])
        assert "upgrade aenv" in nodes[0].api.post("/gc").text
        assert before <= stored_files(nodes[0])

    @pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "death"])
    def test_a_new_node_recovers_what_the_old_successor_cannot(self, red, nodes, how):
        old, new, third = nodes
        drain(new)
        sandboxes = [create_on(third, "theirs", red.key) for _ in range(2)]
        running, paused = (each.sandbox_id for each in sandboxes)
        sandboxes[1].pause()
        new.api.delete(f"/nodes/{NEW}/drain").raise_for_status()
        third.stop(how)

        def listed():
            return {x["sandboxID"] for x in red.api.get("/v2/sandboxes").json()}

        eventually(lambda: paused in listed(), "the adoption")
        eventually(lambda: not list(new.store.glob(f"holdings/{THIRD}-*")), "the failover")
        if how == signal.SIGTERM:  # With no call that names it.
            eventually(lambda: running in new.occupants().values(), "the resume")
        else:
            assert red.api.get(f"/sandboxes/{running}").json()["endReason"] == "node_lost"
        for sandbox_id, path in product((running, paused), ("", "/logs")):
            reply = old.api.get(f"/sandboxes/{sandbox_id}{path}")
            assert reply.is_error and "endReason" not in reply.json()
        assert run(Sandbox.connect(paused, **red.sdk), "cat /dev/shm/note") == "secret"
        for sandbox_id in running, paused:
            red.api.delete(f"/sandboxes/{sandbox_id}")

    def test_it_keeps_the_teams_as_it_replaces_the_administrators_key(self, red, nodes):
        old, new, _ = nodes
        key = old.api.post("/api-key", json={"graceSeconds": 3600}).json()["apiKey"]
        teams = new.api.get("/teams", headers={"X-API-Key": key}).json()
        assert {each["name"] for each in teams} == {"default", "red"}
        assert red.api.get("/identity").json()["team"] == "red"

    def test_it_collects_nothing_after_the_team_is_deleted(self, red, nodes):
        old, new, _ = nodes
        assert old.stop() == 0
        eventually(lambda: new.api.delete("/teams/red?force=true").is_success, "the deletion")
        old.start()
        assert re.search(r"templates/\w+ has format version 2", old.api.post("/gc").text)


def test_base_is_made_again_by_a_restart_once_the_old_node_is_gone(nodes):
    old, new, third = nodes
    making = "making the template `base`"
    assert old.stop() == third.stop() == 0
    assert making not in old.log + new.log + third.log
    assert making in third.start().log


def test_the_release_does_not_start_with_a_setting_that_it_lacks(old_aenv, tmp_path):
    (tmp_path / "config.toml").write_text(f'home = "{tmp_path}/home"\nworkers = 2\n')
    command = [*old_aenv, "serve", "--config", tmp_path / "config.toml"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (result.returncode != 0, "unknown key 'workers'" in result.stderr) == (True, True)
