"""The OpenAPI document, checked against the routes, their real replies, and generated requests."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import pytest

from aenv.api.control.app import OPERATIONS
from aenv.api.control.openapi import describe
from tests.support.harness import WAIT_TIMEOUT

pytestmark = pytest.mark.vm

METHODS = {"GET", "POST", "PUT", "PATCH", "DELETE"}
# Raise it for a longer search.
EXAMPLES = os.environ.get("AENV_TEST_EXAMPLES", "3")
# These fetch an image by its name, and a generated name would aim them at somebody's registry.
PULL_ROUTES = r"^/(sandboxes-cold|volumes|images.*|v2/templates/.*/builds/.*)$"
# After a new key, every other request would only be refused.
EXCLUDED_ROUTES = f"{PULL_ROUTES}|^/api-key$"


@pytest.fixture(scope="module")
def document(node):
    return node.api.get("/openapi.json").json()


def documented(document):
    return {(verb.upper(), path) for path, verbs in document["paths"].items() for verb in verbs}


def test_the_document_and_the_router_agree(node, document):
    operations = documented(document)
    assert operations == {(each.method, each.path) for each in OPERATIONS}
    for path in document["paths"]:
        url = re.sub(r"{\w+}", "x", path)
        matching = {
            m for m, other in operations if re.fullmatch(re.sub(r"{\w+}", "[^/]+", other), url)
        }
        allowed = node.api.request("TRACE", url).headers["allow"].split(", ")
        assert set(allowed) & METHODS == matching, path


def test_no_two_models_share_a_name():
    """The document has one schema for each name, so one of them would be described wrongly."""
    seen = {}
    for operation in OPERATIONS:
        for name, schema in describe([operation])["components"]["schemas"].items():
            assert seen.setdefault(name, schema) == schema, name


def test_routes_need_the_key_where_the_document_says_so(node, document):
    for method, path in documented(document):
        reply = node.api.request(method, re.sub(r"{\w+}", "x", path), headers={"X-API-Key": ""})
        needs_key = bool(document["paths"][path][method.lower()]["security"])
        assert (reply.status_code == 401) == needs_key, (method, path)


def test_real_replies_fit_the_document(node, document, tidy):
    names, called = {}, set()

    def call(method, path, status, query=None, content=None, **body):
        url = path.format(**names)
        reply = node.api.request(method, url, params=query, content=content, json=body or None)
        assert reply.status_code == status, reply.text
        responses = document["paths"][path][method.lower()]["responses"]
        declared = responses[str(status) if status < 400 else "default"]
        called.add((method, path))
        if "content" not in declared:
            assert reply.content == b""
            return None
        if "application/json" not in declared["content"]:
            assert reply.headers["content-type"] in declared["content"]
            return reply.content
        schema = {**declared["content"]["application/json"]["schema"], **document}
        jsonschema_rs.validate(closed(schema), reply.json())
        return reply.json()

    one = "/sandboxes/{sandbox_id}"
    settings = {"templateID": "base", "timeout": 3600, "metadata": {"suite": "openapi"}}
    network = {"allowPublicTraffic": False, "denyOut": ["10.0.0.0/8"], "maskRequestHost": "a"}
    call("POST", "/sandboxes", 201, **settings)
    created = call("POST", "/v2/sandboxes", 201, **settings, network=network)
    names |= {"sandbox_id": created["sandboxID"], "node_id": created["nodeID"]}
    names["reference"] = call("POST", f"{one}/snapshots", 201, name="openapi")["snapshotID"]
    for path in (
        *("/sandboxes", "/v2/sandboxes", one, f"{one}/metrics", f"{one}/logs", f"/v2{one}/logs"),
        *(f"{one}/memory", "/snapshots", "/snapshots/{reference}", "/nodes", "/nodes/{node_id}"),
    ):
        assert call("GET", path, 200)
    for path in f"{one}/diff", "/snapshots/{reference}/diff", "/identity", "/builds":
        call("GET", path, 200)
    assert call("GET", "/lineage", 200)["snapshots"]
    assert call("GET", "/snapshots/{reference}/image-config", 200)["config"]["User"] == "user"
    call("GET", "/health", 204)
    call("POST", "/gc", 200, dryRun=True)
    assert call("GET", "/sandboxes/metrics", 200, {"sandbox_ids": names["sandbox_id"]})["sandboxes"]
    assert names["sandbox_id"] in call("POST", "/nodes/{node_id}/drain", 200)["stayed"]
    call("DELETE", "/nodes/{node_id}/drain", 204)
    call("POST", f"{one}/fork", 201, metadata=[{"rollout": "0"}])
    call("PATCH", one, 200, metadata={"reward": "1"})
    assert call("GET", f"{one}/history", 200)["entries"]
    call("DELETE", "/snapshots", 200, {"metadata": "suite=none"})
    call("POST", f"{one}/rollback", 200)
    call("POST", f"{one}/timeout", 204, timeout=3600)
    call("POST", f"{one}/refreshes", 204)
    call("PUT", f"{one}/network", 204)
    call("PATCH", f"{one}/custom-extension-params", 200, tier="gold")
    assert call("GET", f"{one}/custom-extension-params", 200)
    call("PUT", f"{one}/paused-retention", 204, pausedRetentionSeconds=None)
    call("POST", f"{one}/connect", 200)
    for resume in (f"{one}/resume", f"/v2{one}/connect"):
        call("POST", f"{one}/pause", 204)
        call("GET", one, 200)
        call("POST", resume, 201)
    names |= {"team": call("POST", "/teams", 201, name="openapi")["name"], "secret": "openapi"}
    call("PATCH", "/teams/{team}", 200, maxMemoryMB=1024)
    names["key_id"] = call("POST", "/api-keys", 201, team="openapi", expiresInSeconds=60)["keyID"]
    call("POST", "/secrets", 201, name="openapi", value="one")
    call("POST", "/secrets/{secret}", 200, value="two")
    rules = {"a.test": [{"transform": {"headers": {"a": "${e2b.secrets.openapi}"}}}]}
    proxy = {"address": "a.test:1080", "username": "a", "tls": {"enabled": True, "serverName": "b"}}
    call("PUT", f"{one}/network", 204, rules=rules, egressProxy=proxy, dnsServers=[])
    for path in one, "/teams", "/api-keys", "/secrets", "/secrets/{secret}", "/audit":
        assert call("GET", path, 200)
    for path in "/api-keys/{key_id}", "/teams/{team}", "/secrets/{secret}":
        call("DELETE", path, 204)
    volume, content = "/volumes/{volume}", "/volumecontent/{volume}"
    names |= {"volume": call("POST", "/volumes", 201, name="openapi")["volumeID"], "version": 1}
    call("POST", f"{content}/dir", 201, {"path": "/a"})
    call("PUT", f"{content}/file", 201, {"path": "/a/b"}, b"text")
    call("PATCH", f"{content}/path", 200, {"path": "/a/b"}, mode=0o600)
    for kind, path in ("path", "/a"), ("dir", "/a"), ("file", "/a/b"):
        assert call("GET", f"{content}/{kind}", 200, {"path": path})
    packed = call("GET", f"{content}/archive", 200, {"path": "/a"})
    call("PUT", f"{content}/archive", 201, {"path": "/c"}, packed)
    call("DELETE", f"{content}/path", 204, {"path": "/a"})
    call("GET", f"{content}/path", 404, {"path": "/a"})
    call("PATCH", volume, 200, sizeMB=65 << 10)
    call("POST", f"{volume}/versions", 201, name="last")
    call("PATCH", f"{volume}/versions/{{version}}", 200, name="first")
    mounts = [{"name": "openapi:ro", "path": "/data"}]
    call("POST", "/v2/sandboxes", 201, **settings, volumeMounts=mounts)
    for path in "/volumes", volume, f"{volume}/versions", "/v2/sandboxes":
        assert call("GET", path, 200)
    for path in f"{volume}/versions/{{version}}", volume:
        call("DELETE", path, 204)
    names["digest"] = "a" * 64
    link = node.api.get("/templates/x/files/{digest}".format(**names)).json()["url"]
    call("PUT", "/uploads/{digest}", 200, link.partition("?")[2], b"an archive")
    call("DELETE", "/templates/{reference}", 204)
    call("DELETE", one, 204)
    assert call("GET", one, 404)["endReason"] == "killed"
    assert call("GET", "/v2/sandboxes", 200, {"state": "ended"})
    assert call("DELETE", "/sandboxes", 200, {"metadata": "suite=openapi"})["sandboxIDs"]

    # The routes of templates, images, exports and the key have tests of their own.
    ours = {(each.method, each.path) for each in OPERATIONS}
    assert {
        path
        for _, path in ours - called
        if not re.search(f"templates|exports|{EXCLUDED_ROUTES}", path)
    } == set()


def closed(schema):
    """Forbid extra properties, so that a field which the document omits fails too."""
    if isinstance(schema, list):
        return [closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    more = {"additionalProperties": False} if "properties" in schema else {}
    return more | {key: closed(value) for key, value in schema.items()}


def test_schemathesis_finds_no_server_error(start_node, tmp_path):
    node = start_node(max_sandboxes=3, room_timeout="0s")
    sandbox = node.create()
    (tmp_path / "schemathesis.toml").write_text(
        f"""
        [checks]
        enabled = false
        not_a_server_error = {{ enabled = true, expected-statuses = ["2xx", "4xx", "501"] }}
        response_schema_conformance.enabled = true
        content_type_conformance.enabled = true
        [parameters]
        sandbox_id = "{sandbox.sandbox_id}"
        [[operations]]
        include-method = "DELETE"
        parameters = {{ sandbox_id = "unknown" }}
        """
    )
    options = (
        f"run {node.url}/openapi.json --header X-API-Key:{node.key}"
        f" --request-timeout {WAIT_TIMEOUT}"
        f" --phases fuzzing --max-examples {EXAMPLES} --generation-deterministic"
        f" --suppress-health-check all --exclude-path-regex {EXCLUDED_ROUTES}"
    )
    program = Path(sys.executable).with_name("schemathesis")
    run = subprocess.run([program, *options.split()], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    tested = sum(not re.match(EXCLUDED_ROUTES, each.path) for each in OPERATIONS)
    assert re.search(rf"Tested: {tested}\b", run.stdout), run.stdout
