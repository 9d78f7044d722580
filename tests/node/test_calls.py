"""Calls between a node's processes, and what they share, without the processes."""

import os
from collections import Counter
from types import SimpleNamespace

import pytest
import trio
import trio.testing

from aenv.api.audience import Audience, audience_of_head
from aenv.cluster.stream_pool import StreamPool
from aenv.errors import SandboxEnded, Unavailable
from aenv.ids import Shard, new_sandbox_id
from aenv.node.workers.board import Board
from aenv.node.workers.calls import Caller, WorkerGone, answer_calls
from aenv.node.workers.local_network import LocalStream
from aenv.node.workers.siblings import LOAD_SLACK, MAIN, READY_TIMEOUT, Siblings
from aenv.node.workers.status import Report, WorkerState
from aenv.sandbox.admission import Demand

ID = "a" * 20


async def connect(nursery, **handlers):
    ours, theirs = map(trio.SocketStream, trio.socket.socketpair())
    await nursery.start((caller := Caller(ours)).run)
    nursery.start_soon(answer_calls, theirs, handlers)
    return caller, theirs


async def test_large_calls_keep_their_results_apart(nursery):
    async def echo(content):
        return content

    caller, _ = await connect(nursery, echo=echo)

    async def check():
        content = os.urandom(3 << 20)
        assert await caller.call("echo", {"content": content}) == content

    async with trio.open_nursery() as calls:
        for _ in range(5):
            calls.start_soon(check)


async def test_an_error_keeps_its_class_and_a_bug_ends_only_its_call(nursery):
    async def ended():
        raise SandboxEnded("gone", reason="killed", last_snapshot_id="s")

    async def bug():
        raise KeyError

    caller, _ = await connect(nursery, ended=ended, bug=bug)
    with pytest.raises(Unavailable, match="see its log"):
        await caller.call("bug", {})
    with pytest.raises(SandboxEnded, match="gone") as raised:
        await caller.call("ended", {})
    assert raised.value.reason == "killed"


@pytest.mark.parametrize("is_too_late", [False, True])
async def test_a_cancellation_ends_the_handler_or_else_loses_no_result(nursery, is_too_late):
    scope, results = trio.CancelScope(), []

    async def start():
        scope.cancel()
        try:
            return "started" if is_too_late else await trio.sleep_forever()
        finally:
            results.append("ended")

    caller, _ = await connect(nursery, start=start)
    with scope:
        results.append(await caller.call("start", {}))
    assert results == ["ended", "started"][: 1 + is_too_late]


async def test_the_end_of_the_other_process_fails_its_calls(nursery):
    async def die():
        theirs.socket.shutdown(2)
        await trio.sleep_forever()

    caller, theirs = await connect(nursery, die=die)
    for _ in range(2):
        with pytest.raises(WorkerGone):
            await caller.call("die", {})


@pytest.fixture
def boards():
    main = Board.create(5)
    for index in range(1, 5):
        main.set_ready(index)
    return [main, *(Board(main.descriptor, index, 5) for index in range(1, 5))]


def test_each_process_sees_the_sum_of_the_others_until_one_has_ended(boards):
    boards[1].publish(Demand(3, 1, 0))
    boards[2].publish(Demand(4, 0, 7))
    assert (boards[0].others(), boards[1].others()) == ((7, 1, 7), (4, 0, 7))
    boards[0].clear(2)
    assert boards[1].others() == (0, 0, 0)
    assert [each.is_ready for each in boards[1].read()] == [0, 1, 0, 1, 1]


def test_starts_go_to_all_workers_that_run_and_avoid_a_crowded_one(boards):
    siblings = Siblings(1, None, range(5), boards[1], None)
    assert siblings.divide(32) == Counter({1: 8, 2: 8, 3: 8, 4: 8})
    boards[1].publish(Demand(LOAD_SLACK - 1))
    assert siblings.divide(1) == Counter({1: 1})
    boards[1].publish(Demand(100))
    boards[0].clear(4)
    assert set(siblings.divide(1)) < {2, 3}
    assert siblings.divide(10) == Counter({2: 5, 3: 5})
    assert {siblings.next_worker() for _ in range(3)} == {1, 2, 3}


