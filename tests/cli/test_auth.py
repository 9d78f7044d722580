"""Which node and key the command line uses."""

import json
import stat

import pytest

from aenv.client.login import login_file
from tests.cli.helpers import aenv, as_json, error_of
from tests.support.harness import eventually, free_port

pytestmark = pytest.mark.vm


@pytest.fixture(autouse=True)
def _no_variables(node, tmp_path, monkeypatch):
    for name in node.variables:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AENV_HOME", str(tmp_path))


def test_it_saves_only_what_works_and_only_for_its_owner(node):
    assert "aenv auth URL" in error_of("ls")
    assert "refuses the key" in error_of("auth", node.url, stdin="e2b_wrong")
    assert "cannot reach" in error_of("auth", f"http://127.0.0.1:{free_port()}", stdin=node.key)
    assert "http://" in error_of("auth", "localhost:8000", stdin=node.key)
    assert not login_file().exists()

    assert node.key not in aenv("auth", node.url + "/", stdin=f"\ufeff{node.key}\r\n")
    assert stat.S_IMODE(login_file().stat().st_mode) == 0o600
    assert stat.S_IMODE(login_file().parent.stat().st_mode) == 0o700
    assert as_json("auth")["keyFrom"] == str(login_file())
    aenv("auth", "--forget")
    assert "aenv auth URL" in error_of("auth")


def test_variables_win_and_the_saved_key_goes_to_no_other_node(node, monkeypatch):
    aenv("auth", "-", stdin=aenv("env", "--home", node.home))
    monkeypatch.setenv("E2B_API_URL", node.url.replace("127.0.0.1", "localhost"))
    assert "E2B_API_KEY holds no key" in error_of("nodes")
    monkeypatch.setenv("E2B_API_KEY", node.key)
    assert as_json("auth")["url"].startswith("http://localhost")
    monkeypatch.delenv("E2B_API_URL")
    monkeypatch.setenv("E2B_API_KEY", "e2b_wrong")
    assert f"{node.url} refuses the key from E2B_API_KEY" in error_of("nodes")


def test_the_key_is_not_shown_as_it_is_typed(node, terminal):
    screen = terminal("auth", node.url)
    screen.expect("API key")
    eventually(lambda: not screen.is_as_before, "the echo to end")
    screen.type(f"{node.key}\r")
    assert screen.wait() == 0 and node.key.encode() not in screen.shown
    assert json.loads(login_file().read_text())["key"] == node.key


@pytest.mark.parametrize("content", ["", "[]", '{"url": 1, "key": 2}'])
def test_a_damaged_file_is_named_and_can_be_replaced(node, content):
    login_file().parent.mkdir()
    login_file().write_text(content)
    assert f"{login_file()} is damaged" in error_of("ls")
    aenv("auth", node.url, stdin=node.key)
    assert as_json("nodes")


def test_with_nothing_saved_it_finds_the_node_on_this_host(node, monkeypatch):
    monkeypatch.setenv("AENV_HOME", str(node.home))
    assert as_json("auth")["url"] == node.url
