"""The additions to Trio."""

import threading

import pytest
import trio

from aenv.tasks import KeyedLock, in_own_thread, in_thread


async def test_a_keyed_lock_excludes_by_key_and_forgets_unused_keys(autojump_clock):
    locks, entered = KeyedLock(), []

    async def use(key, seconds):
        with trio.move_on_after(seconds):
            async with locks.hold(key):
                entered.append((key, trio.current_time()))
                await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        for key, seconds in ("a", 10), ("b", 10), ("a", 1), ("a", 20):
            nursery.start_soon(use, key, seconds)
            await trio.sleep(1)
        assert set(locks.in_use) == {"a", "b"}
    assert entered == [("a", 0), ("b", 1), ("a", 10)]
    assert not locks.in_use


async def test_work_waits_for_a_thread_but_its_own_error_is_raised(monkeypatch):
    refusals, start = [RuntimeError("can't start new thread")] * 3, trio.lowlevel.start_thread_soon

    def start_unless_refused(*arguments, **options):
        if refusals:
            raise refusals.pop()
        start(*arguments, **options)

    def fail():
        runs.append(True)
        raise RuntimeError("its own")

    runs = []
    monkeypatch.setattr("trio._threads.start_thread_soon", start_unless_refused)
    with pytest.raises(RuntimeError, match="its own"):
        await in_thread(fail, limiter=trio.CapacityLimiter(1))
    assert (refusals, runs) == ([], [True])


async def test_a_throwaway_thread_is_never_reused_and_is_waited_for():
    assert len({await in_own_thread(threading.get_native_id) for _ in range(3)}) == 3
    with pytest.raises(ZeroDivisionError):
        await in_own_thread(lambda: 1 / 0)
    with trio.CancelScope() as scope:
        token, cancelled = trio.lowlevel.current_trio_token(), threading.Event()

        def work():
            token.run_sync_soon(scope.cancel)
            token.run_sync_soon(cancelled.set)
            return cancelled.wait()

        result = await in_own_thread(work)
    assert result is True
