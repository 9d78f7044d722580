"""`--record`, which lets a long run be done in parts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.record import git

pytestmark = pytest.mark.slow

TESTS = """
import os, pytest

@pytest.fixture
def dirty():
    yield
    assert "MENDED" in os.environ, "left a mount"

@pytest.mark.xdist_group("one")
@pytest.mark.parametrize("name", ["data@v1"])
def test_good(name): pass
def test_bad(): assert "MENDED" in os.environ, "wrong byte"
def test_leaks(dirty): pass
def test_needs_hardware(): pytest.skip("too slow when emulated")
"""


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "test_it.py").write_text(TESTS)
    (folder / ".gitignore").write_text("__pycache__\n")
    git(folder, "init")
    commit(folder)
    return folder


def commit(project):
    git(project, "add", ".")
    git(project, "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-m", "change")


def run(project, *arguments, **variables):
    """Return the exit status, the output and the names of the tests that ran."""
    record = project.with_name("record")
    before = len(record.read_text().splitlines()) if record.exists() else 0
    plugins = ["-p", "tests.support.record", "-p", "xdist.plugin", "-p", "no:cacheprovider"]
    variables |= {"PYTHONPATH": str(Path(__file__).parents[1]), "PATH": os.environ["PATH"]}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *plugins, f"--record={record}", *arguments],
        cwd=project,
        env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables},
        capture_output=True,
        text=True,
    )
    added = map(json.loads, record.read_text().splitlines()[before:])
    return done.returncode, done.stdout, {each["test"].split("::test_")[1] for each in added}


def test_a_second_part_runs_only_what_has_not_passed(project):
    status, output, ran = run(project, "--exitfirst")
    assert (status, ran) == (1, {"good[data@v1]", "bad"})
    assert "Of 4 tests: 1 passed, 1 failed, 0 not run, 2 left to run." in output

    status, output, ran = run(project, "--numprocesses=1", "--dist=loadgroup")
    assert (status, ran) == (1, {"bad", "leaks", "needs_hardware"})
    assert "failed: test_it.py::test_leaks: AssertionError: left a mount" in output
    assert "not run: test_it.py::test_needs_hardware: too slow when emulated" in output
    assert "Of 4 tests: 1 passed, 2 failed, 1 not run, 0 left to run." in output

    status, output, _ = run(project, MENDED="1")
    assert status == 0
    assert "Of 4 tests: 3 passed, 0 failed, 1 not run, 0 left to run." in output
    assert run(project, "-k", "good")[::2] == (0, set())


def test_a_pass_holds_only_for_the_same_code_and_settings(project):
    def runs_again(*arguments, **variables):
        return bool(run(project, "-k", "good", *arguments, **variables)[2])

    assert runs_again()
    assert runs_again(AENV_VMM="firecracker")
    (project / "new.py").write_text("one")
    assert runs_again()
    (project / "new.py").write_text("two")
    assert runs_again()
    commit(project)
    assert not runs_again("--record-since=HEAD~")
    assert runs_again("--record-since=HEAD")
