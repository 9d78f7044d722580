"""A smoke test of the SDK, to be run in another interpreter or environment than pytest's.

It finds its node by the usual variables. Only calls that Python SDK 2.45 has are used.
"""

import asyncio
import json
import sys
import urllib.request

from e2b import AsyncSandbox, Sandbox, SandboxQuery, SandboxState, TimeoutException

WAIT_TIMEOUT, METADATA, CPUS = map(json.loads, sys.argv[1:])


def run(sandbox, command):
    return sandbox.commands.run(command, timeout=WAIT_TIMEOUT).stdout.strip()


def smoke_test(sandbox):
    assert run(sandbox, "echo $GREETING $USER") == "hello user"
    sandbox.files.write("a b/é%20.txt", "text")
    with urllib.request.urlopen(sandbox.download_url("a b/é%20.txt")) as reply:
        assert reply.read() == b"text"
    assert sandbox.get_info().metadata == METADATA
    assert sandbox.get_metrics()[0].cpu_count == CPUS
    sandbox.set_timeout(7200)

    assert sandbox.pause()
    assert not sandbox.is_running()
    query = SandboxQuery(metadata=METADATA, state=[SandboxState.PAUSED])
    assert [each.sandbox_id for each in Sandbox.list(query).next_items()] == [sandbox.sandbox_id]
    sandbox.connect(timeout=3600)

    (child,) = sandbox.fork(timeout=3600)
    assert child.files.read("a b/é%20.txt") == "text"
    stream = child.commands.run("sleep 9999", background=True, timeout=0)
    assert child.kill()
    try:
        stream.wait()
    except TimeoutException as error:
        assert "killed" in str(error), error
    else:
        raise AssertionError("the stream outlived its sandbox")
    return sandbox.create_snapshot().snapshot_id


async def smoke_test_async(snapshot_id):
    async with await AsyncSandbox.create(snapshot_id, timeout=3600) as sandbox:
        assert (await sandbox.commands.run("cat a*/*", timeout=WAIT_TIMEOUT)).stdout == "text"
        assert await sandbox.pause()
        await sandbox.connect()
        assert [each.name for each in await sandbox.files.list("a b")] == ["é%20.txt"]
    assert await AsyncSandbox.delete_snapshot(snapshot_id)


with Sandbox.create(timeout=3600, metadata=METADATA, envs={"GREETING": "hello"}) as first:
    asyncio.run(smoke_test_async(smoke_test(first)))
print("done")
