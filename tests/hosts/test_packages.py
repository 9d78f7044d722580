"""A wheel and a git URL, installed outside the checkout, are all of aenv."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from aenv.api.web.console import STATIC
from tests.api.helpers import SDKS
from tests.support.harness import WAIT_TIMEOUT, Node

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.vm, pytest.mark.slow, pytest.mark.timeout(20 * WAIT_TIMEOUT)]


def output_of(*command, cwd, **variables):
    variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    return subprocess.check_output(command, cwd=cwd, env=variables, text=True)


@pytest.fixture(params=["wheel", "git"])
def venv(request, tmp_path):
    """A virtual environment with aenv and only what it declares. Git gives the last commit."""
    wheels, venv = SDKS / "pinned", tmp_path / "venv"
    assert wheels.exists(), "run scripts/install-sdks pinned"

    def pip(*arguments):
        offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels.as_uri(), "PIP_COMPILE": "0"}
        output_of(sys.executable, "-m", "pip", *arguments, cwd=tmp_path, **offline)

    source = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        pip("wheel", "--no-deps", ROOT)
        (source,) = tmp_path.glob("aenv-*.whl")
    output_of(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    pip("--python", venv / "bin/python", "install", source)
    return venv


def test_an_install_runs_the_demo_and_serves_the_console(venv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # In the checkout, `python -m` would find its package.
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (installed,) = venv.glob("lib/*/site-packages")
    tracked = output_of("git", "ls-tree", "-r", "--name-only", "HEAD", "aenv", cwd=ROOT).split()
    compiled = ["aenv/vm/agent/agent", "aenv/vm/isolation/libspawn.so"]
    assert [name for name in tracked + compiled if not (installed / name).exists()] == []

    output_of(venv / "bin/aenv", "setup", cwd=tmp_path)
    node = Node(tmp_path / "home", aenv=[venv / "bin/aenv"])
    try:
        node.start()
        job = venv / "bin/python", ROOT / "examples/fork_rollouts.py"
        assert "the winner still scores 1.00" in output_of(*job, cwd=tmp_path, **node.variables)

        with httpx.Client(base_url=node.url, timeout=WAIT_TIMEOUT, trust_env=False) as web:
            named = re.findall(r'(?:href|src)="/ui/static/([^"]+)"', web.get("/ui").text)
            assert {STATIC / name for name in [*named, "index.html"]} == set(STATIC.rglob("*.*"))
            for name in named:
                packaged = installed / STATIC.relative_to(ROOT) / name
                assert web.get(f"/ui/static/{name}").content == packaged.read_bytes()
    finally:
        status = node.stop()
    assert status == 0 and "Traceback" not in node.log, node.log
