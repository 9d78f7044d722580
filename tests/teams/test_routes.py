"""Every route, against its rule of access and against another team's things.

A new route fails here until `ROUTES` says who may call it, and how it could name such a thing.
"""

import hashlib
import itertools
import json
import re
import uuid
from typing import NamedTuple
from urllib.parse import quote

import pytest

from aenv.api.control.app import OPERATIONS, ControlPlane
from aenv.ids import new_sandbox_id
from aenv.image_names import UPLOADED
from tests.support.harness import eventually


class Route(NamedTuple):
    access: str
    # Each is a query and a body, in which `<name>` stands for a thing. `{name}` does in the path.
    requests: tuple = (("", None),)


def route(access, *bodies, query=""):
    return Route(access, tuple((query, body) for body in bodies or [None]))


OPEN, READ, WRITE, ADMIN = map(route, ("open", "read", "write", "admin"))
ONE = "/sandboxes/{sandbox_id}"
WITH_SECRET = {"rules": {"a.test": [{"transform": {"headers": {"a": "<placeholder>"}}}]}}
CREATE = route(
    "write",
    {"templateID": "<reference>"},
    {"templateID": "base", "network": WITH_SECRET},
    {"templateID": "base", "volumeMounts": [{"name": "<volume>", "path": "/data"}]},
)
VOLUME, CONTENT = "/volumes/{volume}", "/volumecontent/{volume}"
TAGS = ["default"]
ROUTES = {
    "GET /health": OPEN,
    "GET /openapi.json": OPEN,
    "POST /sandboxes": CREATE,
    "POST /v2/sandboxes": CREATE,
    "POST /sandboxes-cold": route("write", {"image": "<image>"}),
    "GET /sandboxes": READ,
    "GET /v2/sandboxes": route("read", query="template=<reference>"),
    "DELETE /sandboxes": route("write", query="metadata=of%3Dred"),
    "GET /sandboxes/metrics": route("read", query="sandbox_ids=<sandbox_id>"),
    f"GET {ONE}": READ,
    f"DELETE {ONE}": WRITE,
    **{f"GET {ONE}/{x}": READ for x in ("metrics", "memory", "logs", "custom-extension-params")},
    f"GET {ONE}/history": READ,
    f"GET {ONE}/diff": READ,
    f"PATCH {ONE}": route("write", {"metadata": {"of": None}}),
    f"GET /v2{ONE}/logs": READ,
    f"POST /v2{ONE}/connect": WRITE,
    **{f"POST {ONE}/{x}": WRITE for x in ("connect", "resume", "pause", "fork", "refreshes")},
    f"POST {ONE}/snapshots": WRITE,
    f"POST {ONE}/rollback": WRITE,
    f"POST {ONE}/timeout": route("write", {"timeout": 0}),
    f"PUT {ONE}/network": WRITE,
    f"PUT {ONE}/paused-retention": route("write", {"pausedRetentionSeconds": 1}),
    f"PATCH {ONE}/custom-extension-params": WRITE,
    "GET /snapshots": route("read", query="metadata=of%3Dred"),
    "DELETE /snapshots": route("write", query="metadata=of%3Dred"),
    "GET /snapshots/{reference}": READ,
    "GET /snapshots/{reference}/diff": Route("read", (("", None), ("since=base", None))),
    "GET /snapshots/{reference}/image-config": WRITE,
    "GET /exports/{reference}": WRITE,
    "GET /lineage": READ,
    "GET /templates": route("read", query="teamID=<team_id>"),
    "GET /v2/templates": route("read", query="teamID=<team_id>"),
    "GET /templates/aliases/{name}": READ,
    "GET /v2/templates/{reference}": READ,
    "PATCH /v2/templates/{reference}": route("write", {"public": True}),
    "DELETE /templates/{reference}": WRITE,
    "GET /templates/{reference}/builds": READ,
    "GET /templates/{reference}/tags": READ,
    "POST /templates/tags": route("write", {"target": "<reference>", "tags": TAGS}),
    "DELETE /templates/tags": route("write", {"name": "<reference>", "tags": TAGS}),
    "POST /v3/templates": WRITE,  # Without a name. Another test has two teams use one.
    "GET /templates/{template_id}/files/{digest}": WRITE,
    "PUT /uploads/{digest}": route("link"),
    "POST /v2/templates/{template_id}/builds/{build_id}": route("write", {"fromTemplate": "base"}),
    "DELETE /templates/{template_id}/builds/{build_id}": WRITE,
    "GET /templates/{template_id}/builds/{build_id}/status": READ,
    "PUT /images/blobs/{digest}": WRITE,
    "POST /images": route("write", {"image": "<image>"}),
    "POST /images/inspect": route("write", {"image": "<image>"}),
    "POST /images/converted-layers": route("write", {"diffIDs": ["<layer>"]}),
    "POST /secrets": WRITE,
    "GET /secrets": READ,
    "GET /secrets/{secret}": READ,
    "POST /secrets/{secret}": route("write", {"value": "new"}),
    "DELETE /secrets/{secret}": WRITE,
    "POST /volumes": route(
        "write", {"name": "copy", "source": "<volume>"}, {"name": "copy", "image": "<image>"}
    ),
    "GET /volumes": READ,
    f"GET {VOLUME}": READ,
    f"PATCH {VOLUME}": route("write", {"sizeMB": 1 << 20}),
    f"DELETE {VOLUME}": WRITE,
    f"GET {VOLUME}/versions": READ,
    f"POST {VOLUME}/versions": route("write", {"name": "taken"}),
    f"PATCH {VOLUME}/versions/{{version}}": route("write", {"name": "taken"}),
    f"DELETE {VOLUME}/versions/{{version}}": WRITE,
    **{f"GET {CONTENT}/{x}": route("read", query="path=/") for x in ("path", "dir")},
    **{
        f"{method} {CONTENT}/{kind}": route("write", query="path=/file")
        for kind, methods in [
            ("file", "GET PUT"),
            ("archive", "GET PUT"),
            ("dir", "POST"),
            ("path", "PATCH DELETE"),
        ]
        for method in methods.split()
    },
    "GET /audit": Route("read", (("", None), ("team=<team_id>", None))),
    "GET /metrics": READ,
    "GET /identity": READ,
    "GET /builds": READ,
    "GET /teams": READ,
    "POST /teams": ADMIN,
    "PATCH /teams/{team}": ADMIN,
    "DELETE /teams/{team}": ADMIN,
    "POST /api-keys": ADMIN,
    "GET /api-keys": ADMIN,
    "DELETE /api-keys/{key_id}": ADMIN,
    "POST /api-key": ADMIN,
    "POST /gc": ADMIN,
    "GET /nodes": ADMIN,
    "GET /nodes/{node_id}": ADMIN,
    "POST /nodes/{node_id}/drain": ADMIN,
    "DELETE /nodes/{node_id}/drain": ADMIN,
}
# The administrator, whose key is otherwise one more team's, sees the other teams here.
OF_THE_CLUSTER = {"GET /audit", "GET /metrics", "GET /teams"}


