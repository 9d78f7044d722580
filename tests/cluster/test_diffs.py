"""Diffs through nodes that do not own the sandbox."""

import io
import tarfile

import pytest

from tests.support.harness import run

pytestmark = [pytest.mark.vm, pytest.mark.slow]


def test_any_node_gives_a_diff(nodes):
    (sandbox,) = nodes[0].populate()
    base = sandbox.create_snapshot().snapshot_id
    run(sandbox, "head -c 20000000 /dev/urandom > blob")
    blob = bytes(sandbox.files.read("blob", format="bytes"))
    snapshot = sandbox.create_snapshot().snapshot_id

    def check(subject, **params):
        for node in nodes:
            reply = node.api.get(f"{subject}/diff", params={"format": "tar", **params})
            assert reply.status_code == 200, reply.text
            with tarfile.open(fileobj=io.BytesIO(reply.content)) as archive:
                assert archive.extractfile("files/home/user/blob").read() == blob

    check(f"/sandboxes/{sandbox.sandbox_id}")
    check(f"/snapshots/{snapshot}")
    sandbox.pause()
    check(f"/sandboxes/{sandbox.sandbox_id}", since=base)
