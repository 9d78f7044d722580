"""What a create accepts can be used."""

import pytest
from e2b import SandboxException

from aenv.api.control.requests import MIN_MEMORY_MIB, YEAR
from aenv.sandbox import labels
from aenv.vm.guest.exec_limits import MAX_STRING_SIZE
from tests.api.helpers import routing, start_server
from tests.support.harness import run

pytestmark = [pytest.mark.vm, pytest.mark.usefixtures("tidy")]


def largest(names):
    return {name: "x" * (MAX_STRING_SIZE - len(f"{name}=")) for name in names}


@pytest.mark.parametrize("value", ["x" * 200_000, "é" * (MAX_STRING_SIZE // 2)], ids=len)
def test_a_variable_that_no_command_could_have(node, value):
    reply = node.api.post("/sandboxes", json={"templateID": "base", "envVars": {"BIG": value}})
    assert reply.status_code == 400
    assert "variable BIG" in reply.json()["message"]
    assert f"limit of {MAX_STRING_SIZE}" in reply.json()["message"]


@pytest.mark.slow
def test_every_limit_at_once(node):
    metadata = {"k": "v" * (labels.MAX_SIZE - 2)}
    network = {"mask_request_host": "${PORT}" * 255}
    sandbox = node.create(None, 10 * YEAR, envs=largest("ABCD"), metadata=metadata, network=network)
    start_server(sandbox)
    sandbox.pause()
    assert run(sandbox.connect(), "printenv D | wc -c") == str(MAX_STRING_SIZE - 1)
    assert sandbox.get_info().metadata == metadata
    assert node.api.get("/", headers=routing(sandbox)).json()["headers"]["host"] == "8000" * 255


@pytest.mark.slow
def test_variables_add_up_over_snapshots(node):
    template = None
    for names in "ABCD", "EFGH", "IJKL", "MNO":
        sandbox = node.create(template, envs=largest(names))
        template = sandbox.create_snapshot().snapshot_id
    assert run(sandbox, "printenv A O | wc -l") == "2"
    with pytest.raises(SandboxException, match=r"400.*with those of the template or snapshot"):
        node.create(template, envs=largest("P"))


@pytest.mark.slow
def test_the_smallest_machine(node):
    body = {"templateID": "base", "cpuCount": 1, "memoryMB": MIN_MEMORY_MIB, "timeout": 3600}
    sandbox = node.connect(node.api.post("/sandboxes", json=body).json()["sandboxID"])
    assert run(sandbox, "python3 -c 'print(6 * 7)'") == "42"
