"""One QUIC connection, with detection of a dead peer.

Liveness is measured by packets, not by replies. The peer's QUIC thread acknowledges a probe however
busy its event loop is, so a slow node is not mistaken for a dead one.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import iroh
import trio

from aenv.p2p.transport.iroh_on_trio import free
from aenv.p2p.transport.stream import PeerStream
from aenv.tasks import first_error

# Silence is counted in checks, so a stall of our own does not count against the peer.
CHECK_INTERVAL = 0.25
PROBE_AFTER = 0.75
SUSPECT_AFTER = 2.75
DEAD_AFTER = 9.0
# The stream limit costs memory even while unused, so it grows with need.
MIN_STREAMS, MAX_STREAMS = 256, 65536

log = logging.getLogger(__name__)


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except iroh.IrohError as error:
        raise trio.BrokenResourceError(error.message()) from None
    except iroh.InternalError as error:  # A panic in Rust.
        log.exception("iroh failed")
        raise trio.BrokenResourceError(f"iroh failed: {error}") from None


class Connection:
    """A connection to a peer. Its streams work only during `run`."""

    translate_errors = staticmethod(translate_errors)

    def __init__(self, quic: iroh.Connection) -> None:
        self.peer_id = str(quic.remote_id())
        self.is_closed = False
        self.idle_for = 0.0
        self._quic = quic
        self._streams = 0
        self._stream_limit = 0
        self._silence = 0.0
        self._checked = trio.Event()

    @property
    def is_suspect(self) -> bool:
        """Whether the peer is too quiet to be given new streams. Open ones may still go on."""
        return self.is_closed or self._silence >= SUSPECT_AFTER

    async def wait_until_suspect(self) -> None:
        while not self.is_suspect:
            await self._checked.wait()

    async def run(self, use: Callable[[], Awaitable[None]]) -> None:
        """Call `use`, until it returns, either side closes the connection or the peer is dead."""
        try:
            with first_error():
                async with trio.open_nursery() as self._nursery:
                    self._nursery.start_soon(self._watch_for_silence)
                    self._nursery.start_soon(self._receive_probes)
                    await use()
                    self._nursery.cancel_scope.cancel()
        finally:
            free(self._quic, reason=self._quic.close_reason() or "the connection is closed")

    def close(self, reason: str) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._checked.set()
            if self._quic.close_reason() is None:  # Or ours would hide the peer's.
                self._quic.close(0, reason.encode())

    async def open_stream(self) -> PeerStream:
        with translate_errors():
            return self._wrap(await self._quic.open_bi())

    async def accept_stream(self) -> PeerStream:
        with translate_errors():
            return self._wrap(await self._quic.accept_bi())

    def raise_stream_limit(self) -> None:
        """Raise the peer's limit on open streams, if it may soon reach it."""
        if self._stream_limit <= 2 * self._streams and self._stream_limit < MAX_STREAMS:
            self._stream_limit = max(MIN_STREAMS, 2 * self._stream_limit)
            self._quic.set_max_concurrent_bi_streams(self._stream_limit)

    def release(self, sender: iroh.SendStream, receiver: iroh.RecvStream, *, abort: bool) -> None:
        """End a stream. That waits for the tasks that were using it, so it runs in its own."""
        self._streams -= 1
        if self.is_closed:
            free(sender, receiver)
        else:
            self._nursery.start_soon(_end_stream, sender, receiver, abort)

    def _wrap(self, pair: iroh.BiStream) -> PeerStream:
        self._streams += 1
        self.idle_for = 0.0
        stream = PeerStream(self, pair.send(), pair.recv())
        free(pair)
        return stream

    async def _receive_probes(self) -> None:
        try:
            with suppress(iroh.IrohError):
                while True:
                    await self._quic.read_datagram()  # The QUIC thread has acknowledged it.
        finally:
            self.close("the node is stopping")
        self._nursery.cancel_scope.cancel()

    async def _watch_for_silence(self) -> None:
        packets = 0
        while self._silence < DEAD_AFTER:
            await trio.sleep(CHECK_INTERVAL)
            self.idle_for = 0.0 if self._streams else self.idle_for + CHECK_INTERVAL
            before, packets = packets, self._quic.stats().udp_rx_datagrams
            if packets != before:
                self._silence = 0.0
            elif self._streams or self._silence:
                self._silence += CHECK_INTERVAL
            if self._silence >= PROBE_AFTER:
                with suppress(iroh.IrohError):
                    self._quic.send_datagram(b"?")
            self._checked.set()
            self._checked = trio.Event()
        self.close("the peer fell silent")


async def _end_stream(sender: iroh.SendStream, receiver: iroh.RecvStream, abort: bool) -> None:
    # Shielded, because a stream that is freed before its reset would seem complete to the peer.
    with trio.CancelScope(shield=True):
        for end in partial(sender.reset, 0) if abort else sender.finish, partial(receiver.stop, 0):
            with suppress(iroh.IrohError):  # That half has ended already.
                await end()
    free(sender, receiver)
