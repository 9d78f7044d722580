"""Why a sandbox ended, and how its open streams report that."""

import signal

import pytest
from e2b import SandboxNotFoundException, SandboxNotRunningException

from tests.api.helpers import end_reason
from tests.support.harness import WAIT_TIMEOUT, eventually

pytestmark = pytest.mark.vm

# Reserving most of the RAM first makes it quick.
EXHAUST_MEMORY = (
    "awk '/MemAvailable/ { print int(($2 - 40000) / 2048) }' /proc/meminfo"
    " > /proc/sys/vm/nr_hugepages; echo -1000 > /proc/self/oom_score_adj; exec tail /dev/zero"
)


def reboot_call(command):
    return f"python3 -c 'import ctypes; ctypes.CDLL(None).reboot({command})'"


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("echo c > /proc/sysrq-trigger", "panic"),
        (EXHAUST_MEMORY, "out_of_memory"),
        (reboot_call("0x01234567"), "shutdown"),
        (reboot_call("0x4321FEDC"), "shutdown"),
        (reboot_call("ctypes.c_int(0xCDEF0123)"), "shutdown"),
    ],
    ids=["panic", "out of memory", "reboot", "poweroff", "halt"],
)
def test_a_guest_that_ends_by_itself(node, sandbox, command, reason):
    with pytest.raises(SandboxNotRunningException):
        sandbox.commands.run(f"{command}; sleep 9999", user="root", timeout=WAIT_TIMEOUT)
    assert eventually(lambda: end_reason(node, sandbox)) == reason
    assert sandbox.sandbox_id not in node.sandbox_ids()
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()
    last = node.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").json()["logs"][-1]
    assert reason in last["message"]


@pytest.mark.parametrize("order", ["kill", "pause", "timeout"])
def test_the_sdk_learns_that_a_streams_sandbox_is_gone(node, create, order):
    sandbox = create(lifecycle={"on_timeout": "kill"})
    handle = sandbox.commands.run("sleep 9999", background=True, timeout=0)
    sandbox.set_timeout(0) if order == "timeout" else getattr(sandbox, order)()
    with pytest.raises(SandboxNotRunningException, match="killed or reached its end of life"):
        handle.wait()
    assert not sandbox.is_running()
    with pytest.raises(SandboxNotRunningException):
        sandbox.files.exists("/")
    expected = {"kill": "killed", "pause": None, "timeout": "timeout"}[order]
    eventually(lambda: end_reason(node, sandbox) == expected)


def test_a_sandbox_that_was_lost_with_its_node(start_node):
    node = start_node()
    sandbox = node.create()
    sandbox.pause()
    snapshot_id = node.info(sandbox)["lastSnapshotID"]
    sandbox.connect()
    node.stop(signal.SIGKILL)
    ending = node.start().info(sandbox)
    assert (ending["endReason"], ending["lastSnapshotID"]) == ("node_lost", snapshot_id)


def test_an_id_that_never_was_has_no_reason(node):
    assert node.api.get(f"/sandboxes/{'a' * 20}").json().keys() == {"code", "message"}
