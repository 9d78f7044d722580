"""Builds each Dockerfile with aenv and with a real builder, and compares the two images."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.dockerfiles.contexts import FILES, Case, write_files
from tests.dockerfiles.generator import generate
from tests.dockerfiles.references import run_references
from tests.support import lan
from tests.support.harness import AENV, Node
from tests.support.oci import read_config, read_files
from tests.template.images.registry import busybox_layer, folder, layer, serve_registry

pytestmark = pytest.mark.vm

WRITTEN = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())
CASES = {name: Case(**fields) for name, fields in WRITTEN.items()}
SEED, COUNT = os.environ.get("SEED", "1"), int(os.environ.get("COUNT", 40))
GENERATED = {f"seed-{SEED}-{number}": generate(SEED, number) for number in range(COUNT)}
CONFIGURED = {
    "Env": ["PATH=/bin", "FROM_IMAGE=/image"],
    "User": "app",
    "WorkingDir": "/work",
    "Entrypoint": ["entry"],
    "Cmd": ["command"],
    "Labels": {"from": "image"},
    "ExposedPorts": {"22/tcp": {}},
    "Healthcheck": {"Test": ["CMD", "true"], "Retries": 3},
}


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """What stands for each `@name@`."""
    work = tmp_path_factory.mktemp("servers")
    write_files(work / "files", FILES)
    with (
        serve_registry(work, work / "storage") as registry,
        lan.serve_folder(work / "files") as url,
    ):
        triggers = {"OnBuild": ["RUN echo yes > /triggered"]}
        yield {
            "url": url,
            "busybox": registry.push("busybox", busybox_layer()),
            "configured": registry.push(
                "configured", busybox_layer(), layer(folder("work")), config=CONFIGURED
            ),
            "triggering": registry.push("on", busybox_layer(), config=triggers, flavour="docker"),
        }


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    with run_references(tmp_path_factory.mktemp("builders"), tmp_path_factory.getbasetemp()) as it:
        yield it


@pytest.fixture(scope="module")
def aenv(tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("node") / "home", guests_may_reach=[lan.ADDRESS]).start()
    env = os.environ | node.variables
    yield lambda *words: subprocess.run([*AENV, *words], env=env, capture_output=True, text=True)
    assert node.stop() == 0 and "Traceback" not in node.log, node.log
    shutil.rmtree(node.home)


@pytest.mark.parametrize("name", [*CASES, *GENERATED])
def test_aenv_builds_what_docker_builds(name, names, references, aenv, tmp_path):
    case, context = (CASES | GENERATED)[name], tmp_path / "context"
    values = names | {"context": str(context)}
    text, *options = (
        re.sub(r"@(\w+)@", lambda x: values[x[1]], y) for y in (case.text, *case.options)
    )
    write_files(context, FILES | case.files | {"Dockerfile": text})
    print(text, case.files)

    expected = references.build(case.builder, context, options, tmp_path / "theirs")
    assert case.fails in (None, bool(expected.returncode)), expected.stderr
    built = aenv("build", context, "--name=case", "--disk-only", *options)
    assert bool(built.returncode) == bool(expected.returncode), built.stderr + expected.stderr
    if built.returncode:
        assert re.search(r"line \d+|there is no stage", built.stderr)
        return
    exported = aenv("export", "case", f"oci:{tmp_path / 'ours'}")
    assert exported.returncode == 0, exported.stderr
    ours, theirs = (describe(tmp_path / side) for side in ("ours", "theirs"))
    keys = sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
    assert not keys, "".join(f"\n{k}\n  aenv: {ours.get(k)}\n  real: {theirs.get(k)}" for k in keys)


def describe(layout):
    """An image's files and configuration. Where there are two ways to say nothing, neither is."""
    config = {name: value for name, value in read_config(layout).items() if value}
    config.pop("ArgsEscaped", None)  # Only Windows reads it.
    for name, default in {"WorkingDir": "/", "User": "root"}.items():
        config.setdefault(name, default)
    return read_files(layout) | config
