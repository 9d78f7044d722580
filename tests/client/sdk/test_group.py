"""A group starts whole, waits for room, and leaves nothing behind."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import InvalidArgumentException, RateLimitException, SandboxException

from aenv.client import AsyncSandbox, Sandbox
from tests.support.harness import WAIT_TIMEOUT, eventually

pytestmark = pytest.mark.vm


def ids_of(*sandboxes):
    return {each.sandbox_id for each in sandboxes}


@pytest.fixture
def new_team(node):
    """Gives the options that act for a new team with those limits."""

    def new_team(**limits):
        node.api.post("/teams", json={"name": "groups", **limits}).raise_for_status()
        return {"api_key": node.api.post("/api-keys", json={"team": "groups"}).json()["apiKey"]}

    yield new_team
    node.api.delete("/teams/groups?force=true").raise_for_status()


def test_a_group_kills_its_own_and_their_forks_but_no_source(node, source):
    before = node.sandbox_ids()
    labels = [{"seed": 7}, {"rollout": "mine"}]
    with pytest.raises(ZeroDivisionError), source.group(metadata=labels) as (first, kept):
        seen = first.get_info().metadata
        assert seen == {
            "run": "client",
            "rollout": "0",
            "seed": "7",
            "aenv.group": seen["aenv.group"],
        }
        with first.group(1):
            pass
        assert node.sandbox_ids() - before == ids_of(first, kept)
        assert kept.set_metadata({"aenv.group": None})["rollout"] == "mine"
        first.fork()
        first.pause()
        raise ZeroDivisionError
    assert node.sandbox_ids() == before | ids_of(kept)


@pytest.mark.parametrize("moment", ["before_fork", "after_fork"])
def test_ctrl_c_during_the_fork(node, source, relay, moment):
    before, main = node.sandbox_ids(), threading.get_ident()
    setattr(relay, moment, lambda: signal.pthread_kill(main, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt), source.group(1, api_url=relay.url):
        pytest.fail("the block must not run")
    assert node.sandbox_ids() == before
    with pytest.raises(KeyboardInterrupt):
        source.fork(api_url=relay.url)
    assert node.sandbox_ids() == before


def test_a_lost_reply(node, source, relay):
    before, relay.after_fork = node.sandbox_ids(), lambda: node.sandbox_ids() > before
    with pytest.raises(SandboxException, match="connection"), source.group(1, api_url=relay.url):
        pytest.fail("the block must not run")
    assert node.sandbox_ids() == before


def test_a_clean_up_outlasts_two_cancellations_and_the_loop(node, source, relay):
    before, asked, loop_ended = node.sandbox_ids(), threading.Event(), threading.Event()
    forked = threading.Event()
    relay.before_fork = lambda: asked.set() or loop_ended.wait(WAIT_TIMEOUT)
    relay.after_fork = forked.set

    async def episode():
        async with (await AsyncSandbox.get(source.sandbox_id)).group(1, api_url=relay.url):
            pytest.fail("the block must not run")

    async def main():
        task = asyncio.create_task(episode())
        await asyncio.to_thread(asked.wait, WAIT_TIMEOUT)
        while task.cancel():
            await asyncio.wait([task], timeout=0.01)

    asyncio.run(main())
    loop_ended.set()
    assert forked.wait(WAIT_TIMEOUT)
    eventually(lambda: node.sandbox_ids() == before)


@pytest.mark.slow
def test_a_failed_clean_up_does_not_hide_the_exception(source, relay, monkeypatch):
    monkeypatch.setattr("aenv.client.sdk.kills.RETRY_DELAYS", ())
    with pytest.raises(ZeroDivisionError) as caught, source.group(1, api_url=relay.url):
        relay.shutdown()
        relay.server_close()
        raise ZeroDivisionError
    assert "`aenv rm -m aenv.group=" in caught.value.__notes__[0]


def test_a_group_that_does_not_fit_a_quota_holds_nothing(node, new_team):
    team = new_team(maxSandboxes=3)
    source, other = Sandbox.create(**team), Sandbox.create(**team)
    never = "3 more can never fit beside sandbox .*: the quota maxSandboxes of team groups allows 3"
    with pytest.raises(InvalidArgumentException, match=never), source.group(3):
        pytest.fail("the block must not run")
    late = r"no room for 2 more after 1 s: .* its quota"
    with pytest.raises(RateLimitException, match=late), source.group(2, wait=1):
        pytest.fail("the block must not run")
    assert {x.sandbox_id for x in Sandbox.list(**team).next_items()} == ids_of(source, other)
    query = {"state": "ended", "metadata": "rollout=0"}
    headers = {"X-API-Key": team["api_key"]}
    assert node.api.get("/v2/sandboxes", params=query, headers=headers).json() == []


def take_turns(source, groups):
    """Start groups of two at once, and return the size of each."""
    together = threading.Barrier(groups)

    def episode(_):
        together.wait()
        with source.group(2) as rollouts:
            return sum(each.is_running() for each in rollouts)

    with ThreadPoolExecutor(groups) as pool:
        return list(pool.map(episode, range(groups)))


@pytest.mark.slow
def test_groups_take_turns_under_a_quota(new_team):
    assert take_turns(Sandbox.create(**new_team(maxSandboxes=4)), 2) == [2, 2]


@pytest.mark.slow
def test_groups_take_turns_on_a_full_node(start_node):
    node = start_node(max_sandboxes=4, room_timeout="1s")
    source = Sandbox.create(api_url=node.url, api_key=node.key)
    assert take_turns(source, 4) == [2] * 4
    with pytest.raises(InvalidArgumentException, match="max_sandboxes allows 4"), source.group(4):
        pytest.fail("the block must not run")
    assert node.sandbox_ids() == ids_of(source)
