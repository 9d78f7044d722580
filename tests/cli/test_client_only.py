"""The package as a client: without root, off Linux, and without what only a node needs."""

import importlib.metadata
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.cli.helpers import aenv, error_of

ROOT = Path(__file__).parents[2]

# Python and the checkout may lie where only root can look, so it keeps the right to read.
AS_NOBODY = (
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
)
CLIENT = """
import json, platform, sys
sys.modules.update(dict.fromkeys(json.loads(sys.argv[1])))  # To import any of these fails.
platform.machine = lambda: "arm64"
from aenv.cli import app
for words in json.loads(sys.argv[2]):
    assert not app(words, standalone_mode=False)
print(json.dumps([name for name, module in sys.modules.items() if module]))
import aenv.cli.template.local_image  # For `aenv pull` of a local image.
import aenv.vm.assets.docker  # For `aenv build-docker`.
"""


def requirements(**platform):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    parsed = map(Requirement, listed)
    return {each.name for each in parsed if not each.marker or each.marker.evaluate(platform)}


def test_elsewhere_only_a_clients_libraries_are_installed():
    clients = {"e2b", "e2b-dockerfile-utils", "httpx", "packaging", "pydantic", "rich", "typer"}
    for system, machine in ("darwin", "x86_64"), ("win32", "AMD64"), ("linux", "aarch64"):
        assert requirements(sys_platform=system, platform_machine=machine) == clients


def check_as_client(*commands):
    # httpx and pydantic bring these along.
    brought = {"certifi", "h11", "typing-extensions"}
    absent = requirements() - requirements(sys_platform="darwin") - brought
    modules = importlib.metadata.packages_distributions().items()
    blocked = [name for name, owners in modules if canonicalize_name(owners[0]) in absent]
    assert {"trio", "boto3", "blake3"} <= set(blocked)
    arguments = json.dumps(blocked), json.dumps(commands)
    done = subprocess.run(
        [*AS_NOBODY, sys.executable, "-c", CLIENT, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    loaded = json.loads(done.stdout.splitlines()[-1])
    ours = {name.split(".")[1] for name in loaded if name.startswith("aenv.")}
    assert ours <= {"cli", "client", "config", "errors"}


def test_the_help_needs_neither_root_nor_a_nodes_code():
    check_as_client(["--help"])


@pytest.mark.vm
def test_client_commands_need_neither_root_nor_a_nodes_code(node):
    check_as_client(["--help"], ["ls"], ["tree"], ["top"], ["auth"], ["template", "ls"])


@pytest.mark.vm
@pytest.mark.slow
def test_volumes_need_neither_root_nor_a_nodes_code(node, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/file").write_text("sent")
    tmp_path.chmod(0o777)
    check_as_client(
        ["volume", "create", "as-client", "--size", "16MiB", "--from", f"{tmp_path}/in"],
        ["volume", "cp", "as-client:file", str(tmp_path)],
        ["volume", "delete", "as-client"],
    )
    assert (tmp_path / "file").read_text() == "sent"


def test_only_the_public_classes_load_the_sdk():
    script = """if True:
        import sys, aenv.client.api
        assert not {"e2b", "httpx"} & sys.modules.keys()
        from aenv.client import *
        ours = {name.split(".")[1] for name in sys.modules if name.startswith("aenv.")}
        assert "e2b" in sys.modules and ours == {"client", "errors"}, ours
    """
    subprocess.run([*AS_NOBODY, sys.executable, "-c", script], check=True)


def test_a_hosts_commands_say_why_they_cannot_run_elsewhere(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert "needs Linux on x86_64" in error_of("serve", "--listen", "127.0.0.1:0")
    assert "Needs Linux" in aenv("--help")


def test_a_command_loads_only_its_own_module():
    script = "import sys, aenv.cli; aenv.cli.app(['ls', '-h'], standalone_mode=False); "
    script += "assert not {'httpx', 'aenv.config', 'aenv.cli.sandbox.cp'} & sys.modules.keys()"
    assert b"--quiet" in re.sub(
        rb"\x1b\[.*?m", b"", subprocess.check_output([sys.executable, "-c", script])
    )
