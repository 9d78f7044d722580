"""The node's side of the block server, against a server that the test plays."""

from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from aenv.storage.blocks.client import BlockClient


class Server:
    def __init__(self):
        self.calls = []
        self.answer, self.replies = trio.open_memory_channel(10)
        self.on_attach = None

    async def send(self, number, method, arguments):
        self.calls.append((method, *arguments))
        if method == "attach":
            with trio.CancelScope(shield=True):
                await self.on_attach(number)


@pytest.mark.parametrize("reply_is_early", [False, True])
async def test_a_file_that_is_made_for_a_cancelled_call_is_released(
    nursery, tmp_path, reply_is_early
):
    server, scope, late = Server(), trio.CancelScope(), []
    client = BlockClient(server, tmp_path)
    await nursery.start(client.run, server.replies)

    async def cancel_and_answer(number):
        scope.cancel()
        answer = partial(server.answer.send_nowait, [number, None, "disk"])
        answer() if reply_is_early else late.append(answer)
        await wait_all_tasks_blocked()

    server.on_attach = cancel_and_answer
    with scope:
        await client.call("attach", "stack", 0)
    for answer in late:
        answer()
    await wait_all_tasks_blocked()
    assert ("release", "disk") in server.calls
