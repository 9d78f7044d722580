"""What is refused in a task's Compose file, and what of it reaches the build."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from aenv.errors import InvalidRequest
from aenv.integrations.harbor.compose_sources import ComposeSources
from tests.support.docker import PACKAGES

FINE = """
x-common: &common
  image: "db:${VERSION:-1}"
  environment: [PASSED, SET=$TOKEN, "PRICE=$$5"]
services:
  main:
    build: {context: ., args: {FLAVOUR: null, FIXED: 1}}
    volumes: [./data:/data:ro, named:/n, /anonymous, /var/run/docker.sock:/s, "${LOGS}:/l"]
    ports: !override ["80"]
  db:
    <<: *common
    platform: linux/amd64
volumes: {named: {external: false}}
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "environment"


@pytest.fixture
def read(folder):
    def read(text, others=None):
        for name, content in {"docker-compose.yaml": text, **(others or {})}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content)
        return ComposeSources(folder, [folder / "docker-compose.yaml"], {"LOGS": "/logs/agent"})

    return read


def test_the_build_gets_no_variable_that_only_a_running_service_needs(read):
    sources = read(FINE)
    assert {"VERSION", "PASSED", "TOKEN", "FLAVOUR", "LOGS"} <= sources.variables()
    (text,), variables = sources.for_build()
    assert variables == {"VERSION", "FLAVOUR"}
    assert yaml.safe_load(text)["services"] == {
        "main": {"build": {"context": ".", "args": {"FLAVOUR": None, "FIXED": 1}}},
        "db": {"image": "db:${VERSION:-1}", "platform": "linux/amd64"},
    }


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("    gpus: all", "services.main.gpus is not supported"),
        ("    deploy: {resources: {reservations: {devices: []}}}", "reservations.devices is not"),
        ("    runtime: nvidia", "runtime: nvidia is not"),
        ("    platform: linux/arm64", "linux/arm64 is not"),
        ("    extra_hosts: ['host:host-gateway']", "host-gateway is not"),
        ("    volumes: [../tests:/tests]", "../tests is not supported, as it is outside"),
        ("    volumes: ['${UNSET:-/home/me}/x:/x']", "/home/me/x is not"),
        ("    volumes: [{type: bind, source: ~/x, target: /x}]", "source: ~/x is not"),
        ("    build: {context: ..}", "build.context: .. is not"),
        ("    env_file: [{path: /etc/secrets}]", "/etc/secrets is not"),
        ("networks: {shared: {external: true}}", "networks.shared.external is not"),
        ("secrets: {key: {file: ../key}}", "secrets.key.file"),
        ("networks: {shared: {external: {name: n}}}", "networks.shared.external is not"),
        ("include: [../other.yaml]", "include.0: ../other.yaml is not"),
        ("include: ['oci://example/stack']", "include.0: oci://example/stack is not"),
        ("include: [docker-compose.yaml]", "include.0 leads round in a circle"),
        ("    extends: main", "extends leads round in a circle"),
        ("    extends: {file: gone.yaml, service: a}", "extends.file: gone.yaml is not"),
        ("    command: a: b", "mapping values are not allowed"),
    ],
)
def test_what_cannot_work_is_refused_with_its_file_and_line(read, line, words):
    with pytest.raises(InvalidRequest, match=rf"docker-compose\.yaml: line 4: .*{words}"):
        read(f"services:\n  main:\n    image: x\n{line}\n")


def test_a_link_may_not_lead_out_of_the_task(read, folder):
    read(text := "services: {main: {volumes: [./link/x:/x]}}")
    (folder / "link").symlink_to("inside")
    read(text)
    (folder / "link").unlink()
    (folder / "link").symlink_to("../tests")
    with pytest.raises(InvalidRequest, match=r"line 1: .*\./link/x is not supported"):
        read(text)


