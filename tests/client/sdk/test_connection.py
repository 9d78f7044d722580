"""Which node the client talks to, and what it refuses before any request."""

import asyncio
import os
import subprocess
import sys

import pytest
from e2b import (
    AuthenticationException,
    ConnectionConfig,
    InvalidArgumentException,
    SandboxException,
)

from aenv.client import AsyncSandbox, AsyncVolume, Sandbox, Volume
from aenv.client.login import Login, save
from aenv.client.sdk.connection import content_url, with_node
from aenv.client.sdk.labels import for_each_child, to_metadata
from tests.support.harness import free_port

URL, OTHER_URL = "http://127.0.0.1:1", "http://127.0.0.1:2"


@pytest.fixture(autouse=True)
def no_node(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("E2B_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("AENV_HOME", str(tmp_path))
    monkeypatch.setenv("AENV_CONFIG", os.devnull)


@pytest.mark.parametrize("kind", [Sandbox, AsyncSandbox])
def test_a_key_without_a_node_goes_nowhere(kind, monkeypatch):
    monkeypatch.setenv("E2B_API_KEY", "e2b_00")
    monkeypatch.setattr(ConnectionConfig, "__init__", None)  # So a faulty client sends nothing.
    with_id = kind.connect, kind.kill, kind.get_info, kind.pause, kind.fork, kind.delete_snapshot
    for call in kind.create, kind.list, *(lambda x=x: x("id") for x in (*with_id, kind.get)):
        with pytest.raises(AuthenticationException, match="aenv auth URL"):
            asyncio.run(call())


@pytest.mark.parametrize("kind", [Volume, AsyncVolume])
def test_nor_does_a_volume_go_anywhere(kind, monkeypatch):
    monkeypatch.setenv("E2B_API_KEY", "e2b_00")
    monkeypatch.setattr(ConnectionConfig, "__init__", None)
    with_name = kind.create, kind.connect, kind.get_info, kind.destroy
    for call in kind.list, *(lambda x=x: x("name") for x in with_name):
        with pytest.raises(AuthenticationException, match="aenv auth URL"):
            asyncio.run(call())


def test_content_goes_to_the_node_that_was_named(monkeypatch):
    monkeypatch.setenv("E2B_API_URL", OTHER_URL)
    monkeypatch.setenv("E2B_VOLUME_API_URL", f"{OTHER_URL}/content")
    assert content_url({"api_url": URL}) == URL
    assert content_url({"api_url": OTHER_URL}) == f"{OTHER_URL}/content"
    assert content_url({"domain": "aenv.test"}) is None


def test_one_address_serves_for_commands_too(monkeypatch):
    monkeypatch.setenv("E2B_API_URL", OTHER_URL)
    monkeypatch.setenv("E2B_SANDBOX_URL", OTHER_URL)
    assert with_node({"api_url": URL, "api_key": "k"})["sandbox_url"] == URL


def test_a_domain_is_left_to_the_sdk():
    assert with_node({"domain": "aenv.test"}) == {"domain": "aenv.test"}
    given = {"domain": "aenv.test", "api_url": "https://api.aenv.test", "api_key": "k"}
    assert with_node(given) == given


def test_a_saved_key_goes_only_to_its_own_node():
    save(Login(URL, "saved", "", ""))
    wanted = {"api_url": URL, "sandbox_url": URL, "api_key": "saved"}
    assert with_node({}) == with_node({"api_url": URL}) == wanted
    with pytest.raises(AuthenticationException, match=f"no key is known for {OTHER_URL}"):
        with_node({"api_url": OTHER_URL})


@pytest.mark.slow
def test_a_node_that_is_down_raises_the_sdks_exception():
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(SandboxException, match=f"the connection to {url} failed"):
        Sandbox.get("id", api_url=url, api_key="e2b_00")


def test_labels_take_numbers():
    given = {"a": 1, "b": 0.5, "c": True, "d": None, "e": "1.0"}
    assert to_metadata(given) == {"a": "1", "b": "0.5", "c": "true", "d": None, "e": "1.0"}


@pytest.mark.parametrize(
    ("count", "labels", "cause"),
    [
        (0, None, "count must be from 1"),
        (2.0, None, "count must be from 1"),
        (10**9, None, "count must be from 1 to 100,000"),
        (None, [], "count must be from 1"),
        (3, [{}, {}], "count is 3, but metadata lists 2"),
        (None, ["a"], "must map strings"),
        (None, {1: "a"}, "must map strings"),
        (None, {"a": [1]}, "'a' must be a string, a number or None, not a list"),
    ],
)
def test_bad_labels_are_named(count, labels, cause):
    with pytest.raises(InvalidArgumentException, match=cause):
        for_each_child(count, labels)


@pytest.mark.slow
def test_type_checkers_see_our_classes(pytestconfig):
    program = """if True:
        from typing import assert_type
        from aenv.client import AsyncSandbox, Change, Sandbox

        async def main() -> None:
            one = assert_type(Sandbox.create().connect(), Sandbox)
            assert_type(Sandbox.connect("id"), Sandbox)
            assert_type(one.fork(metadata=[{"reward": 1}]), list[Sandbox | Exception])
            assert_type(Sandbox.fork("id"), list[Sandbox | Exception])
            with one.group(2) as rollouts, rollouts[0].judge() as copy:
                assert_type(copy.diff()[0], Change)
            other = assert_type(await AsyncSandbox.connect("id"), AsyncSandbox)
            assert_type(await other.fork(), list[AsyncSandbox | Exception])
            async with other.group(2) as others:
                assert_type(others, list[AsyncSandbox])
    """
    command = [sys.executable, "-m", "mypy", "--config-file=", "--strict", "-c", program]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert "<string>" not in done.stdout and done.stderr == "", done.stdout
