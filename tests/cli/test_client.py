"""The connection to a node, with canned replies in place of one."""

import httpx
import pytest

from aenv.cli.client import CONNECT_LIMIT, Client
from aenv.cli.login import Login
from aenv.cli.lookup import find_sandbox
from aenv.errors import AenvError
from tests.cli.user import aenv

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
def test_long_work_has_no_limit_but_connecting_does(monkeypatch, words):
    limits = []

    def answer(_, request):
        limits.append(request.extensions["timeout"])
        return httpx.Response(200, json={"moved": {}, "stayed": {}})

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer)
    monkeypatch.setattr("aenv.cli.client.find_login", lambda: LOGIN)
    aenv(*words)
    assert [(each["connect"], each["read"]) for each in limits] == [(CONNECT_LIMIT, None)]