MOUNT = "services:\n  db: {image: x, volumes: ['%s:/x']}\n"
EXTENDS = "services: {main: {extends: {file: %s, service: db}}}"
ONE_UP, TWO_UP = MOUNT % "../data", MOUNT % "../../data"
# The main file, the others, and the one that mounts something outside the task.
PROJECTS = [
    ("include: [a/b.yaml]", {"a/b.yaml": ONE_UP}, None),
    ("include: [a/b.yaml]", {"a/b.yaml": TWO_UP}, "a/b.yaml"),
    ("include: [{path: a/b.yaml, project_directory: .}]", {"a/b.yaml": ONE_UP}, "a/b.yaml"),
    ("include: [{path: [a/b.yaml, c.yaml]}]", {"a/b.yaml": ONE_UP, "c.yaml": ONE_UP}, None),
    ("include: [{path: [c.yaml, a/b.yaml]}]", {"a/b.yaml": ONE_UP, "c.yaml": "x-a: 1"}, "a/b.yaml"),
    ("include: [a/b.yaml]", {"a/b.yaml": "include: [c.yaml]", "a/c.yaml": TWO_UP}, "a/c.yaml"),
    (EXTENDS % "a/b.yaml", {"a/b.yaml": ONE_UP}, None),
    (EXTENDS % "a/b.yaml", {"a/b.yaml": TWO_UP}, "a/b.yaml"),
    (EXTENDS % "b.yaml", {"b.yaml": MOUNT % "./d" + "  unused: {volumes: [/x:/x]}"}, None),
    (
        EXTENDS % "b.yaml",
        {"b.yaml": ONE_UP.replace("db", "base") + "  db: {extends: base}"},
        "b.yaml",
    ),
    (MOUNT % "${DATA:-./data}", {".env": "UP=..\nDATA=${UP}/data"}, "docker-compose.yaml"),
    (MOUNT % "${DATA:-/data}", {".env": "DATA=./data"}, None),
    (MOUNT % "$LOGS", {".env": "LOGS=/data"}, None),
    ("include: [a/b.yaml]", {"a/b.yaml": MOUNT % "${D:-./d}", "a/.env": "D=/d"}, "a/b.yaml"),
    ("include: [a/b.yaml]", {"a/b.yaml": MOUNT % "$D", "a/.env": "D=/d", ".env": "D=./d"}, None),
    ("include: [{path: b.yaml, env_file: e}]", {"b.yaml": MOUNT % "$D", "e": "D=/d"}, "b.yaml"),
]


@pytest.mark.parametrize(("text", "others", "at_fault"), PROJECTS, ids=range(len(PROJECTS)))
def test_included_and_extended_files_and_their_variables_count(read, text, others, at_fault):
    if at_fault is None:
        assert read(text, others).files
    else:
        with pytest.raises(InvalidRequest, match=f"environment/{at_fault}: line 2: .*is outside"):
            read(text, others)


@pytest.mark.slow
@pytest.mark.parametrize(("text", "others", "at_fault"), PROJECTS, ids=range(len(PROJECTS)))
def test_the_real_compose_reads_them_so(read, folder, text, others, at_fault):
    with suppress(InvalidRequest):
        read(text, others)
    program = PACKAGES / "libexec/docker/cli-plugins/docker-compose"
    assert program.exists(), "run scripts/install-sdks docker"
    command = [program, "config", "--format=json"]
    model = json.loads(subprocess.check_output(command, cwd=folder, env={"LOGS": "/logs/agent"}))
    sources = [Path(x["source"]) for each in model["services"].values() for x in each["volumes"]]
    is_inside = [x.is_relative_to(folder) or x.is_relative_to("/logs") for x in sources]
    assert sources and all(is_inside) == (at_fault is None)


def test_what_another_file_needs_reaches_compose(read):
    base = "services: {db: {image: $IMAGE, mem_limit: 1g, environment: [KEY], volumes: [v:/v]}}"
    sources = read(
        text := EXTENDS % "b.yaml" + "\nvolumes: {v: }", {"b.yaml": base, ".env": "A=$B"}
    )
    assert sources.for_build() == ([text], {"IMAGE", "KEY", "B"})
    assert sources.limited_services == {"main"}
