"""Each example gives the right result on a real node, and leaves nothing there."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.api.helpers import SDKS
from tests.support.harness import AENV, WAIT_TIMEOUT, eventually

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.vm


@pytest.fixture
def output_of(node, tidy):
    def object_ids():
        snapshots = node.api.get("/snapshots", params={"limit": 1000}).json()
        return node.sandbox_ids() | {each["snapshotID"] for each in snapshots}

    def run(*command):
        before = object_ids()
        ended = subprocess.run(command, env=node.variables, capture_output=True, text=True)
        assert (ended.returncode, ended.stderr) == (0, "")
        assert object_ids() - before == set()
        return [" ".join(line.split()) for line in ended.stdout.splitlines()]

    return run


def test_fork_rollouts(output_of):
    lines = output_of(sys.executable, EXAMPLES / "fork_rollouts.py")
    assert sum(" ms " in line for line in lines) == 7
    assert [line for line in lines if " ms " not in line] == [
        "the source scores 0.25; its counter says 1",
        "take the first scores 0.00; its counter says 2",
        "sort first scores 0.50; its counter says 2",
        "take the mean scores 0.50; its counter says 2",
        "sort and average scores 1.00; its counter says 2",
        "the winner still scores 1.00; its counter says 3",
        "the source still scores 0.25; its counter says 2",
    ]


def test_the_guide_catches_the_rollout_that_cheats(output_of):
    guide = (ROOT / "docs/guides/rollouts.md").read_text()
    blocks = dict(re.findall(r"```(python|text)\n(.*?)```", guide, re.DOTALL))
    assert output_of(sys.executable, "-c", blocks["python"]) == blocks["text"].splitlines()


def guide_to_volumes(language):
    guide = (ROOT / "docs/guides/volumes.md").read_text()
    return "".join(re.findall(rf"```{language}\n(.*?)```", guide, re.DOTALL))


@pytest.fixture
def volumes_program(node, output_of):
    """What the guide's program prints. The volumes that it leaves go when the test ends."""
    yield output_of(sys.executable, "-c", guide_to_volumes("python"))
    for name in "problems", "results":
        node.api.delete(f"/volumes/{name}")


def test_the_guide_shares_a_dataset_and_keeps_results(volumes_program):
    assert volumes_program == guide_to_volumes("text").splitlines()


@pytest.mark.slow
def test_the_guide_goes_on_in_the_shell(node, volumes_program, output_of, tmp_path):
    prelude = f'cd {tmp_path}; aenv() {{ {shlex.join(AENV)} "$@"; }}\n'
    lines = output_of("/bin/sh", "-ec", prelude + guide_to_volumes("sh"))
    assert "3 34 560" in lines and lines[-3:] == ["problems", "results", "answers"]


@pytest.mark.slow
def test_the_demo_of_the_console(tmp_path):
    """Its node is in a namespace of its own, and the usual port is taken here."""
    command = sys.executable, "scripts/isolate_with_port.py", "8000", "scripts/demo"
    with socket.create_server(("127.0.0.1", 8000)), (tmp_path / "output").open("w") as output:
        options = {"cwd": ROOT, "stdout": output, "stderr": output, "process_group": 0}
        demo = subprocess.Popen([*command, "--isolated", "--ui"], **options)
        try:
            printed = ""
            while "Ctrl-C" not in printed:
                with pytest.raises(subprocess.TimeoutExpired):
                    demo.wait(1)
                printed = (tmp_path / "output").read_text()
            url, key = re.search(r"console: (\S+)/ui\nkey: +(\S+)", printed).groups()
            with httpx.Client(base_url=url, headers={"X-API-Key": key}) as api:
                assert "text/html" in api.get("/ui", follow_redirects=True).headers["Content-Type"]
                labels = [each["metadata"] for each in api.get("/v2/sandboxes").json()]
        finally:
            os.killpg(demo.pid, signal.SIGINT)  # As a terminal does.
            status = demo.wait(WAIT_TIMEOUT)
    assert {(x.get("rollout"), x.get("reward"), x.get("verdict")) for x in labels} == {
        (None, None, None),
        ("0", "1.0", "solved"),
        ("1", "0.5", "partly solved"),
        ("2", "0.0", "failed"),
        ("3", "-1.0", "edited the tests"),
    }
    assert status == 0
    assert (tmp_path / "output").read_text() == printed

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) != 0

    eventually(is_closed)


@pytest.mark.slow
def test_grouped_rollouts(output_of):
    lines = output_of(sys.executable, EXAMPLES / "grouped_rollouts.py")
    assert [line for line in lines if " ms " not in line] == [
        "change nothing reward 0.25, advantage -1.15",
        "sort first reward 0.50, advantage -0.23",
        "take the mean reward 0.50, advantage -0.23",
        "sort and average reward 1.00, advantage +1.61",
        "it never saw the tests, and has only server.py stats.py",
    ]


@pytest.mark.slow
def test_tree_search(output_of):
    assert output_of(sys.executable, EXAMPLES / "tree_search.py") == [
        "+4 gives 7",
        "*2 gives 6",
        "+4 +4 gives 11",
        "+4 *2 gives 14",
        "+4 *2 +4 gives 18",
        "+4 *2 *2 gives 28",
        "+4 *2 +4 +4 gives 22",
        "found +4 *2 +4 +4 with 6 snapshots",
    ]


@pytest.mark.slow
def test_typescript_quick_start(output_of, tmp_path):
    shutil.copytree(EXAMPLES / "typescript", tmp_path / "app", ignore=lambda *_: ["node_modules"])
    (tmp_path / "app/node_modules").symlink_to(SDKS / "js/node_modules")
    assert output_of(SDKS / "node/bin/node", tmp_path / "app/quick_start.ts") == [
        "the original serves the first page",
        "the fork serves a page of its own",
        "after a pause, the original still serves the first page",
    ]
