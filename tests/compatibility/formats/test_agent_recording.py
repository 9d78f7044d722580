"""Snapshots keep their agent for ever, so the node must go on talking to a recording of one.

tests/vm/guest/test_empty_image.py holds the real agent to the same recording.
"""

import re
from collections import deque
from pathlib import Path

import pytest

import aenv.vm
from tests.compatibility.formats.conversation import converse
from tests.compatibility.formats.recording import (
    RECORDING,
    Exchange,
    load,
    take_frames,
    unpack,
)


class RecordedAgent:
    """A socket that takes only the next recorded request, and gives the recorded reply."""

    def __init__(self, script: deque[Exchange]) -> None:
        self._script = script
        self._replies = bytearray()

    async def send(self, data: memoryview) -> int:
        for request in take_frames(bytearray(data)):
            exchange = self._script.popleft()
            assert unpack(request) == unpack(exchange.request)
            assert request == exchange.request
            self._replies += b"".join(exchange.reply)
        return len(data)

    async def recv(self, _: int) -> bytes:
        replies, self._replies = bytes(self._replies), bytearray()
        return replies

    async def connect(self, _: object) -> None:
        pass

    def close(self) -> None:
        pass

    def setsockopt(self, *_: object) -> None:
        pass

    def fileno(self) -> int:
        return -1


@pytest.mark.parametrize(
    "path", sorted(RECORDING.parent.glob("agent-*.jsonl")), ids=lambda x: x.name
)
async def test_the_node_still_talks_to_a_recorded_agent(path: Path) -> None:
    script = deque(load(path))
    await converse(lambda: RecordedAgent(script))
    assert not script


def test_the_recording_makes_every_call_that_its_agent_had() -> None:
    exchanges = load(RECORDING)
    _, _, offered = unpack(exchanges[0].reply[0])
    assert {name.decode() for name in offered} <= {exchange.name for exchange in exchanges}
    source = (Path(aenv.vm.__file__).parent / "agent" / "calls.c").read_bytes()
    assert set(offered) <= set(re.findall(rb"CALL\((\w+)\),", source))
