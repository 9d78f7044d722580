"""A bucket that is throttled or away, in virtual time."""

import itertools
from functools import partial

import pytest
import trio

from aenv.errors import Conflict, Unavailable
from aenv.storage.stores import bucket
from aenv.storage.stores.conditional_writes import (
    STARTUP_TIMEOUT,
    require_conditional_writes,
    wait_for_store,
)
from aenv.storage.stores.locations import open_store
from tests.support.memory_store import MemoryStore
from tests.support.mock_buckets import R2, S3, Refusal

SLOW_DOWN, TOO_MANY = Refusal(503, "SlowDown"), Refusal(429, "TooManyRequests")


@pytest.fixture
def server(serve, monkeypatch, autojump_clock):
    async def run_here(call, **options):  # The clock would jump while a thread works.
        await trio.lowlevel.checkpoint()
        return call()

    monkeypatch.setattr(trio.to_thread, "run_sync", run_here)
    server = serve(S3)
    server.clock = autojump_clock.current_time
    return server


@pytest.fixture
def store(server):
    return open_store(server.url())


async def test_seconds_of_throttling_do_not_show(server, store, autojump_clock):
    for refusal in SLOW_DOWN, TOO_MANY, Refusal(500, "InternalError"), Refusal(408, "Timeout"):
        for call in (
            partial(store.put, "a/b", [b"x"]),
            partial(store.put_if_absent, "a/c", b"x"),
            partial(store.list, "a"),
            partial(store.delete, "a/c"),
        ):
            server.refuse_for(8, refusal)
            await call()
        assert await store.list("a") == ["b"]


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "Fri, 01 Jan 1999 00:00:04 GMT", "Date": "1 Jan 1999 00:00:00 GMT"}, 4),
        ({"Retry-After": "soon"}, 1),
    ],
)
async def test_retry_after_is_honoured(autojump_clock, server, store, headers, wait):
    server.refusals = iter([Refusal(429, "TooManyRequests", headers)])
    assert await store.get("a/b") is None
    assert wait <= trio.current_time() <= wait + 0.1


async def test_calls_in_a_long_outage_fail_together_and_recover(server, store, autojump_clock):
    server.refusals = itertools.repeat(SLOW_DOWN)
    for _ in range(20):
        with pytest.raises(Unavailable, match="SlowDown; it is limiting the rate"):
            await store.get("a/b")
    assert trio.current_time() == bucket.RETRY_TIMEOUT
    server.refusals = iter(())
    await store.put("a/b", [b"x"])
    server.refuse_for(8, SLOW_DOWN)
    assert (await store.get("a/b")).content == b"x"


async def test_the_callers_deadline_bounds_a_request(autojump_clock, server, store):
    server.refusals = itertools.repeat(SLOW_DOWN)
    with trio.fail_after(2), pytest.raises(Unavailable, match="SlowDown"):
        await store.get("a/b")


async def test_a_throttled_write_that_loses_never_claims_to_have_won(autojump_clock, server, store):
    await store.put_if_absent("a/b", b"theirs")
    server.refusals = iter([TOO_MANY])
    with pytest.raises(Conflict):
        await store.put_if_absent("a/b", b"ours")
    server.refusals = iter([SLOW_DOWN])  # After a 5xx, it may have landed and been replaced.
    with pytest.raises(Unavailable, match="was lost"):
        await store.put_if_absent("a/b", b"ours")
    assert (await store.get("a/b")).content == b"theirs"


async def test_a_start_waits_for_the_store_and_says_so(server, store, autojump_clock, caplog):
    server.refuse_for(30, SLOW_DOWN)
    await wait_for_store(store)
    assert caplog.text.count("waiting up to 300 s for the store: the bucket aenv answered") == 1


@pytest.mark.parametrize(
    "refusal",
    [Refusal(404, "NoSuchBucket"), Refusal(403, "AccessDenied"), Refusal(501, "NotImplemented")],
)
async def test_a_start_with_a_wrong_bucket_or_key_fails_at_once(
    autojump_clock, server, store, refusal
):
    server.refusals = itertools.repeat(refusal)
    with pytest.raises(Unavailable, match=r"create the bucket|allow these|conditional writes"):
        await wait_for_store(store)
    assert trio.current_time() == 0


async def test_a_start_gives_up_in_the_end(autojump_clock):
    (store := MemoryStore()).is_down = True
    with pytest.raises(Unavailable):
        await wait_for_store(store)
    assert trio.current_time() == STARTUP_TIMEOUT


async def test_the_probe_passes_even_if_losers_use_up_the_rate(autojump_clock, server, store):
    server.counts_failed_writes, server.write_interval = True, R2.write_interval
    await require_conditional_writes(store)
    assert server.rate_limited
