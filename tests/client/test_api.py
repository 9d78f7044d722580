"""The connection to a node, with canned replies in place of one."""

import sys

import httpx
import pytest

from aenv.cli.lookup import find_sandbox
from aenv.client.api import CONNECT_TIMEOUT, Client, connect
from aenv.client.login import Login
from aenv.errors import AenvError
from aenv.home import CLIENT_VARIABLES
from tests.cli.helpers import aenv, error_of

LOGIN = Login("http://127.0.0.1:1", "key", "the URL", "the key")


def test_a_node_that_is_missing_from_any_page_is_remembered():
    def answer(request):
        if "nextToken" in request.url.params:
            return httpx.Response(200, json=[{"sandboxID": "b" * 20}])
        headers = {"X-Next-Token": "2", "X-Unreachable-Nodes": "node02,node03"}
        return httpx.Response(200, json=[{"sandboxID": "a" * 20}], headers=headers)

    with httpx.Client(base_url=LOGIN.url, transport=httpx.MockTransport(answer)) as http:
        client = Client(http, LOGIN)
        with pytest.raises(AenvError, match=r"does not answer \(node02,node03\)"):
            find_sandbox(client, "a")
    client.forget_unreachable_nodes()
    assert not client.unreachable_nodes


@pytest.mark.parametrize("words", [["drain", "node01"], ["gc"]])
def test_long_work_has_no_timeout_but_connecting_does(monkeypatch, words):
    timeouts = []

    def answer(_, request):
        timeouts.append(request.extensions["timeout"])
        return httpx.Response(200, json={"moved": {}, "stayed": {}})

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer)
    monkeypatch.setattr("aenv.client.api.find_login", lambda: LOGIN)
    aenv(*words)
    assert [(each["connect"], each["read"]) for each in timeouts] == [(CONNECT_TIMEOUT, None)]


@pytest.mark.parametrize("scheme", ["socks5", "socks"])
def test_a_proxy_that_cannot_be_used_is_named(monkeypatch, scheme):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("all_proxy", f"{scheme}://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(AenvError, match="ALL_PROXY"), connect(LOGIN):
        pass


def test_a_home_that_cannot_be_read_is_named(tmp_path):
    (file := tmp_path / CLIENT_VARIABLES).write_text("{")
    assert f"{file} is damaged" in error_of("env", "--home", tmp_path)
    assert "Not a directory" in error_of("env", "--home", file)
