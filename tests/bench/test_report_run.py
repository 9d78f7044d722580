"""`aenv bench --report` with real nodes and guests, on one CPU so that few levels fit."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from aenv.config import load_config
from tests.support.harness import WAIT_TIMEOUT

pytestmark = [pytest.mark.vm, pytest.mark.slow, pytest.mark.timeout(3600)]


@contextmanager
def bench(tmp_path, *options, **settings):
    """Run it as a terminal would, in a process group. It works in `tmp_path`."""
    (tmp_path / "assets").symlink_to(load_config().assets)
    # A host's proxy cannot be reached from the benchmark's namespace.
    settings |= {"AENV_ASSETS": str(tmp_path / "assets"), "http_proxy": "http://127.0.0.1:1"}
    command = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0))), sys.executable]
    command += ["-m", "aenv", "bench", "--report", tmp_path / "page.md", *options]
    with (
        (tmp_path / "json").open("w") as output,
        subprocess.Popen(
            command,
            env=os.environ | settings,
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()
            print(process.communicate()[1] if not process.stderr.closed else "")


def read_until(process, pattern):
    for line in process.stderr:
        print(line, end="")
        if re.search(pattern, line):
            return
    pytest.fail(f"the benchmark never printed {pattern!r}")


def page_of(tmp_path):
    return re.sub(r" +", " ", (tmp_path / "page.md").read_text())


def has_ended(processes):
    _, left = psutil.wait_procs(processes, WAIT_TIMEOUT)
    return all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_a_whole_run(tmp_path):
    with bench(tmp_path, "--rounds=1", "--json") as process:
        read_until(process, "^Wrote ")
        assert process.wait() == 0
    page, result = page_of(tmp_path), json.loads((tmp_path / "json").read_text())
    for name, levels in result["sweeps"].items():
        for level in levels:
            if reason := level["stopped_by"]:
                assert f"Not run: **{level['name']}** ({reason})" in page
                assert level["size"] > 5, name
            else:
                for span, times in level["spans"].items():
                    assert times["ms"]
                    assert f"| {level['name']} | {span} | {len(times['ms'])} | 0 |" in page
    assert "Not run: **fork of 100** (it needs 100" in page
    assert "| create, to the end of a first command |" in page
    assert ("(emulated)" in page) == result["emulated"]
    assert not re.search("Incomplete|Partly failed", page)
    assert not any(str(path) in page for path in (tmp_path, Path.cwd()))
    assert not list(tmp_path.glob("bench-*"))


def test_a_dead_node_and_then_ctrl_c_are_on_the_page_and_leave_nothing(tmp_path):
    with bench(tmp_path, "--only=create", "--only=fork", AENV_WORKERS="2") as process:
        read_until(process, "alone, [1-9]")
        children = psutil.Process(process.pid).children()
        next(each for each in children if "serve" in each.cmdline()).kill()
        read_until(process, "fork of 1, [1-9]")
        started = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        read_until(process, "^Wrote ")
        assert process.wait() == 130
    page = page_of(tmp_path)
    assert "Incomplete: the run was interrupted by SIGINT" in page
    assert re.search(r"Partly failed: 1\d errors", page)
    assert re.search(r"\| alone \| first command \| [1-9]\d* \| [1-9]", page)
    assert "Not run: **10 at once**" in page
    assert re.search(r"\| fork of 1 \| reply \| [1-9]\d* \| 0 \|", page)
    assert "Cut short: **fork of 1** (the run ended early)" in page
    assert has_ended(started)
    assert not list(tmp_path.glob("bench-*"))


def test_kill_9_leaves_a_draft_and_no_process(tmp_path):
    with bench(tmp_path, "--only=create") as process:
        read_until(process, "alone, [1-9]")
        started = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert has_ended(started)
    assert "Incomplete: the run is still going, or was killed" in page_of(tmp_path)
