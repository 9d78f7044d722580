"""The commands that manage sandboxes, snapshots and templates."""

import json
import re

import pytest

from aenv.cli.output import seconds_until
from aenv.client.api import ApiError, connect
from tests.cli.helpers import aenv, as_json, error_of, invoke, spawn
from tests.support.harness import WAIT_TIMEOUT, eventually, size_of

pytestmark = pytest.mark.vm

HOSTILE = "[bold]:smile:\x1b]0;title\x07\x9b2J\u202e\n"
HOSTILE_AS_SHOWN = re.escape(r"[bold]:smile:\x1b]0;title\x07\x9b2J\u202e\n")


def test_the_lifecycle_of_a_sandbox_and_its_fork(node, tidy, terminal):
    label = "run=a b&c=%41"
    source = aenv("start", "-m", label, "-t", "1h")  # In a pipe it opens no shell.
    files = node.connect(source).files
    files.write("state", "first")
    snapshot = aenv("snapshot", "create", source[:8], "cli-step")
    files.write("state", "second")
    (child,) = aenv("fork", source[:8], "-t", "1h").split()
    assert aenv("ls", "-q", "-m", label).split() == [child, source]

    aenv("rollback", source[:8], snapshot[:8])
    assert node.connect(source).files.read("state") == "first"
    assert aenv("pause", child, child[:8]).split() == [child, child]
    assert [x["sandboxID"] for x in as_json("ls", "-s", "paused", "-m", label)] == [child]
    assert f"aenv resume {child}" in error_of("fork", child)
    aenv("timeout", source, "10d")
    assert seconds_until(as_json("ls", "-s", "running", "-m", label)[0]["endAt"]) > 9 * 86400

    def whole_tree():  # The fork's snapshot is committed in the background.
        tree = as_json("tree", source[:8])
        return [x["sandboxID"] for x in tree["snapshots"]][-3:] == [source, source, child] and tree

    *older, step, of_fork, of_pause = eventually(whole_tree)["snapshots"]
    assert (step["immutableID"], step["names"]) == (snapshot, ["cli-step:default"])
    assert of_pause["parentSnapshotID"] == of_fork["immutableID"]
    assert 0 < step["addedBytes"] == step["totalBytes"] - older[-1]["totalBytes"]
    assert step["totalBytes"] < size_of(node.store / "layers")
    drawn = terminal("tree", "cli-step")
    drawn.expect(rf"(?s)template .*base.*└─ .*{source}.*running.*└─ .*cli-step.* \+\d")
    assert "there is more" in invoke("tree", "--limit", 1).err

    assert [x["immutableID"] for x in as_json("snapshot", "ls", source[:8])] == [snapshot]
    assert "aenv snapshot ls" in error_of("snapshot", "rm", "base")
    assert aenv("snapshot", "rm", snapshot[:8]) == "cli-step"
    assert as_json("snapshot", "ls", source) == []

    with spawn("logs", "-f", source[:8]) as following:
        first = following.stdout.readline()
        done = invoke("rm", "no-such", source[:8])
        lines = [first, *following.stdout]
        assert following.wait(WAIT_TIMEOUT) == 0
    assert (done.code, done.out) == (1, f"{source}\n") and "aenv ls" in done.err
    assert b"".join(lines).decode() == aenv("logs", source) + "\n"
    assert "killed" in json.loads(lines[-1])["message"]
    assert aenv("rm", "-m", label) == child
    assert f"aenv logs {child}" in error_of("resume", child)


def test_tables_show_untrusted_text_as_text(node, tidy, terminal):
    sandbox_id = node.create(metadata={"cli": "odd", "x": HOSTILE}).sandbox_id
    screens = [terminal(name, "-m", "cli=odd", columns=200) for name in ("ls", "tree", "top")]
    for screen in screens:
        screen.expect(f"{sandbox_id}.*{HOSTILE_AS_SHOWN}")
    top = screens[-1]
    top.type("mq")
    for screen in screens:
        assert screen.wait() == 0 and screen.is_as_before
        assert not re.search("[\x07\x9b\u202e]", screen.shown.decode())
    top.expect(r"\x1b\[\?1049l")

    assert as_json("ls", "-m", "cli=odd")[0]["metadata"]["x"] == HOSTILE
    measured = eventually(lambda: as_json("top", "-m", "cli=odd")["sandboxes"][0]["metrics"])
    assert measured["memUsed"] > 0

    completing = {"_AENV_COMPLETE": "complete_bash", "COMP_CWORD": "2"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (completing | {"COMP_WORDS": f"aenv exec {sandbox_id[:8]}"}).items():
            patch.setenv(name, value)
        assert spawn().communicate(timeout=WAIT_TIMEOUT)[0].decode().split() == [sandbox_id]


def test_templates_and_nodes(node):
    assert "base" in aenv("template", "ls", "-q").split()
    assert aenv("template", "tag", "base", "cli") == "base:cli"
    assert any("cli" in each["tags"] for each in as_json("template", "builds", "base"))
    aenv("template", "rm", "base:cli")
    assert "aenv template ls" in error_of("start", "base:cli")
    assert "was not found" in error_of("template", "rm", "..")
    assert [each["nodeID"] for each in as_json("nodes")] == [node.describe()["nodeID"]]


def test_a_list_has_every_page(node, monkeypatch):
    monkeypatch.setattr("aenv.client.api.PAGE_SIZE", 1)
    tags = [f"cli-{number}" for number in range(3)]
    sandbox = node.create()
    try:
        aenv("snapshot", "create", sandbox.sandbox_id, "cli-pages", "--disk-only")
        aenv("template", "tag", "cli-pages", *tags)
        assert len(as_json("snapshot", "ls", sandbox.sandbox_id)) == 4
    finally:
        sandbox.kill()
        aenv("template", "rm", "cli-pages")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["rm", ""], "is empty"),
        (["rm"], "either by their ids"),
        (["start", ""], "is empty"),
        (["start", "base", "--cold", "alpine"], "not both"),
        (["start", "-m", "oops"], "NAME=VALUE"),
        (["start", "-m", "a=\udcff"], "must be UTF-8"),
        (["timeout", "abc", "soon"], "one of s, m, h, d"),
        (["paus"], "Did you mean 'pause'"),
    ],
)
def test_a_usage_error_is_named(node, words, advice):
    assert advice in " ".join(re.sub(r"\x1b\[.*?m|│", "", error_of(*words)).split())


@pytest.mark.parametrize(("method", "path"), [("GET", "/of-a-later-release"), ("PUT", "/nodes")])
def test_a_route_that_the_node_lacks_points_to_its_age(node, method, path):
    with connect() as client, pytest.raises(ApiError, match="may be older than this client"):
        client.call(method, path)
