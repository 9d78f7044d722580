"""Lifecycle hooks, against an extension of the test's own."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from aenv.vm import linux
from tests.api.fake_network import PORT, PUBLIC, greeter, serving
from tests.support.harness import eventually, run

pytestmark = pytest.mark.vm


class Extension(BaseHTTPRequestHandler):
    """A hook server that behaves as each sandbox's parameters say."""

    def do_POST(self):
        told = json.loads(self.rfile.read(int(self.headers["content-length"])))
        params = told["customExtensionParams"]
        told["links"] = inside(told, "ip -brief link")
        if told["event"] == "start":
            inside(told, "nft add table inet ours")
        self.server.events.append(told)
        if params.get("ignore") == told["event"]:
            self.server.released.wait()
            return
        refuses = params.get("refuse") == told["event"]
        self.send_response(403 if refuses else 204)
        self.end_headers()
        self.wfile.write(b"not today" * refuses)

    def log_message(self, *_):
        pass


def inside(told, command):
    enter = ["nsenter", f"--net={told['networkNamespace']}"]
    return subprocess.run([*enter, *command.split()], capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def extension():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Extension)
    server.released = threading.Event()
    with serving(server):
        yield server
        server.released.set()


@pytest.fixture
def events(extension):
    extension.events = []
    return extension.events


@pytest.fixture(scope="module")
def node(extension, start_module_node):
    url = f"http://aenv:hunter2@127.0.0.1:{extension.server_port}/hook"
    node = start_module_node(hook_url=url, hook_timeout="5s")
    yield node
    assert "hunter2" not in node.log


def create(node, template="base", **params):
    body = {"templateID": template, "timeout": 3600}
    return node.api.post("/v2/sandboxes", json=body | {"customExtensionParams": params or None})


def params_of(sandbox):
    return f"/sandboxes/{sandbox.sandbox_id}/custom-extension-params"


def test_each_machine_is_announced_with_its_network(node, events):
    sandbox = node.connect(create(node, tier="gold").json()["sandboxID"])
    sandbox.update_network({"deny_out": ["203.0.113.10"]})
    assert "table inet ours" in inside(events[0], "nft list tables")
    sandbox.pause()
    sandbox.connect()
    node.api.post(f"/sandboxes/{sandbox.sandbox_id}/rollback", headers={"X-Request-ID": "r-1"})
    sandbox.kill()

    assert " ".join(each["event"] for each in events) == "start stop resume rollback stop stop"
    first, second, third = dict.fromkeys(each["machineID"] for each in events)
    assert [each["machineID"] for each in events] == [first, first, second, third, second, third]
    assert [each["endReason"] for each in events] == [None] * 5 + ["killed"]
    assert events[3]["requestID"] == "r-1"
    for each in events:
        assert "tap0" in each["links"]
        assert each["sandboxID"] == sandbox.sandbox_id
        assert each["customExtensionParams"] == {"tier": "gold"}


def test_an_extension_can_put_a_proxy_in_front_of_a_guest(node, events, tidy):
    sandbox = node.create()
    manual = (Path(__file__).parents[2] / "docs/reference/hooks.md").read_text()
    rules = manual[manual.index("table ip mine") :].partition("```")[0].replace("3128", str(PORT))
    with open(events[0]["networkNamespace"]) as namespace, linux.inside("net", namespace.fileno()):
        subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)
        proxy = greeter("0.0.0.0")
    with proxy:
        greeting = run(sandbox, f"exec 3<>/dev/tcp/{PUBLIC}/80; echo >&3; head -1 <&3")
        assert greeting.startswith("169.254.0.2 ")
        assert run(sandbox, f"(: <>/dev/tcp/169.254.0.1/{PORT}) || echo refused") == "refused"


def test_parameters_are_patched_and_follow_forks_and_snapshots(node, events, tidy):
    sandbox = node.connect(create(node, a={"b": 1, "c": 2}, big=10**30).json()["sandboxID"])
    wanted = {"a": {"b": 1, "d": ["ü"]}, "big": 10**30}
    assert node.api.patch(params_of(sandbox), json={"a": {"c": None, "d": ["ü"]}}).json() == wanted
    assert (events[-1]["event"], events[-1]["customExtensionParams"]) == ("update", wanted)
    for bad, status in ({"refuse": "update"}, 503), ([], 400), ({"x": "y" * 70_000}, 400):
        assert node.api.patch(params_of(sandbox), json=bad).status_code == status
    assert node.api.patch(params_of(sandbox), content='{"x": NaN}').status_code == 400

    snapshot_id = sandbox.create_snapshot().snapshot_id
    for heir in sandbox, *sandbox.fork(), node.create(snapshot_id):
        assert node.api.get(params_of(heir)).json() == wanted
    own = node.connect(create(node, snapshot_id, mine=True).json()["sandboxID"])
    assert node.api.get(params_of(own)).json() == {"mine": True}


def test_a_failed_hook_fails_the_start_and_loses_nothing(node, events, tidy):
    refused, ignored = create(node, refuse="start"), create(node, ignore="start")
    assert (refused.status_code, ignored.status_code) == (503, 503)
    assert refused.json()["message"] == "the start hook failed with 403: not today"
    assert "no answer in 5 s" in ignored.json()["message"]
    assert [each["event"] for each in events] == ["start", "stop"] * 2
    assert [each["endReason"] for each in events] == [None, "crashed"] * 2
    eventually(lambda: not node.vmms() and not node.sandbox_ids())

    sandbox = node.connect(create(node, refuse="resume").json()["sandboxID"])
    run(sandbox, "echo kept > file")
    sandbox.pause()
    assert node.api.post(f"/sandboxes/{sandbox.sandbox_id}/connect").status_code == 503
    node.api.patch(params_of(sandbox), json={"refuse": "stop"})
    assert run(sandbox.connect(), "cat file") == "kept"
    assert sandbox.kill()
    assert "the stop hook failed with 403" in node.log
