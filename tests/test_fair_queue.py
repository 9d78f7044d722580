"""Teams take turns in the queues for starts and for builds."""

import pytest
import trio
import trio.testing

from aenv.errors import Busy
from aenv.fair_queue import FairLimiter
from aenv.sandbox import start_queue
from aenv.sandbox.start_queue import StartQueue


async def join(queue, nursery, team, count, outcomes):
    async def wait(name):
        try:
            async with queue.hold(name, team, lambda: None, wait_for_room=True):
                outcomes.append(name)
        except Busy:
            outcomes.append(f"no {name}")

    for number in range(count):
        nursery.start_soon(wait, f"{team}{number}")
        await trio.testing.wait_all_tasks_blocked()


async def test_a_start_waits_for_at_most_one_of_each_other_team(nursery):
    queue, served = StartQueue(5), []
    await join(queue, nursery, "a", 50, served)
    await join(queue, nursery, "b", 2, served)
    await join(queue, nursery, "c", 1, served)
    while queue:
        queue.grant(queue.first)
        await trio.testing.wait_all_tasks_blocked()
    assert served == ["a0", "b0", "c0", "a1", "b1", *(f"a{n}" for n in range(2, 50))]


async def test_a_team_can_fill_only_its_own_part_of_the_queue(nursery, monkeypatch):
    monkeypatch.setattr(start_queue, "MAX_QUEUED", 3)
    queue, refused = StartQueue(5), []
    await join(queue, nursery, "a", 4, refused)
    await join(queue, nursery, "b", 3, refused)
    assert (len(queue), refused) == (6, ["no a3"])


async def test_each_teams_starts_wait_for_room_equally_long(nursery, mock_clock):
    queue, refused = StartQueue(5), []
    await join(queue, nursery, "a", 2, refused)
    for team in "b", "c":
        queue.record_shortage(Busy())
        mock_clock.jump(2)
        await join(queue, nursery, team, 1, refused)
    mock_clock.jump(3)
    queue.record_shortage(Busy())
    await trio.testing.wait_all_tasks_blocked()
    assert (sorted(refused), queue.first) == (["no a0", "no a1", "no b0"], "c0")


@pytest.mark.parametrize("patience", [0.5, 1, 100])
async def test_a_limiter_takes_turns_and_loses_no_place(autojump_clock, patience):
    limiter, served = FairLimiter(1), []

    async def work(team, timeout):
        with trio.move_on_after(timeout):
            async with limiter.hold(team):
                served.append(team)
                await trio.sleep(1)

    async with trio.open_nursery() as nursery:
        for team, timeout in ("a", 100), ("c", patience), *[("a", 100)] * 4, ("b", 100):
            nursery.start_soon(work, team, timeout)
            await trio.testing.wait_all_tasks_blocked()
    assert [each for each in served if each != "c"] == list("aabaaa")
    assert limiter.available == 1
