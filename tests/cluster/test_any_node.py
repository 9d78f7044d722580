"""A healthy cluster: any node answers everything, and sandboxes go where there is room."""

import hashlib
import json
import os
import random
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox, Template, TimeoutException
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from tests.api.helpers import pages, routing, start_server
from tests.cluster.hosts import CAPACITY, concurrently, mark, marks
from tests.support.harness import AENV, WAIT_TIMEOUT, eventually, run

pytestmark = pytest.mark.vm


def websocket(node, sandbox):
    url = node.url.replace("http", "ws") + "/websocket/note"
    patience = {"open_timeout": WAIT_TIMEOUT, "close_timeout": WAIT_TIMEOUT, "ping_interval": None}
    return connect(url, additional_headers=routing(sandbox), proxy=None, **patience)


def drain(node, *words):
    environment = os.environ | node.variables
    return subprocess.run([*AENV, "drain", *words], env=environment, capture_output=True, text=True)


def test_commands_files_and_signed_urls_pass_through_other_nodes(nodes):
    owner, second, third = nodes
    (sandbox,) = owner.populate()
    assert run(second.connect(sandbox), "echo $E2B_SANDBOX_ID") == sandbox.sandbox_id

    for size in 0, 20_000, 32 << 20:
        content = random.randbytes(size)
        second.connect(sandbox).files.write("file", content)
        assert run(sandbox, "md5sum < file").split()[0] == hashlib.md5(content).hexdigest()
        assert third.connect(sandbox).files.read("file", format="bytes") == content

    with httpx.Client(timeout=WAIT_TIMEOUT, trust_env=False) as web:
        upload = second.connect(sandbox).upload_url("signed", use_signature_expiration=3600)
        download = third.connect(sandbox).download_url("signed")
        assert upload.startswith(second.url)
        web.post(upload, files={"file": b"by signature"}).raise_for_status()
        assert web.get(download).text == "by signature"
        assert web.get(download.replace("signed", "file")).status_code == 401

        # Neither an unread body nor an abandoned reply spoils the stream of the next request.
        files = f"{second.url}/files?path=file"
        refused = web.post(files, headers=routing(sandbox, 49983), content=bytes(1 << 20))
        assert refused.status_code == 401
        with web.stream("GET", second.connect(sandbox).download_url("file")) as abandoned:
            next(abandoned.iter_bytes())
        assert run(second.connect(sandbox), "echo next") == "next"

    assert second.info(sandbox)["nodeID"] == owner.id
    assert third.request(sandbox, "kill").status_code == 204
    assert [node.info(sandbox)["endReason"] for node in nodes] == ["killed"] * 3
    for born_on in owner.id, "nobody":
        assert second.api.get(f"/sandboxes/{'a' * 14}{born_on}").status_code == 404


def test_labels_and_history_follow_a_sandbox_from_node_to_node(nodes):
    owner, second, third = nodes
    (source,) = owner.populate()
    run(source, ": set-up")
    body = {"metadata": [{"rollout": str(n)} for n in range(3)], "spread": True, "timeout": 3600}
    forked = second.api.post(f"/sandboxes/{source.sandbox_id}/fork", json=body).json()
    children = [third.connect(each["sandbox"]["sandboxID"]) for each in forked]
    source.kill()
    infos = [owner.info(child) for child in children]
    assert [each["metadata"] for each in infos] == body["metadata"]
    child, home = next(x for x in zip(children, infos, strict=True) if x[1]["nodeID"] != owner.id)
    path = f"/sandboxes/{child.sandbox_id}"
    run(child, "echo work > result")
    owner.api.patch(path, json={"metadata": {"reward": "1"}}).raise_for_status()
    for other in children:
        if other is not child:
            other.kill()

    assert owner.api.post(f"/nodes/{home['nodeID']}/drain").json()["stayed"] == {}
    assert owner.info(child)["nodeID"] != home["nodeID"]
    child.kill()
    for node in nodes:
        entries = node.api.get(f"{path}/history").json()["entries"]
        assert [each["command"] or each["event"] for each in entries] == [
            *("started", ": set-up", "captured", "forked", "echo work > result"),
            *("suspended", "resumed", "ended"),
        ]
        (listed,) = node.api.get("/v2/sandboxes?state=ended&metadata=reward%3D1").json()
        assert listed["metadata"] == home["metadata"] | {"reward": "1"}


