"""Tables, trees and prefixes, with no node."""

import pytest
from rich.console import Console

from aenv.cli.lookup import expand_prefix
from aenv.cli.node.verify import format_report
from aenv.cli.output import print_error, spinner, table
from aenv.cli.sandbox.listing import SANDBOX_COLUMNS
from aenv.cli.snapshot.tree import LineageTree
from aenv.errors import AenvError, InvalidRequest, NotFound
from aenv.storage.verify_store import Problem, Report

TIME = "2020-01-01T00:00:00.000Z"


def sandbox(name, began_as, source=None):
    return {
        "sandboxID": name,
        "parentSnapshotID": began_as,
        "parentSandboxID": source,
        "state": "running",
        "startedAt": TIME,
        "endAt": TIME,
        "metadata": {},
        "templateID": "t" * 20,
        "cpuCount": 2,
        "memoryMB": 512,
        "nodeID": "node01",
    }


def snapshot(name, parent=None, source=None):
    return {
        "immutableID": name,
        "parentSnapshotID": parent,
        "sandboxID": source,
        "names": [],
        "createdAt": TIME,
        "hasMemory": True,
        "addedBytes": 1536,
    }


def drawn(graph):
    return [line.plain for line in graph.lines()]


@pytest.mark.parametrize("width", [50, 80, 200])
def test_a_table_fits_and_keeps_ids_whole(width):
    row = sandbox("a" * 20, "s") | {"metadata": {"key": "値" * 10_000}}
    screen = Console(width=width, color_system=None)
    with screen.capture() as shown:
        screen.print(table(SANDBOX_COLUMNS, [row], width))
    _, line = shown.get().splitlines()
    assert line.startswith("a" * 20 + "  running") and "key=値" in line


def test_an_error_cannot_control_the_terminal(capsys):
    print_error(AenvError("tar: \x1b[2J\rx\nnext"))
    assert capsys.readouterr().err == "aenv: tar: \\x1b[2J\\rx\nnext\n"


def test_results_reach_a_pipe_beside_a_spinner(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with spinner("Pausing"):
        print("id")
    assert capsys.readouterr().out == "id\n"


def test_a_damaged_store_cannot_control_the_terminal():
    problem = Problem("layers/x", "damaged", "layers/\x1b[2J is damaged", [])
    assert format_report(Report({"layers": 2}, 0, [problem])).splitlines() == [
        "layers/\\x1b[2J is damaged",
        "1 problem in 2 objects",
    ]


def test_a_prefix_must_fit_one_id():
    ids = ["abc", "abd", "abd"]
    assert expand_prefix("abd", ids, "sandbox", "aenv ls") == "abd"
    with pytest.raises(InvalidRequest, match="abc, abd"):
        expand_prefix("ab", ids, "sandbox", "aenv ls")
    with pytest.raises(NotFound, match="aenv ls"):
        expand_prefix("b", ids, "sandbox", "aenv ls")


def test_a_tree_bridges_what_has_ended_or_is_not_committed():
    graph = LineageTree(
        {
            "snapshots": [snapshot("base"), snapshot("fork", "base", "gone")],
            "sandboxes": [
                sandbox("child", "fork", "gone"),
                sandbox("grandchild", "sealed", "child"),
                sandbox("cousin", "base"),
                sandbox("orphan", "collected", "forgotten"),
            ],
        }
    )
    line = [
        "template base +1.5 KiB",
        "├─ gone ended",
        "│  └─ snapshot fork +1.5 KiB",
        "│     └─ child running",
        "│        └─ grandchild running",
    ]
    assert drawn(graph) == [*line, "└─ cousin running", "orphan running"]
    graph.narrow_to(graph.find("ch"))
    assert drawn(graph) == [each.replace("├", "└").replace("│", " ") for each in line]


def test_a_long_chain_of_forks_stays_on_the_screen():
    chain = [snapshot(f"s{n}", f"s{n - 1}", f"b{n}") for n in range(600)]
    lines = drawn(LineageTree({"snapshots": chain, "sandboxes": []}))
    assert len(lines) == 1200 and max(map(len, lines)) < 80
