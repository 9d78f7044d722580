"""/metrics, what reads it, and the node's log."""

import json
import logging
import re
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from aenv import logs
from tests.support.harness import run

ROOT = Path(__file__).parents[2]


def scrape(node):
    reply = httpx.get(f"{node.url}/metrics", headers={"Authorization": f"Bearer {node.key}"})
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(reply.text)
        for sample in family.samples
    }


@pytest.mark.vm
def test_metrics_and_the_log_follow_what_a_node_does(start_node):
    node = start_node(log_format="json")
    assert httpx.get(f"{node.url}/metrics").status_code == 401
    source = node.create()
    run(source, "true")
    paused, killed = source.fork(count=2)
    killed.kill()
    reply = node.api.post(f"/sandboxes/{paused.sandbox_id}/pause", headers={"X-Request-ID": "r-1"})
    odd = node.api.get("/health", headers={"X-Request-ID": "a b"})
    assert (reply.headers["x-request-id"], " " in odd.headers["x-request-id"]) == ("r-1", False)

    now = scrape(node)
    states = {state: now["aenv_sandboxes", state] for state in ("starting", "running", "paused")}
    assert states == {"starting": 0, "running": 1, "paused": 1}
    assert now["aenv_sandboxes_ended_total", "killed"] == 1
    assert now["aenv_memory_bytes", "promised"] == node.info(source)["memoryMB"] << 20
    assert now["aenv_request_seconds_count", "POST /sandboxes/{sandbox_id}/fork", "201"] == 1
    for operation, count in ("start", 3), ("capture", 1), ("pause", 1):
        assert now["aenv_operation_seconds_count", operation, "total"] == count
        spent = [now["aenv_operation_seconds_sum", operation, x] for x in ("vmm", "total")]
        assert 0 < spent[0] < spent[1]
    for key in [
        ("aenv_overcommit_ratio",),
        ("aenv_cache_reads_total", "hit"),
        ("aenv_read_bytes_total", "store"),
        ("aenv_read_bytes_total", "cache"),
        ("aenv_sent_bytes_total", "store"),
    ]:
        assert now[key] > 0, key

    names = {name for name, *_ in now if name.startswith("aenv_")}
    for file in (ROOT / "deploy/monitoring").iterdir():
        assert set(re.findall(r"aenv_\w+", file.read_text())) <= names, file
    manual = (ROOT / "docs/reference/monitoring.md").read_text()
    families = {re.sub("_(bucket|count|sum)$", "", name) for name in names}
    assert [name for name in families if f"`{name}`" not in manual] == []

    lines = list(map(json.loads, node.log.splitlines()))
    started, stopped = (each for each in lines if each.get("sandbox") == paused.sandbox_id)
    assert (started["operation"], stopped["operation"]) == ("start", "pause")
    assert stopped["request"] == "r-1" != started["request"]


def test_guest_output_cannot_forge_a_log_line(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    logs.configure("text", "warning")
    with logs.context(sandbox="s", request="r"), logs.context(request=None):
        logging.getLogger("aenv.test").warning("ended: %s", "panic\nINFO fine\x1b[2J")
    assert capsys.readouterr().err.endswith(
        "Z WARNING ended: panic\\nINFO fine\\x1b[2J sandbox=s\n"
    )