def test_forwarded_streams_carry_everything_and_are_reset_by_a_kill(nodes):
    owner, second, third = nodes
    (sandbox,) = owner.populate()
    start_server(sandbox)
    with (
        websocket(second, sandbox) as peer,
        httpx.Client(headers=routing(sandbox), timeout=WAIT_TIMEOUT, trust_env=False) as web,
        web.stream("GET", f"{third.url}/events/events") as reply,
    ):
        assert peer.recv(WAIT_TIMEOUT) == f"{second.address}:8000"
        for message in "text 🙂", random.randbytes(500_000):
            peer.send(message)
            assert peer.recv(WAIT_TIMEOUT) == message
        events = reply.iter_lines()
        assert next(events) == "data: first"
        command = third.connect(sandbox).commands.run("sleep 1d", background=True, timeout=0)

        sandbox.kill()
        with pytest.raises(ConnectionClosedError):
            peer.recv(WAIT_TIMEOUT)
        with pytest.raises((httpx.ReadError, httpx.RemoteProtocolError)):
            list(events)
        with pytest.raises(TimeoutException, match="sandbox was killed"):
            command.wait()


def test_a_build_on_one_node_is_followed_on_a_second_and_started_on_a_third(nodes, tmp_path):
    first, second, third = nodes
    (tmp_path / "word").write_text("copied")
    template = Template(file_context_path=tmp_path).from_template("base")
    template = template.copy("word", "/opt/word").run_cmd("echo heard by all")
    build = Template.build_in_background(template, "anywhere", **first.sdk)

    def outcome():
        status = Template.get_build_status(build, **second.sdk)
        return status if status.status.value in ("ready", "error") else None

    status = eventually(outcome, "the build")
    assert status.status.value == "ready", status.reason
    assert "heard by all" in [entry.message.strip() for entry in status.log_entries]
    (sandbox,) = third.populate(template="anywhere")
    assert sandbox.files.read("/opt/word") == "copied"


def test_forks_stay_local_until_they_are_spread_or_the_node_is_full(cluster, nodes):
    home, second, third = nodes
    (source,) = home.populate()
    children = source.fork(count=CAPACITY - 1)
    assert cluster.owners(children) == [home.id] * (CAPACITY - 1)
    (overflow,) = source.fork()
    assert cluster.owners([overflow]) != [home.id]
    for child in *children, overflow:
        child.kill()

    expected = mark(source)  # Only now, or the overflow's node would have prefetched it.
    before = [node.describe()["peerBytes"] for node in (second, third)]
    path = f"/sandboxes/{source.sandbox_id}/fork"
    forked = second.api.post(path, json={"count": 5, "spread": True, "timeout": 3600}).json()
    ids = [each["sandbox"]["sandboxID"] for each in forked]
    children = [Sandbox.connect(each, **third.sdk) for each in ids]
    shares = Counter(cluster.owners([source, *children]))
    assert shares.keys() == {node.id for node in nodes}
    assert concurrently(*(partial(marks, child) for child in children)) == [expected] * 5
    for node, earlier in zip((second, third), before, strict=True):
        assert node.describe()["peerBytes"] >= earlier + (2 << 20)


def test_creates_through_one_node_fill_all_and_are_listed_as_one(cluster, nodes):
    first, second, third = nodes
    request = {"templateID": "base", "timeout": 3600}
    create = partial(first.api.post, "/v2/sandboxes", json=request)
    # Gossip may still tell of the sandboxes of the last test.
    for _ in range(3 * CAPACITY):
        eventually(lambda: create().status_code == 201, "room")
    listed = second.api.get("/v2/sandboxes").json()
    assert [node.describe()["sandboxCount"] for node in nodes] == [CAPACITY] * 3

    for node in nodes:
        refusal = node.api.post("/v2/sandboxes", json=request)
        assert (refusal.status_code, "Retry-After" in refusal.headers) == (429, True)
    (failure,) = third.api.post(f"/sandboxes/{listed[0]['sandboxID']}/fork", json={}).json()
    assert failure["error"]["code"] == 429

    paged = pages(Sandbox.list(limit=4, **third.sdk))
    assert [len(page) for page in paged] == [4, 4, 1]
    in_order = [each for page in paged for each in page]
    assert [each.sandbox_id for each in in_order] == [each["sandboxID"] for each in listed]
    assert in_order == sorted(in_order, key=lambda each: each.started_at, reverse=True)


def test_one_idempotency_key_starts_one_sandbox_whichever_nodes_get_it(cluster, nodes):
    request = {"json": {"templateID": "base"}, "headers": {"Idempotency-Key": "once"}}
    replies = concurrently(*(partial(node.api.post, "/v2/sandboxes", **request) for node in nodes))
    assert len({reply.json()["sandboxID"] for reply in replies}) == len(cluster.vmms()) == 1


def test_two_resumes_give_one_vm_and_a_delete_beside_one_is_final(cluster, nodes):
    first, second, owner = nodes
    sandboxes = owner.populate(3)
    for sandbox in sandboxes:
        sandbox.pause()
    replies = concurrently(*(partial(node.request, sandboxes[0], "connect") for node in nodes))
    assert sorted(reply.status_code for reply in replies) == [200, 200, 201]
    assert len(cluster.vmms()) == 1

    for sandbox in sandboxes:
        resumed, killed = concurrently(
            partial(first.request, sandbox, "connect"), partial(second.request, sandbox, "kill")
        )
        assert resumed.status_code in (200, 201, 404)
        assert killed.status_code == 204
        assert [node.request(sandbox, "connect").status_code for node in nodes] == [404] * 3
    assert not cluster.vmms()


