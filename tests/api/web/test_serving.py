"""What the node sends for the console, and adds to guests' replies to protect it. No browser."""

import re

import httpx
import pytest

from aenv.api.web.console import STATIC
from tests.api.helpers import routing, start_server
from tests.support.harness import WAIT_TIMEOUT

pytestmark = pytest.mark.vm


@pytest.fixture
def web(node):
    with httpx.Client(base_url=node.url, timeout=WAIT_TIMEOUT, trust_env=False) as client:
        yield client


def test_every_view_gets_the_page_with_a_new_nonce(web):
    nonces = set()
    for path in "/ui", "/ui/", "/ui/sandboxes/%ff/changes?q=%3Cb%3E":
        page = web.get(path)
        policy = page.headers["content-security-policy"]
        (nonce,) = set(re.findall(r"'nonce-([^']+)'", policy))
        assert set(re.findall(r'nonce="([^"]+)"', page.text)) == {nonce}
        assert "unsafe" not in policy and page.headers["cache-control"] == "no-store"
        nonces.add(nonce)
    assert len(nonces) == 3
    assert web.head("/ui").headers["content-length"] == str(len(page.content))
    assert web.post("/ui").status_code == web.get("/uix").status_code == 401


def test_the_page_names_every_file_and_no_other_is_served(web):
    named = re.findall(r'(?:href|src)="/ui/static/([^"]+)"', web.get("/ui").text)
    assert {STATIC / name for name in named} == set(STATIC.rglob("*.*")) - {STATIC / "index.html"}
    for name in named:
        reply = web.get(f"/ui/static/{name}")
        assert reply.content == (STATIC / name).read_bytes()
        again = web.get(reply.url, headers={"If-None-Match": reply.headers["etag"]})
        assert again.status_code == 304
    for name in "index.html", "..%2fconsole.py", "core", "":
        assert web.get(f"/ui/static/{name}").status_code == 404


def test_identity_says_what_a_key_is(node, web):
    key = node.api.post("/api-keys", json={"team": "default", "readOnly": True}).json()
    reader = web.get("/identity", headers={"X-API-Key": key["apiKey"]}).json()
    node.api.delete(f"/api-keys/{key['keyID']}")
    same = {name: key[name] for name in ("keyID", "teamID", "team", "readOnly")}
    assert reader == same | {"administrator": False}
    assert node.api.get("/identity").json()["administrator"] is True


def test_recent_builds_include_those_of_a_template_that_does_not_exist(node):
    asked = [node.api.post("/v3/templates", json={"name": f"unbuilt-{x}"}).json() for x in "ab"]
    listed = node.api.get("/builds", params={"limit": 2}).json()
    for each in asked:
        node.api.delete(f"/templates/{each['templateID']}/builds/{each['buildID']}")
    assert [(x["buildID"], x["name"], x["status"]) for x in listed] == [
        (x["buildID"], x["names"][0], "waiting") for x in reversed(asked)
    ]


def test_a_guests_reply_is_confined_only_in_the_nodes_origin(web, sandbox):
    start_server(sandbox)
    own_host, worker = {"Host": sandbox.get_host(8000)}, {"Service-Worker": "script"}
    for path in "/ui", "/ui/static/main.js", "/files", "/proxy/ui", "/other":
        routed, hosted = (web.get(path, headers=x) for x in (routing(sandbox), own_host))
        assert routed.json()["path"] == path.removeprefix("/proxy")
        (policy,) = routed.headers.get_list("content-security-policy")
        assert policy.startswith("sandbox ") and "allow-same-origin" not in policy
        assert "e2b-sandbox-id" in routed.headers["vary"]
        assert ("cache-control" in routed.headers) == path.startswith(("/ui", "/files"))
        assert not {"content-security-policy", "vary", "cache-control"} & hosted.headers.keys()
    assert web.get("/a.js", headers=routing(sandbox) | worker).status_code == 403
    assert web.get("/a.js", headers=own_host | worker).status_code == 200
