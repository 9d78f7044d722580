"""Killing a command with all that it started. tests/vm/guest/test_trees.py has the hard cases."""

import pytest
from e2b import InvalidArgumentException, TimeoutException

from tests.support.harness import eventually, run

pytestmark = pytest.mark.vm

TREE = {"AENV_KILL_TREE": "1"}


def start(sandbox, seconds, **options):
    """Start a shell, and a daemon that has nothing in common with it."""
    script = f"(setsid env -i /bin/sleep {seconds} >/dev/null 2>&1 &); echo; sleep 1000"
    command = sandbox.commands.run(script, background=True, **{"timeout": 0} | options)
    next(iter(command))
    eventually(lambda: has_daemon(sandbox, seconds))
    command.disconnect()
    return command.pid


def has_daemon(sandbox, seconds):
    commands = run(sandbox, "/.aenv/bin/ps -o args").splitlines()
    return f"/bin/sleep {seconds}" in commands


def check_a_tree_is_killed(sandbox):
    """For guests in which something else manages cgroups too."""
    assert sandbox.commands.kill(start(sandbox, 2000, envs=TREE))
    assert not has_daemon(sandbox, 2000)


def test_a_signal_hits_the_tree_only_on_request(shared, envd):
    plain, asked = start(shared, 2001), start(shared, 2002, envs=TREE)
    assert shared.commands.kill(plain) and shared.commands.kill(asked)
    assert (has_daemon(shared, 2001), has_daemon(shared, 2002)) == (True, False)

    message = {"process": {"pid": plain}, "signal": "SIGNAL_SIGKILL", "tree": True}
    assert envd.post("/process.Process/SendSignal", json=message).status_code == 200
    assert not has_daemon(shared, 2001)
    assert envd.post("/process.Process/SendSignal", json=message).status_code == 404


def test_a_timeout_hits_the_tree_and_is_recorded(node, shared):
    with pytest.raises(TimeoutException):
        shared.commands.run("setsid /bin/sleep 2003 &", envs=TREE, timeout=1.5)
    (entry,) = node.api.get(f"/sandboxes/{shared.sandbox_id}/history?limit=1").json()["entries"]
    assert entry["outcome"] == "timeout"
    eventually(lambda: not has_daemon(shared, 2003))


def test_the_variable_is_checked(shared):
    with pytest.raises(InvalidArgumentException, match="AENV_KILL_TREE must be 1 or 0"):
        shared.commands.run("true", envs={"AENV_KILL_TREE": "yes"})


@pytest.mark.slow
def test_a_timeout_lasts_through_a_fork_and_a_pause(node, tidy):
    parent = node.create(envs=TREE)
    start(parent, 2004, timeout=15)
    start(parent, 2005, timeout=15, envs={"AENV_KILL_TREE": "0"})
    (child,) = parent.fork()
    parent.pause()
    for sandbox in child, node.connect(parent):
        eventually(lambda: not sandbox.commands.list())  # noqa: B023
        assert (has_daemon(sandbox, 2004), has_daemon(sandbox, 2005)) == (False, True)
