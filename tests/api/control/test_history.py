"""A sandbox's history, as its user reads it."""

import json
import subprocess

import pytest
from e2b import CommandExitException, PtySize, TimeoutException

from aenv.sandbox.command_record import EXCERPT_SIZE
from tests.support.harness import AENV, eventually, run

pytestmark = pytest.mark.vm


def history(node, sandbox, **query):
    reply = node.api.get(f"/sandboxes/{sandbox.sandbox_id}/history", params=query)
    return reply.raise_for_status().json()


def outline(node, sandbox):
    entries = history(node, sandbox)["entries"]
    return [each["command"] or each.get("event") or each["action"] for each in entries]


def last(node, sandbox):
    (entry,) = history(node, sandbox, limit=1)["entries"]
    return entry


def test_it_records_commands_and_files(node, sandbox):
    sandbox.files.write("a/b.txt", "four")
    sandbox.files.make_dir("/tmp/c", user="root")
    sandbox.files.rename("a/b.txt", "/tmp/c/d")
    sandbox.files.remove("/tmp/c/d")
    with pytest.raises(CommandExitException):
        run(sandbox, script := "seq 20000; echo é >&2; sleep 0.2; exit 3", cwd="/tmp", user="root")

    whole = history(node, sandbox)
    assert (whole["enabled"], whole["truncated"], whole["dropped"]) == (True, False, 0)
    started, *files, command = whole["entries"]
    assert [each["index"] for each in whole["entries"]] == list(range(6))
    assert (started["event"], started["sandboxID"]) == ("started", sandbox.sandbox_id)
    assert [(x["action"], x["path"], x["user"]) for x in files] == [
        ("write", "/home/user/a/b.txt", "user"),
        ("mkdir", "/tmp/c", "root"),
        ("move", "/home/user/a/b.txt", "user"),
        ("remove", "/tmp/c/d", "user"),
    ]
    assert (files[0]["bytes"], files[2]["destination"]) == (4, "/tmp/c/d")
    expected = {"command": script, "user": "root", "cwd": "/tmp", "exitCode": 3}
    assert command.items() >= {**expected, "outcome": "exited", "terminal": False}.items()
    assert command["durationMs"] >= 200 and command["sawAllOutput"]
    output = "".join(f"{number}\n" for number in range(1, 20001))
    assert command["stdout"] == {
        "head": output[:EXCERPT_SIZE],
        "tail": output[-EXCERPT_SIZE:],
        "bytes": len(output),
        "omittedBytes": len(output) - 2 * EXCERPT_SIZE,
    }
    assert command["stderr"] == {"head": "é\n", "tail": "", "bytes": 3, "omittedBytes": 0}
    assert history(node, sandbox, after=3)["entries"] == [files[3], command]


def test_it_records_how_a_command_ends_even_if_nobody_waits(node, sandbox):
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 100", timeout=1)
    eventually(lambda: last(node, sandbox)["outcome"] == "timeout")

    waiting = "echo early; read -r; echo late; exit 7"
    process = sandbox.commands.run(waiting, background=True, stdin=True, timeout=0)
    eventually(lambda: last(node, sandbox)["stdout"]["head"] == "early\n")
    assert (last(node, sandbox)["outcome"], last(node, sandbox)["exitCode"]) == ("running", None)
    process.disconnect()
    sandbox.commands.send_stdin(process.pid, "typed-in\n")
    eventually(lambda: last(node, sandbox)["exitCode"] == 7)
    assert not last(node, sandbox)["sawAllOutput"]

    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0)
    terminal.kill()
    eventually(lambda: last(node, sandbox)["outcome"] == "signaled")
    assert (last(node, sandbox)["terminal"], last(node, sandbox)["exitCode"]) == (True, -1)
    assert "typed-in" not in json.dumps(history(node, sandbox))