def test_a_drain_moves_processes_and_fails_no_request(cluster, nodes):
    drained, second, third = nodes
    sandboxes = drained.populate(2)
    sleeper = second.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    expected = [mark(each) for each in sandboxes]
    done = threading.Event()

    def keep_asking(sandbox):
        answers = []
        while not done.is_set():
            answers.append(len(sandbox.files.read("/dev/shm/mark", format="bytes")))
        return answers

    clients = [node.connect(sandboxes[0]) for node in nodes]
    with ThreadPoolExecutor() as pool:
        traffic = [pool.submit(keep_asking, client) for client in clients]
        result = drain(drained)
        done.set()
    assert result.returncode == 0, result.stdout + result.stderr
    assert [set(each.result()) for each in traffic] == [{1 << 20}] * 3
    assert drained.id not in cluster.owners(sandboxes)
    assert not drained.vmms()
    assert [marks(each) for each in sandboxes] == expected  # With their old tokens.
    assert cluster.owners([drained.create()]) != [drained.id]

    # What sleeps on a drained node wakes on another.
    (sleeps_on,) = cluster.owners([sleeper])
    sleeper.pause()
    assert drain(third, drained.id, "--undo").returncode == 0
    eventually(lambda: drain(third, sleeps_on).returncode == 0, "the other nodes to have room")
    assert run(sleeper, "echo awake") == "awake"
    assert cluster.owners([sleeper]) != [sleeps_on]


def test_a_sandbox_that_no_node_can_take_goes_on_where_it_is(cluster, nodes):
    last, *others = nodes
    (sandbox,) = last.populate()
    expected = mark(sandbox)
    for node in others:
        last.api.post(f"/nodes/{node.id}/drain").raise_for_status()
    result = drain(last)
    assert result.returncode == 1 and sandbox.sandbox_id in json.loads(result.stdout)["stayed"]
    assert (cluster.owners([sandbox]), marks(sandbox)) == ([last.id], expected)


def test_only_a_clustered_node_loads_iroh(nodes, node):
    def has_iroh(each):
        return [
            "iroh" in Path(f"/proc/{x}/maps").read_text() for x in (each.pid, each.block_server())
        ]

    assert has_iroh(nodes[0]) == [True, False]
    assert has_iroh(node) == [False, False]


def test_a_team_its_quota_its_key_and_its_secrets_are_the_same_on_every_node(nodes):
    first, second, third = nodes
    first.api.post("/teams", json={"name": "red", "maxSandboxes": 2}).raise_for_status()
    key = second.api.post("/api-keys", json={"team": "red"}).json()

    def ask(node, method, path, **body):
        return node.api.request(
            method, path, headers={"X-API-Key": key["apiKey"]}, json=body or None
        )

    creates = (partial(ask, x, "POST", "/v2/sandboxes", templateID="base") for x in nodes * 2)
    replies = concurrently(*creates)
    assert sorted(each.status_code for each in replies) == [201] * 2 + [429] * 4
    one, other = (f"/sandboxes/{x.json()['sandboxID']}" for x in replies if x.is_success)
    for node in nodes:
        assert len(ask(node, "GET", "/v2/sandboxes").json()) == 2
        assert (ask(node, "GET", one).status_code, node.api.get(one).status_code) == (200, 404)
        assert node.sandbox_ids() == set()
    ask(third, "DELETE", other).raise_for_status()
    children = ask(first, "POST", f"{one}/fork", count=3, spread=True).json()
    assert sorted(each.get("error", {}).get("code", 201) for each in children) == [201, 429, 429]

    refusal = ask(first, "POST", "/secrets", name="a", value="b").json()["message"]
    assert "the secrets key is missing" in refusal
    Path(first.settings["secrets_key_file"]).write_text("k" * 32)
    ask(first, "POST", "/secrets", name="a", value="b").raise_for_status()
    rules = {"a.test": [{"transform": {"headers": {"a": "${e2b.secrets.a}"}}}]}
    ask(second, "PUT", f"{one}/network", rules=rules).raise_for_status()
    assert len(ask(third, "GET", "/audit").json()) == 11

    third.api.delete(f"/api-keys/{key['keyID']}").raise_for_status()
    eventually(lambda: {ask(node, "GET", "/teams").status_code for node in nodes} == {401})
    first.api.delete("/teams/red?force=true").raise_for_status()
    assert [each["sandboxCount"] for each in first.api.get("/nodes").json()] == [0] * 3
