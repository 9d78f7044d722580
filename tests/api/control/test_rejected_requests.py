"""Features that aenv lacks, and its limits. Each is refused by name, and starts nothing."""

import socket

import pytest
from e2b import SandboxException

from aenv.api.connection import MAX_HEAD_SIZE
from aenv.api.control import network, requests
from aenv.api.control.paging import MAX_PAGE
from aenv.api.control.parsing import MAX_BODY_SIZE
from aenv.sandbox import labels
from tests.support.harness import WAIT_TIMEOUT

pytestmark = pytest.mark.vm

BAD_DOMAINS = "*", "*.", "a.*.test", "**.a.test", "https://a.test", "a.test:443", "é.test", "a..b"


def rule(name, value):
    return {"rules": {"a.test": [{"transform": {"headers": {name: value}}}]}}


@pytest.fixture(autouse=True)
def starts_nothing(node):
    before = node.sandbox_ids()
    yield
    assert node.sandbox_ids() == before


def test_options_that_are_not_supported(create):
    token = {"audience": "a", "token_type": "JWT-SVID"}
    for feature, options in {
        "workload identities": {"iam": {"tokens": {"name": token}}},
        "iam": {"network": rule("A", "Bearer ${e2b.identity.tokens.name}")},
    }.items():
        with pytest.raises(SandboxException, match=f"501.*{feature}.*not supported"):
            create(**options)


def test_a_bad_network_option_is_refused_with_its_cause(node):
    closed, proxy = {"denyOut": ["0.0.0.0/0"]}, {"address": "203.0.113.5:1080"}
    for cause, options in [
        ("denyOut needs 0.0.0.0/0", {"allowOut": ["a.test"]}),
        ("denyOut needs 0.0.0.0/0", {"allowOut": ["a.test"], "denyOut": ["0.0.0.0/1"]}),
        *(("is not an IP", closed | {"allowOut": [x]}) for x in BAD_DOMAINS),
        *(("no domain", {"rules": {x: []}}) for x in (*BAD_DOMAINS, "203.0.113.5")),
        ("is there twice", {"rules": {"a.test": [], "A.test.": []}}),
        ("no name of a header", rule("a b", "c")),
        ("cannot set Host", rule("Host", "b.test")),
        ("line break", rule("A", "b\r\nC: d")),
        ("limit of 16384", rule("A", "b" * 16385)),
        ("secret 'unknown' was not found", rule("A", "${e2b.secrets.unknown}")),
        ("no secret has that randomized", rule("A", "${e2b.secrets.v2.%s}" % ("0" * 52))),
        ("not an IPv4 address", {"dnsServers": ["a.test"]}),
        ("at most 10", {"dnsServers": ["203.0.113.5"] * 11}),
        ("HOST:PORT", {"egressProxy": {"address": "a.test"}}),
        ("may not reach 127.0.0.1", {"egressProxy": {"address": "127.0.0.1:1080"}}),
        ("needs a username", {"egressProxy": proxy | {"password": "a"}}),
        ("at most 255", {"egressProxy": proxy | {"username": "é" * 128}}),
        ("in PEM", {"egressProxy": proxy | {"tls": {"enabled": True, "caCert": "a"}}}),
        ("need enabled", {"egressProxy": proxy | {"tls": {"enabled": False, "serverName": "a"}}}),
        ("answers port 49983", {"httpsPorts": [49983]}),
    ]:
        reply = node.api.post("/v2/sandboxes", json={"templateID": "base", "network": options})
        assert reply.status_code == 400, options
        assert cause in reply.json()["message"]


def test_a_gateway_that_cannot_start_kills_its_sandbox(node):
    with pytest.raises(SandboxException, match="Failed to start MCP gateway"):
        node.create("base", mcp={"server": {}})


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("metadata", {"k": "é" * (labels.MAX_SIZE // 2)}),
        ("envVars", {"K": "v" * requests.MAX_ENV_SIZE}),
        ("envVars", {"A=B": ""}),
        ("envVars", {"AENV_KILL_TREE": "true"}),
        ("templateID", "x" * 301),
        ("timeout", -1),
        ("timeout", 10**12),
        ("pausedRetentionSeconds", 0),
        ("network", {"denyOut": ["10.0.0.1"] * (network.MAX_EGRESS_ENTRIES + 1)}),
        ("network", {"maskRequestHost": "a\r\nX: y"}),
        ("allow_internet_acess", False),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_field_over_its_limit_is_named(node, field, value):
    reply = node.api.post("/v2/sandboxes", json={"templateID": "base", field: value})
    assert reply.status_code == reply.json()["code"] == 400
    assert field in reply.json()["message"]


def test_a_route_without_parameters_ignores_none(node):
    for name, reply in {
        "dryRun": node.api.post("/gc?dryRun=true"),
        "tag": node.api.delete("/templates/unknown?tag=v1"),
    }.items():
        assert reply.json() == {"code": 400, "message": f"unknown field {name!r} in the query"}
    assert node.api.get("/health?from=balancer").status_code == 204


def test_a_value_at_its_limit_is_accepted(node):
    metadata = {"k": "v" * (labels.MAX_SIZE - len("k="))}
    with node.create(metadata=metadata) as sandbox:
        assert sandbox.get_info().metadata == metadata
    assert node.api.get("/v2/sandboxes", params={"limit": MAX_PAGE}).status_code == 200
    assert node.api.get("/v2/sandboxes", params={"limit": MAX_PAGE + 1}).status_code == 400


def test_a_large_body_is_refused(node):
    body = b" " * (4 * MAX_BODY_SIZE)
    for content in (body, iter([body])):
        reply = node.api.post("/v2/sandboxes", content=content)
        assert reply.json()["code"] == 413
        assert str(MAX_BODY_SIZE) in reply.json()["message"]


@pytest.mark.parametrize(
    ("start", "status"),
    [
        ("X-API-Key: {key}\r\nContent-Length: 9999999999\r\n\r\n", b"413"),
        ("Content-Length: 9999999999\r\n\r\n", b"401"),
        ("X: " + "y" * MAX_HEAD_SIZE, b"431"),
    ],
    ids=["a body", "a body without the key", "a head"],
)
def test_a_refusal_does_not_wait_for_the_rest(node, start, status):
    with socket.create_connection(("127.0.0.1", node.port), WAIT_TIMEOUT) as client:
        request = f"POST /v2/sandboxes HTTP/1.1\r\nHost: test\r\n{start.format(key=node.key)}"
        client.sendall(request.encode())
        assert client.recv(12).split()[1] == status


def test_every_error_is_json(node):
    for status, reply in [
        (404, node.api.get("/nothing")),
        (405, node.api.patch("/v2/sandboxes")),
        (400, node.api.post("/v2/sandboxes", content=b"{")),
        (400, node.api.post("/v2/sandboxes", content=b'{"templateID": "\xff"}')),
        (400, node.api.get("/v2/sandboxes?startedAfter=yesterday")),
        (404, node.api.get("/sandboxes/%ff%00%2F..")),
    ]:
        assert reply.status_code == reply.json()["code"] == status
        assert reply.json()["message"]