def test_every_route_has_a_rule():
    assert ROUTES.keys() == ControlPlane(None).route_names
    for each in OPERATIONS:
        assert ROUTES[f"{each.method} {each.path}"].access == each.access.name.lower()
        # The check of a sandbox's team goes by this name.
        assert "/sandboxes/{" not in each.path or "sandbox_id" in each.path_parameters


def sha256(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


@pytest.fixture(scope="module")
def red(new_team):
    return new_team()


@pytest.fixture(scope="module")
def things(node, red, admin):
    """For each name in `ROUTES`, the things of team red that it can stand for."""
    volume = red.call("POST", "/volumes", name="red-volume")
    # Its writer answers calls for the volume's content, so no other machine has to boot.
    running = red.create(metadata={"of": "red"}, volume_mounts={"/data": "red-volume"})
    paused, ended = (red.create(metadata={"of": "red"}) for _ in range(2))
    named, unnamed = running.create_snapshot("red-snapshot"), running.create_snapshot()
    paused.pause()
    ended.kill()
    red.call("GET", f"/sandboxes/{running.sandbox_id}/metrics")
    build = red.wait_for_build(red.build("red-template", fromTemplate="base", diskOnly=True))
    waiting = red.call("POST", "/v3/templates", name="red-template")
    link = red.call("GET", f"/templates/x/files/{'a' * 64}")["url"]
    red.api.put(link, content=b"an archive").raise_for_status()

    layer = bytes(1024)  # An empty archive.
    config = {"os": "linux", "architecture": "amd64", "rootfs": {"diff_ids": [sha256(layer)]}}
    blobs = [layer, json.dumps(config).encode()]
    described = [{"digest": sha256(each), "size": len(each)} for each in blobs]
    blobs.append(json.dumps({"layers": described[:1], "config": described[1]}).encode())
    for blob in blobs:
        red.api.put(f"/images/blobs/{sha256(blob)}", content=blob).raise_for_status()
    converted = red.call("POST", "/images", image=(image := UPLOADED + sha256(blobs[-1])))

    secret = red.call("POST", "/secrets", name="red-secret", value="a")
    hidden = red.call("POST", "/secrets", name="red-hidden", value="a", randomizedPlaceholder=True)
    red.call("POST", "/volumes/red-volume/versions", name="red-version")
    of_pause = red.call("GET", f"/sandboxes/{paused.sandbox_id}")["lastSnapshotID"]
    references = ["red-snapshot", f"{red.team}/red-snapshot", "red-template", build["templateID"]]
    references += [unnamed.snapshot_id.partition(":")[0], of_pause, converted["snapshotID"]]
    references += [red.call("GET", f"/snapshots/{named.snapshot_id}")["immutableID"]]
    return {
        "sandbox_id": [each.sandbox_id for each in (running, paused, ended)],
        "reference": references,
        "name": references,
        "template_id": [build["templateID"]],
        "build_id": [build["buildID"], waiting["buildID"]],
        "digest": ["a" * 64],
        "image": [image],
        "layer": [sha256(layer)],
        "secret": ["red-secret", secret["secretID"]],
        "volume": ["red-volume", volume["volumeID"]],
        "version": ["red-version"],
        "placeholder": [secret["placeholder"], hidden["placeholder"]],
        "team_id": [red.call("GET", "/teams")[0]["teamID"]],
        **{name: ["x"] for name in ("team", "key_id", "node_id")},
    }


def unknown_like(thing):
    """Something of the same form that nobody has."""
    if re.fullmatch("[a-z0-9]{20}", thing):
        return new_sandbox_id(thing[-6:])
    if re.fullmatch("[-0-9a-f]{36}", thing):
        return str(uuid.uuid4())
    return re.sub("[0-9a-f]{20,}", lambda x: "b" * len(x[0]), thing.replace("red-", "odd-"))


def requests_of(name, things):
    """Yield a function that makes a request from values, and each choice of values for it."""
    method, path = name.split()
    for query, body in ROUTES[name].requests:
        text = json.dumps([re.sub(r"{(\w+)}", r"<\1>", path), query, body])
        used = sorted(set(re.findall(r"<(\w+)>", text)))

        def ask(member, values, text=text):
            path, query, body = json.loads(text)
            path = re.sub(r"<(\w+)>", lambda x: quote(values[x[1]], safe=""), f"{path}?{query}")
            content = re.sub(r"<(\w+)>", lambda x: values[x[1]], json.dumps(body or {}))
            return member.api.request(method, path, content=None if method == "GET" else content)

        for choice in itertools.product(*(things[each] for each in used)):
            yield ask, dict(zip(used, choice, strict=True))


def state_of(member):
    paths = "/v2/sandboxes", "/snapshots", "/v2/templates", "/secrets", "/lineage"
    paths += "/volumes", "/volumes/red-volume/versions"
    return [member.call("GET", path) for path in (*paths, "/templates/red-template/builds")]


@pytest.mark.vm
def test_another_teams_things_are_as_if_they_did_not_exist(red, things, new_team, admin):
    before, blue = state_of(red), new_team()
    owned = {each for values in things.values() for each in values if len(each) > 9}
    for name in (x for x in ROUTES if ROUTES[x].access in ("read", "write")):
        for ask, real in requests_of(name, things):
            made_up = {key: unknown_like(value) for key, value in real.items()}
            assert all(made_up[key] != real[key] for key in real)
            for outsider in [blue] if name in OF_THE_CLUSTER else [blue, admin]:
                answers = []
                for values in real, made_up:
                    reply = ask(outsider, values)
                    text = re.sub(r"expires=\d+&signature=\w+", "", reply.text)
                    for value in values.values():  # The reply may repeat what it was given.
                        text = text.replace(re.sub(r"^\$.*\.|}$|^.*:", "", value), "<given>")
                    answers.append((reply.status_code, text))
                if name != "GET /audit" or real:  # That has the outsider's own guesses.
                    assert answers[0] == answers[1], (name, real)
                    assert not [each for each in owned if each in answers[0][1]], name
                    assert red.team not in answers[0][1] or real, name
    assert {each["team"] for each in blue.call("GET", "/audit?limit=1000")} == {blue.team}
    assert state_of(red) == before


@pytest.mark.vm
def test_the_owner_does_find_them(red, things):
    """Or the test above would pass with things that nobody can find."""
    for name in (x for x in ROUTES if x.startswith("GET") and ROUTES[x].access == "read"):
        assert 200 in (ask(red, real).status_code for ask, real in requests_of(name, things)), name
    for reference in set(things["reference"]) - {f"{red.team}/red-snapshot"}:
        red.call("GET", f"/snapshots/{reference}")
    assert red.call("GET", f"/templates/x/files/{things['digest'][0]}")["present"]
    assert red.call("POST", "/images/converted-layers", diffIDs=things["layer"]) == {"count": 1}
    assert red.call("GET", f"/sandboxes/metrics?sandbox_ids={things['sandbox_id'][0]}")["sandboxes"]
    assert red.api.get(f"/sandboxes/{things['sandbox_id'][2]}").json()["endReason"] == "killed"


@pytest.mark.vm
def test_a_key_does_no_more_than_it_may(red, things, new_key):
    reader, before = new_key(red.team, readOnly=True), state_of(red)
    refusals = {"admin": {red: 403, reader: 403}, "write": {reader: 403}, "link": {red: 401}}
    for name in ROUTES:
        ask, values = next(requests_of(name, things))
        for member, status in refusals.get(ROUTES[name].access, {}).items():
            assert ask(member, values).status_code == status, name
        if ROUTES[name].access == "read":
            assert ask(reader, values).status_code == ask(red, values).status_code, name
    assert state_of(red) == before

    path = f"/sandboxes/{things['sandbox_id'][0]}"
    hidden = [red.call("GET", path)["envdAccessToken"], things["placeholder"][1]]
    hidden += [red.call("GET", "/volumes/red-volume")["token"]]
    paths = path, "/secrets", "/secrets/red-hidden", "/volumes", "/volumes/red-volume"
    shown = [reader.api.get(each).text for each in paths]
    assert not [each for each in hidden if each in "".join(shown)]
    assert reader.api.get("/secrets/red-hidden?includePlaceholder=true").status_code == 403


@pytest.mark.vm
def test_a_volumes_token_opens_only_its_content(node, red, things, new_team):
    volume, blue = red.call("GET", "/volumes/red-volume"), new_team()
    other = red.call("POST", "/volumes", name="red-other")
    blue_id = blue.call("GET", "/teams")[0]["teamID"]

    def status_of(method, path, token=volume["token"]):
        headers = {"X-API-Key": "", "Authorization": f"Bearer {token}"}
        return node.api.request(method, f"{path}?path=/missing", headers=headers).status_code

    own = f"/volumecontent/{volume['volumeID']}"
    assert status_of("GET", f"{own}/file") == 404
    (entry, *_) = eventually(
        lambda: [x for x in red.call("GET", "/audit") if x["keyID"] == "volume token"]
    )
    assert (entry["objects"], entry["status"]) == ([f"volume:{volume['volumeID']}"], 404)
    for token in other["token"], volume["token"].replace(things["team_id"][0], blue_id), "vol_":
        assert status_of("GET", f"{own}/file", token) == 401
    for name in (x for x in ROUTES if ROUTES[x].access != "open"):
        method, path = name.split()
        named = other if "/volumecontent/" in path else volume
        assert status_of(method, re.sub(r"{\w+}", named["volumeID"], path)) == 401, name

    red.call("DELETE", "/volumes/red-other")
    red.call("POST", "/volumes", name=other["volumeID"])  # A name does not revive the token.
    reply = node.api.get(
        f"/volumecontent/{other['volumeID']}/dir?path=/", headers={"X-API-Key": other["token"]}
    )
    assert reply.status_code == 404


@pytest.mark.vm
def test_a_rollback_a_diff_and_a_build_cannot_start_from_another_teams_snapshot(things, new_team):
    blue = new_team()
    with blue.create() as own:
        for reference in things["reference"]:
            reply = blue.api.post(
                f"/sandboxes/{own.sandbox_id}/rollback", json={"snapshotID": reference}
            )
            assert reply.json() == {"code": 404, "message": f"template {reference!r} was not found"}
            diff = blue.api.get(f"/sandboxes/{own.sandbox_id}/diff", params={"since": reference})
            assert diff.json() == reply.json()
    for reference in things["reference"][-2:]:
        failed = blue.wait_for_build(blue.build("copy", fromTemplate=reference))
        assert failed["reason"]["message"].endswith(f"template {reference!r} was not found")


@pytest.mark.vm
def test_a_link_uploads_only_for_the_team_that_asked_for_it(red, things, new_team):
    blue, path = new_team(), f"/templates/x/files/{'c' * 64}"
    link = blue.call("GET", path)["url"]
    forged = re.sub(r"team=\w+", f"team={things['team_id'][0]}", link)
    assert [blue.api.put(each, content=b"a").status_code for each in (forged, link)] == [401, 200]
    assert [each.call("GET", path)["present"] for each in (red, blue)] == [False, True]
