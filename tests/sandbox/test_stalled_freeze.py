"""A stall during the write-out of a guest's disk, with a fake guest and in virtual time."""

from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest
import trio

from aenv.errors import GuestError, GuestStalled, GuestUnresponsive
from aenv.sandbox.machine import LaunchSpec, Machine
from aenv.storage.pins import Pins
from aenv.template.builds.build_job import BuildJob

FREEZE_TIME = 5


class SlowGuest:
    """Takes a while to freeze, and like the kernel refuses while an earlier freeze goes on."""

    def __init__(self):
        self.busy_until = 0
        self.set_clock, self.close = AsyncMock(), MagicMock()

    @asynccontextmanager
    async def frozen(self, path):
        if trio.current_time() < self.busy_until:
            raise GuestError("Device or resource busy")
        self.busy_until = trio.current_time() + FREEZE_TIME
        await trio.sleep(FREEZE_TIME)
        yield


def make_host():
    host, resources = MagicMock(starts=trio.CapacityLimiter(1)), AsyncMock()
    resources.vm = MagicMock(wait_for_end=trio.sleep_forever, resume=AsyncMock())
    resources.waits_for_reads.return_value = False
    resources.disks = MagicMock(
        is_stalled=False, freezes=lambda guest: [lambda: guest.frozen("/")], flush=AsyncMock()
    )
    resources.disks.add_volumes = AsyncMock()
    host.stopped.take.return_value = None
    host.warm_pool.take.return_value = resources
    host.cannot_restore.return_value = None
    return host


@pytest.fixture
async def machine():
    machine = Machine(make_host(), MagicMock(lost=trio.Event()), LaunchSpec())
    machine.guest = SlowGuest()
    machine._seal, machine._resume_guest = AsyncMock(return_value="disk"), AsyncMock()  # noqa: SLF001
    return machine


async def stall(machine, after, seconds):
    for delay, is_stalled in (after, True), (seconds, False):
        await trio.sleep(delay)
        machine.resources.disks.is_stalled = is_stalled
        machine._follow_stall()  # noqa: SLF001


@pytest.mark.parametrize(("after", "seconds"), [(0, 600), (2, 600), (2, 0)])
async def test_a_stall_before_or_during_a_freeze_is_named_at_once(
    autojump_clock, machine, nursery, after, seconds
):
    nursery.start_soon(stall, machine, after, seconds)
    await trio.sleep(1)
    with trio.fail_after(2), pytest.raises(GuestStalled):
        await machine.capture(Pins(), memory=False)


async def test_a_refusal_without_a_stall_is_not_called_one(autojump_clock, machine):
    machine.guest.busy_until = trio.current_time() + 1
    with pytest.raises(GuestUnresponsive, match="busy") as caught:
        await machine.capture(Pins(), memory=False)
    assert not isinstance(caught.value, GuestStalled)


async def test_a_restore_that_a_stall_holds_up_does_not_suggest_a_reboot(
    autojump_clock, monkeypatch
):
    async def initialize(machine):
        await stall(machine, 1, 3600)

    monkeypatch.setattr(Machine, "_initialize_guest", initialize)
    with pytest.raises(GuestStalled):
        await Machine.restore(make_host(), MagicMock(lost=trio.Event()), LaunchSpec())


@pytest.mark.parametrize("seconds", [1, 600])
async def test_a_build_waits_out_a_stall_at_the_end_of_a_stage(
    autojump_clock, machine, nursery, seconds
):
    lines, recipe = [], SimpleNamespace(template=None, image=None)
    job = BuildJob(None, None, recipe, SimpleNamespace(write=lines.append), Pins())
    nursery.start_soon(stall, machine, 1, seconds)
    assert await job._capture_disk(machine) == "disk"  # noqa: SLF001
    assert [line.partition(":")[0] for line in lines] == ["Waiting for room"]
