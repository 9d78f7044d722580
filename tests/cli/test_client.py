"""The connection to a node, with canned replies in place of one."""

import httpx
import pytest

from aenv.cli.client import Client
from aenv.cli.login import Login
from aenv.cli.lookup import find_sandbox
from aenv.errors import AenvError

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
