"""Teams on one node: their keys, names, public templates, quotas and audit log."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, Secret, SecretException, Template
from prometheus_client.parser import text_string_to_metric_families

from tests.api.helpers import pages, routing, start_server
from tests.cli.helpers import aenv, as_json, error_of
from tests.support.harness import BASE_CPUS, WAIT_TIMEOUT, eventually, run

pytestmark = pytest.mark.vm


@pytest.fixture
def act_as(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def act_as(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return act_as


def statuses(node, key):
    """Ask on several connections, so that every process of the node answers."""
    paths = "/teams", *(f"/sandboxes/{each * 20}" for each in "abcdef")
    return {httpx.get(node.url + path, headers={"X-API-Key": key}).status_code for path in paths}


def test_the_commands_share_a_cluster(node, act_as):
    act_as(node.variables)
    assert aenv("team", "create", "lab", "--max-sandboxes", 1, "--max-memory", "2GiB") == "lab"
    assert "exists already" in error_of("team", "create", "lab")
    assert "team 'none' was not found" in error_of("key", "create", "--team", "none")
    key, other = (aenv("key", "create", "--team", "lab", "--name", x) for x in ("one", "two"))
    listed = as_json("key", "list", "--team", "lab")
    assert [each["name"] for each in listed] == ["one", "two"]

    act_as({"E2B_API_KEY": key})
    assert as_json("auth")["team"] == "lab"
    sandbox = aenv("start", "-d", "--allow", "a.test")
    assert "quota of 1 running sandboxes" in error_of("start", "-d")
    (own,) = as_json("team", "list")
    running = {"sandboxes": 1, "cpus": BASE_CPUS, "memoryMB": 512, "builds": 0}
    assert own["usage"] == running | {"storageMB": 0}
    assert (own["maxSandboxes"], own["maxMemoryMB"], own["maxCPUs"]) == (1, 2048, None)
    assert [each["sandboxID"] for each in as_json("top")["sandboxes"]] == [sandbox]
    assert "administrator's key" in error_of("team", "update", "lab", "--max-sandboxes", 9)

    act_as(node.variables)
    act_as({"E2B_API_KEY": aenv("key", "create", "--team", "lab", "--read-only")})
    assert "this key is read-only" in error_of("cp", f"{sandbox}:/etc/hostname", "unused")

    act_as(node.variables)
    updated = as_json("team", "update", "lab", "--max-sandboxes", "none", "--json")
    assert (updated["maxSandboxes"], updated["maxMemoryMB"]) == (None, 2048)
    assert aenv("key", "revoke", key) == listed[0]["keyID"]
    assert (statuses(node, key), statuses(node, other)) == ({401}, {200, 404})
    assert [x["status"] for x in as_json("audit", "--team", "lab", "-n", 2)] == [403, 429]
    assert "still has sandboxes" in error_of("team", "delete", "lab")
    assert "cannot be deleted" in error_of("team", "delete", "default")
    assert aenv("team", "delete", "lab", "--force") == "lab"
    assert statuses(node, other) == {401}
    assert sandbox not in node.occupants().values()
    kept = b"".join(x.read_bytes() for x in (node.store / "secrets").iterdir()) + node.log.encode()
    assert not [each for each in (key, other) if each.encode() in kept]


def test_a_key_expires(node, new_key):
    key = new_key("default", expiresInSeconds=1)
    eventually(lambda: statuses(node, key.key) == {401})
    assert "has expired" in key.api.get("/teams").json()["message"]


def test_a_deleted_team_leaves_nothing_to_the_next_of_its_name(admin, new_team, new_key):
    first = new_team()
    first.create().create_snapshot("kept")
    first.create().pause()
    first.call("POST", "/secrets", name="kept", value="a")
    building = first.build(
        "slow", fromTemplate="base", steps=[{"type": "RUN", "args": ["sleep 900"]}]
    )
    refusal = admin.api.delete(f"/teams/{first.team}").json()["message"]
    assert "sandboxes, builds, templates or snapshots, secrets" in refusal
    admin.call("DELETE", f"/teams/{first.team}?force=true")
    admin.call("POST", "/teams", name=first.team)
    second = new_key(first.team)
    assert [
        second.call("GET", x) for x in ("/v2/sandboxes", "/snapshots", "/secrets", "/audit")
    ] == [[]] * 4
    assert second.api.get(building).status_code == 404


def test_names_and_idempotency_keys_are_each_teams_own(new_team):
    teams = new_team(), new_team()
    for member in teams:
        with member.create() as source:
            source.files.write("/tmp/owner", member.team)
            member.call(
                "POST",
                f"/sandboxes/{source.sandbox_id}/snapshots",
                name="same",
                durability="sealed",
            )
    ids = set()
    for member in teams * 2:
        once = {"Idempotency-Key": "same"}
        reply = member.api.post("/v2/sandboxes", json={"templateID": "same"}, headers=once)
        ids.add(sandbox_id := reply.json()["sandboxID"])
        assert Sandbox.connect(sandbox_id, **member.sdk).files.read("/tmp/owner") == member.team
    assert len(ids) == 2


@pytest.mark.slow
def test_teams_share_no_step_of_a_build(new_team, act_as):
    def build(member):
        lines = []
        template = Template().from_template("base").run_cmd("echo $RANDOM >/tmp/made")
        Template.build(template, "same", on_build_logs=lines.append, **member.options)
        return any("CACHED" in each.message for each in lines)

    one, other = new_team(), new_team()
    assert [build(one), build(other), build(one)] == [False, False, True]


def test_a_public_template_starts_for_all_and_shows_nothing_else(admin, new_team, act_as):
    owner, other = new_team(), new_team()
    with owner.create() as source:
        source.files.write("/tmp/owner", owner.team)
        owner.call("PATCH", f"/sandboxes/{source.sandbox_id}/custom-extension-params", ours=1)
        source.create_snapshot("tool")
    name = f"{owner.team}/tool"
    assert other.start(name).status_code == 404
    act_as(owner.variables)
    assert aenv("template", "publish", "tool") == name

    listed = {each["names"][0]: each for each in other.call("GET", "/v2/templates")}
    assert {key: each["public"] for key, each in listed.items()} == {"base": True, name: True}
    assert other.start("tool").status_code == 404  # Only the administrator's go by a bare name.
    copy = other.create(listed[name]["templateID"])
    origin = other.call("GET", path := f"/sandboxes/{copy.sandbox_id}")["parentSnapshotID"]
    other.call("POST", f"{path}/rollback", snapshotID=origin)
    assert other.call("GET", f"{path}/custom-extension-params") == {}
    assert copy.files.read("/tmp/owner") == owner.team
    shown = [path, "/lineage", "/snapshots", f"/snapshots/{owner.team}%2Ftool"]
    assert source.sandbox_id not in json.dumps([other.call("GET", each) for each in shown])
    assert origin in [each["immutableID"] for each in other.call("GET", "/lineage")["snapshots"]]
    for member in other, admin:
        assert member.api.delete(f"/templates/{owner.team}%2Ftool").status_code == 403
    assert other.api.patch("/v2/templates/base", json={"public": False}).status_code == 403

    # A team's own name comes first, from the moment that it has one.
    assert other.create().files.exists("/tmp/owner") is False
    copy.create_snapshot("base")
    assert [other.create().files.exists("/tmp/owner") for _ in range(2)] == [True] * 2
    other.call("DELETE", "/templates/base")
    assert other.create().files.exists("/tmp/owner") is False

    other.create(name).kill()
    aenv("template", "publish", "--undo", "tool")
    assert {other.start(name).status_code for _ in range(2)} == {404}
    other.call("POST", f"{path}/rollback")
    admin.call("DELETE", f"/teams/{other.team}?force=true")


def test_every_way_to_start_counts_against_the_quota(node, admin, new_team):
    team = new_team(maxSandboxes=3)
    wakes = {"on_timeout": "pause", "auto_resume": True}
    paused = team.create(lifecycle=wakes, network={"allow_public_traffic": True})
    paused.pause()
    with ThreadPoolExecutor(12) as threads:  # Both workers get some.
        replies = list(threads.map(lambda _: team.start(), range(12)))
    assert sorted(each.status_code for each in replies) == [201] * 3 + [429] * 9
    first, second, _ = (f"/sandboxes/{x.json()['sandboxID']}" for x in replies if x.is_success)

    path, token = f"/sandboxes/{paused.sandbox_id}", paused.connection_config.sandbox_headers
    refusals = [team.api.post(f"{path}/{way}") for way in ("connect", "resume", "rollback")]
    refusals += [team.start(), httpx.get(f"{node.url}/envs", headers=token)]
    errors = [each.json() for each in refusals] + [team.call("POST", f"{first}/fork")[0]["error"]]
    for error in errors:
        assert error["code"] == 429
        assert f"{team.team} would pass its quota of 3 running sandboxes" in error["message"]
    assert all("Retry-After" in each.headers for each in refusals)
    anyone = httpx.get(node.url, headers={"Host": paused.get_host(8000)})
    assert (anyone.status_code, team.team in anyone.text) == (429, False)
    team.call("POST", f"{first}/rollback")  # It takes nothing more.

    team.call("DELETE", second)
    assert sorted(map(list, team.call("POST", f"{first}/fork", count=3))) == [["error"]] * 2 + [
        ["sandbox"]
    ]
    team.call("POST", f"{first}/pause")
    assert run(paused, "echo woken") == "woken"

    families = text_string_to_metric_families(team.api.get("/metrics").text)
    samples = {
        (x.name, x.labels.get("resource")): x.value for each in families for x in each.samples
    }
    assert samples["aenv_team_usage", "sandboxes"] == samples["aenv_team_quota", "sandboxes"] == 3
    assert (
        f'resource="cpus",team="{team.team}"}} {3.0 * BASE_CPUS}' in admin.api.get("/metrics").text
    )
    admin.call("DELETE", f"/teams/{team.team}?force=true")


def test_cpus_memory_and_builds_have_quotas(admin, new_team):
    team = new_team(maxCPUs=2 * BASE_CPUS - 1, maxBuilds=1)
    sandbox = team.create()
    assert f"quota of {2 * BASE_CPUS - 1} CPUs" in team.start().json()["message"]
    admin.call("PATCH", f"/teams/{team.team}", maxCPUs=None, maxMemoryMB=1000)
    assert "1000 MiB of memory (maxMemoryMB): it has 512" in team.start().json()["message"]
    sandbox.pause()
    larger = team.api.post(
        f"/sandboxes/{sandbox.sandbox_id}/connect", json={"memory": False, "memoryMB": 1024}
    )
    assert (larger.status_code, team.start(memoryMB=1024).status_code) == (429, 429)

    slow = team.build("slow", fromTemplate="base", steps=[{"type": "RUN", "args": ["sleep 900"]}])
    asked = team.call("POST", "/v3/templates", name="next")
    path = f"/v2/templates/{asked['templateID']}/builds/{asked['buildID']}"
    start = lambda: team.api.post(path, json={"fromTemplate": "base", "diskOnly": True})  # noqa: E731
    assert "quota of 1 builds" in start().json()["message"]
    team.call("DELETE", slow.removesuffix("/status"))
    eventually(lambda: start().status_code == 202)


def test_the_audit_log_says_who_did_what_and_holds_no_secret(node, admin, new_team, new_key):
    team, value = new_team(), "hunter2"
    team.call("POST", "/secrets", name="token", value=value)
    proxy = {"address": "a.test:1", "username": "me", "password": value}
    rules = {"a.test": [{"transform": {"headers": {"a": value}}}]}
    sandbox = team.create(envs={"A": value}, network={"egress_proxy": proxy, "rules": rules})
    team.call("PATCH", f"/sandboxes/{sandbox.sandbox_id}/custom-extension-params", secret=value)
    assert team.api.post("/images/inspect", json={"image": f"me:{value}@a.test/x"}).is_error
    (child,) = sandbox.fork()
    assert team.api.delete(f"/sandboxes/{team.key}").status_code == 404
    child.kill()
    sandbox.kill()
    team.call("GET", "/v2/sandboxes")

    entries, base = (
        team.call("GET", "/audit"),
        team.call("GET", "/templates/aliases/base")["templateID"],
    )
    one, (source, copy) = (
        "/sandboxes/{sandbox_id}",
        (f"sandbox:{x.sandbox_id}" for x in (sandbox, child)),
    )
    assert [(x["action"], set(x["objects"]), x["status"]) for x in entries[:7]] == [
        (f"DELETE {one}", {source}, 204),
        (f"DELETE {one}", {copy}, 204),
        (f"DELETE {one}", {"sandbox:<a key>"}, 404),
        (f"POST {one}/fork", {source, copy, f"template:{base}"}, 201),
        ("POST /images/inspect", {"image:a.test/x"}, 400),
        (f"PATCH {one}/custom-extension-params", {source}, 200),
        ("POST /v2/sandboxes", {source, "template:base", f"template:{base}"}, 201),
    ]
    (key,) = admin.call("GET", f"/api-keys?team={team.team}")
    assert {(each["team"], each["keyID"]) for each in entries} == {(team.team, key["keyID"])}
    (made,) = (x for x in admin.call("GET", "/audit") if f"key:{key['keyID']}" in x["objects"])
    assert (made["action"], made["keyID"]) == ("POST /api-keys", "admin")
    assert key["keyID"] not in new_key("default").api.get("/audit").text

    first = team.api.get("/audit?limit=4")
    rest = team.call("GET", f"/audit?nextToken={first.headers['X-Next-Token']}")
    assert first.json() + rest == entries
    stored = b"".join(x.read_bytes() for x in (node.store / "audit").rglob("*") if x.is_file())
    assert not [each for each in (value, team.key, node.key) if each.encode() in stored]


def test_no_teams_key_reaches_a_guests_server(node, new_team):
    team = new_team()
    with team.create() as sandbox:
        start_server(sandbox)
        sent = {"Authorization": f"Bearer {team.key}", "X-Other": "e2b_" + "0" * 40}
        got = httpx.get(node.url, headers=routing(sandbox) | sent, timeout=WAIT_TIMEOUT).json()
    assert sent.keys() & set(got["names"]) == {"X-Other"}


def test_the_sdks_secrets(new_team):
    team = new_team()
    options = team.options
    made = Secret.create("API-Key", "one", {"for": "tests"}, **options)
    assert (made.name, made.version, made.placeholder) == ("api-key", 1, "${e2b.secrets.api-key}")
    assert (
        Secret.get_info("API-KEY", **options) == Secret.get_info(made.secret_id, **options) == made
    )
    assert Secret.get_info("api-key", include_placeholder=False, **options).placeholder is None
    updated = Secret.update(made.secret_id, "two", **options)
    assert (updated.version, updated.metadata, updated.placeholder) == (2, made.metadata, None)
    for cause, arguments in {
        "409.*exists already": ("api-key", "a"),
        "400.*name": ("sec_a", "a"),
        "400.*line break": ("b", "hunter2\n"),
        "400.*is empty": ("b", " "),
        "400.*metadata": ("b", "a", {str(n): "" for n in range(33)}),
    }.items():
        with pytest.raises(SecretException, match=cause) as refusal:
            Secret.create(*arguments, **options)
        assert "hunter2" not in str(refusal.value)

    def create_once(value):
        body = {"name": "once", "value": value, "randomizedPlaceholder": True}
        return team.api.post("/secrets", json=body, headers={"Idempotency-Key": "a"})

    assert create_once("a").json() == create_once("a").json()
    assert create_once("b").status_code == 409
    assert [[x.name for x in page] for page in pages(Secret.list(1, **options))] == [
        ["once"],
        ["api-key"],
    ]
    assert [Secret.destroy("api-key", **options) for _ in range(2)] == [True, False]
    assert not Secret.exists(made.secret_id, **options)
