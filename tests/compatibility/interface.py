"""Lists what an install of aenv offers to users' programs, one fact to a line.

It asks a running node and the command line, so it works on any release.
"""

import json
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.harness import WAIT_TIMEOUT

RECORDINGS = Path(__file__).with_name("offered")
ONCE_REFUSED_OF_NETWORK = "dnsServers", "egressProxy", "httpsPorts", "rules"
ONCE_REFUSED = *ONCE_REFUSED_OF_NETWORK, "volumeMounts"
REQUIRED = " is required"

# Routes that the OpenAPI document leaves out.
NODE_ROUTES = "GET /metrics", "GET /openapi.json", "PUT /uploads/x", "PUT /images/blobs/x"
PROCESS_CALLS = "Start Connect List SendInput StreamInput SendSignal CloseStdin Update"
FILESYSTEM_CALLS = (
    "Stat MakeDir Move Remove ListDir WatchDir CreateWatcher GetWatcherEvents RemoveWatcher"
)
ENVD_ROUTES = (
    *("GET /health", "GET /envs", "GET /files", "POST /files"),
    *(f"POST /process.Process/{call}" for call in PROCESS_CALLS.split()),
    *(f"POST /filesystem.Filesystem/{call}" for call in FILESYSTEM_CALLS.split()),
)
# The values of these labels depend on the host or on the requests so far.
OPEN_LABELS = {"le", "node", "version", "vmm", "vmm_version", "route", "status"}


def offered(start_node):
    """Everything that the node which `start_node(**settings)` starts offers."""
    with _hook_server() as (url, payloads):
        node = start_node(hook_url=url)
        sandbox = node.create(metadata={})
        facts = {*_documented_routes(node), *_other_routes(node, sandbox)}
        _use_every_operation(node, sandbox)
    return facts | {*_metrics(node), *_hooks(payloads), *_settings(node), *_commands(node)}


def _is_typed_now(fact, present):
    """A field that took only empty values, and refused all others, may get a type of its own."""
    subject, _, kind = fact.partition(": ")
    was_refused = kind == "any" and subject.rpartition(".")[2] in ONCE_REFUSED
    return was_refused and any(each.startswith(f"{subject}: ") for each in present)


def broken_promises(recorded, present):
    """What a program that was written against `recorded` could no longer rely on."""
    changed = {fact for fact in recorded - present if not _is_typed_now(fact, present)}
    gone = {f"gone: {fact}" for fact in changed if not fact.endswith(REQUIRED)}
    subjects = {fact.partition(": ")[0] for fact in recorded if not _is_typed_now(fact, present)}
    newly_required = {
        f"new: {fact}"
        for fact in present - recorded
        if fact.endswith(REQUIRED) and _container_of(fact.removesuffix(REQUIRED)) in subjects
    }
    return sorted(gone | newly_required)


def _container_of(subject):
    """The object that holds a field, or the route or command that takes a parameter."""
    return re.sub(r"[. ][^. ]*$", "", subject)


def _documented_routes(node):
    document = node.api.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    yield from (f"schema {name}" for name in schemas)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            if "501" in operation["responses"]:  # A refusal is no promise.
                continue
            yield (route := f"route {method.upper()} {path}")
            for parameter in operation["parameters"]:
                subject = f"{route} {parameter['in']}={parameter['name']}"
                yield from _fields(subject, parameter["schema"], schemas, is_input=True)
                yield from [subject + REQUIRED] * parameter["required"]
            if body := operation.get("requestBody"):
                yield from _fields(f"{route} body", _json_schema(body), schemas, is_input=True)
            for status, reply in operation["responses"].items():
                if status != "default":
                    yield from _fields(f"{route} {status}", _json_schema(reply), schemas)
    yield from _fields("error", schemas["Error"], schemas)


def _json_schema(message):
    return message.get("content", {}).get("application/json", {}).get("schema", {})


def _fields(subject, schema, schemas, *, is_input=False):
    if reference := schema.get("$ref"):
        schema = schemas[reference.rpartition("/")[2]]
    for choice in schema.get("anyOf", ()):
        yield from _fields(subject, choice, schemas, is_input=is_input)
    if "anyOf" not in schema and (is_input or schema.get("type") != "null"):
        yield f"{subject}: {schema.get('type', 'any')}"
    yield from (f"{subject}: = {json.dumps(value)}" for value in schema.get("enum", ()))
    for part, suffix in ("items", "[]"), ("additionalProperties", "{}"):
        if isinstance(schema.get(part), dict):
            yield from _fields(subject + suffix, schema[part], schemas, is_input=is_input)
    for name, field in schema.get("properties", {}).items():
        yield from _fields(f"{subject}.{name}", field, schemas, is_input=is_input)
        if name in schema.get("required", ()):
            yield f"{subject}.{name}" + (REQUIRED if is_input else ": always present")


def _other_routes(node, sandbox):
    headers = sandbox.connection_config.sandbox_headers
    with httpx.Client(base_url=node.url, headers=headers, timeout=WAIT_TIMEOUT) as envd:
        for kind, client, routes in ("route", node.api, NODE_ROUTES), ("envd", envd, ENVD_ROUTES):
            for route in routes:
                if client.request(*route.split()).status_code not in (404, 405, 501):
                    yield f"{kind} {route}"


def _use_every_operation(node, sandbox):
    """So that each hook is called, and each metric has a sample."""
    path = f"/sandboxes/{sandbox.sandbox_id}"
    node.api.patch(f"{path}/custom-extension-params", json={}).raise_for_status()
    sandbox.fork()[0].kill()
    sandbox.pause()
    sandbox.connect()
    node.api.post(f"{path}/rollback").raise_for_status()
    sandbox.kill()


@contextmanager
def _hook_server():
    payloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            payloads.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", payloads
        finally:
            server.shutdown()


def _hooks(payloads):
    for payload in payloads:
        for name, value in payload.items():
            yield f"hook {payload['event']} {name}: {type(value).__name__}"


def _metrics(node):
    for family in text_string_to_metric_families(node.api.get("/metrics").text):
        for name, labels, *_ in family.samples:
            shown = (x if x in OPEN_LABELS else f"{x}={labels[x]}" for x in sorted(labels))
            yield f"metric {name}{{{','.join(shown)}}}: {family.type}"


def _settings(node):
    command = [*node.aenv, "config", "--config", "/dev/null"]
    for line in subprocess.check_output(command, text=True, env={}).splitlines():
        yield f"setting {line.removeprefix('# ').split()[0]}"
    yield from (f"variable {name}" for name in node.variables)


def _commands(node):
    program = Path(__file__).with_name("list_commands.py")
    return subprocess.check_output([node.aenv[0], "-P", program], text=True).splitlines()
