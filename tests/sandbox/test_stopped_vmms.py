"""Which VMMs stay stopped, and for whom, in virtual time."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest
import trio

from aenv.sandbox.stopped_vmms import StoppedVmms


@pytest.fixture
def memory():
    return SimpleNamespace(is_spare=True)


@pytest.fixture
async def stopped(autojump_clock, nursery, memory):
    stopped = StoppedVmms(10, lambda: memory.is_spare)
    await nursery.start(stopped.run)
    return stopped


def add(stopped, name="snapshot"):
    snapshot = SimpleNamespace(id=name)
    resources = MagicMock(origin=snapshot, aclose=AsyncMock())
    stopped.add(resources, snapshot, "owner")
    return snapshot, resources


async def test_only_its_own_sandbox_gets_it_and_only_once(autojump_clock, stopped):
    snapshot, resources = add(stopped)
    assert stopped.take(snapshot, "another") is stopped.take(snapshot, None) is None
    assert stopped.take(snapshot, "owner") is resources
    assert stopped.take(snapshot, "owner") is None
    await trio.sleep(60)
    resources.aclose.assert_not_called()


async def test_a_reboot_from_the_same_snapshot_closes_it(autojump_clock, stopped):
    snapshot, resources = add(stopped)
    assert stopped.take(SimpleNamespace(id=snapshot.id), "owner") is None
    await trio.sleep(0.1)
    resources.aclose.assert_awaited_once()


async def test_each_goes_at_its_time_and_all_when_memory_is_short(autojump_clock, stopped, memory):
    _, first = add(stopped, "first")
    await trio.sleep(6)
    _, second = add(stopped, "second")
    await trio.sleep(5)
    assert (first.aclose.await_count, second.aclose.await_count) == (1, 0)
    memory.is_spare = False
    await trio.sleep(1)
    assert (second.aclose.await_count, len(stopped), stopped.has_room) == (1, 0, False)
