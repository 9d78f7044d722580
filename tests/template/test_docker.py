"""Docker inside a sandbox of the template that `aenv build-docker` makes."""

import httpx
import pytest

from tests.api.envd.test_kill_tree import check_a_tree_is_killed
from tests.support.harness import WAIT_TIMEOUT, eventually

pytestmark = [pytest.mark.vm, pytest.mark.slow, pytest.mark.timeout(20 * WAIT_TIMEOUT)]

# The client counts over one connection, which it never opens again.
COMPOSE = """
services:
  server:
    build: .
    command: sh -c 'httpd -p 80 -h /app; sleep 99999 | nc -l -p 7 > /app/count'
    ports: ["8080:80"]
    healthcheck: {test: "netstat -ltn | grep -q ':7 '", interval: 15s, retries: 99}
  client:
    image: IMAGE
    command: sh -c 'i=0; while echo $$((i += 1)); do sleep 1; done | nc server 7'
    depends_on: {server: {condition: service_healthy}}
"""


def run(sandbox, command):
    return sandbox.commands.run(command, timeout=10 * WAIT_TIMEOUT).stdout.strip()


def test_build_run_and_a_stack_that_survives_pause_and_fork(docker_node):
    node, image = docker_node, docker_node.image
    sandbox = node.create("docker")
    assert run(sandbox, "docker info --format '{{.Driver}} {{.CgroupVersion}}'") == "overlay2 2"
    sandbox.files.write("app/Dockerfile", f"FROM {image}\nRUN echo built > index.html\n")
    sandbox.files.write("app/compose.yaml", COMPOSE.replace("IMAGE", image))
    outside = f"wget -qO- http://{node.registry.address}/v2/"
    built = f"docker build -t app app && docker run --rm --init -m 64m app sh -c 'cat *; {outside}'"
    assert run(sandbox, built).split() == ["built", "{}"]
    run(sandbox, "cd app && docker compose up --detach --wait")
    check_a_tree_is_killed(sandbox)

    def count(each):
        headers = {"E2b-Sandbox-Id": each.sandbox_id, "E2b-Sandbox-Port": "8080"}
        reply = httpx.get(f"{node.url}/count", headers=headers, timeout=WAIT_TIMEOUT)
        numbers = list(map(int, reply.raise_for_status().text.split()))
        assert numbers == list(range(1, len(numbers) + 1))
        return len(numbers)

    def goes_on_counting(each):
        before = count(each)
        eventually(lambda: count(each) > before + 1, "the count to rise")

    goes_on_counting(sandbox)
    sandbox.pause()
    goes_on_counting(node.connect(sandbox))
    for child in sandbox.fork(count=2, timeout=3600):
        goes_on_counting(child)
        assert run(child, "docker exec app-client-1 wget -qO- http://server/") == "built"
        child.kill()
    sandbox.kill()
