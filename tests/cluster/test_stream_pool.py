"""Which streams to an owner are used again."""

import trio

from aenv.cluster.stream_pool import KEPT_FOR, MAX_PER_SANDBOX, StreamPool


class Stream:
    is_suspect = is_aborted = False

    def abort(self):
        self.is_aborted = True


async def test_a_stream_is_given_out_once_and_only_for_its_sandbox():
    kept, stream = StreamPool(), Stream()
    kept.keep("a", stream)
    assert [kept.take(name) for name in "baa"] == [None, stream, None]
    assert not stream.is_aborted


async def test_a_stream_to_a_silent_peer_is_not_used():
    kept, stream = StreamPool(), Stream()
    kept.keep("a", stream)
    stream.is_suspect = True
    assert (kept.take("a"), stream.is_aborted) == (None, True)


async def test_surplus_and_unused_streams_are_closed(autojump_clock, nursery):
    kept, streams = StreamPool(), [Stream() for _ in range(MAX_PER_SANDBOX + 1)]
    nursery.start_soon(kept.close_unused)
    for stream in streams:
        kept.keep("a", stream)
    assert [stream.is_aborted for stream in streams] == [False] * MAX_PER_SANDBOX + [True]
    await trio.sleep(2 * KEPT_FOR + 1)
    assert all(stream.is_aborted for stream in streams)
