"""The methods that the client adds to the SDK's sandboxes, on a real node."""

import asyncio
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
from e2b import (
    InvalidArgumentException,
    NotFoundException,
    RateLimitException,
    SandboxNotFoundException,
    TimeoutException,
)

from aenv.client import KILL_TREE, AsyncSandbox, Sandbox
from aenv.client.sdk import fork
from tests.api.helpers import SDKS
from tests.support.harness import eventually, run

pytestmark = pytest.mark.vm


def test_both_classes_have_the_same_methods():
    def parameters(kind):
        names = [name for name in vars(kind) if not name.startswith("__")]
        return {name: list(inspect.signature(getattr(kind, name)).parameters) for name in names}

    assert parameters(Sandbox) == parameters(AsyncSandbox)


def test_labels_history_and_rollback(source):
    assert source.set_metadata({"reward": 0.5, "run": None}) == {"reward": "0.5"}
    source.files.write("note", "first")
    snapshot = source.create_snapshot()
    source.commands.run("rm note; seq 99999; exit 3", background=True).disconnect()
    eventually(lambda: source.history().commands[-1].outcome != "running")

    history = source.history()
    assert [entry.type for entry in history][-3:] == ["file", "event", "command"]
    assert (history[-3].path, history[-3].size, history.truncated) == ("/home/user/note", 5, False)
    assert (history[-1].command, history[-1].exit_code) == ("rm note; seq 99999; exit 3", 3)
    assert history[-1].stdout.truncated and str(history[-1].stdout).endswith("\n99999\n")
    assert list(source.history(limit=1)) == list(source.history(after=history[-2].index))

    source.rollback(snapshot)
    assert source.files.read("note") == "first"
    Sandbox.delete_snapshot(snapshot.snapshot_id)
    with pytest.raises(NotFoundException, match="no-such-snapshot"):
        source.rollback("no-such-snapshot")

    source.pause()
    assert Sandbox.get(source.sandbox_id).get_info().state == "paused"
    source.kill()
    assert source.history()[-1].end_reason == "killed"
    assert Sandbox.history_of(source.sandbox_id) == source.history()
    with pytest.raises(SandboxNotFoundException):
        source.set_metadata({"reward": 1})


def test_children_past_one_request_begin_alike(node, tidy, monkeypatch):
    monkeypatch.setattr(fork, "MAX_IN_CLUSTER", 1)
    source = Sandbox.create(
        metadata={"run": "wide", "old": "1"},
        envs={"GREETING": "hello"},
        allow_internet_access=False,
        network={"allow_out": ["192.0.2.1"], "allow_public_traffic": False},
        lifecycle={"on_timeout": "kill"},
    )
    children = source.fork(timeout=3600, metadata=[{"seed": 0}, {"seed": 1, "old": None}])
    assert [type(child) for child in children] == [Sandbox, Sandbox]
    forked, created = map(node.info, children)
    assert forked["metadata"] == {"run": "wide", "old": "1", "seed": "0"}
    assert created["metadata"] == {"run": "wide", "seed": "1"}
    same = "parentSnapshotID", "parentSandboxID", "network", "allowInternetAccess", "lifecycle"
    assert [created[name] for name in same] == [forked[name] for name in same]
    assert run(children[1], "echo $GREETING") == "hello"


@pytest.mark.slow
def test_children_past_one_request_keep_a_proxys_login(node, tidy, monkeypatch):
    monkeypatch.setattr(fork, "MAX_IN_CLUSTER", 1)
    proxy = {"address": "proxy.test:1080", "username": "me", "password": "secret"}
    source = Sandbox.create(network={"egress_proxy": proxy})
    for child in source.fork(count=2):
        assert node.info(child)["network"]["egressProxy"]["username"] == "me"


@pytest.mark.slow
def test_a_fork_wider_than_the_node_reports_each_child(start_node):
    node = start_node(max_sandboxes=3, room_timeout="0s")
    source = Sandbox.create(api_url=node.url, api_key=node.key)
    children = source.fork(metadata=[{"seed": seed} for seed in range(1500)])
    started = {seed: child for seed, child in enumerate(children) if type(child) is Sandbox}
    assert sum(type(child) is RateLimitException for child in children) == 1498
    assert [x.get_info().metadata for x in started.values()] == [{"seed": str(x)} for x in started]
    assert len(node.sandbox_ids()) == 3


def test_diff_and_patch(source, tmp_path):
    run(source, r"mkdir repo && echo one >repo/a && touch $'odd\xff\n'")
    changes = source.diff(paths=Path("/home/user"), exclude=["/home/user/repo"])
    assert [(x.kind, x.raw_path) for x in changes] == [("added", b"/home/user/odd\xff\n")]
    assert not changes.truncated and str(changes[0]).isprintable()
    subprocess.run(["git", "apply"], input=source.patch(root="/home/user/repo"), cwd=tmp_path)
    assert (tmp_path / "a").read_text() == "one\n"
    with pytest.raises(InvalidArgumentException, match="path"):
        source.diff(paths="relative")


@pytest.mark.slow
def test_a_command_is_killed_with_all_that_it_started(source):
    def sleepers():
        return run(source, "pgrep -cx sleep || true")

    command = source.commands.run("setsid sleep 999 & sleep 999", background=True, timeout=0)
    eventually(lambda: sleepers() == "2")
    assert source.kill_tree(command)
    eventually(lambda: sleepers() == "0")
    assert not source.kill_tree(99999)
    with pytest.raises(TimeoutException):
        source.commands.run("setsid sleep 999 & sleep 999", envs=KILL_TREE, timeout=2)
    eventually(lambda: sleepers() == "0")


def test_the_async_class(node, tidy):
    async def main():
        source = await AsyncSandbox.connect((await AsyncSandbox.create()).sandbox_id)
        (child,) = await AsyncSandbox.fork(source.sandbox_id, metadata={"seed": 1})
        assert type(source) is type(child) is AsyncSandbox
        assert await child.set_metadata({"reward": 1}) == {"seed": "1", "reward": "1"}
        await child.files.write("note", "text")
        await child.rollback()
        assert not await child.files.exists("note")
        assert (await child.history())[-1].event == "rolled_back"
        with pytest.raises(SandboxNotFoundException):
            await AsyncSandbox.get("nosuchsandbox")

    asyncio.run(main())


@pytest.mark.slow
def test_the_oldest_sdk(node, tidy, pytestconfig, tmp_path):
    """That SDK's environment lacks pydantic, so the present one's packages follow its own."""
    script = Path(__file__).with_name("smoke.py")
    after = f"import sys; sys.path += {[str(pytestconfig.rootpath), *sys.path]!r}"
    program = f"{after}\n{script.read_text()}"
    command = [SDKS / "python-2.45/bin/python", "-c", program, node.url, node.key]
    done = subprocess.run(command, env={}, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "2.45.1 works\n", done.stderr