def test_it_never_records_the_values_of_variables(node, tidy):
    sandbox = node.create(envs={"OF_SANDBOX": "sk-first-secret"})
    run(sandbox, "echo $OWN >kept; env >&2", envs={"OWN": "sk-second-secret"})
    run(sandbox, "cat kept; echo sk-first-secret")
    sandbox.files.write("/tmp/sk-first-secret/a", "")
    sandbox.files.rename("/tmp/sk-first-secret/a", "/tmp/sk-second-secret")
    run(sandbox, "pwd", cwd="/tmp/sk-first-secret")
    words = "exec", "-e", "Q=it's-secret", sandbox.sandbox_id, "--", "echo", "it's-secret"
    subprocess.run([*AENV, *words], check=True, stdin=subprocess.DEVNULL)
    recorded = history(node, sandbox)
    assert "echo '${Q}'" in recorded["entries"][-1]["command"]
    assert "-secret" not in json.dumps(recorded)
    assert "OWN=${OWN}\n" in recorded["entries"][1]["stderr"]["head"]
    assert recorded["entries"][2]["command"] == "cat kept; echo ${OF_SANDBOX}"
    assert recorded["entries"][2]["stdout"]["head"] == "${OWN}\n${OF_SANDBOX}\n"


def test_it_follows_a_fork_a_pause_a_rollback_and_the_end(node, sandbox):
    run(sandbox, ": set-up")
    (child,) = sandbox.fork(count=1, timeout=3600)
    run(sandbox, ": only the parent")
    process = child.commands.run("read -r; exit 5", background=True, stdin=True, timeout=0)
    inherited = ["started", ": set-up", "captured"]
    assert outline(node, sandbox) == [*inherited, ": only the parent"]
    owners = [each["sandboxID"] for each in history(node, child)["entries"]]
    assert owners == [sandbox.sandbox_id] * 3 + [child.sandbox_id] * 2

    child.pause()
    until_pause = [*inherited, "forked", "read -r; exit 5", "paused"]
    assert outline(node, child) == until_pause
    assert node.info(child)["state"] == "paused"
    again = child.connect().commands.connect(process.pid)
    child.commands.send_stdin(process.pid, "\n")
    with pytest.raises(CommandExitException):
        again.wait()
    assert history(node, child)["entries"][4]["exitCode"] == 5
    assert outline(node, child) == [*until_pause, "resumed"]

    node.api.post(f"/sandboxes/{child.sandbox_id}/rollback").raise_for_status()
    run(child, ": again")
    child.kill()
    assert outline(node, child) == [*inherited, "rolled_back", ": again", "ended"]
    assert last(node, child)["endReason"] == "killed"


@pytest.mark.slow
def test_it_outlasts_a_restart_and_can_be_cut_or_turned_off(start_node):
    node = start_node(history_size="64KiB")
    running, paused, ended = (node.create() for _ in range(3))
    for sandbox in running, paused, ended:
        run(sandbox, ": work")
    paused.pause()
    ended.kill()
    node.stop()
    node.start()
    run(running, ": more")
    assert outline(node, running) == ["started", ": work", "suspended", "resumed", ": more"]
    assert outline(node, ended) == ["started", ": work", "ended"]
    node.api.post("/teams", json={"name": "other"}).raise_for_status()
    other = {"X-API-Key": node.api.post("/api-keys", json={"team": "other"}).json()["apiKey"]}
    assert node.api.get(f"/sandboxes/{ended.sandbox_id}/history", headers=other).status_code == 404
    assert outline(node, paused) == ["started", ": work", "paused"]
    paused.kill()
    assert outline(node, paused) == ["started", ": work", "paused", "ended"]

    for number in range(4):
        run(running, f": {number} {'x' * 40_000}")
    cut = history(node, running)
    assert cut["truncated"]
    assert [each["index"] for each in cut["entries"]] == [cut["dropped"]] == [8]

    node.stop()
    node.settings["history_size"] = "0B"
    node.start()
    run(running, ": unseen")
    assert history(node, running) == {
        "entries": [],
        "enabled": False,
        "truncated": False,
        "dropped": 0,
    }
    node.stop()
    del node.settings["history_size"]
    node.start()
    run(running, ": seen")
    assert outline(node, running) == ["resumed", ": seen"]
    assert history(node, running)["truncated"]
