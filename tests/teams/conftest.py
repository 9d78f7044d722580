"""A node with two workers, and teams on it."""

import itertools
import shutil

import httpx
import pytest
from e2b import Sandbox

from tests.support.harness import WAIT_TIMEOUT, Node, copy_store, eventually


class Member:
    """Whoever holds one key."""

    def __init__(self, node, key, team):
        self.key, self.team = key, team
        self.api = httpx.Client(base_url=node.url, headers={"X-API-Key": key}, timeout=WAIT_TIMEOUT)
        self.sdk = node.sdk | {"api_key": key}
        self.options = {"api_url": node.url, "api_key": key}
        self.variables = node.variables | {"E2B_API_KEY": key}

    def call(self, method, path, **body):
        reply = self.api.request(method, path, json=body or None)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def create(self, template=None, **options):
        return Sandbox.create(template, timeout=3600, **self.sdk, **options)

    def start(self, template="base", **body):
        return self.api.post("/v2/sandboxes", json={"templateID": template, **body})

    def build(self, name, **recipe):
        """Start a build, and return the path of its status."""
        asked = self.call("POST", "/v3/templates", name=name)
        path = f"/templates/{asked['templateID']}/builds/{asked['buildID']}"
        self.call("POST", f"/v2{path}", **recipe)
        return f"{path}/status"

    def wait_for_build(self, path):
        def outcome():
            status = self.call("GET", path)
            return status if status["status"] in ("ready", "error") else None

        return eventually(outcome)


@pytest.fixture(scope="package")
def node(shared_node, tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("teams") / "home", workers=2)
    copy_store(shared_node.home.with_name("pristine"), node.store)
    node.start()
    node.numbers = itertools.count()
    yield node
    for team in node.api.get("/teams").json()[1:]:
        node.api.delete(f"/teams/{team['name']}?force=true").raise_for_status()
    assert node.stop() == 0, node.log
    assert "Traceback" not in node.log, node.log
    shutil.rmtree(node.home)


@pytest.fixture(scope="package")
def admin(node):
    return Member(node, node.key, "default")


@pytest.fixture(scope="package")
def new_key(node, admin):
    def new_key(team, **options):
        return Member(node, admin.call("POST", "/api-keys", team=team, **options)["apiKey"], team)

    return new_key


@pytest.fixture(scope="package")
def new_team(node, admin, new_key):
    def new_team(**limits):
        name = admin.call("POST", "/teams", name=f"team{next(node.numbers)}", **limits)["name"]
        return new_key(name)

    return new_team
