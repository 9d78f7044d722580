"""What is refused in a task's Compose file, and what of it reaches the build."""

import pytest
import yaml

from aenv.errors import InvalidRequest
from aenv.integrations.harbor.compose_files import ComposeFile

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
def read(tmp_path):
    def read(text):
        (tmp_path / "docker-compose.yaml").write_text(text)
        (file := ComposeFile(tmp_path / "docker-compose.yaml")).check({"LOGS": "/logs/agent"})
        return file

    return read


def test_the_build_gets_no_variable_that_only_a_running_service_needs(read):
    file = read(FINE)
    assert {"VERSION", "PASSED", "TOKEN", "FLAVOUR", "LOGS"} <= file.variables()
    assert yaml.safe_load(file.for_build())["services"] == {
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
        ("    command: a: b", "mapping values are not allowed"),
    ],
)
def test_what_cannot_work_is_refused_with_its_file_and_line(read, line, words):
    with pytest.raises(InvalidRequest, match=rf"docker-compose\.yaml: line 4: .*{words}"):
        read(f"services:\n  main:\n    image: x\n{line}\n")
