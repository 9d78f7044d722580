"""A pause keeps its VMM for a moment. That must change nothing but the time of a resume."""

import os
import signal

import pytest

from tests.support.harness import eventually, is_alive, run, size_of
from tests.support.module_node import reset

pytestmark = pytest.mark.vm


@pytest.fixture(scope="module")
def patient(start_module_node):
    return start_module_node(keep_stopped="1h")


@pytest.fixture
def node(patient):
    return reset(patient)


def test_a_prompt_resume_continues_the_vmm_and_each_pause_is_whole_and_small(node):
    sandbox = node.create()
    vmm, sums = node.vmm_of(sandbox), "md5sum /dev/shm/* ~/*.bin"
    stream = sandbox.commands.run("sleep 10000", background=True)
    for turn in range(4):
        run(sandbox, f"head -c 2M /dev/urandom | tee /dev/shm/{turn} > {turn}.bin")
        run(sandbox, f"echo {turn % 2} > /dev/shm/flips; sync")
        expected, before = run(sandbox, sums), size_of(node.store)
        sandbox.pause()
        assert size_of(node.store) - before < 9 << 20  # Not what earlier turns wrote.
        assert (node.info(sandbox)["state"], node.vmms()) == ("paused", set())
        assert run(sandbox.connect(), sums) == expected
        assert node.vmm_of(sandbox) == vmm
    with pytest.raises(Exception, match=r"(?i)sandbox|unavailable|connection|stream"):
        stream.wait()
    sandbox.pause()
    node.stop(signal.SIGKILL)
    assert run(node.start().connect(sandbox), sums) == expected


def test_a_stopped_vmm_is_only_ever_a_short_cut(node):
    sandbox = node.create()
    run(sandbox, "echo kept > /dev/shm/note")
    vmm = node.vmm_of(sandbox)
    sandbox.pause()
    os.kill(vmm, signal.SIGKILL)
    eventually(lambda: vmm not in node.children())
    assert run(sandbox.connect(), "cat /dev/shm/note") == "kept"

    vmm = node.vmm_of(sandbox)
    sandbox.pause()
    assert is_alive(vmm)
    sandbox.kill()
    eventually(lambda: not is_alive(vmm), "the VMM of a killed sandbox to end")


def test_a_kill_ends_the_stopped_vmm_of_a_pause_that_is_not_committed(node):
    vmm = node.vmm_of(sandbox := node.create())
    path = f"/sandboxes/{sandbox.sandbox_id}"
    node.api.post(f"{path}/pause", json={"durability": "sealed"}).raise_for_status()
    node.api.delete(path).raise_for_status()  # The commit begins after a delay.
    eventually(lambda: not is_alive(vmm), "the VMM of a killed sandbox to end")


def test_it_ends_when_its_time_is_up(start_node):
    node = start_node(keep_stopped="1s")
    vmm = node.vmm_of(sandbox := node.create())
    sandbox.pause()
    eventually(lambda: not is_alive(vmm), "the stopped VMM to end")
    assert run(sandbox.connect(), "echo back") == "back"