def test_a_new_id_is_in_exactly_the_shard_that_made_it():
    for number in range(7):
        sandbox_id = new_sandbox_id("abcdef", Shard(number, 7))
        assert [each for each in range(-1, 7) if Shard(each, 7).has(sandbox_id)] == [number]


def test_a_full_report_replaces_what_earlier_ones_said():
    state = WorkerState(running={"old": None, "other": None})
    state.add(Report(1, set(), set(), [], ["old"]))
    assert list(state.running) == ["other"]
    state.add(Report(5, set(), set(), [], None))
    assert (state.number, state.running) == (5, {})


@pytest.mark.parametrize(
    ("head", "audience"),
    [
        ("POST /v2/sandboxes HTTP/1.1", Audience.NEXT_WORKER),
        ("POST /sandboxes HTTP/1.1\r\nIdempotency-Key: k", "k"),
        ("POST /sandboxes-cold HTTP/1.1\r\nidempotency-key:k", "k"),
        ("POST /sandboxes-cold HTTP/1.1", Audience.MAIN),
        ("GET /sandboxes/metrics?sandbox_ids=a HTTP/1.1", Audience.MAIN),
        (f"DELETE /sandboxes/{ID} HTTP/1.1", ID),
        (f"POST /process.Process/Start HTTP/1.1\r\nE2b-Sandbox-Id: {ID}", ID),
        (f"GET /templates HTTP/1.1\r\nHost: 80-{ID}.example", ID),
        ("GET /health HTTP/1.1", Audience.ANY_WORKER),
        ("PRI * HTTP/2.0", Audience.ANY_WORKER),
        ("\x16\x03\x01", Audience.ANY_WORKER),
    ],
)
def test_a_head_tells_whom_a_request_is_for(head, audience):
    assert audience_of_head(f"{head}\r\n\r\ne2b-sandbox-id: body".encode()) == audience


@pytest.fixture
async def main_with_deaf_workers(boards, nursery):
    """Connections succeed and nobody answers, as at the listener of a worker that has ended."""
    backlog = []

    async def connect_to(_):
        ours, theirs = trio.socket.socketpair()
        backlog.append(theirs)
        return trio.SocketStream(ours)

    yield Siblings(MAIN, SimpleNamespace(connect=connect_to), range(5), boards[0], nursery)
    for each in backlog:
        each.close()


async def test_a_call_made_as_a_worker_ends_does_not_wait_for_its_replacement(
    main_with_deaf_workers, boards
):
    async def call():
        with pytest.raises(WorkerGone):
            await main_with_deaf_workers.call_if_ready(2, "status")

    async with trio.open_nursery() as calls:
        calls.start_soon(call)
        await trio.testing.wait_all_tasks_blocked()
        boards[0].clear(2)
        main_with_deaf_workers.hang_up(2)
    await call()


async def test_the_wait_for_a_replacement_is_bounded(
    main_with_deaf_workers, boards, autojump_clock
):
    boards[0].clear(2)
    with pytest.raises(Unavailable, match="worker 2 is starting"):
        await main_with_deaf_workers.call(2, "select")
    assert trio.current_time() == pytest.approx(READY_TIMEOUT)


@pytest.mark.parametrize("end", ["abort", "aclose"])
async def test_a_kept_stream_to_a_peer_is_not_reused_once_its_relay_has_ended(end):
    ours, relays = (LocalStream(trio.SocketStream(each)) for each in trio.socket.socketpair())
    (pool := StreamPool()).keep(ID, ours)
    assert pool.take(ID) is ours
    pool.keep(ID, ours)
    if end == "abort":
        relays.abort()
    else:
        await relays.aclose()
    assert pool.take(ID) is None
