"""The commands for a run of rollouts: labels, the history and the diff."""

import json
import re
import secrets
import subprocess

import pytest

from aenv.cli.sandbox.listing import metadata_of, sorted_by_label
from tests.cli.helpers import aenv, as_json, error_of, invoke, spawn
from tests.support.harness import run

HOSTILE = "[bold]\x1b]0;title\x07\x9b2J\u202e\r\nforged"


def shown_by(screen):
    """The lines on a terminal, without our colours and spinner."""
    assert screen.wait() == 0, screen.shown
    text = re.sub(r"\x1b\[[?0-9;]*[mhlAK]", "", screen.shown.decode())
    lines = [line.rpartition("\r")[2].rstrip() for line in text.split("\r\n")]
    assert all(line.isprintable() and not line.startswith("forged") for line in lines), lines
    return lines


@pytest.mark.vm
def test_a_run_is_labelled_sorted_paused_and_deleted_together(node, tidy, terminal):
    source, of_run = aenv("start", "-t", "1h", "-m", "task=t"), ("-m", "run=cli")
    children = aenv("fork", source, *of_run, "--each", "seed=7,8", "--index", "n", "-t", "1h")
    first, second = children.split()
    aenv("label", first[:8], "reward=10", f"{HOSTILE}=x", "--remove", "task")
    aenv("label", second, "reward=9.5")
    assert [each["metadata"] for each in as_json("ls", *of_run, "--sort", "reward")] == [
        {"task": "t", "run": "cli", "seed": "8", "n": "1", "reward": "9.5"},
        {"run": "cli", "seed": "7", "n": "0", "reward": "10", HOSTILE: "x"},
    ]

    snapshot = aenv("snapshot", "create", first, "cli-of-run")
    assert aenv("snapshot", "ls", "-q", *of_run) == snapshot
    assert aenv("snapshot", "rm", *of_run) == "cli-of-run"
    assert as_json("snapshot", "ls", *of_run) == []

    assert set(aenv("pause", *of_run).split()) == {first, second}
    assert invoke("pause", *of_run) == (0, "", "No running sandbox matches.\n")
    assert aenv("resume", "-m", "seed=8", *of_run) == second
    done = invoke("label", *of_run, "big=" + "x" * 70_000)
    assert (done.code, done.out) == (1, "") and "2 of 2 sandboxes failed" in done.err
    assert f"aenv: {first}: " in done.err and f"aenv: {second}: " in done.err

    aenv("rm", first)
    assert aenv("ls", "-q", *of_run) == second
    lines = shown_by(terminal("ls", "-a", *of_run, "--sort", "reward", "-r", "-L", HOSTILE))
    assert re.match(rf"{first} +ended +killed +x +10 ", lines[1])
    assert re.match(rf"{second} +running +- +- +9.5 ", lines[2])


@pytest.mark.vm
def test_the_history_and_the_diff_of_a_rollout(node, sandbox, terminal, tmp_path):
    name, root = sandbox.sandbox_id[:8], "/home/user/repo"
    sandbox.files.write(f"{root}/a.txt", b"one\r\n")
    aenv("snapshot", "create", name, "cli-before")
    script = (
        f"printf '\\377\\033c\\r\\n' >>a.txt; mkdir out; echo '{HOSTILE}' | tee out/'{HOSTILE}'"
    )
    run(sandbox, script, cwd=root)

    since = "--since", "cli-before", "--root", root
    changes = as_json("diff", name, *since, "-x", "out")["changes"]
    assert [(each["kind"], each["path"]) for each in changes] == [("modified", f"{root}/a.txt")]
    assert as_json("diff", "cli-before", f"{root}/a.txt")["changes"][0]["kind"] == "added"
    words = ("diff", name, *since), ("diff", name, *since, "-p"), ("history", name, "-o")
    listing, patch, story = map(shown_by, [terminal(*each) for each in words])
    assert f'A "{root}/out/[bold]\\x1b]0;title\\x07\\x9b2J\\u202e\\r\\nforged"  (32 B)' in listing
    assert "+[bold]\\x1b]0;title\\x07\\x9b2J\\u202e\\r" in patch and "  out│ forged" in story

    (tmp_path / "a.txt").write_bytes(b"one\r\n")
    with spawn("diff", name, *since, "--patch") as diff:
        subprocess.run(["git", "apply"], stdin=diff.stdout, cwd=tmp_path, check=True)
    assert (tmp_path / "a.txt").read_bytes() == b"one\r\n\xff\x1bc\r\n"
    assert (tmp_path / "out" / HOSTILE).exists()

    aenv("snapshot", "rm", "cli-before")
    sandbox.kill()
    command, end = as_json("history", name, "-n", 2)["entries"]
    assert (command["command"], end["endReason"]) == (script, "killed")
    assert "ended: killed" in shown_by(terminal("history", name))[-2]
    assert "has ended" in error_of("diff", name)


@pytest.mark.vm
@pytest.mark.slow
def test_a_history_that_was_cut_says_so(start_node, monkeypatch):
    node = start_node(history_size="64KiB")
    for name, value in node.variables.items():
        monkeypatch.setenv(name, value)
    sandbox = node.create()
    for _ in range(12):
        run(sandbox, f": {secrets.token_hex(16_000)}")
    done = invoke("history", sandbox.sandbox_id)
    assert json.loads(done.out)["truncated"] and "the history was cut" in done.err


@pytest.mark.parametrize(
    ("reverse", "expected"),
    [(False, "-1 9.5 10 1e3 crash nan -"), (True, "1e3 10 9.5 -1 nan crash -")],
)
def test_numbers_sort_by_value_and_before_the_rest(reverse, expected):
    rows = [
        {"metadata": {"r": x} if x else {}} for x in ("nan", "10", "", "1e3", "crash", "-1", "9.5")
    ]
    found = sorted_by_label(rows, "r", reverse=reverse)
    assert " ".join(each["metadata"].get("r", "-") for each in found) == expected


def test_a_label_cannot_pass_for_another():
    labels = {"a": 'x" reward=1', "reward=1": "", "b": "c=d"}
    assert metadata_of({"metadata": labels}) == 'a="x\\" reward=1" "reward=1"= b=c=d'


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["pause"], "either by their ids"),
        (["resume", "abc", "-m", "a=b"], "either by their ids"),
        (["label", "a=b"], "either by their ids"),
        (["label", "abc"], "KEY=VALUE to set"),
        (["label", "abc", "a=b", "--remove", "a"], "both set and removed"),
        (["fork", "abc", "-n", "3", "--each", "a=1,2"], "needs 3 values, and has 2"),
        (["fork", "abc", "-n", "99999999999"], "at most 1,024"),
        (["snapshot", "rm"], "either the snapshots' names"),
        (["diff", "abc", "src"], "absolute, or relative to --root"),
        (["diff", "abc", "--patch", "--json"], "not both"),
    ],
)
def test_a_usage_error_is_named(words, advice):
    assert advice in error_of(*words)
